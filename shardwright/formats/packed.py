"""What the dialects of Hugging Face folders share: the bytes of codes, and of their scales."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from shardwright import kernels
from shardwright.quantization import Cast, Encoding, Product, TensorSpec
from shardwright.quantization.encoding import LEAST_FLOAT16_SCALE, Floor, float16_floor
from shardwright.quantization.fp8 import ToFp8
from shardwright.quantization.gptq import GPTQ_CODES, Gptq
from shardwright.quantization.nearest import UnderGlobalScale, nearest
from shardwright.weights import DTYPES, Array, Expr, Fill, Reader
from shardwright.weights.quant import BITS, FP8_BLOCK, LARGEST, WHOLE, Grid, Quant
from shardwright.weights.scales import INPUT_SCALE, TENSOR_SCALE
from shardwright.weights.weight import Weight

FP8 = "float8_e4m3fn"
WORD_BITS = 32
SCALE_DTYPES = {"e4m3": FP8, "e8m0": "uint8", "float32": "float32"}


def values_per_word(grid: Grid) -> int:
    """Integers are packed into int32 words, and e2m1 codes into bytes."""
    return (WORD_BITS if grid.is_integer else 8) // BITS[grid.element]


@dataclass(frozen=True)
class Packed(Encoding):
    """Fills the codes and, unless the matrix has a single one, their scales."""

    grid: Grid
    dtype: str
    search: bool = False

    def floor(self, rows: Expr, read: Reader) -> Floor | None:
        if self.grid.is_integer:
            return float16_floor(self.dtype, LEAST_FLOAT16_SCALE * LARGEST[self.grid.element])
        return ToFp8(shares_scale=self.grid.block == (WHOLE, WHOLE)).floor(rows, read)

    def encode(self, rows: Expr, read: Reader, outs: Sequence[Array]) -> "kernels.Error":
        element, height = self.grid.element, rows.shape[0]
        byte = DTYPES[{"e4m3": FP8, "e2m1": "uint8"}.get(element, "int8")]
        out = None if element == "int4" else outs[0].view(byte).reshape(height, -1)
        if GPTQ_CODES.is_on(rows):
            values, scales, error = Gptq(Quant(self.grid)).round(rows, read, self.dtype)
        else:
            values, scales, error = nearest(rows, read, self.grid, self.dtype, out, self.search)
        if element == "int4":
            kernels.pack_words(values, outs[0].view(np.int32).reshape(height, -1))
        elif element == "int8":
            # Integers are stored plus 128.
            np.bitwise_xor(outs[0], 0x80, out=outs[0])
        for stored in outs[1:]:
            stored.view(scales.dtype)[:] = scales.ravel()
        return error


@dataclass(frozen=True)
class PackedBlocks(Packed):
    """Each `row_multiple` rows have one row of scales, and so do the rows that are left over."""

    row_multiple: ClassVar[int] = FP8_BLOCK.weights.block[0]


def codes_and_scales(
    weight: Weight,
    dtype: str,
    search: bool,
    names: tuple[str, str] = ("weight", "weight_scale"),
    scale_shape: tuple[int, ...] | None = None,
) -> Product:
    """`names` are the two tensors' suffixes. A matrix's only scale is left to `scalar`."""
    assert weight.quant
    grid, (outputs, inputs) = weight.quant.weights, weight.value.shape
    word = "int32" if grid.is_integer else FP8 if grid.element == "e4m3" else "uint8"
    codes, scales = (f"{weight.module}.{name}" for name in names)
    tensors = [TensorSpec(codes, word, (outputs, inputs // values_per_word(grid)))]
    if grid.block != (WHOLE, WHOLE):
        shape = scale_shape or grid.scale_shape(weight.value.shape)
        tensors.append(TensorSpec(scales, SCALE_DTYPES.get(grid.scale, dtype), shape))
    encoding = (PackedBlocks if grid.block[0] > 1 else Packed)(grid, dtype, search)
    return Product(tuple(tensors), weight.value, encoding, weight.module)


def scalar(weight: Weight, suffix: str, value: Expr, shape: tuple[int, ...]) -> Product:
    spec = TensorSpec(f"{weight.module}.{suffix}", "float32", shape)
    return Product((spec,), value, Cast("float32"))


def matrix_scale(weight: Weight) -> Expr:
    """NVFP4's global scale, or static FP8's only one."""
    value = weight.value
    return value.scale if isinstance(value, UnderGlobalScale) else TENSOR_SCALE.of(value)


def input_scale(weight: Weight) -> Expr:
    """Without a measured one, NVFP4 takes 1, under which its blocks reach up to 2688."""
    if not isinstance(value := weight.value, UnderGlobalScale):
        return INPUT_SCALE.of(value)
    return INPUT_SCALE.of(value.base) if INPUT_SCALE.is_on(value.base) else Fill((1, 1), 1)
