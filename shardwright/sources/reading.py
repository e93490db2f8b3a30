"""Small reads: many headers at once, or one view as an array."""

import reprlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from shardwright.errors import InputError
from shardwright.sources.assembly import Assembly
from shardwright.storage import open_store, read_ranges
from shardwright.storage.store import File, Store
from shardwright.weights import DTYPES, Array, View

Item = TypeVar("Item")
Result = TypeVar("Result")

REQUESTS_IN_FLIGHT = 32
BANDS_IN_FLIGHT = 8
LFS_POINTER_START = b"version "
LFS_POINTER_BYTES = 1024

_abridged = reprlib.Repr()
_abridged.maxstring = 200
_abridged.maxlevel = 2


def shown(value: object) -> str:
    """Something that a file said, short and without control characters, for a message."""
    return _abridged.repr(value)


def in_parallel(read: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order. The first failure cancels what has not started."""
    with ThreadPoolExecutor(REQUESTS_IN_FLIGHT, "index") as pool:
        return list(pool.map(read, items))


def refuse_lfs_pointer(file: File, start: bytes) -> None:
    if file.size < LFS_POINTER_BYTES and start.startswith(LFS_POINTER_START):
        raise InputError(
            f"{shown(file.name)} is a Git LFS pointer, not the file itself; "
            "run `git lfs pull` in the clone, or read the model from its hf:// URL"
        )


def truncated(file: File, needed_bytes: int) -> InputError:
    return InputError(
        f"{shown(file.name)} is truncated: it has {file.size:,} bytes and needs at least "
        f"{needed_bytes:,}; copy it again"
    )


def read_exactly(store: Store, file: File, offset: int, size: int) -> bytes:
    if offset + size > file.size:
        raise truncated(file, offset + size)
    return store.read(file, offset, size)


def read_array(view: View) -> Array:
    """The elements of one view, in a writable array. Its whole extent is read."""
    if 0 in view.shape:
        return np.empty(view.shape, DTYPES[view.dtype])
    start, stop = view.extent
    extent_bytes = np.empty(stop - start, np.uint8)
    store, file = open_store(view.tensor.location), view.tensor.file
    if isinstance(file, Assembly):
        read_tensor_ranges(store, [(file, start, extent_bytes.data)])
    else:
        store.read_into(file, start, extent_bytes.data)
    return view.array_over(extent_bytes)


def read_tensor_ranges(store: Store, ranges: Sequence[tuple[File, int, memoryview]]) -> None:
    """Fills each buffer from its offset in a tensor's file, which may be an Assembly."""
    read_ranges(store, [entry for entry in ranges if not isinstance(entry[0], Assembly)])
    bands = [
        (file, *band)
        for file, offset, out in ranges
        if isinstance(file, Assembly)
        for band in file.bands(offset, out)
    ]
    with ThreadPoolExecutor(min(store.parallel_reads, BANDS_IN_FLIGHT), "assemble") as pool:
        list(pool.map(lambda band: band[0].fill(*band[1:], read_array), bands))
