"""Quantises each column against its own largest magnitude, straight into a packed stream."""

import math
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from shardwright.kernels.layouts import Packing
from shardwright.kernels.native.compiler import Kernel
from shardwright.kernels.native.floats import (
    Dtype,
    Meter,
    Peak,
    bits_type,
    is_non_finite,
    load_bits,
    magnitude,
    narrow,
    widen,
)
from shardwright.kernels.native.packing import block_codes, place, rearrange
from shardwright.kernels.native.rows import Row, each_row
from shardwright.kernels.native.vectors import F32, I8, I32, Code, Value, Variable, concatenate

_WORDS = 8

# Two 16-bit floats have a quotient, in steps, that is a tie or at least 2**-19 of itself away from
# one. A reciprocal made this much too large outweighs float32's rounding, so it carries every
# tie away from zero and nothing else across one: the integers are those of a true division.
TIE_BREAKER = 1 + 2.0**-21


@Kernel
def quantize(
    code: Code,
    columns: Value,
    stream: Value,
    scales: Value,
    totals: Value,
    *,
    dtype: Dtype,
    packing: Packing,
    measured: bool,
) -> Value:
    """Non-zero if a weight is not finite."""
    half_range, block = 1 << packing.bits - 1, block_codes(packing)
    zero = 2.0**23 + half_range
    element = bits_type(dtype)
    worst = Variable(code.constant(element, 0))
    for row in each_row(code, columns, dtype.itemsize, whole=True):
        peak = Peak(code, element, 32)
        for k in code.range(0, row.length, 32):
            peak.add(magnitude(load_bits(row.address, k, 32, dtype)))
        worst.value = worst.value.max(peak.result())
        largest = widen(peak.result(), dtype)
        step = largest / half_range
        scale = narrow(step, dtype)
        (scales + row.index * dtype.itemsize).store(scale)

        gain = _gain(largest, dtype)
        reciprocal = code.constant(F32, half_range * TIE_BREAKER) / (largest * gain)
        reciprocal = reciprocal.where(largest > 0, 0)
        divisor = step.where(step > 0, math.inf)
        minus_scale = widen(scale, dtype) * gain * -1
        meters = [Meter(code, _WORDS), Meter(code, _WORDS)]
        for k in code.range(0, row.length, packing.tile):
            row.prefetch(k * dtype.itemsize, packing.tile * dtype.itemsize)
            target = place(stream, row.index, k, row.length, packing)
            for within in range(0, packing.tile, block):
                words, held = code.constant(I32, 0, _WORDS), []
                for slot, (weight, lanes) in enumerate(_pieces(row, k + within, block, dtype)):
                    gained = weight * gain
                    if dtype == np.float32:
                        rounded = _round_away(weight / divisor).max(-half_range).to(F32) + zero
                    else:
                        rounded = gained.multiply_add(reciprocal, zero)
                    rounded = rounded.min(zero + half_range - 1)
                    if measured:
                        error = (rounded - zero).multiply_add(minus_scale, gained)
                        meters[slot % 2].add(error, gained)
                    shift = slot * packing.bits
                    words |= (rounded.view(I32) & 255 if shift < 8 else rounded.view(I32)) << shift
                    held.append(lanes)
                order = [lane for word in zip(*held, strict=True) for lane in word]
                codes = rearrange(words.view(I8), order, packing.order(block))
                if not packing.offset:
                    codes ^= 0x80 if packing.bits == 8 else 0x88
                (target + within * packing.bits // 8).store(codes)
        if measured:
            for meter in meters:
                meter.add_to(totals, gain)
    return is_non_finite(worst.value, dtype)


def _gain(largest: Value, dtype: Dtype) -> Value:
    """A power of two that brings a column near 1, where no reciprocal or square overflows."""
    if dtype == np.float16:
        return largest.code.constant(F32, 1)
    exponent = (largest.view(I32) >> 23).min(253)
    return (largest.code.constant(I32, 254) - exponent << 23).view(F32)


def _round_away(values: Value) -> Value:
    """With the float32 just under 0.5, no sum rounds up to an integer that it should not reach."""
    return (values + (values.view(I32) & -(2**31) | 0x3EFFFFFF).view(F32)).to(I32)


def _pieces(row: Row, k: Value, count: int, dtype: Dtype) -> Iterator[tuple[Value, list[int]]]:
    """A block as float32 vectors, each with the k, within the block, of its lanes."""
    if dtype != ml_dtypes.bfloat16:
        for first in range(0, count, _WORDS):
            bits = load_bits(row.address, k + first, _WORDS, dtype)
            yield widen(bits, dtype), list(range(first, first + _WORDS))
        return
    # Two bfloat16 in a word widen with a shift and a mask, and in this order they are already
    # where the interleaved layouts want them.
    starts = [(first, first + count // 2) for first in range(0, count // 2, _WORDS)]
    words = [
        concatenate([load_bits(row.address, k + s, _WORDS, dtype) for s in pair]).view(I32)
        for pair in starts
    ]
    for odd in (0, 1):
        for pair, word in zip(starts, words, strict=True):
            widened = (word & -(2**16) if odd else word << 16).view(F32)
            yield widened, [s + lane for s in pair for lane in range(odd, _WORDS, 2)]
