"""Presents a matrix of either orientation as contiguous rows.

A kernel takes `Rows(matrix).address` and loops over `each_row`. A transposed matrix is turned a
strip at a time, in a buffer small enough to stay in the cache.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardwright.kernels.arrays import Array
from shardwright.kernels.native.vectors import I8, I64, Code, Value, concatenate

LINE_BYTES = 64
_STRIP_BYTES = 256
_TILE_LINES = 32
_TILE_BYTES = _STRIP_BYTES * _TILE_LINES
# By the size of an element. Each is a multiple of every kernel's tile.
_SEGMENT_LINES = {1: 256, 2: 512, 4: 512}


class Rows:
    """Describes a matrix to a kernel. It must outlive the call.

    Unless the kernel needs `whole` rows, those of a transposed matrix come in segments.
    """

    def __init__(self, matrix: Array, whole: bool = False) -> None:
        size, (count, length) = matrix.itemsize, matrix.shape
        if size not in matrix.strides:
            matrix = np.ascontiguousarray(matrix)
        stride, line_stride = matrix.strides
        self._matrix, segment, scratch, panel_bytes = matrix, max(length, 1), 0, 0
        if line_stride != size and length > 1:
            segment = length if whole else min(length, _SEGMENT_LINES[size])
            # An odd number of cache lines apart, the rows of a strip fall in different sets.
            stride = -(-segment // _TILE_LINES) * _TILE_LINES * size
            stride = -(-stride // LINE_BYTES) * LINE_BYTES | LINE_BYTES
            panel_bytes = min(_STRIP_BYTES // size, count + 16) * stride
            self._scratch = np.empty(LINE_BYTES + _TILE_BYTES + 2 * panel_bytes, np.uint8)
            scratch = self._scratch.ctypes.data // LINE_BYTES * LINE_BYTES + LINE_BYTES
        fields = (matrix.ctypes.data, count, length, segment, stride, line_stride, scratch)
        self._fields = np.array((*fields, panel_bytes), np.int64)
        self.address: int = self._fields.ctypes.data


@dataclass(frozen=True)
class Row:
    """Inside a kernel, the elements `start` to `stop` of a row that begins at `address`."""

    index: Value
    address: Value
    length: Value
    start: Value
    stop: Value
    _next_row: Value
    _upcoming: Value
    _position: Value
    _pitch: Value

    def prefetch(self, offset: Value, size: int) -> None:
        """While working on `size` bytes of this row, fetch as many of the next row and panel."""
        position = self._position + offset
        address = self._upcoming + position // _STRIP_BYTES * self._pitch + position % _STRIP_BYTES
        for line in range(0, size, LINE_BYTES):
            (address + line).prefetch()
            (self._next_row + offset + line).prefetch()


def each_row(code: Code, rows: Value, itemsize: int, whole: bool = False) -> Iterator[Row]:
    """Loop over the matrix that `Rows.address` describes.

    A panel is one segment of a strip. The next panel is fetched and turned, a share after each
    row of this one, so that waiting for memory overlaps the kernel's arithmetic. A panel of `whole`
    rows may not fit in the cache, so its lines are fetched before they are written.
    """
    matrix, count, length, segment, stride, line_stride, tile, panel_bytes = (
        (rows + 8 * field).load(I64) for field in range(8)
    )
    turned, height = tile > 0, _STRIP_BYTES // itemsize
    # A short first strip makes the others start on a cache line.
    lead = (matrix % LINE_BYTES // itemsize).where(turned, 0)
    segments = ((length + segment - 1) // segment).max(1)

    def panel(index: Value) -> tuple[Value, Value, Value, Value, Value]:
        """Its rows, its elements, and where in the scratch element 0 of its first row would be."""
        first, start = index // segments * height - lead, index % segments * segment
        last, stop = (first + height).min(count), (start + segment).min(length)
        buffer = tile + _TILE_BYTES + index % 2 * panel_bytes - start * itemsize
        return first.max(0), last, start, stop, buffer

    for index in code.range(-1, (lead + count + height - 1) // height * segments):
        first, last, start, stop, buffer = panel(index.max(0))
        strip = buffer.where(turned, matrix + first * stride)
        next_first, next_last, next_start, next_stop, next_buffer = panel(index + 1)
        source, width = matrix + next_first * itemsize, (next_last - next_first) * itemsize
        tiles = (next_stop - next_start + _TILE_LINES - 1) // _TILE_LINES
        for row in code.range(0, height):
            with code.when((index >= 0) & (first + row < last)):
                address = strip + row * stride
                yield Row(
                    first + row,
                    address,
                    length,
                    start,
                    stop,
                    address + stride,
                    (source + next_start * line_stride).where(turned, address + stride),
                    ((row * segment - start) * itemsize).where(turned, 0),
                    line_stride.where(turned, _STRIP_BYTES),
                )
            with code.when(turned & (width > 0)):
                for share in code.range(row * tiles // height, (row + 1) * tiles // height):
                    line = next_start + share * _TILE_LINES
                    lines = (next_stop - line).min(_TILE_LINES)
                    _gather(code, source + line * line_stride, line_stride, lines, width, tile)
                    _turn(code, tile, width, next_buffer + line * itemsize, stride, itemsize, whole)


def _gather(
    code: Code, source: Value, stride: Value, lines: Value, width: Value, tile: Value
) -> None:
    """Copy a tile first: read in place, lines a power of two apart would evict each other."""
    for line in code.range(0, lines):
        address = source + line * stride
        target = tile + line * _STRIP_BYTES
        with code.when(width >= _STRIP_BYTES):
            target.store(address.load(I8, _STRIP_BYTES))
        with code.when(width < _STRIP_BYTES):
            for offset, lanes in code.spans(0, width, 16):
                (target + offset).store((address + offset).load(I8, lanes))


def _turn(
    code: Code, tile: Value, width: Value, target: Value, stride: Value, itemsize: int, fetch: bool
) -> None:
    """Transpose a tile in squares of 16 bytes a side, two squares to a vector."""
    side = 16 // itemsize
    low, high = (
        [
            square + half + element + operand + byte
            for square in (0, 16)
            for element in range(0, 8, itemsize)
            for operand in (0, 32)
            for byte in range(itemsize)
        ]
        for half in (0, 8)
    )
    for offset in code.range(0, width, 16):
        for line in code.range(0, _TILE_LINES, 2 * side):
            corner = tile + line * _STRIP_BYTES + offset
            lines = [(corner + index * _STRIP_BYTES).load(I8, 16) for index in range(2 * side)]
            vectors = [concatenate(lines[index::side]) for index in range(side)]
            for _ in range(side.bit_length() - 1):
                pairs = zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
                vectors = [one.shuffle(half, other) for one, other in pairs for half in (low, high)]
            address = target + offset // itemsize * stride + line * itemsize
            for vector in vectors:
                address.store(vector)
                if fetch:
                    (address + 2 * LINE_BYTES).prefetch()
                address += stride
