"""The loop behind every format that gives a short run of a row its own scale.

A tile is 128 weights of a row, turned so that each of a vector's 8 lanes holds a run of 16. Eight
scales are then chosen at once, and codes are packed with shifts alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwright.kernels.native.floats import (
    Dtype,
    Meter,
    bits_type,
    is_non_finite,
    magnitude,
    widen,
)
from shardwright.kernels.native.rows import each_row
from shardwright.kernels.native.vectors import F32, I8, I16, I32, Code, Value, Variable, concatenate

LANES, RUN = 8, 16
TILE = LANES * RUN
VECTOR_BYTES = 4 * LANES
_STAGED_TILES = 4
_STAGED_BYTES = (RUN + 2) * VECTOR_BYTES


@dataclass(frozen=True)
class Tile:
    """`weights[i]` holds element i of each run, as float32. The tile is a row's `index`-th."""

    index: Value
    weights: list[Value]
    _bits: list[Value]
    _dtype: Dtype
    _block: int

    def largest(self, key: Callable[[Value], Value]) -> Value:
        """For each lane's block, the float whose bits are the largest `key(bits)`, or 0."""
        top = key(self._bits[0]).max(0)
        for bits in self._bits[1:]:
            top = top.max(key(bits))
        if self._dtype.itemsize == 2:
            top = top.max(top.shuffle(lane ^ 1 for lane in range(2 * LANES)))
            top = _widen_pairs(top.view(I32), self._dtype)[0].view(I32)
        return self.across_block(top, Value.max).view(F32)

    def across_block(self, values: Value, join: Callable[[Value, Value], Value]) -> Value:
        """Join the values of the lanes that share a block."""
        for level in range((self._block // RUN).bit_length() - 1):
            values = join(values, values.shuffle(lane ^ 1 << level for lane in range(LANES)))
        return values


class Scale(NamedTuple):
    """For each lane: the bits to store, what the rounding needs, and the value of one step."""

    stored: Value
    operand: Value
    step: Value


def quantize_tiles(
    code: Code,
    rows: Value,
    codes: Value,
    scales: Value,
    totals: Value,
    dtype: Dtype,
    block: int,
    bits: int,
    choose: Callable[[Tile, Value], Scale],
    encode: Callable[[Value, Value, Value], tuple[Value, Value]],
) -> Value:
    """Non-zero if a weight is not finite.

    `choose(tile, peaks)` gives the scales. `encode(weight, operand, step)` gives a code and its
    error. The code is in the low bits of a word whose low half is otherwise zero.
    """
    size, worst = dtype.itemsize, Variable(code.constant(I32, 0, LANES))
    stage, spare = code.buffer(_STAGED_TILES * _STAGED_BYTES), code.buffer(TILE * 4)
    for row in each_row(code, rows, size):
        meters = [Meter(code, LANES), Meter(code, LANES)]
        for first in code.range(row.start, row.stop, _STAGED_TILES * TILE):
            last = (first + _STAGED_TILES * TILE).min(row.stop)
            # Choosing a scale is a long chain of dependent steps. In a loop of their own, the
            # chains of neighbouring tiles overlap.
            for k in code.range(first, last, TILE):
                count, source = last - k, row.address + k * size
                with code.when(count < TILE):
                    spare.store(code.constant(I32, 0, TILE * size // 4))
                    _copy(spare, source, count * size, RUN * size)
                tile = _load(spare.where(count < TILE, source), k // TILE, dtype, block)
                slot = stage + (k - first) // TILE * _STAGED_BYTES
                for index, weight in enumerate(tile.weights):
                    (slot + index * VECTOR_BYTES).store(weight)
                peaks = tile.largest(magnitude)
                worst.value = worst.value.max(peaks.view(I32))
                scale = choose(tile, peaks)
                (slot + RUN * VECTOR_BYTES).store(scale.operand)
                (slot + (RUN + 1) * VECTOR_BYTES).store(scale.step)
                width = scale.stored.element.width // 8
                target = scales + (row.index * row.length + k) // block * width
                stored = scale.stored.shuffle(range(0, LANES, block // RUN))
                _store(target, stored, count, count // block * width, 1, spare)
            for k in code.range(first, last, TILE):
                row.prefetch(k * size, TILE * size)
                slot = stage + (k - first) // TILE * _STAGED_BYTES
                operand, step = ((slot + i * VECTOR_BYTES).load(F32, LANES) for i in (RUN, RUN + 1))
                fields = []
                for index in range(RUN):
                    weight = (slot + index * VECTOR_BYTES).load(F32, LANES)
                    field, error = encode(weight, operand, step)
                    meters[index % 2].add(error, weight)
                    fields.append(field)
                target = codes + (row.index * row.length + k) // (8 // bits)
                count = last - k
                _store(target, _pack(fields, bits), count, count // (8 // bits), 8, spare)
        for meter in meters:
            meter.add_to(totals)
    return is_non_finite(worst.value.largest(), np.dtype(np.float32))


def _load(source: Value, index: Value, dtype: Dtype, block: int) -> Tile:
    """Transpose squares of four words a side, two squares to a vector."""
    run_bytes, words = RUN * dtype.itemsize, []
    for offset in range(0, run_bytes, 16):
        lines = [(source + lane * run_bytes + offset).load(I32, 4) for lane in range(LANES)]
        vectors = [concatenate(lines[lane::4]) for lane in range(4)]
        for _ in range(2):
            vectors = [
                one.shuffle((lane + half for lane in (0, 8, 1, 9, 4, 12, 5, 13)), other)
                for one, other in zip(vectors[:2], vectors[2:], strict=True)
                for half in (0, 2)
            ]
        words += vectors
    if dtype == np.float32:
        weights = [word.view(F32) for word in words]
    else:
        weights = [weight for word in words for weight in _widen_pairs(word, dtype)]
    return Tile(index, weights, [word.view(bits_type(dtype)) for word in words], dtype, block)


def _widen_pairs(words: Value, dtype: Dtype) -> list[Value]:
    """The even and the odd 16-bit floats."""
    if dtype != np.float16:
        return [(words << 16).view(F32), (words & -(2**16)).view(F32)]
    return [widen(words.view(I16).shuffle(range(odd, 2 * LANES, 2)), dtype) for odd in (0, 1)]


def _pack(fields: list[Value], bits: int) -> Value:
    """Each run's codes as words, the first in the lowest bits, one run after another."""
    halves, per_half = [], 16 // bits
    for first in range(0, RUN, per_half):
        half = fields[first]
        for index in range(1, per_half):
            half |= fields[first + index] << index * bits
        halves.append(half)
    words = [low & 0xFFFF | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]
    order = (word * LANES + lane for lane in range(LANES) for word in range(len(words)))
    return concatenate(words).shuffle(order)


def _store(
    target: Value, content: Value, count: Value, size: Value, unit: int, spare: Value
) -> None:
    """Store a tile's share of an output: only `size` bytes, if `count` weights fill no tile."""
    spare.where(count < TILE, target).store(content)
    with target.code.when(count < TILE):
        _copy(target, spare, size, unit)


def _copy(target: Value, source: Value, size: Value, unit: int) -> None:
    for offset in target.code.range(0, size, unit):
        (target + offset).store((source + offset).load(I8, unit))
