"""Checks on the arrays that kernels take. Compiled code trusts what has passed them."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardwright.errors import InputError

Array = NDArray[Any]

FLOATS = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32))
INT8 = (np.dtype(np.int8),)
BYTES = (np.dtype(np.uint8), *INT8)
E4M3 = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)


def check_array(
    name: str, array: Array, dtypes: tuple[np.dtype[Any], ...], axes: tuple[int, ...]
) -> None:
    """Refuse anything but a NumPy array of one of these dtypes and numbers of axes."""
    if not isinstance(array, np.ndarray):
        raise InputError(f"{name} must be a NumPy array; found {type(array).__name__}")
    if array.dtype not in dtypes:
        raise InputError(
            f"{name} must be {' or '.join(dict.fromkeys(map(str, dtypes)))}; found {array.dtype}"
        )
    if array.ndim not in axes:
        raise InputError(
            f"{name} must have {' or '.join(map(str, axes))} axes; found shape {array.shape}"
        )


def output(out: Array | None, shape: tuple[int, ...], dtype: DTypeLike, source: Array) -> Array:
    """`out` seen as `shape`, or a new array. A buffer of bytes stands for any dtype."""
    dtype = np.dtype(dtype)
    if out is None:
        return np.empty(shape, dtype)
    check_array("out", out, (dtype, *BYTES), (1, 2, 3))
    if out.nbytes != math.prod(shape) * dtype.itemsize:
        raise InputError(f"out must hold {dtype} {shape}; found {out.dtype} {out.shape}")
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise InputError("out must be contiguous and writable")
    if np.may_share_memory(out, source):
        raise InputError("out must not overlap the input")
    return (
        out if (out.shape, out.dtype) == (shape, dtype) else out.ravel().view(dtype).reshape(shape)
    )


def block_outputs(
    source: Array, *wanted: tuple[Array | None, tuple[int, ...], DTypeLike]
) -> tuple[Array, Array]:
    """`output` for codes and for their scales."""
    codes, scales = (output(out, shape, dtype, source) for out, shape, dtype in wanted)
    if np.may_share_memory(codes, scales):
        raise InputError("out and scales_out must not overlap")
    return codes, scales


def check_choice(name: str, value: object, known: tuple[object, ...]) -> None:
    if value not in known:
        raise InputError(f"unknown {name} {value!r}; use {' or '.join(map(str, known))}")


def check_blocks(weight: Array, size: int) -> tuple[int, int]:
    """The shape of the scales of a matrix whose rows are whole blocks."""
    check_array("weight", weight, FLOATS, (2,))
    outputs, inputs = weight.shape
    if inputs % size:
        raise InputError(f"K must be a multiple of the group size, {size}; found {inputs}")
    return outputs, inputs // size


def float_output(
    out: Array | None, shape: tuple[int, ...], dtype: DTypeLike, source: Array
) -> Array:
    """`output`, for a dtype that the caller chose."""
    check_choice("dtype", np.dtype(dtype), FLOATS)
    return output(out, shape, dtype, source)


def matrices(array: Array) -> list[Array]:
    """Each expert's matrix, or the one matrix of a dense weight. None if they are empty."""
    if not array.size:
        return []
    return list(array) if array.ndim == 3 else [array]
