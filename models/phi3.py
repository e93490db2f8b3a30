"""Phi-3 mini and medium, Phi-3.5-mini and Phi-4-mini: fused projections, and LongRoPE."""

from collections.abc import Mapping
from typing import Any, ClassVar

from shardwright.binding import Rope, activation
from shardwright.binding.rope import ORIGINAL_POSITIONS
from shardwright.blocks import MLP, FeedForward, Linear, Rotary, fuse
from shardwright.models.mistral import Mistral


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
            fc=fuse(up, gate),
            proj=self.weights.linear(f"{at}.mlp.down_proj", self.hidden, inner),
            activation=activation(self.config, "hidden_act", "silu"),
            gating="fused",
        )
