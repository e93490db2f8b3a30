"""Phi-3-small: grouped QKV, gegelu, muP multipliers, block-sparse layers and dummy tokens."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from shardwright.binding import Rope
from shardwright.binding.trtllm import (
    Limit,
    ModelClass,
    Settings,
    Target,
    stated_layer,
)
from shardwright.blocks import (
    MLP,
    Attention,
    BlockSparsity,
    FeedForward,
    Linear,
    LinearScaling,
    LongRope,
    Model,
    Norm,
    Rotary,
    Split,
    Stack,
    ungrouped,
)
from shardwright.models import phi3
from shardwright.models.llama import Llama

DUMMY_TOKENS = (100256, 100258, 100259, 100260, 100264, 100265, *range(100267, 100352))
"""The ids that the tokenizer adds only to round its size. Not every config.json lists them."""


class Phi3Small(Llama):
    """Every norm and projection has a bias, whatever `attention_bias` says."""

    family = "phi3small"
    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "gegelu_limit": 20.0,
        "dense_attention_every_n_layers": 2,
        "mup_embedding_multiplier": 10.0,
        "mup_width_multiplier": 8.0,
    }
    final_norm = "final_layernorm"

    def stack(self) -> Stack:
        config, stack = self.config, super().stack()
        assert stack.embedding
        assert stack.head
        dummies = config.indices("dummy_token_indices", DUMMY_TOKENS)
        head = replace(
            stack.head,
            scale=1 / config.number("mup_width_multiplier", 1.0),
            banned_tokens=tuple(token for token in dummies if token < stack.vocab_size),
        )
        embedding = replace(stack.embedding, scale=config.number("mup_embedding_multiplier", 1.0))
        return replace(stack, embedding=embedding, head=head)

    def norm(self, at: str, size: int) -> Norm:
        epsilon = self.config.number("layer_norm_epsilon", 1e-5)
        return self.weights.norm(at, "layer", size, epsilon, bias=True)

    def attention(self, at: str, index: int) -> Attention:
        attention = replace(super().attention(at, index), sparsity=self.sparsity(index))
        if not self.config.flag("mup_use_scaling", True):
            return attention
        multiplier = self.config.number("mup_attn_multiplier", 1.0)
        return replace(attention, score_scale=multiplier / self.head_size)

    def sparsity(self, index: int) -> BlockSparsity | None:
        config = self.config
        dense_every = config.count("dense_attention_every_n_layers", None)
        if dense_every and (index + 1) % dense_every == 0:
            return None
        stride = config.count("blocksparse_vert_stride", 8)
        is_uniform = config.flag("blocksparse_homo_head_pattern", False)
        return BlockSparsity(
            block_size=config.count("blocksparse_block_size", 64),
            local_blocks=config.count("blocksparse_num_local_blocks", 16),
            vertical_stride=stride,
            head_step=0 if is_uniform else max(1, stride // self.heads),
        )

    def qkv(self, at: str) -> Linear:
        outputs = self.q_width + 2 * self.kv_width
        grouped = self.weights.linear(f"{at}.query_key_value", outputs, self.hidden, bias=True)
        return ungrouped(grouped, self.kv_heads, self.head_size)

    def dense(self, at: str) -> Linear:
        return self.weights.linear(f"{at}.dense", self.hidden, self.q_width, bias=True)

    def rotary(self) -> Rotary:
        rope = Rope(self.config)
        rope.require_type("default", "longrope", "su")
        size, base = rope.size(self.head_size), self.config.number("rope_embedding_base", 1e6)
        if rope.type == "default":
            scale = self.config.number("rope_position_scale", 1.0)
            return Rotary(size, base, None if scale == 1 else LinearScaling(1 / scale))
        self.config.require("rope_position_scale", 1)
        scaling = rope.long_rope(size, self.stated_positions)
        short = rope.scaling.number("short_mscale", 1.0)
        long = rope.scaling.number("long_mscale", scaling.long_magnitude)
        return Rotary(size, base, replace(scaling, short_magnitude=short, long_magnitude=long))

    def feed_forward(self, at: str, index: int) -> FeedForward:
        self.config.require("hidden_act", "gegelu")
        inner = self.config.count("ff_intermediate_size")
        return MLP(
            up_proj=self.weights.linear(f"{at}.mlp.up_proj", 2 * inner, self.hidden, bias=True),
            down_proj=self.weights.linear(f"{at}.mlp.down_proj", self.hidden, inner, bias=True),
            activation="gegelu",
            gating="interleaved",
            limit=self.config.number("gegelu_limit", None),
        )


class Phi3SmallClass(ModelClass):
    def settings(self, model: Model, stack: Stack) -> Settings:
        attentions = stack.self_attentions
        first, mlp = stated_layer(stack).attention, stated_layer(stack).mlp
        assert mlp.kind == "dense"
        assert stack.embedding
        assert stack.head
        dense_layers = (n for n, attention in enumerate(attentions) if not attention.sparsity)
        # With no sparse layer the pattern is never used, but the class still wants one.
        pattern = next((attention.sparsity for attention in attentions if attention.sparsity), None)
        settings = {
            **phi3.TRTLLM.settings(model, stack),
            "gegelu_limit": mlp.limit,
            "mup_embedding_multiplier": stack.embedding.scale,
            "mup_width_multiplier": 1 / stack.head.scale,
            "mup_attn_multiplier": first.score_scale * first.head_size,
            "mup_use_scaling": True,
            "dense_attention_every_n_layers": next(dense_layers, len(attentions)) + 1,
            "blocksparse_block_size": pattern.block_size if pattern else 64,
            "blocksparse_homo_head_pattern": not (pattern and pattern.head_step),
            "blocksparse_num_local_blocks": pattern.local_blocks if pattern else 16,
            "blocksparse_vertical_stride": pattern.vertical_stride if pattern else 8,
        }
        if first.rotary and isinstance(scaling := first.rotary.scaling, LongRope):
            settings["longrope_short_mscale"] = scaling.short_magnitude
            settings["longrope_long_mscale"] = scaling.long_magnitude
        return settings

    def limits(self, model: Model, target: Target) -> Iterator[Limit]:
        yield from phi3.TRTLLM.limits(model, target)
        sparse = next((a for a in model.decoder.self_attentions if a.sparsity), None)
        if sparse and not _keeps_sparse_pattern(sparse, target.split.tp):
            sizes = (n for n in range(1, sparse.heads + 1) if not sparse.misfit(Split(n)))
            fitting = ", ".join(str(n) for n in sizes if _keeps_sparse_pattern(sparse, n))
            yield Limit(
                "its block-sparse mask numbers the heads from 0 on each rank", f"use --tp {fitting}"
            )

    def score_scale(self, stack: Stack, target: Target) -> float:
        return 1 / stated_layer(stack).attention.head_size


def _keeps_sparse_pattern(attention: Attention, tp: int) -> bool:
    """The kernel derives both a head's number and the step between heads from the rank's heads."""
    pattern, own = attention.sparsity, attention.heads // tp
    assert pattern
    step = max(1, pattern.vertical_stride // own) if pattern.head_step else 0
    shifts = (head % own * step - head * pattern.head_step for head in range(attention.heads))
    return not any(shift % pattern.vertical_stride for shift in shifts)


TRTLLM = Phi3SmallClass("Phi3SmallForCausalLM", since=(0, 11))
