"""Sorts an adapter's tensors by what their names say that they are."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.errors import InputError
from shardwright.sources.reading import shown
from shardwright.weights import FLOAT_DTYPES, StoredTensor, View

WRAPPERS = {
    "_orig_mod",
    "module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_offload_wrapped_module",
}
"""What torch.compile, DDP, FSDP and activation checkpointing put into names."""
PEFT_ROOT = re.compile(r"^(base_model\.model\.)+")
TRAINED = re.compile(
    r"(?P<module>.+?)(?P<nesting>(\.base_layer)*)(\.token_adapter)?"
    r"\.(?P<part>lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(\.(?!weight$|bias$)(?P<adapter>[^.]+))?(\.weight|(?P<bias>\.bias))?"
)
FROZEN = re.compile(r"(\.token_adapter)?(\.base_layer)+(?=\.)|\.original_module(?=\.)")
TRAINING_AID = re.compile(r".*\.(lora_velora_embed|trainable_tokens_original)(\.[^.]+)?")


class Wrapped(NamedTuple):
    """PEFT wraps a module once for each of its parameters. The outermost has depth 0."""

    module: str
    depth: int


@dataclass
class AdapterTensors:
    """Each is under its name in the model that was trained, without PEFT's additions."""

    factors: dict[Wrapped, dict[str, StoredTensor]] = field(default_factory=dict)
    token_rows: dict[str, StoredTensor] = field(default_factory=dict)
    in_place: dict[str, StoredTensor] = field(default_factory=dict)
    """PEFT loads these into the model's own tensors, so whatever is tied to one follows it."""
    copies: dict[str, StoredTensor] = field(default_factory=dict)
    """These were trained as copies, through `modules_to_save`."""


def unwrapped(name: str) -> str:
    return PEFT_ROOT.sub("", ".".join(part for part in name.split(".") if part not in WRAPPERS))


def sort_out(tensors: Mapping[str, StoredTensor], modules_to_save: Iterable[str]) -> AdapterTensors:
    found, endings = AdapterTensors(), tuple(modules_to_save)
    names = {unwrapped(name): tensor for name, tensor in tensors.items()}
    if len(names) < len(tensors):
        twice = [t.name for t in tensors.values() if names[unwrapped(t.name)] is not t]
        raise InputError(f"--lora: the adapter has {shown(twice)} under two names; keep one")
    matches = {name: match for name in names if (match := TRAINED.fullmatch(name))}
    adapters = sorted({match["adapter"] or "default" for match in matches.values()})
    if len(adapters) > 1:
        raise InputError(
            f"--lora: the file holds the tensors of several adapters, {shown(adapters)}. Save the "
            "one to merge with PEFT's save_pretrained, and name its folder"
        )
    copy = re.compile(rf"\.modules_to_save(\.{re.escape(''.join(adapters) or 'default')})?(?=\.)")
    for name, tensor in names.items():
        if match := matches.get(name):
            _keep_trained(found, match, tensor)
        elif copy.search(name) or name.rpartition(".")[0].endswith(endings):
            found.copies[copy.sub("", name)] = tensor
        elif not TRAINING_AID.fullmatch(name):
            found.in_place[FROZEN.sub("", name)] = tensor
    for module, _ in found.factors:
        for name in (f"{module}.weight", f"{module}.bias"):
            if name in names and name not in found.copies:
                raise InputError(
                    f"--lora: PEFT would not load {shown(names[name].name)}, because a module with "
                    "factors keeps its own tensors under 'base_layer'. Rename it or remove it"
                )
    return found


def _keep_trained(found: AdapterTensors, match: re.Match[str], tensor: StoredTensor) -> None:
    if match["part"] == "trainable_tokens_delta":
        kept, key = found.token_rows, match["module"]
    else:
        kept = found.factors.setdefault(Wrapped(match["module"], match["nesting"].count(".")), {})
        key = match["part"] + (match["bias"] or "")
    if kept.setdefault(key, tensor) is not tensor:
        raise InputError(f"--lora: the adapter has {shown(tensor.name)} under two names; keep one")


def checked(tensor: StoredTensor, *shape: int) -> View:
    if tensor.shape == shape and tensor.dtype in FLOAT_DTYPES:
        return tensor.view()
    cure = "Check that it was trained on this model"
    if 0 in tensor.shape:
        cure = "It was saved while ZeRO-3 or FSDP had it in shards; gather them and save it again"
    raise InputError(
        f"--lora: {shown(tensor.name)} is {tensor.dtype} {list(tensor.shape)}, but the source and "
        f"the adapter's settings call for floats of {list(shape)}. {cure}"
    )


def no_place(tensors: Iterable[StoredTensor]) -> InputError:
    return InputError(
        f"--lora: the source has no layer that can take {shown([t.name for t in tensors])}. "
        "Check that the adapter was trained on this model"
    )
