"""Grok-1. Matrices are `[in, out]`, as xAI stores them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwright.forward.network import Tap
from shardwright.forward.own.network import OwnNetwork, Settings, rotated
from shardwright.forward.parameters import Parameters

TABLE = "language_model/in_out_embed"
RELEASE = {
    "head_dim": 128,
    "num_experts_per_tok": 2,
    "embedding_multiplier_scale": 78.38367176906169,
    "output_multiplier_scale": 0.5773502691896257,
    "max_attn_value": 30.0,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "pad_token_id": 0,
}


class Grok1(OwnNetwork):
    def __init__(self, config: Settings, parameters: Parameters, tap: Tap, device: str) -> None:
        stated = {key: value for key, value in config.items() if value is not None}
        depth = sum(name.endswith("/router") for name in parameters.shapes)
        super().__init__(RELEASE | stated | {"num_hidden_layers": depth}, parameters, tap, device)

    def _embedding(self, ids: Tensor) -> Tensor:
        rows = functional.embedding(ids, self._table(TABLE))
        return rows * self._config["embedding_multiplier_scale"]

    def _layer(self, index: int, x: Tensor, ids: Tensor) -> Tensor:
        at = f"transformer/decoder_layer_{index}/"
        attended = self._attention(
            f"{at}multi_head_attention/", self._norm(f"{at}rms_norm", x), ids
        )
        x = x + self._norm(f"{at}rms_norm_1", attended)
        return x + self._norm(f"{at}rms_norm_3", self._mixed(at, self._norm(f"{at}rms_norm_2", x)))

    def _ending(self, x: Tensor) -> Tensor:
        logits = functional.linear(self._norm("language_model/rms_norm", x), self._table(TABLE))
        return logits * self._config["output_multiplier_scale"]

    def _attention(self, at: str, x: Tensor, ids: Tensor) -> Tensor:
        config, size = self._config, int(self._config["head_dim"])
        scale, cap = config.get("attn_output_multiplier") or size**-0.5, config["max_attn_value"]
        is_padding = (ids == config["pad_token_id"])[:, None]
        names = ("query", "key", "value")
        q, k, v = (self._linear(at + name, x).unflatten(-1, (-1, size)) for name in names)
        frequencies = config["rope_theta"] ** -(torch.arange(0, size, 2).double() / size)

        def capped(products: Tensor, *_: Any) -> Tensor:
            # The causal mask has this value too: as in xAI's code, a query that sees nothing
            # but padding attends to every token alike.
            scores = cap * torch.tanh(products * scale / cap)
            return scores.masked_fill(is_padding, torch.finfo(x.dtype).min)

        mixed = self._attend(rotated(q, frequencies), rotated(k, frequencies), v, capped)
        return self._linear(f"{at}linear", mixed)

    def _mixed(self, at: str, x: Tensor) -> Tensor:
        probabilities = (x @ self._tensor(f"{at}router")).softmax(-1)
        chosen = probabilities.topk(int(self._config["num_experts_per_tok"])).indices
        gate, up, down = (self._stack(f"{at}moe/linear{end}") for end in ("", "_v", "_1"))
        mixed = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            rows = (chosen == expert).any(-1)
            activated = functional.gelu(torch.matmul(x[rows], gate[expert]), approximate="tanh")
            output = torch.matmul(activated * torch.matmul(x[rows], up[expert]), down[expert])
            mixed[rows] += probabilities[rows][:, expert, None] * output
        return mixed

    def _norm(self, name: str, x: Tensor) -> Tensor:
        gain = self._tensor(name)
        return functional.rms_norm(x, gain.shape, gain, self._config["rms_norm_eps"])

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return self._product(name, x, self._hold(name, lambda: self._matrix(name).to(self.device)))

    def _stack(self, name: str) -> Any:
        shape = self.parameters.shapes[name]
        return self._hold(name, lambda: self._experts(name, shape, partial(self._matrix, name)))

    def _matrix(self, name: str, expert: int | None = None) -> Tensor:
        """Each row of scales serves one contiguous block of inputs."""
        parameters = self.parameters
        values, scales = (
            parameters.load(part) if expert is None else parameters.load_expert(part, expert)
            for part in (name, f"{name}.scales")
        )
        return (values.unflatten(0, (len(scales), -1)) * scales[:, None]).flatten(0, 1)
