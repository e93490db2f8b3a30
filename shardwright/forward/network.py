"""transformers' own model, built without weights. Its passes stop before each layer."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from math import prod
from typing import Any

import torch
import transformers
from greenlet import getcurrent, greenlet
from torch import Tensor

from shardwright.errors import InputError
from shardwright.forward.lazy import Experts, Rows
from shardwright.forward.parameters import Parameters
from shardwright.tensors import Expr, Reader

Tap = Callable[[Sequence[str], int | None, Tensor], Tensor]
"""Given the tensors of a linear layer, its expert and its input, it returns the input to use."""

HELD_EXPERT_BYTES = 1 << 30
"""For each stack of experts. Beyond it, an expert is read again for each pass."""

HOW_TO_RUN = re.compile(
    r"_.*|.*_implementation|auto_map|(quantization|compression)_config|(torch_)?dtype|return_dict|"
    r"output_(attentions|hidden_states|router_logits)|gradient_checkpointing"
)
"""Settings that are dropped. Some would have transformers fetch and run code."""
ALIASES = {"kimi_k2": "deepseek_v3"}


class Network:
    """All in float32. An encoder's layers come before its decoder's."""

    def __init__(
        self,
        config: Mapping[str, Any],
        values: Mapping[str, Expr],
        read: Reader,
        tap: Tap,
        root: str = "",
    ) -> None:
        """`root` is what the names of `values` have before the model's own."""
        self.model, self._tap = empty_model(config), tap
        self.parameters = Parameters(self.model, values, read, root)
        self._names = {module: name for name, module in self.model.named_modules()}
        is_paired = self.model.config.is_encoder_decoder
        stacks = [*([self.model.get_encoder()] if is_paired else []), self.model.get_decoder()]
        self.layers = [layer for stack in stacks for layer in _layers(stack)]
        inside = {module for layer in self.layers for module in layer.modules()}
        ends = [module for stack in stacks for module in stack.modules() if module not in inside]
        self._ends = dict.fromkeys([self.model, *ends, self.model.get_output_embeddings()])
        for layer in self.layers:
            layer.forward = lambda *given, **named: getcurrent().parent.switch((given, named))
        for module in inside:
            if isinstance(module, torch.nn.Linear | transformers.Conv1D):
                module.register_forward_pre_hook(self._tap_linear)

    def start(self, **inputs: Any) -> "Pass":
        while self._ends:
            self._fill(self._ends.popitem()[0])
        return Pass(partial(self.model, use_cache=False, **inputs))

    @contextmanager
    def layer(self, index: int) -> Iterator[Callable[["Pass"], Any]]:
        """Holds that layer's weights. The function runs it on what a pass is waiting with."""
        layer = self.layers[index]
        filled = [(module, self._fill(module)) for module in layer.modules()]
        try:
            yield lambda at: type(layer).forward(layer, *at.given, **at.named)
        finally:
            for module, names in filled:
                vars(module).update(dict.fromkeys(names))

    def tensors(self, index: int) -> set[str]:
        """The names of those that the layer is loaded from."""
        own = self.layers[index].state_dict(prefix=f"{self._names[self.layers[index]]}.")
        return {name for parameter in own for name in self.parameters.tensors(parameter)}

    def watch(self, see: Callable[[str, Tensor], None]) -> None:
        """`see` is given the name and the output of each innermost module of a layer."""

        def hook(module: Any, _: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                see(self._names[module], output)

        for module in (module for layer in self.layers for module in layer.modules()):
            if next(module.children(), None) is None:
                module.register_forward_hook(hook)

    def logits(self, **inputs: Any) -> Tensor:
        forward = self.start(**inputs)
        for index in range(len(self.layers)):
            with self.layer(index) as run:
                forward.resume(run(forward))
        return forward.logits

    def _fill(self, module: Any) -> list[str]:
        """Plain attributes hide the module's own parameters, which have no values."""
        prefix = f"{self._names[module]}.".lstrip(".")
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        names = [name for name, _ in own if prefix + name in self.parameters.shapes]
        vars(module).update({name: self._value(module, prefix + name) for name in names})
        return names

    def _value(self, module: Any, name: str) -> Any:
        parameters, shape = self.parameters, self.parameters.shapes[name]
        is_table = isinstance(module, torch.nn.Embedding) and "position" not in name
        if len(shape) == 2 and (is_table or module is self.model.get_output_embeddings()):
            return Rows(parameters.rows(name), parameters.read)
        if len(shape) == 3 and name.rpartition(".")[0].endswith("experts"):
            held = lru_cache(HELD_EXPERT_BYTES // (4 * prod(shape[1:])))
            return Experts(
                shape,
                held(partial(parameters.load_expert, name)),
                lambda expert, x: self._tap(parameters.tensors(name, expert), expert, x),
            )
        if name == "final_logits_bias" and not parameters.tensors(name):
            return torch.zeros(shape)
        return parameters.load(name)

    def _tap_linear(self, module: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
        names = self.parameters.tensors(f"{self._names[module]}.weight")
        return self._tap(names, None, given[0]), *given[1:]


class Pass:
    """One batch on its way through a model. Several can wait at a layer that is loaded once."""

    logits: Tensor
    """Set once the last layer has been passed."""

    def __init__(self, forward: Callable[[], Any]) -> None:
        self._routine = greenlet(lambda _: forward())
        self.resume(None)

    @property
    def states(self) -> Tensor:
        """What the next layer is to be given."""
        return self.given[0] if self.given else self.named["hidden_states"]

    def resume(self, output: Any) -> None:
        """Goes on, as if the layer that it waits at had returned `output`."""
        reached = self._routine.switch(output)
        if self._routine.dead:
            self.logits, self.given, self.named = reached.logits, (), {}
        else:
            self.given, self.named = reached


def empty_model(settings: Mapping[str, Any]) -> Any:
    """Only the buffers that follow from the settings have values."""
    try:
        kept = json.loads(json.dumps(settings), object_hook=_for_transformers)
        config = transformers.AutoConfig.for_model(**kept)
        with torch.device("meta"):
            model = _auto_class(config).from_config(
                config,
                trust_remote_code=False,
                dtype=torch.float32,
                experts_implementation="eager",
            )
    except Exception as error:
        raise InputError(
            f"transformers {transformers.__version__} cannot run this model, which verification, "
            f"calibration and generate need ({str(error)!r:.200})"
        ) from None
    for name, buffer in list(model.named_non_persistent_buffers()):
        module, _, own = name.rpartition(".")
        setattr(model.get_submodule(module), own, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model.eval().requires_grad_(False)


def _for_transformers(section: dict[str, Any]) -> Any:
    if section.keys() == {"__float__"}:
        return float(section["__float__"])
    if not isinstance(section.get("model_type"), str):
        return section
    kept = {key: value for key, value in section.items() if not HOW_TO_RUN.fullmatch(key)}
    model_type = section["model_type"].lower()
    kept |= _dbrx_corrections(section) if model_type == "dbrx" else {}
    return kept | {"model_type": ALIASES.get(model_type, model_type)}


def _dbrx_corrections(settings: dict[str, Any]) -> dict[str, Any]:
    # transformers ignores the theta that DBRX publishes, and is strict about the rest.
    attention, experts = dict(settings["attn_config"]), dict(settings["ffn_config"])
    stated = (settings.get("rope_parameters") or {}).get("rope_theta", 10000.0)
    attention["rope_theta"] = float(attention.get("rope_theta") or stated)
    attention["clip_qkv"] = attention.get("clip_qkv") or float(torch.finfo(torch.float32).max)
    if experts.get("moe_normalize_expert_weights"):
        experts["moe_normalize_expert_weights"] = float(experts["moe_normalize_expert_weights"])
    rope = {"rope_type": "default", "rope_theta": attention["rope_theta"]}
    return {"attn_config": attention, "ffn_config": experts, "rope_parameters": rope}


def _auto_class(config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if getattr(config, "vision_config", None) is not None:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _layers(stack: Any) -> Any:
    lists = (module for module in stack.modules() if isinstance(module, torch.nn.ModuleList))
    return next(lists)
