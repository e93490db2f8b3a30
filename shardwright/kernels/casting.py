"""Casts between float32, float16 and bfloat16, and the peak that decides whether one fits."""

import math
from typing import Any

import numpy as np

from shardwright.kernels.arrays import FLOATS, Array, check_array, output
from shardwright.kernels.outcomes import NonFiniteError

_UNCACHED_BYTES = 4 << 20


def cast(source: Array, out: Array) -> Array:
    """Fill `out` with a vector or matrix of either orientation, rounding to nearest even."""
    from shardwright.kernels.native import conversion
    from shardwright.kernels.native.rows import LINE_BYTES, Rows

    check_array("source", source, FLOATS, (1, 2))
    check_array("out", out, FLOATS, (1, 2, 3))
    out = output(out, source.shape, out.dtype, source)
    rows = Rows(source.reshape(1, -1) if source.flags.c_contiguous else np.atleast_2d(source))
    # A transposed matrix is written in short runs, which the processor cannot fetch ahead.
    uncached = (
        out.nbytes >= _UNCACHED_BYTES
        and source.strides[-1] != source.itemsize
        and out.ctypes.data % LINE_BYTES == source.shape[-1] % 32 == 0
    )
    bits = conversion.cast(
        rows.address, out.ctypes.data, source=source.dtype, target=out.dtype, uncached=uncached
    )
    _check_fits(_finite(bits, source.dtype), out.dtype, wider=source.dtype)
    return out


def peak(weight: Array) -> float:
    """The largest magnitude of a vector or matrix, or 0 if it is empty."""
    from shardwright.kernels.native import conversion
    from shardwright.kernels.native.rows import Rows

    check_array("weight", weight, FLOATS, (1, 2))
    matrix = np.atleast_2d(weight)
    matrix = matrix if matrix.strides[1] == matrix.itemsize else matrix.T
    rows = Rows(matrix.reshape(1, -1) if matrix.flags.c_contiguous else matrix)
    return _finite(conversion.peak(rows.address, dtype=weight.dtype), weight.dtype)


def check_products(peak_bits: int, dtype: np.dtype[Any]) -> None:
    """Refuse float32 products whose peak is not finite, or would not be in `dtype`."""
    wide = np.dtype(np.float32)
    _check_fits(_finite(peak_bits, wide), dtype, wider=wide)


def _check_fits(largest: float, dtype: np.dtype[Any], wider: np.dtype[Any]) -> None:
    with np.errstate(over="ignore"):
        if not np.isfinite(np.float32(largest).astype(dtype)):
            raise NonFiniteError(
                f"a weight of magnitude {largest:g} overflows {dtype}; use --dtype {wider}"
            )


def _finite(bits: int, dtype: np.dtype[Any]) -> float:
    with np.errstate(invalid="ignore"):
        value = float(np.array(bits, f"u{dtype.itemsize}").view(dtype).astype(np.float32))
    if not math.isfinite(value):
        raise NonFiniteError
    return value
