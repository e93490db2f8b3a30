"""An encoder or a decoder: an embedding, layers that may differ, and a head."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeVar

from pydantic import Field, PositiveInt

from shardwright.blocks.attention import Attention
from shardwright.blocks.block import Block
from shardwright.blocks.embedding import Embedding, EmbeddingRecord
from shardwright.blocks.experts import FeedForward
from shardwright.blocks.head import Head, HeadRecord
from shardwright.blocks.layer import Layer, LayerRecord
from shardwright.blocks.norm import Norm, NormRecord
from shardwright.blocks.record import Record
from shardwright.blocks.split import Rank, Split

Kind = TypeVar("Kind", bound=Block)


@dataclass(frozen=True, kw_only=True)
class Stack:
    """An encoder or a decoder, or one rank's share of it.

    Only the first stage has the embedding, and only the last the final norm and the head. The
    sizes are always the whole model's.
    """

    role: Literal["encoder", "decoder"] = "decoder"
    vocab_size: int
    hidden_size: int
    max_positions: int
    embedding: Embedding | None
    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    head: Head | None = None
    first_layer: int = 0

    @property
    def blocks(self) -> list[Block]:
        """Those of every branch of every layer."""
        return [branch.block for layer in self.layers for branch in layer.branches]

    def blocks_of(self, kind: type[Kind]) -> list[Kind]:
        return [block for block in self.blocks if isinstance(block, kind)]

    @property
    def self_attentions(self) -> list[Attention]:
        return [block for block in self.blocks_of(Attention) if block.kind != "cross"]

    @property
    def feed_forwards(self) -> list[FeedForward]:
        return [block for block in self.blocks if isinstance(block, FeedForward)]

    @property
    def has_cross_attention(self) -> bool:
        return any(layer.cross_attention for layer in self.layers)

    def with_blocks(self, change: Callable[[Block], Block]) -> Stack:
        return replace(self, layers=tuple(layer.with_blocks(change) for layer in self.layers))

    def misfit(self, split: Split) -> str | None:
        """Returns why the stack cannot be split that way, or None."""
        if split.pp > len(self.layers):
            return f"{len(self.layers)} layers do not fill {split.pp} stages"
        parts: list[Embedding | Block | None] = [self.embedding, *self.blocks]
        return next(filter(None, (part.misfit(split) for part in parts if part)), None)

    def padded(self, split: Split, multiple: int) -> Stack:
        return self.with_blocks(lambda block: block.padded(split, multiple))

    def shard(self, rank: Rank) -> Stack:
        """The rank's share of a stack that has been padded for its split."""
        own = rank.layers(len(self.layers))
        embedding = self.embedding if rank.is_first_stage else None
        head = self.head if rank.is_last_stage else None
        return replace(
            self,
            embedding=embedding and embedding.shard(rank),
            layers=tuple(self.layers[n].with_blocks(lambda block: block.shard(rank)) for n in own),
            final_norm=self.final_norm if rank.is_last_stage else None,
            head=head and head.shard(rank),
            first_layer=own.start,
        )


class StackRecord(Record):
    stores = Stack
    keys: ClassVar = {"first_layer": None}

    role: Literal["encoder", "decoder"]
    vocab_size: PositiveInt
    """Without padding."""
    hidden_size: PositiveInt
    max_positions: PositiveInt
    embedding: EmbeddingRecord
    layers: tuple[LayerRecord, ...] = Field(min_length=1)
    final_norm: NormRecord | None = None
    head: HeadRecord | None = None
