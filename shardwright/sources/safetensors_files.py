"""safetensors: a length, a JSON header, then the tensors back to back."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from shardwright.errors import InputError
from shardwright.sources import limits
from shardwright.sources.documents import parse_object
from shardwright.sources.reading import (
    in_parallel,
    read_exactly,
    refuse_lfs_pointer,
    shown,
    truncated,
)
from shardwright.sources.shapes import are_counts, is_shape
from shardwright.storage.store import File, Store
from shardwright.weights.dtypes import DTYPES, SAFETENSORS_CODES
from shardwright.weights.view import StoredTensor, row_major_strides

LENGTH_BYTES = 8
DTYPE_NAMES = {code: name for name, code in SAFETENSORS_CODES.items()}


def index_safetensors(store: Store, files: Sequence[File]) -> Iterator[StoredTensor]:
    """Two requests for each file, and not one byte of a tensor."""
    files_and_lengths = in_parallel(lambda file: (file, _header_length(store, file)), files)
    total_bytes = sum(length for _, length in files_and_lengths)
    if total_bytes > limits.ALL_HEADERS_BYTES:
        raise InputError(
            f"the shards' headers take {total_bytes:,} bytes; "
            f"the limit is {limits.ALL_HEADERS_BYTES:,}"
        )
    headers = in_parallel(
        lambda pair: read_exactly(store, pair[0], LENGTH_BYTES, pair[1]), files_and_lengths
    )
    for file, header in zip(files, headers, strict=True):
        entries = parse_object(header, f"the header of {shown(file.name)}")
        entries.pop("__metadata__", None)
        data_start = LENGTH_BYTES + len(header)
        tensors = [_tensor(store, file, data_start, *item) for item in entries.items()]
        _check_tiling(file, data_start, tensors)
        yield from tensors


def _header_length(store: Store, file: File) -> int:
    start = read_exactly(store, file, 0, LENGTH_BYTES)
    refuse_lfs_pointer(file, start)
    length = int.from_bytes(start, "little")
    if length > limits.HEADER_BYTES:
        raise InputError(
            f"{shown(file.name)} is not a safetensors file, or its header of {length:,} bytes "
            f"is past the limit of {limits.HEADER_BYTES:,}"
        )
    return length


def _tensor(store: Store, file: File, data_start: int, name: str, entry: Any) -> StoredTensor:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(stop)]}:
            if not (is_shape(shape) and are_counts((start, stop))):
                fault = f"has an impossible shape or offsets: {shown(entry)}"
            elif code not in DTYPE_NAMES:
                fault = f"has the type {shown(code)}; these are read: {', '.join(DTYPE_NAMES)}"
            elif math.prod(shape) * DTYPES[DTYPE_NAMES[code]].itemsize != stop - start:
                fault = f"is {code} {shape}, which does not fit its offsets {start}:{stop}"
            else:
                shape, offset = tuple(shape), data_start + start
                strides = row_major_strides(shape)
                return StoredTensor(
                    name, DTYPE_NAMES[code], shape, strides, store.location, file, offset
                )
        case _:
            fault = f"lacks a valid dtype, shape or data_offsets: {shown(entry)}"
    raise InputError(f"{shown(file.name)}: tensor {shown(name)} {fault}")


def _check_tiling(file: File, data_start: int, tensors: list[StoredTensor]) -> None:
    """The format allows no overlap, gap or tail: any of them means that bytes have moved."""
    position = data_start
    for offset, size, name in sorted(
        (tensor.offset, math.prod(tensor.shape) * DTYPES[tensor.dtype].itemsize, tensor.name)
        for tensor in tensors
    ):
        if offset != position:
            fault = "overlaps the one before it" if offset < position else "starts after a gap"
            raise InputError(f"{shown(file.name)} is damaged: tensor {shown(name)} {fault}")
        position += size
    if position > file.size:
        raise truncated(file, position)
    if position < file.size:
        raise InputError(
            f"{shown(file.name)} is damaged: {file.size - position:,} bytes follow its last "
            "tensor; copy it again"
        )
