"""Takes off tensors' names what the wrappers around a model in training have put on them."""

from dataclasses import replace

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.ignoring import Ignoring
from shardwright.sources.reading import shown
from shardwright.weights import StoredTensor

WRAPPERS = {
    "_orig_mod",  # torch.compile
    "module",  # DistributedDataParallel and DeepSpeed
    "_checkpoint_wrapped_module",  # activation checkpointing and offloading
    *("_fsdp_wrapped_module", "_fpw_module", "_orig_module"),  # FSDP, in torch and in XLA
    *("_forward_module", "_original_module"),  # Lightning
    "_module",  # Opacus
}
MODEL_ROOTS = ("model.", "transformer.")


def unwrapped(tensors: dict[str, StoredTensor], ignoring: Ignoring) -> dict[str, StoredTensor]:
    """A pattern may spell a name as it is stored, or as it is here."""
    names = {stored: _without_wrappers(stored) for stored in tensors}
    names = {
        stored: name for stored, name in names.items() if not ignoring.drops_tensor(stored, name)
    }
    owner = _owner(list(names.values()))
    stored_as: dict[str, str] = {}
    for stored, name in names.items():
        earlier = stored_as.setdefault(name.removeprefix(owner), stored)
        if earlier != stored:
            raise InputError(
                f"the tensors {shown(earlier)} and {shown(stored)} are both {shown(name)} to the "
                "model; leave one out with --ignore"
            )
    return {
        name: tensors[stored] if name == stored else replace(tensors[stored], name=name)
        for name, stored in stored_as.items()
        if not (owner and ignoring.drops_tensor(stored, name))
    }


def _without_wrappers(name: str) -> str:
    *modules, own = name.split(".")
    return ".".join([*(module for module in modules if module not in WRAPPERS), own])


def _owner(names: list[str]) -> str:
    """What comes before every name when the model is an attribute, as of a LightningModule."""
    owner = prefix = ""
    for step in names[0].split(".")[: limits.NESTING] if names else ():
        prefix += f"{step}."
        # Nougat's own names start with `decoder.model.`.
        if step == "decoder" or not all(name.startswith(prefix) for name in names):
            break
        if any(name.startswith(MODEL_ROOTS, len(prefix)) for name in names):
            owner = prefix
    return owner
