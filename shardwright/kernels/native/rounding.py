"""Rounds rows against scales that are given, or chosen per group, to one byte per element."""

import math

import ml_dtypes
import numpy as np

from shardwright.kernels.native.compiler import Kernel
from shardwright.kernels.native.floats import (
    ROUNDER,
    Dtype,
    Meter,
    Peak,
    is_non_finite,
    load_bits,
    magnitude,
    narrow,
    round_small_float,
    widen,
)
from shardwright.kernels.native.rows import Row, each_row
from shardwright.kernels.native.vectors import F32, I8, I32, Code, Value, Variable

_LANES = 16
_SIGN = -(2**31)
_FLOAT32 = np.dtype(np.float32)


@Kernel
def row_maxima(code: Code, rows: Value, multipliers: Value, out: Value, *, dtype: Dtype) -> Value:
    """Non-zero if a weight is not finite, as are the other kernels here."""
    worst = Peak(code, I32, _LANES)
    for row in each_row(code, rows, dtype.itemsize, whole=True):
        peak = Peak(code, I32, _LANES)
        for k, lanes in code.spans(0, row.length, _LANES):
            peak.add(magnitude(_load(row, k, lanes, multipliers, dtype).view(I32)))
        (out + row.index * 4).store(peak.result())
        worst.add(peak.result())
    return is_non_finite(worst.result(), _FLOAT32)


@Kernel
def round_rows(
    code: Code,
    rows: Value,
    multipliers: Value,
    scales: Value,
    out: Value,
    totals: Value,
    *,
    dtype: Dtype,
    fp8: bool,
) -> Value:
    worst = Peak(code, I32, _LANES)
    for row in each_row(code, rows, dtype.itemsize):
        scale = (scales + row.index * 4).load(F32)
        meter = Meter(code, _LANES)
        for k, lanes in code.spans(row.start, row.stop, _LANES):
            weight = _load(row, k, lanes, multipliers, dtype)
            worst.add(magnitude(weight.view(I32)))
            steps = weight / scale.where(scale > 0, math.inf)
            codes, rounded = _to_fp8(steps) if fp8 else _to_integers(steps, -127, 127)
            (out + row.index * row.length + k).store(codes)
            meter.add(rounded.multiply_add(scale * -1, weight), weight)
        meter.add_to(totals)
    return is_non_finite(worst.result(), _FLOAT32)


@Kernel
def quantize_groups(
    code: Code,
    rows: Value,
    multipliers: Value,
    limits: Value,
    scales: Value,
    out: Value,
    totals: Value,
    group_size: Value,
    *,
    dtype: Dtype,
) -> Value:
    """Also non-zero if a scale is too large for the dtype."""
    failed = Variable(code.constant(I32, 0) > 0)
    largest_scale = float(ml_dtypes.finfo(dtype).max)
    for row in each_row(code, rows, dtype.itemsize, whole=True):
        meter = Meter(code, _LANES)
        groups = row.length // group_size
        # Choosing a scale is a long chain of dependent steps. In a loop of their own, the chains
        # of neighbouring groups overlap.
        for index in code.range(0, groups):
            start, group = index * group_size, row.index * groups + index
            limit = (limits + group * 4).load(F32)
            # As signed integers, positive floats sort by size and negative ones below zero.
            above, below = Peak(code, I32, _LANES), Peak(code, I32, _LANES)
            for k, lanes in code.spans(start, start + group_size, _LANES):
                bits = _load(row, k, lanes, multipliers, dtype, prefetch=False).view(I32)
                above.add(bits)
                below.add(bits ^ _SIGN)
            highest, lowest = above.result(), below.result()
            step = (highest.view(F32).min(limit) / 7.5).max(lowest.view(F32).min(limit) / 8.5)
            failed.value |= is_non_finite(highest.max(lowest), _FLOAT32) | (step > largest_scale)
            (scales + group * dtype.itemsize).store(narrow(step, dtype))
        for index in code.range(0, groups):
            start, group = index * group_size, row.index * groups + index
            limit = (limits + group * 4).load(F32)
            scale = widen(load_bits(scales, group, 1, dtype), dtype)
            for k, lanes in code.spans(start, start + group_size, _LANES):
                weight = _load(row, k, lanes, multipliers, dtype)
                steps = weight.min(limit).max(limit * -1) / scale.where(scale > 0, math.inf)
                codes, rounded = _to_integers(steps, -8, 7)
                (out + row.index * row.length + k).store(codes)
                meter.add(rounded.multiply_add(scale * -1, weight), weight)
        meter.add_to(totals)
    return failed.value


def _load(
    row: Row, k: Value, lanes: int, multipliers: Value, dtype: Dtype, prefetch: bool = True
) -> Value:
    if prefetch:
        row.prefetch(k * dtype.itemsize, lanes * dtype.itemsize)
    weight = widen(load_bits(row.address, k, lanes, dtype), dtype)
    return weight * (multipliers + k * 4).load(F32, lanes)


def _to_integers(steps: Value, lowest: int, highest: int) -> tuple[Value, Value]:
    total = steps.max(lowest).min(highest) + ROUNDER
    return total.view(I32).to(I8), total - ROUNDER


def _to_fp8(steps: Value) -> tuple[Value, Value]:
    sign = steps.view(I32) & _SIGN
    bits, size = round_small_float(magnitude(steps.view(I32)).view(F32).min(448), 3, -6)
    return (bits | sign >> 24).to(I8), (size.view(I32) | sign).view(F32)
