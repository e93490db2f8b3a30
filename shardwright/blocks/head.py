"""From the last hidden states to logits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from shardwright.blocks.linear import Linear, LinearRecord, assign
from shardwright.blocks.record import Record
from shardwright.blocks.split import Rank, round_up

if TYPE_CHECKING:
    from shardwright.graph import Emitter, Value


@dataclass(frozen=True)
class Head:
    """`projection(x) * scale`. A rank holds a run of the vocabulary, padded with zero rows."""

    projection: Linear
    scale: float = 1.0
    banned_tokens: tuple[int, ...] = ()
    """Ids whose logit is the lowest float32."""

    def __post_init__(self) -> None:
        assign(self, "projection", role="head")

    def shard(self, rank: Rank) -> Head:
        rows = round_up(self.projection.outputs, rank.split.tp)
        own = self.projection.pad_outputs(rows).take_outputs(rank.tp_share(rows))
        return replace(self, projection=own)

    def forward(self, emit: Emitter, x: Value, vocab_size: int) -> Value:
        """`[rows, hidden]` to float32 `[rows, vocab_size]`, whole on every rank."""
        padded = emit.all_gather(emit.project(x, self.projection), self.projection.outputs)
        logits = padded.slice(1, 0, vocab_size).cast("float32") * float(self.scale)
        if self.banned_tokens:
            allowed = ~np.isin(np.arange(vocab_size), self.banned_tokens)
            lowest = float(np.finfo(np.float32).min)
            logits = logits.where(emit.graph.value(allowed[None], "bool"), lowest)
        return logits


class HeadRecord(Record):
    stores = Head

    projection: LinearRecord
    scale: float = 1.0
    banned_tokens: tuple[int, ...] = ()
