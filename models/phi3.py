"""Phi-3 mini and medium, Phi-3.5-mini and Phi-4-mini: fused projections, and LongRoPE."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import log, sqrt
from typing import Any, ClassVar

from shardwright.binding import Rope, activation
from shardwright.binding.rope import ORIGINAL_POSITIONS
from shardwright.binding.trtllm import (
    GATED_NAMES,
    Limit,
    ModelClass,
    Settings,
    Target,
    gated_name,
    rotary_share,
    stated_layer,
    too_early,
    unless_same,
)
from shardwright.blocks import (
    MLP,
    Block,
    FeedForward,
    Linear,
    LongRope,
    Model,
    Rotary,
    Stack,
    fuse,
)
from shardwright.models import llama
from shardwright.models.mistral import Mistral

PARTIAL_ROTARY_SINCE = (0, 20)


class Phi3(Mistral):
    family = "phi3"
    defaults: ClassVar[Mapping[str, Any]] = {"rms_norm_eps": 1e-5}
    has_layer_types = False

    def has_bias(self, projection: str) -> bool:
        return False

    def qkv(self, at: str) -> Linear:
        return self.weights.linear(f"{at}.qkv_proj", self.q_width + 2 * self.kv_width, self.hidden)

    def rotary(self) -> Rotary:
        rope = Rope(self.config)
        # Early releases of this family said su or yarn for LongRoPE.
        rope.require_type("default", "longrope", "su", "yarn")
        size = rope.size(self.head_size, rope.number("partial_rotary_factor", 1.0))
        base = rope.number("rope_theta", self.rope_theta)
        if rope.type == "default":
            return Rotary(size, base)
        scaling = rope.long_rope(size, self.stated_positions)
        if scaling.original_positions != self.config.count(ORIGINAL_POSITIONS, 4096):
            self.config.refuse(
                ORIGINAL_POSITIONS,
                f"transformers would take 4096, not the section's {scaling.original_positions}",
            )
        return Rotary(size, base, scaling)

    def feed_forward(self, at: str, index: int) -> FeedForward:
        inner = self.config.count("intermediate_size")
        gate, up = self.weights.linear(f"{at}.mlp.gate_up_proj", 2 * inner, self.hidden).halves()
        return MLP(
            up_proj=fuse(up, gate),
            down_proj=self.weights.linear(f"{at}.mlp.down_proj", self.hidden, inner),
            activation=activation(self.config, "hidden_act", "silu"),
            gating="fused",
        )


class Phi3Class(ModelClass):
    def settings(self, model: Model, stack: Stack) -> Settings:
        return {"hidden_act": gated_name(stated_layer(stack).mlp), **rotary_share(stack)}

    def limits(self, model: Model, target: Target) -> Iterator[Limit]:
        attention = stated_layer(model.decoder).attention
        if attention.heads * attention.head_size != model.decoder.hidden_size:
            yield Limit("its Phi-3 class derives the head size from the hidden size")
        if target.split.pp > 1:
            yield Limit("its Phi-3 class has no pipeline stages", "use --pp 1")
        is_partial = attention.rotary and attention.rotary.size < attention.head_size
        if is_partial and target.release < PARTIAL_ROTARY_SINCE:
            yield too_early("its Phi-3 class may rotate whole heads", PARTIAL_ROTARY_SINCE)

    def long_rope(self, stack: Stack, scaling: LongRope) -> LongRope:
        """It derives one multiplier from the two lengths."""
        original = max(scaling.original_positions, 2)
        derived = sqrt(1 + log(max(stack.max_positions / original, 1)) / log(original))
        return replace(
            scaling,
            short_magnitude=unless_same(scaling.short_magnitude, derived),
            long_magnitude=unless_same(scaling.long_magnitude, derived),
        )

    def folded(self, model: Model, target: Target) -> Model:
        if not _suits_only_llama(model.decoder, target):
            return model
        return replace(model, decoder=model.decoder.with_blocks(_with_separate_gate)).with_paths()

    def for_model(self, model: Model) -> ModelClass:
        return llama.TRTLLM if any(mlp.gate_proj for mlp in model.decoder.blocks_of(MLP)) else self


def _suits_only_llama(stack: Stack, target: Target) -> bool:
    """The Phi-3 class has no stages, no head size and few gates. Llama's has plainer rotation."""
    layer = stated_layer(stack)
    attention, rotary = layer.attention, layer.attention.rotary
    if rotary is None or rotary.size < attention.head_size or isinstance(rotary.scaling, LongRope):
        return False
    is_needed = (
        target.split.pp > 1
        or attention.heads * attention.head_size != stack.hidden_size
        or layer.mlp.activation not in GATED_NAMES
    )
    return is_needed and "mlp_h_to_4h" not in target.adapted_modules


def _with_separate_gate(block: Block) -> Block:
    if not (isinstance(block, MLP) and block.gating == "fused"):
        return block
    up, gate = block.up_proj.halves()
    return replace(block, gate_proj=gate, up_proj=up, gating="separate")


TRTLLM = Phi3Class("Phi3ForCausalLM", since=(0, 10))
