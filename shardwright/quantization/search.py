"""NVFP4: global scales from the peaks, and for each block the scale of least squared error."""

from shardwright import kernels
from shardwright.quantization.encoding import kernel_input
from shardwright.quantization.nearest import Codes
from shardwright.quantization.peaks import Peaks
from shardwright.weights import Array, Expr, Reader
from shardwright.weights.attached import WHOLE, ScaleKind

GLOBAL_SCALE = ScaleKind("global_scale", (WHOLE, WHOLE))
INPUT_GLOBAL_SCALE = ScaleKind("input_global_scale", (WHOLE, WHOLE))
"""Both multiply the blocks' scales. An FP8 source's scales cannot stand in for them."""


class Search(Peaks):
    name = "search"

    @property
    def needed_scales(self) -> tuple[ScaleKind, ...]:
        return GLOBAL_SCALE, INPUT_GLOBAL_SCALE

    def round(self, rows: Expr, read: Reader, dtype: str, out: Array | None = None) -> Codes:
        weight, scale = kernel_input(rows, read), GLOBAL_SCALE.of(rows).evaluate(read).item()
        return Codes(*kernels.quantize_nvfp4(weight, scale, "modelopt", search=True, out=out))
