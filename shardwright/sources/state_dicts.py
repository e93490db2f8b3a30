"""Finds the model's state dict among all else that a trainer saves with it."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from shardwright.errors import InputError
from shardwright.sources.ignoring import Ignoring
from shardwright.sources.reading import shown
from shardwright.storage.store import File

Entry = TypeVar("Entry")


def choose_state_dict(
    groups: Mapping[str, dict[str, Entry]], file: File, ignoring: Ignoring
) -> dict[str, Entry]:
    """`groups` has each dict's tensors under its dotted path, which is empty for the outermost."""
    is_bare = groups.keys() == {""}
    found = {path: group for path, group in groups.items() if is_bare or _is_model(path, group)}
    if not found:
        raise InputError(f"{shown(file.name)} holds no state dict; save `model.state_dict()`")
    if len(found) > 1:
        found = {path: own for path, own in found.items() if not ignoring.drops_model(path, own)}
    models = {
        path: {
            name: tensor
            for name, tensor in tensors.items()
            if not ignoring.drops_tensor(f"{path}.{name}" if path else name)
        }
        for path, tensors in found.items()
    }
    kept = [path for path, tensors in models.items() if tensors]
    if len(kept) > 1:
        raise InputError(
            f"{shown(file.name)} holds several models, under {shown(kept)}; leave out all but "
            f"one, as in --ignore {shown(max(kept, key=_is_spare) + '.*')}"
        )
    return models[kept[0]] if kept else {}


def _is_model(path: str, names: Iterable[str]) -> bool:
    """An optimiser may keep a copy of the weights under their own names."""
    return "optim" not in path.lower() and any(name.endswith(".weight") for name in names)


def _is_spare(path: str) -> bool:
    return path.rpartition(".")[2] not in ("", "state_dict", "model", "module")
