"""The model families. `FAMILIES` leads from a `model_type` to the function that describes it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardwright.binding import Config, Weights, require_plain_decoding, special_tokens
from shardwright.binding.adapter import AdaptedWeights
from shardwright.binding.overrides import refuse_unread
from shardwright.binding.prequantized import PrequantizedWeights, is_prequantized
from shardwright.blocks import Model
from shardwright.errors import InputError
from shardwright.models import (
    bart,
    dbrx,
    fastertransformer_gpt,
    gpt2,
    gpt_bigcode,
    grok1,
    llama,
    mistral,
    mixtral,
    nougat,
    phi3,
    phi3small,
    qwen2,
    qwen3,
    qwen3_moe,
    starcoder2,
)
from shardwright.sources.source import Source
from shardwright.tensors import Expr

FAMILIES: dict[str, Callable[[Config, Weights], Model]] = {
    "bart": bart.Bart.describe,
    "dbrx": dbrx.describe,
    "fastertransformer_gpt": fastertransformer_gpt.FasterTransformerGpt.describe,
    "gpt2": gpt2.describe,
    "gpt_bigcode": gpt_bigcode.GptBigCode.describe,
    "grok1": grok1.describe,
    "llama": llama.Llama.describe,
    "mbart": bart.MBart.describe,
    "mistral": mistral.Mistral.describe,
    "mixtral": mixtral.Mixtral.describe,
    "phi3": phi3.Phi3.describe,
    "phi3small": phi3small.Phi3Small.describe,
    "qwen2": qwen2.Qwen2.describe,
    "qwen3": qwen3.Qwen3.describe,
    "qwen3_moe": qwen3_moe.Qwen3Moe.describe,
    "starcoder2": starcoder2.StarCoder2.describe,
    "vision-encoder-decoder": nougat.describe,
}


def describe(
    source: Source, adapter: Source | None = None, overrides: Mapping[str, Any] | None = None
) -> tuple[Model, dict[str, str]]:
    """The model in a source, and the reason for each tensor that it leaves out."""
    return _describe(source, AdaptedWeights(source, adapter) if adapter else None, overrides)


def adapted_tensors(source: Source, adapter: Source) -> dict[str, Expr]:
    """What the adapter makes of the source's tensors. Only a family knows their orientation."""
    adapted = AdaptedWeights(source, adapter)
    _describe(source, adapted)
    return adapted.changed


def _describe(
    source: Source, adapted: AdaptedWeights | None, overrides: Mapping[str, Any] | None = None
) -> tuple[Model, dict[str, str]]:
    config = Config(adapted.settings(source.config) if adapted else source.config)
    weights = adapted or Weights(source.tensors)
    model_type = config.text("model_type", "")
    if model_type not in FAMILIES:
        config.refuse("model_type", f"the supported architectures are {', '.join(FAMILIES)}")
    if is_prequantized(config, source.tensors):
        if adapted:
            raise InputError("--lora cannot be merged into a quantised source; give its original")
        weights = PrequantizedWeights(config, source.tensors)
    require_plain_decoding(config)
    model = FAMILIES[model_type](config, weights)
    weights.check_all_used()
    model = adapted.finished(model) if adapted else model
    tokens = special_tokens(Config(source.generation_config), config, defaults=model.tokens)
    refuse_unread(config, overrides or {})
    return replace(model, tokens=tokens).with_paths(), weights.ignored
