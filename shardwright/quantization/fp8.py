"""e4m3 weights and activations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shardwright import kernels
from shardwright.blocks import MLP, Layer, Linear
from shardwright.quantization.encoding import (
    Cast,
    Encoding,
    Floor,
    Product,
    TensorSpec,
    float16_floor,
    kernel_input,
)
from shardwright.quantization.loaded import FP8, LARGEST_CODE, LoadedWeight, Rounding
from shardwright.quantization.scheme import Fitted, Scheme
from shardwright.quantization.statistics import LEAST_PEAK, Statistics
from shardwright.tensors import DTYPES, Array, Expr, Quantized, Reader
from shardwright.tensors.notes import Note, bare, matrices
from shardwright.tensors.scales import INPUT_SCALE, ROW_SCALES, TENSOR_SCALE

LARGEST = LARGEST_CODE[FP8]
LEAST_FLOAT16_FP8_SCALE = 2**-20
"""Below it, rounding a scale to float16 costs more than rounding the weights does."""
LEAST_PEAK_CODE = 2**-4
"""A matrix whose codes are all below it has mostly subnormal ones."""


@dataclass(frozen=True)
class ToFp8(Encoding):
    """With a second tensor to fill, each row has its own scale. A source's codes are kept.

    `dtype` is the one that a graph applies the scales in. With `shares_scale`, the rows may lie
    under the scale of a larger matrix that they are fused with.
    """

    dtype: str | None = None
    shares_scale: bool = False

    def floor(self, rows: Expr, read: Reader) -> Floor | None:
        narrow = float16_floor(self.dtype, LEAST_FLOAT16_FP8_SCALE * LARGEST)
        if not self.shares_scale:
            return narrow
        scale = float(TENSOR_SCALE.of(rows).evaluate(read).item())
        if narrow and scale < LEAST_FLOAT16_FP8_SCALE:
            return narrow
        return Floor(
            scale * LEAST_PEAK_CODE,
            "the one FP8 scale of the matrices that it is fused with; use --activation-scales "
            "per-token and --dtype bfloat16",
        )

    def encode(self, rows: Expr, read: Reader, outs: Sequence[Array]) -> "kernels.Error":
        out, source = outs[0].view(DTYPES[FP8]).reshape(rows.shape), bare(rows)
        note = ROW_SCALES if outs[1:] else TENSOR_SCALE
        scales: Array
        if note.is_on(rows):
            weight, scales = None, note.of(rows).evaluate(read).astype(np.float32).ravel()
        elif outs[1:]:
            weight = kernel_input(rows, read)
            scales = kernels.row_maxima(weight) / np.float32(LARGEST)
        else:
            raise TypeError("the scales have not been fitted")
        if not (np.isfinite(scales) & (scales >= 0)).all():
            raise kernels.NonFiniteError
        for tensor in outs[1:]:
            tensor.view(np.float32)[:] = scales
        if isinstance(source, Quantized) and _has_scales(source, scales, read):
            squares = kernels.copy_fp8(source.values.evaluate(read), out)
            return kernels.Error(0.0, float((squares * np.square(scales, dtype=float)).sum()))
        weight = kernel_input(rows, read) if weight is None else weight
        return kernels.round_to_fp8(weight, scales, out=out)[1]


def _has_scales(source: Quantized, scales: Array, read: Reader) -> bool:
    own = source.scales.evaluate(read).astype(np.float32)
    return source.values.dtype == FP8 and bool((own == scales[:, None]).all())


@dataclass(frozen=True)
class Fp8(Scheme):
    """`static` has one scale for a whole matrix and one for its input. `per-token` has one for
    each output and computes each token's as it runs, so it needs no calibration."""

    name: Literal["fp8"] = "fp8"
    activation_scales: Literal["static", "per-token"] = "static"

    @property
    def shape_multiple(self) -> int:
        return 16

    @property
    def notes(self) -> tuple[Note, ...]:
        return (TENSOR_SCALE, INPUT_SCALE) if self.activation_scales == "static" else ()

    def fit(
        self, layer: Layer, linears: Sequence[Linear], statistics: Statistics, read: Reader
    ) -> Fitted:
        """The gate shares its scale with `fc`, because TensorRT-LLM fuses the two under one."""
        fitted, mlp = Fitted(), layer.mlp
        peaks = {x.path: [seen.weight_peaks.max() for seen in statistics.of(x)] for x in linears}
        if isinstance(mlp, MLP) and mlp.gate and {mlp.fc.path, mlp.gate.path} <= peaks.keys():
            pair = mlp.fc.path, mlp.gate.path
            peaks |= dict.fromkeys(pair, max(peaks[path] for path in pair))
        for linear in linears:
            experts = statistics.of(linear)
            scales = [(peak or LEAST_PEAK) / LARGEST for peak in peaks[linear.path]]
            fitted.note(linear, TENSOR_SCALE, scales)
            scale = max(seen.input_peak for seen in experts) / LARGEST
            fitted.note(linear, INPUT_SCALE, [scale] * len(experts))
        return fitted

    def products(self, name: str, linear: Linear, dtype: str) -> list[Product]:
        weight = linear.weight
        codes = TensorSpec(f"{name}.weight", FP8, weight.shape)
        if not self.notes:
            scales = TensorSpec(f"{name}.per_channel_scale", "float32", weight.shape[:-1])
            return [Product((codes, scales), weight, ToFp8(dtype), linear.path)]
        of_weights = TensorSpec(
            f"{name}.weights_scaling_factor", "float32", (*weight.shape[:-2], 1)
        )
        of_inputs = TensorSpec(f"{name}.activation_scaling_factor", "float32", (1,))
        return [
            Product((codes,), weight, ToFp8(dtype, shares_scale=True), linear.path),
            Product((of_weights,), TENSOR_SCALE.of(weight), Cast("float32")),
            Product((of_inputs,), INPUT_SCALE.of(matrices(weight)[0]), Cast("float32")),
        ]

    def load(self, linear: Linear, tensor: Callable[[str], Array]) -> LoadedWeight:
        if self.notes:
            scales = np.full(linear.outputs, tensor("weights_scaling_factor").item(), np.float32)
            rounding = Rounding(FP8, tensor("activation_scaling_factor").item())
        else:
            scales, rounding = tensor("per_channel_scale"), Rounding(FP8)
        return LoadedWeight(tensor("weight"), 8, scales, input_rounding=rounding)
