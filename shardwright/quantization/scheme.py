"""The user's choice of quantisation, and the number format and method that it stands for."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from pydantic import PositiveInt

from shardwright.blocks import Layer, Linear, Norm
from shardwright.errors import InputError
from shardwright.kernels.layouts import Layout
from shardwright.quantization.awq import Awq
from shardwright.quantization.gptq import Gptq
from shardwright.quantization.kept import Kept
from shardwright.quantization.method import Fitted, Method
from shardwright.quantization.peaks import Peaks
from shardwright.quantization.search import Search
from shardwright.quantization.smoothquant import SmoothQuant
from shardwright.quantization.statistics import Statistics
from shardwright.weights import Reader
from shardwright.weights.attached import ScaleKind
from shardwright.weights.quant import (
    FP8_BLOCK,
    FP8_DYNAMIC,
    FP8_STATIC,
    MXFP4,
    NVFP4,
    NVFP4_STATIC,
    WHOLE,
    Grid,
    Quant,
    weight_only,
)


class Preset(NamedTuple):
    quant: Quant
    method: type[Method] = Method


PRESETS = {
    "int8": Preset(weight_only("int8")),
    "int4": Preset(weight_only("int4")),
    "int4-rtn": Preset(weight_only("int4", 128)),
    "int4-awq": Preset(weight_only("int4", 128), Awq),
    "int4-gptq": Preset(Quant(Grid("int4", (1, 128), "dtype", has_zero_points=True)), Kept),
    "smoothquant": Preset(Quant(Grid("int8", (1, WHOLE)), Grid("int8", (1, WHOLE))), SmoothQuant),
    "fp8": Preset(FP8_STATIC, Peaks),
    # Hugging Face folders record these names.
    "fp8-static": Preset(FP8_STATIC, Peaks),
    "fp8-dynamic": Preset(FP8_DYNAMIC),
    "fp8-block": Preset(FP8_BLOCK),
    "nvfp4": Preset(NVFP4),
    "nvfp4-static": Preset(NVFP4_STATIC, Search),
    "mxfp4": Preset(MXFP4),
    "int8-channel": Preset(weight_only("int8")),
    "int8-group": Preset(weight_only("int8", 128)),
    "int4-group": Preset(weight_only("int4", 128)),
}
VARIANTS: dict[tuple[str, str | None], str] = {
    ("fp8", "per-token"): "fp8-dynamic",
    ("nvfp4", "static"): "nvfp4-static",
}
"""The presets that `--activation-scales` turns into others."""
WITHOUT_ONE_FORMAT = ("none", "mixed", "kept")
"""A folder is `mixed` if its roles' formats differ, and `kept` if it has those of its source."""


@dataclass(frozen=True)
class Scheme:
    """The name of a preset, and the options that vary it. Those that do not apply are null."""

    name: str = "none"
    group_size: PositiveInt | None = None
    layout: Layout | None = None
    expert_layout: Layout | None = None
    alpha: float | None = None
    weight_scales: Literal["per-channel", "per-tensor"] | None = None
    activation_scales: Literal["per-token", "static"] | None = None
    roles: tuple[tuple[str, str], ...] = ()
    """In a `mixed` folder: each role and its preset."""
    method: Literal["nearest", "search", "gptq"] | None = None
    """How a folder's FP4 blocks got their scales, or its integers their codes."""
    dialect: str | None = None
    """A folder's dialect, if it is not compressed-tensors."""

    @property
    def quantizer(self) -> Method | None:
        """The preset's method with its format, or None if the scheme has no single format."""
        if self.name in WITHOUT_ONE_FORMAT:
            return None
        if self.name not in PRESETS:
            raise InputError(f"the scheme {self.name!r:.60} is unknown; upgrade Shardwright")
        quant, method = PRESETS[VARIANTS.get((self.name, self.activation_scales), self.name)]
        weights, inputs = quant.weights, quant.inputs
        if self.group_size and weights.is_integer and weights.block[1]:
            weights = replace(weights, block=(1, self.group_size))
        if self.weight_scales == "per-tensor":
            weights = replace(weights, block=(WHOLE, WHOLE))
        if inputs and self.activation_scales == "static":
            inputs = replace(inputs, block=(WHOLE, WHOLE))
        method = Gptq if self.method == "gptq" else method
        settings = {} if self.alpha is None else {"alpha": self.alpha}
        return method(Quant(weights, inputs), **settings)

    @property
    def quant(self) -> Quant | None:
        return method.quant if (method := self.quantizer) else None

    def quant_of(self, role: str) -> Quant:
        quant = replace(self, name=dict(self.roles).get(role, self.name)).quant
        assert quant
        return quant

    @property
    def needed_scales(self) -> tuple[ScaleKind, ...]:
        return method.needed_scales if (method := self.quantizer) else ()

    def folds(self, layer: Layer) -> Iterator[tuple[Norm, tuple[Linear, ...]]]:
        yield from method.folds(layer) if (method := self.quantizer) else ()

    def fit(
        self, layer: Layer, linears: Sequence[Linear], statistics: Statistics, read: Reader
    ) -> Fitted:
        return (
            method.fit(layer, linears, statistics, read) if (method := self.quantizer) else Fitted()
        )

    def rounds_to(self, *elements: str) -> bool:
        """Whether the weights' codes are of one of those types."""
        return (quant := self.quant) is not None and quant.weights.element in elements

    def with_layouts(self, choose: Callable[[], tuple[Layout, Layout]]) -> Self:
        """The scheme for another GPU. `choose` gives its layouts for dense layers and experts."""
        if self.layout is None:
            return self
        layout, expert_layout = choose()
        return replace(self, layout=layout, expert_layout=expert_layout)
