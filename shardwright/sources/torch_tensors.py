"""The tensors in the pickle of a torch state dict, as windows on named storages."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from shardwright.errors import InputError
from shardwright.sources.ignoring import Ignoring
from shardwright.sources.pickles import Call, Global, Persistent
from shardwright.sources.reading import shown
from shardwright.sources.shapes import are_counts, is_count, is_shape
from shardwright.sources.state_dicts import choose_state_dict
from shardwright.storage.store import File
from shardwright.weights import DTYPES

STORAGE_DTYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.storage.UntypedStorage": "uint8",
}
NAMED_DTYPES = {f"torch.{name}": name for name in DTYPES}
TORCH_GLOBALS = {
    "collections.OrderedDict",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
    *STORAGE_DTYPES,
    *NAMED_DTYPES,
}
REBUILDERS = ("torch._utils._rebuild", "torch._tensor._rebuild")
LONGEST_KEY = 200


@dataclass(frozen=True, slots=True)
class Window:
    """A tensor within a storage. `first` and `strides` count elements."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    first: int
    storage_key: str
    storage_bytes: int


def windows_of(saved: Any, file: File, ignoring: Ignoring) -> list[Window]:
    """The model's tensors, whether they are all that was saved or lie in a dict inside it."""
    if isinstance(saved, Call) and _entries(saved) is None:
        raise InputError(
            f"{shown(file.name)} holds {shown(saved.name)}, and no state dict; nothing was run. "
            "Save `model.state_dict()`"
        )
    groups, seen, waiting = {}, set(), deque([("", saved)])
    while waiting:
        path, value = waiting.popleft()
        entries = _entries(value)
        if entries is None or id(value) in seen:
            continue
        seen.add(id(value))
        named = {key: entry for key, entry in entries.items() if isinstance(key, str)}
        inner = {key: entry for key, entry in named.items() if _entries(entry) is not None}
        waiting += ((f"{path}.{key[:LONGEST_KEY]}".lstrip("."), e) for key, e in inner.items())
        objects = {
            k: entry for k, entry in named.items() if isinstance(entry, Call) and k not in inner
        }
        if any(entry.name.startswith(REBUILDERS) for entry in objects.values()):
            groups[path] = objects
    chosen = choose_state_dict(groups, file, ignoring)
    return [window_of(file, name, value) for name, value in chosen.items()]


def _entries(value: Any) -> dict[Any, Any] | None:
    match value:
        case Call("collections.OrderedDict", (), items=entries) | (dict() as entries):
            return entries
    return None


def storage_of(reference: Persistent) -> tuple[str, str, int] | None:
    """A storage's key, its dtype and its size."""
    match reference.id:
        case ("storage", Global(kind), str(key), _, count) | (
            "storage",
            Global(kind),
            str(key),
            _,
            count,
            None,
        ) if kind in STORAGE_DTYPES and is_count(count):
            return key, STORAGE_DTYPES[kind], count * DTYPES[STORAGE_DTYPES[kind]].itemsize
    return None


def storage_sizes(windows: list[Window], file: File) -> dict[str, int]:
    sizes = {window.storage_key: window.storage_bytes for window in windows}
    for window in windows:
        if window.storage_bytes != sizes[window.storage_key]:
            raise _refusal(file, window.name, "disagrees with another on the size of its storage")
    return sizes


def window_of(file: File, name: str, value: Any) -> Window:
    match value:
        case Call("torch._utils._rebuild_parameter", (tensor, _, _)):
            value = tensor
    # One more argument would be a flag that changes the values, such as a pending negation.
    match value:
        case Call("torch._utils._rebuild_tensor_v2", (storage, first, shape, strides, _, _)):
            dtype = None
        case Call(
            "torch._utils._rebuild_tensor_v3", (storage, first, shape, strides, _, _, Global(kind))
        ) if kind in NAMED_DTYPES:
            dtype = NAMED_DTYPES[kind]
        case _:
            fault = f"is not a plain tensor, but made by {shown(getattr(value, 'name', None))}"
            raise _refusal(file, name, f"{fault}; nothing was run. Save the weights as safetensors")
    found = storage_of(storage) if isinstance(storage, Persistent) else None
    if found is None:
        raise _refusal(file, name, "has no valid storage")
    key, storage_dtype, storage_bytes = found
    dtype = dtype or storage_dtype
    are_numbers = is_shape(shape) and are_counts(strides) and is_count(first)
    if not are_numbers or len(shape) != len(strides):
        raise _refusal(file, name, "has no valid shape, strides or offset")
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 in shape:
        first = 0
    elif (last + 1) * DTYPES[dtype].itemsize > storage_bytes:
        raise _refusal(file, name, "reaches past the end of its storage")
    return Window(name, dtype, tuple(shape), tuple(strides), first, key, storage_bytes)


def _refusal(file: File, name: str, fault: str) -> InputError:
    return InputError(f"{shown(file.name)}: the entry {shown(name)} {fault}")
