"""Rounding to the nearest code, under scales that come from the peaks."""

from typing import NamedTuple

import numpy as np

from shardwright import kernels
from shardwright.quantization.encoding import in_model_dtype
from shardwright.quantization.fp8 import round_fp8
from shardwright.tensors import Array, Expr, Reader
from shardwright.tensors.quant import LARGEST, WHOLE, Grid


class Codes(NamedTuple):
    """`values` has a byte for each weight, and `scales` an entry for each block."""

    values: Array
    scales: Array
    error: "kernels.Error"


def nearest(rows: Expr, read: Reader, grid: Grid, dtype: str, out: Array | None = None) -> Codes:
    """`out` takes the values. A scale for the whole matrix is measured first, and is on `rows`."""
    if grid.element == "e4m3":
        return Codes(*round_fp8(rows, read, grid.block == (WHOLE, WHOLE), out))
    weight, group_size = in_model_dtype(rows, read, dtype), grid.block[1] or rows.shape[1]
    if grid.element == "int4":
        return Codes(*kernels.quantize_groups(weight, group_size, out=out))
    groups = weight.reshape(-1, group_size)
    exact = kernels.row_maxima(groups) / np.float32(LARGEST["int8"])
    scales = exact.astype(weight.dtype)
    # A scale that was rounded down would clip its group's peak.
    scales.view(f"u{scales.itemsize}")[:] += scales.astype(np.float32) < exact
    out = out if out is None else out.reshape(groups.shape)
    values, error = kernels.round_to_int8(groups, scales, out=out)
    return Codes(values.reshape(weight.shape), scales, error)
