"""int4 weights with a scale for each group of inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np

from shardwright import kernels
from shardwright.blocks import Layer, Linear
from shardwright.kernels.layouts import Layout, Packing
from shardwright.quantization.awq_search import search_limits, search_multipliers
from shardwright.quantization.encoding import (
    LEAST_FLOAT16_SCALE,
    Cast,
    Encoding,
    Floor,
    Product,
    TensorSpec,
    float16_floor,
    in_model_dtype,
    kernel_input,
)
from shardwright.quantization.loaded import LoadedWeight
from shardwright.quantization.scheme import Fitted, Scheme
from shardwright.quantization.statistics import Statistics
from shardwright.tensors import Array, Expr, Reader
from shardwright.tensors.derived import transposed
from shardwright.tensors.notes import Note, matrices
from shardwright.tensors.scales import (
    INPUT_MULTIPLIERS,
    INTEGERS,
    group_limits,
    group_offsets,
    group_scales,
)

GroupSize = Literal[64, 128]


@dataclass(frozen=True)
class ToGroups(Encoding):
    """Two outputs to a byte, the even one in the low nibble, and the groups' scales."""

    group_size: int
    dtype: str
    is_searched: bool
    row_multiple: ClassVar[int] = 2

    def encode(self, rows: Expr, read: Reader, outs: Sequence[Array]) -> "kernels.Error":
        smoother = limits = None
        if self.is_searched:
            smoother = 1 / INPUT_MULTIPLIERS.of(rows).evaluate(read)[0]
            limits = group_limits(self.group_size).of(rows).evaluate(read)
        weight = in_model_dtype(rows, read, self.dtype)
        values, scales, error = kernels.quantize_groups(weight, self.group_size, smoother, limits)
        kernels.join_rows(values, outs[0].view(np.int8).reshape(-1, rows.shape[1]))
        outs[1].view(scales.dtype)[:] = scales.ravel()
        return error

    def floor(self, rows: Expr, read: Reader) -> Floor | None:
        return float16_floor(self.dtype, LEAST_FLOAT16_SCALE * 8)


@dataclass(frozen=True)
class GroupWise(Scheme):
    """TensorRT-LLM's AWQ form, which its loader lays out. `int4-rtn` only rounds to nearest."""

    name: Literal["int4-awq", "int4-rtn"]
    group_size: GroupSize

    @property
    def shape_multiple(self) -> int:
        return self.group_size

    @property
    def notes(self) -> tuple[Note, ...]:
        return (INPUT_MULTIPLIERS, group_limits(self.group_size)) if self.name == "int4-awq" else ()

    def fit(
        self, layer: Layer, linears: Sequence[Linear], statistics: Statistics, read: Reader
    ) -> Fitted:
        fitted = Fitted()
        for linear in linears:
            multipliers, limits = [], []
            for matrix, seen in zip(matrices(linear.weight), statistics.of(linear), strict=True):
                weight = kernel_input(matrix, read)
                multipliers.append(search_multipliers(weight, seen, self.group_size))
                limits.append(search_limits(weight, seen, self.group_size, multipliers[-1]))
            fitted.note(linear, INPUT_MULTIPLIERS, multipliers)
            fitted.note(linear, group_limits(self.group_size), limits)
        return fitted

    def products(self, name: str, linear: Linear, dtype: str) -> list[Product]:
        *experts, outputs, inputs = linear.weight.shape
        groups = inputs // self.group_size
        tensors = (
            TensorSpec(f"{name}.weight", "int8", (*experts, outputs // 2, inputs)),
            TensorSpec(f"{name}.weights_scaling_factor", dtype, (*experts, outputs, groups)),
        )
        encoding = ToGroups(self.group_size, dtype, bool(self.notes))
        products = [Product(tensors, linear.weight, encoding, linear.path)]
        if self.notes:
            tensor = TensorSpec(f"{name}.prequant_scaling_factor", dtype, (*experts, inputs))
            products.append(Product((tensor,), INPUT_MULTIPLIERS.of(linear.weight), Cast(dtype)))
        return products

    def load(self, linear: Linear, tensor: Callable[[str], Array]) -> LoadedWeight:
        codes = tensor("weight").view(np.uint8)
        even, odd = codes[:, 0::2], codes[:, 1::2]
        values = np.stack([even & 15 | odd << 4, even >> 4 | odd & 240], 1).view(np.int8)
        return LoadedWeight(
            values.reshape(linear.outputs, -1),
            4,
            tensor("weights_scaling_factor"),
            input_multipliers=tensor("prequant_scaling_factor") if self.notes else None,
        )


@dataclass(frozen=True)
class LaidOut(Encoding):
    """A source's 4-bit integers, in a layout of the mixed GEMM."""

    layout: Layout
    row_multiple: ClassVar[int] = 4

    def encode(self, rows: Expr, read: Reader, outs: Sequence[Array]) -> None:
        packed = outs[0].view(np.int8).reshape(rows.shape[1], -1)
        kernels.pack_integers(kernel_input(rows, read).T, "w4a16", self.layout, packed)


@dataclass(frozen=True)
class Gptq(Scheme):
    """TensorRT-LLM's GPTQ form, with offsets. It keeps the values of a GPTQ or AutoAWQ source."""

    name: Literal["int4-gptq"]
    group_size: GroupSize
    layout: Layout
    expert_layout: Layout
    sums_biases: ClassVar[bool] = True

    @property
    def shape_multiple(self) -> int:
        return self.group_size

    def packing(self, linear: Linear) -> Packing:
        return Packing("w4a16", self.expert_layout if linear.weight.shape[2:] else self.layout)

    def with_layouts(self, choose: Callable[[], tuple[Layout, Layout]]) -> Self:
        layout, expert_layout = choose()
        return replace(self, layout=layout, expert_layout=expert_layout)

    def products(self, name: str, linear: Linear, dtype: str) -> list[Product]:
        weight, (*experts, outputs, inputs) = linear.weight, linear.weight.shape
        # The loader takes the packed bytes under the model's 16-bit dtype.
        packed = TensorSpec(f"{name}.weight", dtype, (*experts, inputs, outputs // 4))
        products = [Product((packed,), INTEGERS.of(weight), LaidOut(self.packing(linear).layout))]
        for suffix, note in (("weights_scaling_factor", group_scales), ("zero", group_offsets)):
            value = transposed(note(self.group_size).of(weight))
            tensor = TensorSpec(f"{name}.{suffix}", dtype, value.shape)
            products.append(Product((tensor,), value, Cast(dtype)))
        return products

    def load(self, linear: Linear, tensor: Callable[[str], Array]) -> LoadedWeight:
        packed = tensor("weight").view(np.int8)
        values = kernels.unpack_rows(packed, "w4a16", self.packing(linear).layout)
        return LoadedWeight(values, 4, tensor("weights_scaling_factor").T, tensor("zero").T)
