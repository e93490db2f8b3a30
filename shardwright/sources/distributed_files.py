"""`torch.distributed.checkpoint`: `.metadata` lists the chunks, each a `torch.save` in a file."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.assembly import Chunk, assembled
from shardwright.sources.folder import Folder
from shardwright.sources.pickles import Call, read_pickle
from shardwright.sources.reading import in_parallel, refuse_lfs_pointer, shown, truncated
from shardwright.sources.selection import shard_files
from shardwright.sources.shapes import is_count, is_shape
from shardwright.sources.state_dicts import choose_state_dict
from shardwright.sources.stream import Allowance, Stream
from shardwright.sources.torch_files import index_embedded_tensor
from shardwright.storage.store import File
from shardwright.weights import StoredTensor

METADATA = ".metadata"
ACCELERATE_METADATA = f"pytorch_model_fsdp_0/{METADATA}"
CLASSES = ("Metadata", "TensorStorageMetadata", "ChunkStorageMetadata", "MetadataIndex")
GLOBALS = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in CLASSES),
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.Size",
}
Index = tuple[int, ...]


class _Box(NamedTuple):
    """One chunk of a tensor, and the bytes of a file that hold it."""

    corner: Index
    shape: Index
    file: str
    span: range


def index_distributed(folder: Folder, metadata: File) -> tuple[list[StoredTensor], list[File]]:
    """The model's tensors, and the files that hold them. The optimiser's chunks are not read."""
    layouts = _Metadata(folder, metadata).layouts()
    boxes = [box for _, own in layouts.values() for box in own]
    files = {file.name: file for file in shard_files(folder, {box.file for box in boxes})}

    def chunk(box: _Box) -> Chunk:
        file = files[box.file]
        if box.span.stop > file.size:
            raise truncated(file, box.span.stop)
        tensor = index_embedded_tensor(folder.store, file, box.span)
        if tensor.shape != box.shape:
            raise _damaged(metadata, f"{shown(file.name)} holds a chunk of another shape")
        return Chunk(box.corner, tensor)

    found, tensors = iter(in_parallel(chunk, boxes)), []
    for name, (shape, own) in layouts.items():
        chunks = [next(found) for _ in own]
        if len({chunk.tensor.dtype for chunk in chunks}) > 1:
            raise _damaged(metadata, f"the chunks of {shown(name)} differ in type")
        if len(chunks) > 1:
            tensors.append(assembled(name, shape, chunks))
        elif chunks:
            tensors.append(replace(chunks[0].tensor, name=name))
    return tensors, [metadata, *files.values()]


class _Metadata:
    def __init__(self, folder: Folder, file: File) -> None:
        self._file, self._ignoring = file, folder.ignoring
        allowance = Allowance(limits.DISTRIBUTED_METADATA_SCALE)
        stream = Stream(folder.store, file, allowance)
        refuse_lfs_pointer(file, stream.read(8))
        stream.seek(0)
        match read_pickle(stream, file, GLOBALS, allowance, skips_others=True):
            case Call(
                state={"state_dict_metadata": dict(entries), "storage_data": dict(places)} as state
            ):
                self._entries, self._paths = entries, state.get("planner_data")
                self._places = {self._key(index): place for index, place in places.items()}
            case _:
                raise _damaged(file, "it is not what torch.distributed.checkpoint writes")

    def layouts(self) -> dict[str, tuple[Index, list[_Box]]]:
        """The shape and the chunks of each of the model's tensors."""
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for key, entry in self._entries.items():
            if isinstance(key, str) and isinstance(entry, Call) and entry.state:
                name = self._own_name(key)
                groups[key.removesuffix(name).removesuffix(".")][name] = key
        keys = choose_state_dict(groups, self._file, self._ignoring)
        return {name: self._layout(key) for name, key in keys.items()}

    def _own_name(self, key: str) -> str:
        """Nested dicts are saved flat, with their keys joined by dots. The planner kept each."""
        match self._paths.get(key) if isinstance(self._paths, dict) else None:
            case [*_, str(name)]:
                return name
            case [*_, int()]:
                return key.rpartition(".")[2]
        return key

    def _layout(self, key: str) -> tuple[Index, list[_Box]]:
        match self._entries[key].state:
            case {"size": size, "chunks": list(chunks)}:
                shape = self._index(size)
                boxes = {box.corner: box for chunk in chunks if (box := self._box(key, chunk))}
                if 0 in shape or _fill(list(boxes.values()), shape):
                    return shape, [boxes[corner] for corner in sorted(boxes)]
        raise _damaged(self._file, f"the chunks of {shown(key)} do not fill it as a grid")

    def _box(self, key: str, chunk: Any) -> _Box | None:
        """A rank that has none of a tensor's rows saves an empty chunk."""
        state = chunk.state if isinstance(chunk, Call) and isinstance(chunk.state, dict) else {}
        corner, shape = self._index(state.get("offsets")), self._index(state.get("sizes"))
        if 0 in shape:
            return None
        match self._places.get((key, corner)):
            case Call(state={"transform_descriptors": [_, *_]}):
                raise InputError(
                    f"the chunks that {shown(self._file.name)} lists are compressed, so they "
                    "cannot be read by range; save the checkpoint without extensions"
                )
            case Call(state={"relative_path": str(name), "offset": start, "length": size}):
                if is_count(start) and is_count(size):
                    path = self._file.name.removesuffix(METADATA) + name
                    return _Box(corner, shape, path, range(start, start + size))
        raise _damaged(self._file, f"it does not say where {shown(key)} is")

    def _key(self, index: Any) -> tuple[str, Index] | None:
        match index:
            case Call(state={"fqn": str(key), "offset": Call() as corner}):
                return key, self._index(corner)
        return None

    def _index(self, size: Any) -> Index:
        match size:
            case Call("torch.Size", (numbers,)) if is_shape(numbers):
                return tuple(numbers)
        raise _damaged(self._file, "it holds an impossible shape")


def _fill(boxes: list[_Box], shape: Index) -> bool:
    """Whether boxes with different corners are all the cells of a grid over the shape."""
    if any(len(box.corner) != len(shape) or len(box.shape) != len(shape) for box in boxes):
        return False
    cells = []
    for axis, length in enumerate(shape):
        spans = sorted({(box.corner[axis], box.corner[axis] + box.shape[axis]) for box in boxes})
        if any(left[1] != right[0] for left, right in pairwise([(0, 0), *spans, (length, 0)])):
            return False
        cells.append(len(spans))
    return math.prod(cells) == len(boxes)


def _damaged(metadata: File, fault: str) -> InputError:
    return InputError(
        f"{shown(metadata.name)} is damaged, or belongs to other files: {fault}; copy the whole "
        "checkpoint again"
    )
