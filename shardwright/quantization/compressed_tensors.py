"""The schemes of `--format hf`, by their names in a manifest."""

from dataclasses import dataclass
from typing import Literal

from shardwright.quantization.scheme import Unquantized
from shardwright.tensors.quant import FormatName, Quant, quant_named


@dataclass(frozen=True)
class CompressedTensors(Unquantized):
    """`mixed` has a format for each of its `roles`, and `kept` has those of its source."""

    name: Literal[FormatName, "mixed", "kept"]  # type: ignore[assignment]
    group_size: int | None = None
    roles: tuple[tuple[str, FormatName], ...] = ()
    method: Literal["nearest", "search"] | None = None
    dialect: str | None = None
    """Null stands for compressed-tensors."""

    @property
    def quant(self) -> Quant:
        return quant_named(self.name, self.group_size)

    def quant_of(self, role: str) -> Quant:
        return quant_named(dict(self.roles).get(role, self.name), self.group_size)
