"""Refuses an adapter whose settings name something that its tensors lack.

PEFT would leave such a module as it starts, which loses part of the training without an error.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from shardwright.binding.adapter_experts import ONE_EXPERT, fused_name
from shardwright.binding.adapter_names import LAYER, plain
from shardwright.binding.adapter_settings import AdapterSettings, is_listed
from shardwright.binding.adapter_tables import is_table
from shardwright.errors import InputError
from shardwright.sources import Source
from shardwright.sources.reading import shown

ROUTERS = ("gate", "router")
"""A router is a linear module in some releases of transformers, and a bare parameter in others."""


def check_targets(
    source: Source, settings: AdapterSettings, trained: Iterable[str], changed: Collection[str]
) -> None:
    """`trained` are the adapter's modules, and `changed` the stored tensors that it changes."""
    depth = _depth(source.config)
    for stored in source.tensors if settings.modules_to_save else ():
        module, _, leaf = stored.rpartition(".")
        layer, is_saved = LAYER.fullmatch(stored), stored in changed or is_table(stored)
        is_loaded = not stored.startswith("mtp.") and (not layer or int(layer["index"]) < depth)
        is_weight = leaf == "weight" and not ONE_EXPERT.fullmatch(stored)
        if is_weight and is_loaded and not is_saved and is_listed(module, settings.modules_to_save):
            raise lacking("modules_to_save", module)
    for stored, name in _in_memory(source, trained, depth):
        if stored not in changed and (option := _option_naming(name, source, stored, settings)):
            raise lacking(option, name)


def lacking(option: str, name: str) -> InputError:
    return InputError(
        f"--lora: the adapter's {option} includes {shown(name)}, but it has no tensors for that. "
        "Save it again from the whole model, or make adapter_config.json name only what was trained"
    )


def _in_memory(source: Source, trained: Iterable[str], depth: float) -> Iterator[tuple[str, str]]:
    """Each tensor of the stacks of layers that were trained, with its name in that model."""
    layers = filter(None, map(LAYER.fullmatch, trained))
    stacks = {plain(layer["stack"]): layer["stack"] for layer in layers}
    for stored in source.tensors:
        layer = LAYER.fullmatch(stored)
        if layer and (stack := stacks.get(plain(layer["stack"]))) and int(layer["index"]) < depth:
            yield stored, f"{stack}{layer['index']}.{layer['rest']}"


def _depth(config: dict[str, Any]) -> float:
    """Some sources store a draft layer after the last, which transformers does not load."""
    text = config.get("text_config")
    depth = (text if isinstance(text, dict) else config).get("num_hidden_layers")
    return depth if isinstance(depth, int) else float("inf")


def _option_naming(name: str, source: Source, stored: str, settings: AdapterSettings) -> str | None:
    module, _, leaf = name.rpartition(".")
    parameter = name
    if (one := ONE_EXPERT.fullmatch(name)) and (fused := fused_name(one["matrix"])):
        parameter = f"{one['module']}.{fused[0]}"
    if settings.targets_parameter(parameter.replace(".block_sparse_moe.", ".mlp.")):
        return "target_parameters"
    is_matrix = leaf == "weight" and len(source.tensors[stored].shape) == 2
    if is_matrix and not one and not module.endswith(ROUTERS) and settings.targets_module(module):
        return "target_modules"
    return None
