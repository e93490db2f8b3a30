"""LayerNorm and RMSNorm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from shardwright.blocks.record import Record
from shardwright.weights import Expr

if TYPE_CHECKING:
    from shardwright.graph import Emitter, Value


@dataclass(frozen=True)
class Norm:
    """Normalises the last axis. Every rank holds all of it."""

    kind: Literal["layer", "rms"]
    epsilon: float
    weight: Expr
    bias: Expr | None = None
    path: str = ""

    def forward(self, emit: Emitter, x: Value) -> Value:
        operator = "LayerNormalization" if self.kind == "layer" else "RMSNormalization"
        gain = emit.stored(self, "weight", "float32")
        result = x.cast("float32").apply(operator, gain, axis=-1, epsilon=float(self.epsilon))
        if self.bias:
            result += emit.stored(self, "bias", "float32")
        return result.cast(x.dtype)


class NormRecord(Record):
    stores = Norm
    keys: ClassVar = {"path": None}

    kind: Literal["layer", "rms"]
    epsilon: float
    weight: Expr
    bias: Expr | None = None
