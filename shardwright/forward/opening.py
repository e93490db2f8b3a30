"""The network of a source, or of a published folder as a server would run it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.artifact import Artifact
from shardwright.forward.network import Network, Tap
from shardwright.sources import Source, read_array
from shardwright.tensors import Expr
from shardwright.tensors.quant import LARGEST
from shardwright.tensors.scales import INPUT_SCALE

VISION_DECODER = "decoder."


def source_network(source: Source, tap: Tap = lambda names, expert, x: x) -> Network:
    """Of a vision-encoder-decoder, only the decoder is run."""
    values: Mapping[str, Expr] = {n: t.view() for n, t in source.tensors.items()} | source.adapted
    config: Any = source.config
    if config["model_type"] != "vision-encoder-decoder":
        return Network(config, values, read_array, tap)
    return Network(config["decoder"], values, read_array, tap, VISION_DECODER)


def folder_network(artifact: Artifact, tap: Tap = lambda names, expert, x: x) -> Network:
    """The inputs of quantised layers are rounded, after `tap` has seen them."""

    def rounded(names: Sequence[str], expert: int | None, x: Tensor) -> Tensor:
        x, weight = tap(names, expert, x), artifact.weights[names[0]]
        if weight.quant is None or weight.quant.inputs is None:
            return x
        largest = LARGEST[weight.quant.inputs.element]
        if weight.quant.is_static:
            scale = torch.tensor(INPUT_SCALE.of(weight.value).evaluate(read_array).item())
        else:
            scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / largest
        return (x / scale).clamp(-largest, largest).to(torch.float8_e4m3fn).float() * scale

    return source_network(artifact.folder, rounded)
