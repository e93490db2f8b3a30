"""Loading, widening and rounding the three floating-point formats."""

from typing import Any

import numpy as np

from shardwright.kernels.native.vectors import F16, F32, F64, I16, I32, Code, Value, Variable

Dtype = np.dtype[Any]

# Adding this leaves a float32's nearest integer, ties to even, in the low bits of the sum.
ROUNDER = 1.5 * 2**23


def load_bits(row: Value, index: Value, lanes: int, dtype: Dtype) -> Value:
    """Elements of a row, as integers of their own width."""
    return (row + index * dtype.itemsize).load(bits_type(dtype), lanes)


def bits_type(dtype: Dtype) -> Any:
    return I32 if dtype.itemsize == 4 else I16


def magnitude(bits: Value) -> Value:
    """Integers that sort as the floats' absolute values do, with infinity and NaN on top."""
    return bits & (1 << bits.element.width - 1) - 1


def is_non_finite(magnitudes: Value, dtype: Dtype) -> Value:
    return magnitudes >= int(np.array(np.inf, dtype).view(f"i{dtype.itemsize}"))


def widen(bits: Value, dtype: Dtype) -> Value:
    """The same values as float32."""
    if dtype == np.float32:
        return bits.view(F32)
    if dtype != np.float16:
        return (bits.to(I32) << 16).view(F32)
    if bits.code.converts_halves:
        return bits.view(F16).to(F32)
    wide = bits.to(I32)
    moved = (wide & 0x8000) << 16 | (wide & 0x7FFF) << 13
    return (moved | 0x7F800000).where((wide & 0x7FFF) >= 0x7C00, moved).view(F32) * 2.0**112


def narrow(values: Value, dtype: Dtype) -> Value:
    """The bits of the nearest value of a dtype, ties to even, for float32 within its range."""
    bits = values.view(I32)
    if dtype == np.float32:
        return bits
    if dtype != np.float16:
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(I16)
    if values.code.converts_halves:
        return values.to(F16).view(I16)
    return (round_small_float(values, 10, -14)[0] | bits >> 16 & 0x8000).to(I16)


def round_small_float(values: Value, mantissa_bits: int, min_exponent: int) -> tuple[Value, Value]:
    """Round magnitudes to a narrower format with subnormals. Gives its bits, and its values."""
    size = magnitude(values.view(I32))
    lowest, dropped = 127 + min_exponent << 23, 23 - mantissa_bits
    binade = (size & 0x7F800000).max(lowest)
    # A sum with this power of two keeps exactly the wanted bits, and the adder rounds the rest.
    anchor = binade + (dropped << 23)
    total = size.view(F32) + anchor.view(F32)
    return (binade - lowest >> dropped) + (total.view(I32) - anchor), total - anchor.view(F32)


def widen_small_float(bits: Value, mantissa_bits: int, min_exponent: int) -> Value:
    """The inverse of `round_small_float`. It avoids float32's subnormals, which are slow."""
    normal = ((bits << 23 - mantissa_bits) + (126 + min_exponent << 23)).view(F32)
    return normal.min(normal.multiply_add(2, -(2.0**min_exponent)))


def rounded_to(values: Value, dtype: Dtype) -> Value:
    """The result of arithmetic in a dtype, from the same arithmetic in float32."""
    return widen(narrow(values, dtype), dtype)


def power_of_two_above(sizes: Value) -> Value:
    """The biased exponent of the smallest power of two that is no smaller."""
    return (sizes.view(I32) + 0x7FFFFF >> 23).where(sizes > 2.0**-127, 0)


class Peak:
    """The largest of the non-negative integers seen."""

    def __init__(self, code: Code, element: Any, lanes: int) -> None:
        self._by_lanes = {n: Variable(code.constant(element, 0, n)) for n in (lanes, 1)}

    def add(self, integers: Value) -> None:
        peak = self._by_lanes[integers.lanes]
        peak.value = peak.value.max(integers)

    def result(self) -> Value:
        vector, scalar = (peak.value.largest() for peak in self._by_lanes.values())
        return vector.max(scalar)


class Meter:
    """Sums one row's squared error and squared norm in float32, for two float64 totals."""

    def __init__(self, code: Code, lanes: int) -> None:
        self._sums = {n: [Variable(code.constant(F32, 0, n)) for _ in "en"] for n in (lanes, 1)}

    def add(self, error: Value, weight: Value) -> None:
        for total, term in zip(self._sums[weight.lanes], (error, weight), strict=True):
            total.value = term.multiply_add(term, total.value)

    def add_to(self, totals: Value, gain: Value | None = None) -> None:
        """`gain` is what the terms were multiplied by to keep their squares in range."""
        for which, (vector, scalar) in enumerate(zip(*self._sums.values(), strict=True)):
            total = (vector.value.total() + scalar.value).to(F64)
            if gain is not None:
                total = total / (gain.to(F64) * gain.to(F64))
            slot = totals + 8 * which
            slot.store(slot.load(F64) + total)
