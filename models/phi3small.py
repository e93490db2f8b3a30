"""Phi-3-small: grouped QKV, gegelu, muP multipliers, block-sparse layers and dummy tokens."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from shardwright.binding import Rope
from shardwright.blocks import (
    MLP,
    Attention,
    BlockSparsity,
    FeedForward,
    Linear,
    LinearScaling,
    Norm,
    Rotary,
    Stack,
    ungrouped,
)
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
            fc=self.weights.linear(f"{at}.mlp.up_proj", 2 * inner, self.hidden, bias=True),
            proj=self.weights.linear(f"{at}.mlp.down_proj", self.hidden, inner, bias=True),
            activation="gegelu",
            gating="interleaved",
            limit=self.config.number("gegelu_limit", None),
        )
