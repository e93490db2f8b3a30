"""int8 weights and activations, with the inputs' outliers moved into the weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from shardwright import kernels
from shardwright.blocks import MLP, Layer, Linear, Norm, Split, Stack
from shardwright.quantization.encoding import (
    LEAST_FLOAT16_SCALE,
    Cast,
    Copied,
    Encoding,
    Floor,
    Product,
    TensorSpec,
    float16_floor,
    kernel_input,
    tensor_name,
)
from shardwright.quantization.loaded import LARGEST_CODE, LoadedWeight, Rounding
from shardwright.quantization.scheme import Fitted, Scheme
from shardwright.quantization.statistics import LEAST_PEAK, Seen, Statistics
from shardwright.tensors import Array, Expr, Fill, Reader
from shardwright.tensors.notes import Note, matrices
from shardwright.tensors.scales import (
    ACCUMULATOR_SCALES,
    INTEGERS,
    OUTPUT_SCALE,
    ROW_SCALES,
    SMOOTHER,
    TO_INT,
)

LARGEST = LARGEST_CODE["int8"]
SMOOTHER_RANGE = 1e-4, 1e4
"""It is applied in the model's dtype, which may be float16."""
NORM_BEFORE = {"qkv": "input_layernorm", "fc": "post_layernorm", "gate": "post_layernorm"}


@dataclass(frozen=True)
class ToInt8(Encoding):
    """The scales are stored in float32, but a graph applies them in the model's `dtype`."""

    dtype: str

    def floor(self, rows: Expr, read: Reader) -> Floor | None:
        smoother = float(np.median(SMOOTHER.of(rows).evaluate(read)))
        return float16_floor(self.dtype, LEAST_FLOAT16_SCALE * LARGEST / smoother)

    def encode(self, rows: Expr, read: Reader, outs: Sequence[Array]) -> "kernels.Error":
        scales, smoother = (note.of(rows).evaluate(read).ravel() for note in (ROW_SCALES, SMOOTHER))
        out = outs[0].view(np.int8).reshape(rows.shape)
        return kernels.round_to_int8(kernel_input(rows, read), scales, smoother, out)[1]


@dataclass(frozen=True)
class SmoothQuant(Scheme):
    """Scales are those of the whole matrix, so every split stores the same integers."""

    name: Literal["smoothquant"] = "smoothquant"
    alpha: float = 0.5
    weight_scales: Literal["per-channel", "per-tensor"] = "per-channel"
    activation_scales: Literal["per-token", "static"] = "per-token"

    @property
    def shape_multiple(self) -> int:
        return 16

    @property
    def is_static(self) -> bool:
        return self.activation_scales == "static"

    @property
    def notes(self) -> tuple[Note, ...]:
        static = (TO_INT, ACCUMULATOR_SCALES, OUTPUT_SCALE) if self.is_static else ()
        return SMOOTHER, ROW_SCALES, *static

    def misfit(self, stack: Stack, split: Split) -> str | None:
        if any(layer.post_norm for layer in stack.layers):
            return "smoothquant needs a norm before each block, and this model's come after"
        return super().misfit(stack, split)

    def folds(self, layer: Layer) -> Iterator[tuple[Norm, tuple[Linear, ...]]]:
        """A router reads the norm's output too, so experts divide their own inputs."""
        yield layer.attention_norm, (layer.attention.qkv,)
        if isinstance(mlp := layer.mlp, MLP):
            yield layer.mlp_norm, (mlp.fc, mlp.gate) if mlp.gate else (mlp.fc,)

    def fit(
        self, layer: Layer, linears: Sequence[Linear], statistics: Statistics, read: Reader
    ) -> Fitted:
        fitted, paths = Fitted(), {linear.path for linear in linears}
        smoothers: dict[str, list[Array]] = {}
        for norm, readers in self.folds(layer):
            if readers[0].path in paths:
                smoother = self._smoother([statistics.of(reader)[0] for reader in readers])
                smoothers |= {reader.path: [smoother] for reader in readers}
                for suffix, values in (("weight", norm.weight), ("bias", norm.bias)):
                    if values:
                        exact = values.evaluate(read).astype(np.float32)
                        fitted[f"{norm.path}.{suffix}"] = exact / smoother
        for linear in linears:
            experts = statistics.of(linear)
            own = smoothers.get(linear.path) or [
                self._own_smoother(kernel_input(matrix, read), seen)
                for matrix, seen in zip(matrices(linear.weight), experts, strict=True)
            ]
            scales = [
                self._row_scales(kernel_input(matrix, read), smoother, layer, linear)
                for matrix, smoother in zip(matrices(linear.weight), own, strict=True)
            ]
            fitted.note(linear, SMOOTHER, own)
            fitted.note(linear, ROW_SCALES, scales)
            if self.is_static:
                _fit_static(fitted, linear, experts, own, scales)
        return fitted

    def products(self, name: str, linear: Linear, dtype: str) -> list[Product]:
        weight, (*experts, outputs, inputs) = linear.weight, linear.weight.shape

        def scale(suffix: str, value: Expr, *shape: int, dtype: str = "float32") -> Product:
            tensor = TensorSpec(tensor_name(name, suffix), dtype, (*experts, *shape))
            return Product((tensor,), value, Cast(dtype))

        codes = (TensorSpec(f"{name}.weight", "int8", weight.shape),)
        if INTEGERS.is_on(weight):
            products = [Product(codes, INTEGERS.of(weight), Copied())]
        else:
            products = [Product(codes, weight, ToInt8(dtype), linear.path)]
        scales = (ACCUMULATOR_SCALES if self.is_static else ROW_SCALES).of(weight)
        if self.weight_scales == "per-tensor" and _role(linear) != "qkv":
            scales, outputs = scales.slice(-2, 0, 1), 1
        products.append(scale("per_channel_scale", scales, 1, outputs))
        if self.is_static:
            products.append(scale("act_scale", OUTPUT_SCALE.of(weight), 1, 1))
        if not _is_folded(linear):
            products.append(scale("smoother", SMOOTHER.of(weight), 1, inputs))
            if self.is_static:
                products.append(scale(_to_int_suffix(linear), TO_INT.of(weight), 1))
        elif _role(linear) != "gate":
            to_int = TO_INT.of(weight) if self.is_static else Fill((1,), 1.0)
            products.append(scale(_to_int_suffix(linear), to_int, 1, dtype=dtype))
        return products

    def load(self, linear: Linear, tensor: Callable[[str], Array]) -> LoadedWeight:
        scales = np.broadcast_to(tensor("per_channel_scale")[0], linear.outputs)
        rounding = Rounding("int8")
        if self.is_static:
            to_int = float(tensor(_to_int_suffix(linear))[0])
            scales = scales * (tensor("act_scale").item() * to_int)
            rounding = Rounding("int8", 1 / to_int)
        multipliers = None if _is_folded(linear) else 1 / tensor("smoother")[0]
        return LoadedWeight(tensor("weight"), 8, scales, None, multipliers, rounding)

    def _smoother(self, readers: Sequence[Seen]) -> Array:
        inputs = readers[0].input_peaks
        weights = np.max([seen.weight_peaks for seen in readers], axis=0)
        is_known = (inputs > 0) & (weights > 0) & (readers[0].tokens > 0)
        inputs, weights = (np.where(is_known, peaks, 1) for peaks in (inputs, weights))
        return (inputs**self.alpha / weights ** (1 - self.alpha)).clip(*SMOOTHER_RANGE)

    def _own_smoother(self, weight: Array, seen: Seen) -> Array:
        """Under one scale for a whole matrix, outliers moved into it can do more harm than good."""
        smoother = self._smoother([seen])
        if self.weight_scales == "per-channel":
            return smoother
        return min(smoother, np.ones_like(smoother), key=lambda s: _output_noise(weight, seen, s))

    def _row_scales(self, weight: Array, smoother: Array, layer: Layer, linear: Linear) -> Array:
        peaks, attention = kernels.row_maxima(weight, smoother), layer.attention
        if self.weight_scales == "per-tensor":
            heads = [attention.heads, attention.heads + attention.kv_heads]
            cuts = [n * attention.head_size for n in heads] if _role(linear) == "qkv" else []
            peaks = np.concatenate([np.full_like(run, run.max()) for run in np.split(peaks, cuts)])
        return peaks / np.float32(LARGEST)


def _output_noise(weight: Array, seen: Seen, smoother: Array) -> float:
    """In proportion to the outputs' squared error, with one scale for each of the two sides."""
    input_step = (seen.input_peaks / smoother).max()
    weight_step = (seen.weight_peaks * smoother).max()
    column_squares = np.square(weight, dtype=np.float32).sum(axis=0, dtype=np.float64)
    from_inputs = float(input_step) ** 2 * (column_squares * smoother**2).sum()
    from_weights = float(weight_step) ** 2 * len(weight) * (seen.input_squares / smoother**2).sum()
    return float(from_inputs + from_weights)


def _fit_static(
    fitted: Fitted, linear: Linear, experts: list[Seen], smoothers: list[Array], scales: list[Array]
) -> None:
    """The kernel multiplies its int32 sums by the accumulator's scales and by the output's."""
    smoothed = (seen.input_peaks / s for seen, s in zip(experts, smoothers, strict=True))
    inputs = [(float(peaks.max()) or LEAST_PEAK) / LARGEST for peaks in smoothed]
    outputs = [(seen.output_peak.item() or LEAST_PEAK) / LARGEST for seen in experts]
    fitted.note(linear, TO_INT, [1 / scale for scale in inputs])
    fitted.note(linear, OUTPUT_SCALE, outputs)
    sums = [w * (x / y) for w, x, y in zip(scales, inputs, outputs, strict=True)]
    fitted.note(linear, ACCUMULATOR_SCALES, sums)


def _role(linear: Linear) -> str:
    return linear.path.rpartition(".")[2]


def _is_folded(linear: Linear) -> bool:
    return _role(linear) in NORM_BEFORE and len(linear.weight.shape) == 2


def _to_int_suffix(linear: Linear) -> str:
    if _is_folded(linear):
        return f"../../{NORM_BEFORE[_role(linear)]}.scale_to_int"
    return "scale_to_int" if len(linear.weight.shape) == 3 else "../quantization_scaling_factor"
