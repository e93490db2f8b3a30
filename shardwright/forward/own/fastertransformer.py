"""A FasterTransformer GPT in torch, run rank by rank as it is stored, and never re-split."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from shardwright.forward.own.network import OwnNetwork, Settings, rotated

# FasterTransformer has only the tanh form of GELU, whatever the file calls it.
_GELU = partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "geglu"), _GELU),
    **dict.fromkeys(("relu", "reglu"), functional.relu),
    **dict.fromkeys(("silu", "swish", "swiglu"), functional.silu),
}


def _alibi_slopes(heads: int) -> list[float]:
    power = 1 << heads.bit_length() - 1
    slopes = [2 ** (-8 * (head + 1) / power) for head in range(power)]
    return slopes if power == heads else slopes + _alibi_slopes(2 * power)[::2][: heads - power]


class FasterTransformerGpt(OwnNetwork):
    """Matrices are `[in, out]`."""

    @staticmethod
    def ties(config: Settings) -> dict[str, str]:
        return {"model.lm_head.weight": "model.wte"} if config["tie_word_embeddings"] else {}

    def _embedding(self, ids: Tensor) -> Tensor:
        x = functional.embedding(ids, self._table("model.wte"))
        if self._config["position_embedding_type"] == "learned_absolute":
            x += self._tensor("model.wpe")[: ids.shape[1]]
        return x

    def _layer(self, index: int, x: Tensor, ids: Tensor) -> Tensor:
        at = f"model.layers.{index}"

        def residual(
            x: Tensor, norm: str, inner: Callable[[int, int, Tensor], Tensor], output: str
        ) -> Tensor:
            is_pre_norm = self._config["do_layer_norm_before"]
            given = self._norm(f"{at}.{norm}", x) if is_pre_norm else x
            for rank in range(self._config["tensor_parallelism"]):
                name = f"{at}.{output}.weight.{rank}"
                x = x + self._product(name, inner(index, rank, given), self._tensor(name))
            if (bias := self._bias(f"{at}.{output}.bias")) is not None:
                x = x + bias
            return x if is_pre_norm else self._norm(f"{at}.{norm}", x)

        x = residual(x, "input_layernorm", self._attended, "attention.dense")
        return residual(x, "post_attention_layernorm", self._activated, "mlp.dense_4h_to_h")

    def _ending(self, x: Tensor) -> Tensor:
        if self._config["do_layer_norm_before"]:
            x = self._norm("model.final_layernorm", x)
        return functional.linear(x, self._table("model.lm_head.weight"))

    def _attended(self, index: int, rank: int, x: Tensor) -> Tensor:
        config, positions = self._config, self._config["position_embedding_type"]
        size, all_heads = config["head_dim"], config["num_attention_heads"]
        heads = all_heads // config["tensor_parallelism"]
        kv_heads = 1 if config["multi_query_mode"] else heads
        fused = self._column(f"model.layers.{index}.attention.query_key_value", rank, x)
        q, k, v = fused.unflatten(-1, (-1, size)).split([heads, kv_heads, kv_heads], 2)
        if positions.startswith("rope"):
            width = int(size * config["rotary_pct"])
            frequencies = config["rotary_base"] ** -(torch.arange(0, width, 2).double() / width)
            q, k = (rotated(u, frequencies, adjacent=positions == "rope_gptj") for u in (q, k))
        scale = size**-0.5 if config["scale_attn_weights"] else 1.0
        if config["scale_attn_by_inverse_layer_idx"]:
            scale /= index + 1
        slopes = _alibi_slopes(all_heads) if positions == "alibi" else [0.0] * all_heads

        def scores(products: Tensor, head: int, queries: Tensor, keys: Tensor) -> Tensor:
            return products * scale + (keys - queries) * slopes[rank * heads + head]

        return self._attend(q, k, v, scores)

    def _activated(self, index: int, rank: int, x: Tensor) -> Tensor:
        module, name = (
            f"model.layers.{index}.mlp.dense_h_to_4h",
            self._config["activation_function"],
        )
        activated = ACTIVATIONS[name](self._column(module, rank, x))
        if name.endswith("glu"):
            return activated * self._column(f"{module}.gate", rank, x)
        return activated

    def _column(self, module: str, rank: int, x: Tensor) -> Tensor:
        name = f"{module}.weight.{rank}"
        return self._product(name, x, self._tensor(name), self._bias(f"{module}.bias.{rank}"))

    def _bias(self, name: str) -> Tensor | None:
        has_bias = self._config["bias"] and name in self.parameters.shapes
        return self._tensor(name) if has_bias else None

    def _norm(self, module: str, x: Tensor) -> Tensor:
        gain, name = self._tensor(f"{module}.weight"), f"{module}.bias"
        bias = self._tensor(name) if name in self.parameters.shapes else None
        return functional.layer_norm(x, gain.shape, gain, bias, self._config["layer_norm_epsilon"])
