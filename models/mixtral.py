"""Mixtral: Mistral with a mixture of experts in each layer."""

from collections.abc import Mapping
from typing import Any, ClassVar

from shardwright.binding import activation, top_k
from shardwright.blocks import Experts, FeedForward, Linear
from shardwright.models.llama import Llama, LlamaClass
from shardwright.models.mistral import Mistral


class Mixtral(Mistral):
    family = "mixtral"
    defaults: ClassVar[Mapping[str, Any]] = {"num_key_value_heads": 8, "rms_norm_eps": 1e-5}
    rope_theta = 1e6
    has_layer_types = False

    def feed_forward(self, at: str, index: int) -> FeedForward:
        block = self.weights.spelling(f"{at}.block_sparse_moe.gate", f"{at}.mlp.gate")
        inner = self.config.count("intermediate_size")
        return experts(self, block.removesuffix(".gate"), ("w1", "w3", "w2"), inner, 2, 1.0)


def experts(
    model: Llama,
    at: str,
    names: tuple[str, str, str],
    inner: int,
    default_top_k: int,
    norm_order: float | None,
) -> Experts:
    """Stored one by one under `names` (gate, up, down), or fused by transformers 5."""
    config, weights, hidden = model.config, model.weights, model.hidden
    count = config.count(config.synonym("num_local_experts", "num_experts"))
    router = weights.linear(f"{at}.gate", count, hidden)

    def each(name: str, outputs: int, inputs: int) -> list[Linear]:
        return [weights.linear(f"{at}.experts.{n}.{name}", outputs, inputs) for n in range(count)]

    if weights.has(f"{at}.experts.gate_up_proj"):
        fused = weights.stacked_linears(f"{at}.experts.gate_up_proj", count, 2 * inner, hidden)
        gate, up = map(list, zip(*(layer.halves() for layer in fused), strict=True))
        down = weights.stacked_linears(f"{at}.experts.down_proj", count, hidden, inner)
    else:
        gate, up = (each(name, inner, hidden) for name in names[:2])
        down = each(names[2], hidden, inner)
    function = activation(config, "hidden_act", "silu")
    chosen = top_k(config, "num_experts_per_tok", count, default_top_k)
    return Experts.of(router, gate, up, down, function, chosen, norm_order)


TRTLLM = LlamaClass("MixtralForCausalLM")
