"""The names, packing and settings of the compressed-tensors library, in both directions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardwright import kernels
from shardwright.errors import JobError
from shardwright.quantization import Cast, Copied, Encoding, Product, TensorSpec
from shardwright.quantization.encoding import LEAST_FLOAT16_SCALE, Floor, float16_floor
from shardwright.quantization.fp8 import ToFp8
from shardwright.quantization.nearest import nearest
from shardwright.sources.reading import shown
from shardwright.tensors import DTYPES, Array, Expr, Fill, Quantized, Reader, StoredTensor, concat
from shardwright.tensors.derived import NIBBLES, Elementwise, Nibbles
from shardwright.tensors.notes import noted
from shardwright.tensors.quant import BITS, LARGEST, WHOLE, Grid, Quant
from shardwright.tensors.scales import INPUT_SCALE, TENSOR_SCALE
from shardwright.tensors.view import View
from shardwright.tensors.weight import Weight

FP8 = "float8_e4m3fn"
WORD_BITS = 32


def values_per_word(grid: Grid) -> int:
    """Integers are packed into int32 words."""
    return 1 if grid.element == "e4m3" else WORD_BITS // BITS[grid.element]


@dataclass(frozen=True)
class Packed(Encoding):
    """Fills the codes and, unless the matrix has a single one, their scales."""

    grid: Grid
    dtype: str

    def floor(self, rows: Expr, read: Reader) -> Floor | None:
        if self.grid.element == "e4m3":
            return ToFp8(shares_scale=self.grid.block == (WHOLE, WHOLE)).floor(rows, read)
        return float16_floor(self.dtype, LEAST_FLOAT16_SCALE * LARGEST[self.grid.element])

    def encode(self, rows: Expr, read: Reader, outs: Sequence[Array]) -> "kernels.Error":
        element = self.grid.element
        byte = DTYPES[FP8 if element == "e4m3" else "int8"]
        out = None if element == "int4" else outs[0].view(byte).reshape(rows.shape)
        values, scales, error = nearest(rows, read, self.grid, self.dtype, out)
        if element == "int4":
            kernels.pack_words(values, outs[0].view(np.int32).reshape(len(values), -1))
        elif element == "int8":
            # Integers are stored plus 128.
            np.bitwise_xor(outs[0], 0x80, out=outs[0])
        for stored in outs[1:]:
            stored.view(scales.dtype)[:] = scales.ravel()
        return error


def products(weight: Weight, quant: Quant, dtype: str) -> list[Product]:
    def spec(suffix: str, dtype: str, *shape: int) -> TensorSpec:
        return TensorSpec(f"{weight.module}.{suffix}", dtype, shape)

    value, grid = weight.value, quant.weights
    outputs, inputs = value.shape
    scale_dtype = dtype if grid.scale == "dtype" else grid.scale
    scales = spec("weight_scale", scale_dtype, *grid.scale_shape(value.shape))
    if grid.element != "e4m3":
        words = spec("weight_packed", "int32", outputs, inputs // values_per_word(grid))
        sizes = concat([Fill((1,), size, "int64") for size in value.shape])
        return [
            Product((words, scales), value, Packed(grid, dtype), weight.module),
            Product((spec("weight_shape", "int64", 2),), sizes, Copied()),
        ]
    codes = spec("weight", FP8, outputs, inputs)
    if not quant.is_static:
        return [Product((codes, scales), value, Packed(grid, dtype), weight.module)]
    return [Product((codes,), value, Packed(grid, dtype), weight.module)] + [
        Product((spec(suffix, "float32", 1),), scale.of(value), Cast("float32"))
        for suffix, scale in (("weight_scale", TENSOR_SCALE), ("input_scale", INPUT_SCALE))
    ]


def settings(quant: Quant, ignore: list[str]) -> dict[str, Any]:
    """`quantization_config`. `ignore` names the linear layers that stay in floating point."""
    layout = "float-quantized" if quant.weights.element == "e4m3" else "pack-quantized"
    group = {
        "targets": ["Linear"],
        "weights": _arguments(quant.weights, "channel", is_dynamic=False),
        "input_activations": quant.inputs
        and _arguments(quant.inputs, "token", not quant.is_static),
        "output_activations": None,
        "format": layout,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
        "kv_cache_scheme": None,
    }


def _arguments(grid: Grid, by_row: str, is_dynamic: bool) -> dict[str, Any]:
    rows, columns = grid.block
    return {
        "num_bits": BITS[grid.element],
        "type": "float" if grid.element == "e4m3" else "int",
        "symmetric": True,
        "strategy": "group" if columns else by_row if rows else "tensor",
        "group_size": columns or None,
        "dynamic": is_dynamic,
    }


def read(tensors: Mapping[str, StoredTensor], config: Mapping[str, Any]) -> dict[str, Weight]:
    """A folder that `products` and `settings` made, with each matrix under its `.weight` name."""
    left, found = dict(tensors), {}
    if stated := config.get("quantization_config"):
        group = stated["config_groups"]["group_0"]
        inputs = group["input_activations"]
        quant = Quant(_grid(group["weights"]), inputs and _grid(inputs))
        for name in (name for name in tensors if name.endswith(".weight_scale")):
            module = name.removesuffix(".weight_scale")
            weight = Weight(f"{module}.weight", _matrix(module, left, quant), quant=quant)
            found[weight.name] = weight
    return found | {name: Weight(name, tensor.view()) for name, tensor in left.items()}


def _grid(arguments: Mapping[str, Any]) -> Grid:
    block = int(arguments["strategy"] != "tensor"), arguments["group_size"] or WHOLE
    if arguments["type"] == "float":
        return Grid("e4m3", block)
    return Grid("int4" if arguments["num_bits"] == 4 else "int8", block, "dtype")


def _matrix(module: str, left: dict[str, StoredTensor], quant: Quant) -> Expr:
    """Takes the module's tensors out of `left`."""

    def take(suffix: str) -> StoredTensor:
        if tensor := left.pop(f"{module}.{suffix}", None):
            return tensor
        raise JobError(f"the checkpoint lacks the tensor {shown(f'{module}.{suffix}')}")

    scales, grid = take("weight_scale"), quant.weights
    if grid.element == "e4m3":
        codes = take("weight").view()
        if not quant.is_static:
            return Quantized(codes, scales.view())
        matrix = Quantized(codes, View(scales, 0, (codes.shape[0], 1), (0, 0)))
        return noted(matrix, {INPUT_SCALE: View(take("input_scale"), 0, (1, 1), (0, 0))})
    take("weight_shape")
    words = take("weight_packed")
    shape = words.shape[0], words.shape[1] * values_per_word(grid)
    if grid.element == "int4":
        return Quantized(Nibbles(words.view(), 1, tuple(range(NIBBLES)), shape[1]), scales.view())
    shifted = replace(words, dtype="uint8", shape=shape, strides=(shape[1], 1)).view()
    return Quantized(Elementwise("add", shifted, Fill(shape, -128)), scales.view())
