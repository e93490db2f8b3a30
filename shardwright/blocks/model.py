"""Layers, the stacks they form, and the model."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Literal

from shardwright.blocks.attention import Attention
from shardwright.blocks.embedding import Embedding, Head
from shardwright.blocks.feed_forward import FeedForward
from shardwright.blocks.parameters import Norm
from shardwright.blocks.split import Rank, Split
from shardwright.blocks.walk import map_parameters


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A block gives `x + output_norm(block(norm(x)))`, or with `post_norm`, `norm(x + block(x))`.

    Under tensor parallelism the ranks' results are summed before the output norm.
    """

    attention_norm: Norm
    attention: Attention
    attention_output_norm: Norm | None = None
    cross_attention_norm: Norm | None = None
    cross_attention: Attention | None = None
    mlp_norm: Norm
    mlp: FeedForward
    mlp_output_norm: Norm | None = None
    post_norm: bool = False

    def misfit(self, split: Split) -> str | None:
        blocks = (self.attention, self.cross_attention, self.mlp)
        return next(filter(None, (block.misfit(split) for block in blocks if block)), None)

    def shard(self, rank: Rank) -> Layer:
        return replace(
            self,
            attention=self.attention.shard(rank),
            cross_attention=self.cross_attention and self.cross_attention.shard(rank),
            mlp=self.mlp.shard(rank),
        )


@dataclass(frozen=True, kw_only=True)
class Stack:
    """An encoder or a decoder, or one rank's share of it.

    Only the first stage has the embedding, and only the last the final norm and the head. The
    sizes are always the whole model's.
    """

    role: Literal["encoder", "decoder"] = "decoder"
    vocab_size: int
    max_positions: int
    embedding: Embedding | None
    layers: tuple[Layer, ...]
    final_norm: Norm | None = None
    head: Head | None = None
    first_layer: int = 0

    @property
    def hidden_size(self) -> int:
        return self.layers[0].attention.dense.outputs

    def misfit(self, split: Split) -> str | None:
        """Why the split does not fit, if it does not."""
        if split.pp > len(self.layers):
            return f"{len(self.layers)} layers do not fill {split.pp} stages"
        blocks = (self.embedding, *self.layers)
        return next(filter(None, (block.misfit(split) for block in blocks if block)), None)

    def padded(self, split: Split, multiple: int) -> Stack:
        layers = (replace(layer, mlp=layer.mlp.padded(split, multiple)) for layer in self.layers)
        return replace(self, layers=tuple(layers))

    def shard(self, rank: Rank) -> Stack:
        """The rank's share of a stack that has been padded for its split."""
        own = rank.layers(len(self.layers))
        embedding = self.embedding if rank.is_first_stage else None
        head = self.head if rank.is_last_stage else None
        return replace(
            self,
            embedding=embedding and embedding.shard(rank),
            layers=tuple(self.layers[index].shard(rank) for index in own),
            final_norm=self.final_norm if rank.is_last_stage else None,
            head=head and head.shard(rank),
            first_layer=own.start,
        )


@dataclass(frozen=True)
class SpecialTokens:
    """The ids that decoding needs."""

    bos: int | None = None
    eos: tuple[int, ...] = ()
    pad: int | None = None
    decoder_start: int | None = None
    forced_bos: int | None = None
    forced_eos: int | None = None


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What is known of every model, with blocks or without. The sizes are its decoder's."""

    family: str
    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: dict[str, int]
    """By stack: `encoder` if there is one, and `decoder`."""
    has_cross_attention: bool = False
    tokens: SpecialTokens = field(default_factory=SpecialTokens)


@dataclass(frozen=True, kw_only=True)
class Model:
    """A whole model on one device. Without an encoder, cross-attention is given its states."""

    family: str
    encoder: Stack | None = None
    decoder: Stack
    tokens: SpecialTokens = field(default_factory=SpecialTokens)

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return (self.encoder, self.decoder) if self.encoder else (self.decoder,)

    @property
    def has_cross_attention(self) -> bool:
        return self.decoder.layers[0].cross_attention is not None

    @property
    def outline(self) -> Outline:
        return Outline(
            family=self.family,
            vocab_size=self.decoder.vocab_size,
            hidden_size=self.decoder.hidden_size,
            max_positions=self.decoder.max_positions,
            layers={stack.role: len(stack.layers) for stack in self.stacks},
            has_cross_attention=self.has_cross_attention,
            tokens=self.tokens,
        )

    def with_paths(self) -> Model:
        return map_parameters(self, lambda parameter, path: replace(parameter, path=path))

    def padded(self, split: Split, multiple: int) -> Model:
        """With feed-forward widths that give each rank a multiple of `multiple`."""
        encoder = self.encoder and self.encoder.padded(split, multiple)
        return replace(self, encoder=encoder, decoder=self.decoder.padded(split, multiple))
