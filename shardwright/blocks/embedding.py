"""From token ids to the first hidden states."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from shardwright.blocks.linear import Matrix
from shardwright.blocks.norm import Norm, NormRecord
from shardwright.blocks.record import Record
from shardwright.blocks.split import Rank, Split, round_up
from shardwright.weights import Expr, pad

if TYPE_CHECKING:
    from shardwright.graph import Emitter, Positions, Value


@dataclass(frozen=True)
class Table:
    """Rows looked up by id. On a rank, `axis` is the one it was split on."""

    weight: Expr
    axis: Literal[0, 1] | None = None
    first_row: int = 0
    path: str = ""

    def shard(self, rank: Rank) -> Table:
        axis, tp = rank.split.embedding_axis, rank.split.tp
        if axis is None or tp == 1:
            return self
        length = round_up(self.weight.shape[axis], tp)
        span = rank.tp_share(length)
        weight = pad(self.weight, axis, length).take(axis, [span])
        return replace(self, weight=weight, axis=axis, first_row=0 if axis else span.start)

    def look_up(self, emit: Emitter, ids: Value) -> Value:
        stored, (rows, columns) = emit.stored(self, "weight"), self.weight.shape
        if self.axis == 0:
            local = ids - self.first_row
            held = ((local >= 0) & (local < rows)).unsqueeze(1)
            return emit.all_reduce(stored.apply("Gather", local.clip(0, rows - 1)).where(held, 0))
        found = stored.apply("Gather", ids)
        return emit.all_gather(found, columns) if self.axis == 1 else found


@dataclass(frozen=True)
class Embedding:
    """`norm(tokens[id] * scale + positions[position])`."""

    tokens: Table
    positions: Table | None = None
    scale: float = 1.0
    norm: Norm | None = None

    def misfit(self, split: Split) -> str | None:
        width = self.tokens.weight.shape[1]
        if split.embedding_axis == 1 and width % split.tp:
            return f"embeddings {width} wide do not split {split.tp} ways"
        return None

    def shard(self, rank: Rank) -> Embedding:
        positions = self.positions and self.positions.shard(rank)
        return replace(self, tokens=self.tokens.shard(rank), positions=positions)

    def forward(self, emit: Emitter, ids: Value, at: Positions) -> Value:
        """`[batch, tokens]` to `[batch * tokens, hidden]`."""
        ids = ids.reshape(-1)
        if emit.has_prompt_table:
            vocab_size, hidden = emit.weights.shard.vocab_size, emit.weights.shard.hidden_size
            table = emit.graph.input("prompt_table", emit.dtype, ("prompt_rows", hidden))
            virtual = table.apply("Gather", (ids - vocab_size).apply("Max", 0))
            real = self.tokens.look_up(emit, ids.apply("Min", vocab_size - 1))
            x = real.where((ids < vocab_size).unsqueeze(1), virtual)
        else:
            x = self.tokens.look_up(emit, ids)
        x *= float(self.scale)
        if self.positions:
            x += self.positions.look_up(emit, at.of_tokens.reshape(-1))
        return emit.normalise(x, self.norm)


class TableRecord(Record):
    stores = Table
    keys: ClassVar = dict.fromkeys(("axis", "first_row", "path"))

    weight: Matrix


class EmbeddingRecord(Record):
    stores = Embedding

    tokens: TableRecord
    positions: TableRecord | None = None
    scale: float = 1.0
    norm: NormRecord | None = None
