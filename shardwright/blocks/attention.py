"""Self- and cross-attention, split by heads, and the KV cache that they keep."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np
from pydantic import PositiveInt

from shardwright.blocks.block import Block
from shardwright.blocks.linear import Linear, LinearRecord, assign
from shardwright.blocks.norm import Norm, NormRecord
from shardwright.blocks.record import Record
from shardwright.blocks.rotary import Rotary, RotaryRecord
from shardwright.blocks.split import Rank, Split
from shardwright.weights import Array

if TYPE_CHECKING:
    from shardwright.graph import Emitter, Positions, Value

MASKED_SCORE = -1e30
MASKED_BIAS = -6e4
"""It is finite in float16."""


@dataclass(frozen=True)
class BlockSparsity:
    """With I and J the query's and the key's block, head h (of the whole model) sees a key when
    `I - J < local_blocks` or `(J + 1 + h * head_step) % vertical_stride == 0`."""

    block_size: int
    local_blocks: int
    vertical_stride: int
    head_step: int

    def visible(self, at: Positions, heads: Array) -> Value:
        key_block = at.of_keys / self.block_size
        local = at.of_queries / self.block_size - key_block < self.local_blocks
        shifted = key_block + (1 + heads * self.head_step)
        return local | shifted.apply("Mod", self.vertical_stride).equals(0)


def alibi_slopes(heads: int) -> Array:
    """Heads beyond a power of two take every other slope of the next power."""
    power = 2 ** math.floor(math.log2(heads))
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return 2.0 ** (-8 * steps / power)


def ungrouped(qkv: Linear, groups: int, key_width: int) -> Linear:
    """All queries, all keys, all values, from `groups` runs of queries, keys and values each."""
    step = qkv.outputs // groups
    cuts = 0, step - 2 * key_width, step - key_width, step
    starts = range(0, qkv.outputs, step)
    return qkv.take_outputs(*(range(at + a, at + b) for a, b in pairwise(cuts) for at in starts))


@dataclass(frozen=True)
class Attention(Block):
    """The outputs of `qkv` are all queries, then all keys, then all values.

    In cross-attention the keys and values are computed from the encoder's states. On a rank the
    head counts are that rank's, and `first_head` places them among the model's.
    """

    qkv: Linear
    dense: Linear
    heads: int
    kv_heads: int
    head_size: int
    score_scale: float
    kind: Literal["causal", "bidirectional", "cross"] = "causal"
    rotary: Rotary | None = None
    alibi: bool = False
    window: int | None = None
    """A query sees itself and the `window - 1` keys before it."""
    sparsity: BlockSparsity | None = None
    clip_qkv: float | None = None
    score_cap: float | None = None
    """Scaled scores become `cap * tanh(score / cap)`."""
    masks_pad_token: bool = False
    """No query sees a key whose token is the model's pad token."""
    q_norm: Norm | None = None
    """Over each head, before rotation."""
    k_norm: Norm | None = None
    first_head: int = 0

    def __post_init__(self) -> None:
        assign(self, "dense", is_row_parallel=True)

    def misfit(self, split: Split) -> str | None:
        if self.heads % split.tp:
            return f"{self.heads} attention heads do not split {split.tp} ways"
        if self.kv_heads % split.tp and split.tp % self.kv_heads:
            return f"{self.kv_heads} KV heads neither split {split.tp} ways nor repeat evenly"
        return None

    def shard(self, rank: Rank) -> Attention:
        tp, size = rank.split.tp, self.head_size
        kv_heads = max(self.kv_heads // tp, 1)
        queries = rank.tp_share(self.heads * size)
        first_key = (self.heads + rank.tp_rank * self.kv_heads // tp) * size
        first_value = first_key + self.kv_heads * size
        keys, values = (range(first, first + kv_heads * size) for first in (first_key, first_value))
        return replace(
            self,
            qkv=self.qkv.take_outputs(queries, keys, values),
            dense=self.dense.take_inputs(queries),
            heads=self.heads // tp,
            kv_heads=kv_heads,
            first_head=queries.start // size,
        )

    def forward(self, emit: Emitter, x: Value, at: Positions, layer: int) -> Value:
        q, k, v = self._by_head(emit, x, at)
        if self.rotary:
            q, k = (self.rotary.forward(emit, u, at) for u in (q, k))
        if self.kind != "bidirectional":
            is_cross = self.kind == "cross"
            span = (at.zeros, at.encoder_mask.size(1)) if is_cross else (at.starts, at.keys)
            k = self._through_cache(emit, layer, "key", k, *span)
            v = self._through_cache(emit, layer, "value", v, *span)
        # TensorRT's Attention has no cap, and no defined result for a query that sees no key.
        mix = self._spelled_out if self.score_cap or self.masks_pad_token else self._fused
        mixed = mix(emit, q, k, v, at).transpose(0, 2, 1, 3)
        return emit.project(mixed.reshape(-1, self.dense.inputs), self.dense)

    def _by_head(self, emit: Emitter, x: Value, at: Positions) -> list[Value]:
        """Queries, keys and values, each `[batch, heads, tokens, head_size]`."""
        qkv, size, heads, kv_heads = self.qkv, self.head_size, self.heads, self.kv_heads

        def cut(flat: Value, *counts: int) -> list[Value]:
            if self.clip_qkv is not None:
                flat = flat.clip(-self.clip_qkv, self.clip_qkv)
            whole = flat.reshape(at.batch, -1, sum(counts), size)
            return whole.split(2, *counts) if len(counts) > 1 else [whole]

        if self.kind == "cross":
            shape = ("batch", "encoder_tokens", qkv.inputs)
            states = emit.graph.input("encoder_states", emit.dtype, shape).reshape(-1, qkv.inputs)
            queries = emit.project_part(x, qkv, "queries", range(heads * size))
            others = emit.project_part(states, qkv, "keys_values", range(heads * size, qkv.outputs))
            q, k, v = *cut(queries, heads), *cut(others, kv_heads, kv_heads)
        else:
            q, k, v = cut(emit.project(x, qkv), heads, kv_heads, kv_heads)
        q, k = emit.normalise(q, self.q_norm), emit.normalise(k, self.k_norm)
        return [u.transpose(0, 2, 1, 3) for u in (q, k, v)]

    def _through_cache(
        self, emit: Emitter, layer: int, side: str, new: Value, starts: Value, length: Value
    ) -> Value:
        """Writes `[batch, kv_heads, tokens, head_size]` at `starts`, and reads `length` slots."""
        is_cross = self.kind == "cross"
        name = f"{layer}.cross_{side}" if is_cross else f"{layer}.{side}"
        shape = ("batch", self.kv_heads, "encoder_slots" if is_cross else "slots", self.head_size)
        past = emit.graph.input(f"past.{name}", emit.dtype, shape)
        present = emit.graph.scatter(f"present.{name}", past, emit.as_cached(new, self.qkv), starts)
        read = present.slice(2, 0, length)
        if emit.taps:
            width = self.kv_heads * self.head_size
            by_token = (u.transpose(0, 2, 1, 3).reshape(-1, width) for u in (new, read))
            emit.tap(f"{self.qkv.path}.{side}", *by_token)
        return read

    def _fused(self, emit: Emitter, q: Value, k: Value, v: Value, at: Positions) -> Value:
        mask = self._visible(emit, at)
        if self.alibi:
            mask = self._alibi_bias(emit, at).where(mask, MASKED_BIAS).cast(q.dtype)
        return q.apply("Attention", k, v, mask, scale=float(self.score_scale))

    def _spelled_out(self, emit: Emitter, q: Value, k: Value, v: Value, at: Positions) -> Value:
        def grouped(u: Value, heads: int) -> Value:
            """The queries that share a KV head lie in one run, so keys need not be repeated."""
            return u.reshape(0, heads, -1, 0)

        queries = grouped(q * float(self.score_scale), self.kv_heads)
        scores = queries.apply("MatMul", k.transpose(0, 1, 3, 2))
        scores = grouped(scores, self.heads).cast("float32")
        if self.score_cap:
            scores = (scores / self.score_cap).apply("Tanh") * self.score_cap
        if self.alibi:
            scores += self._alibi_bias(emit, at)
        shares = scores.where(self._visible(emit, at), MASKED_SCORE).apply("Softmax", axis=3)
        mixed = grouped(shares.cast(v.dtype), self.kv_heads).apply("MatMul", v)
        return grouped(mixed, self.heads)

    def _visible(self, emit: Emitter, at: Positions) -> Value:
        """The keys that each query sees: `[batch, 1 or heads, tokens, keys]`."""

        def mask() -> Value:
            if self.kind == "causal":
                # Padding follows a row's tokens, so this alone keeps it from them.
                visible = at.distances >= 0
            else:
                filled = at.encoder_mask if self.kind == "cross" else at.sequence_ids >= 0
                every_query = emit.graph.sizes(1, 1, at.tokens, 1)
                visible = filled.unsqueeze(1, 2).apply("Expand", every_query)
            if self.window:
                visible &= at.distances < self.window
            if self.sparsity:
                visible &= self.sparsity.visible(at, self._head_numbers)
            if self.masks_pad_token and emit.pad_token is not None:
                visible &= ~at.sequence_ids.equals(emit.pad_token).unsqueeze(1, 2)
            return visible

        pattern = self.sparsity and (self.sparsity, self.heads)
        return at.once((self.kind, self.window, pattern, self.masks_pad_token), mask)

    def _alibi_bias(self, emit: Emitter, at: Positions) -> Value:
        """What is added to the scaled scores, in float32."""

        def bias() -> Value:
            slopes = alibi_slopes(self.heads * emit.rank.split.tp)[self._head_numbers]
            return at.distances.apply("Abs").cast("float32") * -slopes

        return at.once(("alibi", self.heads), bias)

    @property
    def _head_numbers(self) -> Array:
        return (self.first_head + np.arange(self.heads)).reshape(1, -1, 1, 1)


class SparsityRecord(Record):
    stores = BlockSparsity

    block_size: PositiveInt
    local_blocks: int
    vertical_stride: PositiveInt
    head_step: int


class AttentionRecord(Record):
    stores = Attention
    keys: ClassVar = {"qkv": "qkv_proj", "dense": "o_proj", "first_head": None}

    type: Literal["attention"]
    qkv_proj: LinearRecord
    """Its outputs are all queries, then all keys, then all values."""
    o_proj: LinearRecord
    heads: PositiveInt
    kv_heads: PositiveInt
    head_size: PositiveInt
    score_scale: float
    kind: Literal["causal", "bidirectional", "cross"] = "causal"
    rotary: RotaryRecord | None = None
    alibi: bool = False
    window: PositiveInt | None = None
    sparsity: SparsityRecord | None = None
    clip_qkv: float | None = None
    score_cap: float | None = None
    masks_pad_token: bool = False
    q_norm: NormRecord | None = None
    k_norm: NormRecord | None = None
