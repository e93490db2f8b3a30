"""Phi-3-small in torch. Its own code is remote and needs GPU kernels, so it is never run."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwright.forward.network import Tap
from shardwright.forward.own.network import OwnNetwork, Settings, rotated
from shardwright.forward.parameters import Parameters

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
DEFAULTS: dict[str, Any] = {
    "layer_norm_epsilon": 1e-5,
    "rope_embedding_base": 1e6,
    "rope_position_scale": 1.0,
    "gegelu_limit": 20.0,
    "mup_use_scaling": True,
    "mup_attn_multiplier": 1.0,
    "mup_embedding_multiplier": 10.0,
    "mup_width_multiplier": 8.0,
    "dense_attention_every_n_layers": 2,
    "blocksparse_block_size": 64,
    "blocksparse_num_local_blocks": 16,
    "blocksparse_vert_stride": 8,
    "blocksparse_homo_head_pattern": False,
    "dummy_token_indices": [100256, 100258, 100259, 100260, 100264, 100265, *range(100267, 100352)],
}


class Phi3Small(OwnNetwork):
    """A setting that is null turns its feature off; one that is absent takes the default."""

    def __init__(self, config: Settings, parameters: Parameters, tap: Tap, device: str) -> None:
        super().__init__(DEFAULTS | dict(config), parameters, tap, device)
        self._heads = config["num_attention_heads"]
        self._size = config["hidden_size"] // self._heads

    @staticmethod
    def ties(config: Settings) -> dict[str, str]:
        return {HEAD: TABLE} if config.get("tie_word_embeddings", True) else {}

    def _embedding(self, ids: Tensor) -> Tensor:
        rows = functional.embedding(ids, self._table(TABLE))
        return rows * (self._config["mup_embedding_multiplier"] or 1)

    def _layer(self, index: int, x: Tensor, ids: Tensor) -> Tensor:
        at = f"model.layers.{index}"
        x = x + self._attention(index, f"{at}.self_attn", self._norm(f"{at}.input_layernorm", x))
        inner = self._linear(f"{at}.mlp.up_proj", self._norm(f"{at}.post_attention_layernorm", x))
        limit = self._config["gegelu_limit"] or math.inf
        a, b = inner[..., 0::2].clamp(max=limit), inner[..., 1::2].clamp(-limit, limit)
        activated = a * torch.sigmoid(1.702 * a) * (b + 1)
        return x + self._linear(f"{at}.mlp.down_proj", activated)

    def _ending(self, x: Tensor) -> Tensor:
        logits = functional.linear(self._norm("model.final_layernorm", x), self._table(HEAD))
        logits /= self._config["mup_width_multiplier"] or 1
        dummies = [n for n in self._config["dummy_token_indices"] or () if n < logits.shape[-1]]
        logits[..., dummies] = torch.finfo(torch.float32).min
        return logits

    def _attention(self, index: int, at: str, x: Tensor) -> Tensor:
        config, size = self._config, self._size
        groups = config.get("num_key_value_heads") or self._heads
        fused = self._linear(f"{at}.query_key_value", x).unflatten(-1, (groups, -1, size))
        q, k, v = fused[:, :, :, :-2].flatten(2, 3), fused[:, :, :, -2], fused[:, :, :, -1]
        rotation = self._rotation(x.shape[1])
        scale = config["mup_attn_multiplier"] / size if config["mup_use_scaling"] else size**-0.5
        every = config["dense_attention_every_n_layers"]
        is_dense = every and (index + 1) % every == 0

        def scores(products: Tensor, *places: Any) -> Tensor:
            return products * scale + (0 if is_dense else self._block_sparse(*places))

        mixed = self._attend(rotated(q, *rotation), rotated(k, *rotation), v, scores)
        return self._linear(f"{at}.dense", mixed)

    def _block_sparse(self, head: int, queries: Tensor, keys: Tensor) -> Tensor:
        config = self._config
        block, stride = config["blocksparse_block_size"], config["blocksparse_vert_stride"]
        step = 0 if config["blocksparse_homo_head_pattern"] else max(1, stride // self._heads)
        local = queries // block - keys // block < config["blocksparse_num_local_blocks"]
        vertical = (keys // block + 1 + head * step) % stride == 0
        return torch.where(local | vertical, 0.0, -torch.inf)

    def _rotation(self, tokens: int) -> tuple[Tensor, float]:
        config, scaling = self._config, self._config.get("rope_scaling")
        exponents = torch.arange(0, self._size, 2, dtype=torch.float64) / self._size
        frequencies = config["rope_embedding_base"] ** -exponents
        if not scaling:
            return frequencies * config["rope_position_scale"], 1.0
        original = scaling["original_max_position_embeddings"]
        if tokens <= original:
            short = frequencies / torch.tensor(scaling["short_factor"])
            return short, scaling.get("short_mscale") or 1.0
        stretch = max(config["max_position_embeddings"] / original, 1)
        usual = math.sqrt(1 + math.log(stretch) / math.log(original))
        long = frequencies / torch.tensor(scaling["long_factor"])
        return long, scaling.get("long_mscale") or usual

    def _linear(self, module: str, x: Tensor) -> Tensor:
        weight, bias = self._weight_and_bias(module)
        return self._product(f"{module}.weight", x, weight.T, bias)

    def _norm(self, module: str, x: Tensor) -> Tensor:
        epsilon = self._config["layer_norm_epsilon"]
        return functional.layer_norm(x, x.shape[-1:], *self._weight_and_bias(module), epsilon)

    def _weight_and_bias(self, module: str) -> tuple[Tensor, Tensor]:
        return self._tensor(f"{module}.weight"), self._tensor(f"{module}.bias")
