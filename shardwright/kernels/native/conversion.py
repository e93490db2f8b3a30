"""Converts rows from one floating-point format to another."""

from shardwright.kernels.native.compiler import Kernel
from shardwright.kernels.native.floats import (
    Dtype,
    Peak,
    bits_type,
    load_bits,
    magnitude,
    narrow,
    widen,
)
from shardwright.kernels.native.rows import each_row
from shardwright.kernels.native.vectors import Code, Value


@Kernel
def cast(
    code: Code, rows: Value, out: Value, *, source: Dtype, target: Dtype, uncached: bool
) -> Value:
    """Gives the bits of the source's largest magnitude.

    An `uncached` output is written past the cache. Its rows must be whole cache lines.
    """
    peak = Peak(code, bits_type(source), 32)
    for row in each_row(code, rows, source.itemsize):
        for k, lanes in code.spans(row.start, row.stop, 32):
            if uncached:
                row.prefetch(k * source.itemsize, lanes * source.itemsize)
            bits = load_bits(row.address, k, lanes, source)
            peak.add(magnitude(bits))
            converted = bits if source == target else narrow(widen(bits, source), target)
            (out + (row.index * row.length + k) * target.itemsize).store(converted, uncached)
    code.fence()
    return peak.result()


@Kernel
def peak(code: Code, rows: Value, *, dtype: Dtype) -> Value:
    """Gives the bits of the largest magnitude."""
    largest = Peak(code, bits_type(dtype), 32)
    for row in each_row(code, rows, dtype.itemsize):
        for k, lanes in code.spans(row.start, row.stop, 32):
            largest.add(magnitude(load_bits(row.address, k, lanes, dtype)))
    return largest.result()
