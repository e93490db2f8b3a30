"""Lazy tensors: what to read and compute, as printable data."""

from shardwright.weights.dtypes import DTYPES, FLOAT_DTYPES, Array, FloatDType
from shardwright.weights.expressions import (
    Concat,
    Expr,
    Fill,
    LowRankSum,
    Quantized,
    Reader,
    Scaled,
    Stacked,
    Unbound,
    concat,
    pad,
)
from shardwright.weights.view import StoredTensor, View

__all__ = [
    "DTYPES",
    "FLOAT_DTYPES",
    "Array",
    "Concat",
    "Expr",
    "Fill",
    "FloatDType",
    "LowRankSum",
    "Quantized",
    "Reader",
    "Scaled",
    "Stacked",
    "StoredTensor",
    "Unbound",
    "View",
    "concat",
    "pad",
]
