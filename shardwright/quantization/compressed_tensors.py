"""The schemes of `--format hf`, by their names in a manifest."""

from dataclasses import dataclass
from typing import Literal

from shardwright.quantization.scheme import Unquantized
from shardwright.tensors.quant import FP8_DYNAMIC, FP8_STATIC, WHOLE, Quant, weight_only


@dataclass(frozen=True)
class CompressedTensors(Unquantized):
    name: Literal["fp8-static", "fp8-dynamic", "int8-channel", "int8-group", "int4-group"]  # type: ignore[assignment]
    group_size: int | None = None

    @property
    def quant(self) -> Quant:
        if self.name.startswith("fp8"):
            return FP8_STATIC if self.name == "fp8-static" else FP8_DYNAMIC
        return weight_only(
            "int4" if self.name == "int4-group" else "int8", self.group_size or WHOLE
        )
