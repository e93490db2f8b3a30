"""The network of a source, or of a published folder as a server would run it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.artifact import Artifact
from shardwright.forward.corrections import as_santacoder
from shardwright.forward.network import Network, Tap
from shardwright.forward.own import OWN_NETWORKS
from shardwright.forward.parameters import ConvertedParameters, Parameters
from shardwright.forward.transformers_network import TransformersNetwork, empty_model
from shardwright.sources import Source, read_array
from shardwright.tensors import Expr, Reader
from shardwright.tensors.quant import LARGEST
from shardwright.tensors.scales import INPUT_SCALE

VISION_DECODER = "decoder."


def source_network(
    source: Source,
    tap: Tap = lambda names, expert, x: x,
    *,
    read: Reader = read_array,
    device: str = "cpu",
    adapt: Callable[[Parameters], Parameters] = lambda parameters: parameters,
) -> Network:
    """Of a vision-encoder-decoder, only the decoder is run. `adapt` may change any parameter."""
    values: Mapping[str, Expr] = {n: t.view() for n, t in source.tensors.items()} | source.adapted
    config: Any = source.config
    model_type, root = str(config.get("model_type")).lower(), ""
    if own := OWN_NETWORKS.get(model_type):
        return own(config, adapt(Parameters(values, read, own.ties(config))), tap, device)
    if model_type == "vision-encoder-decoder":
        config, root = config["decoder"], VISION_DECODER
    if any(name.endswith(".attn.kv_attn.weight") for name in values):
        model = empty_model(config | {"model_type": "gpt_bigcode", "multi_query": True}, device)
        as_santacoder(model)
    else:
        model = empty_model(config, device)
    parameters = adapt(ConvertedParameters(model, values, read, root))
    return TransformersNetwork(model, parameters, tap, device)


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
