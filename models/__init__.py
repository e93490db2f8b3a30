"""The model families. `FAMILIES` leads from a `model_type` to the function that describes it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from shardwright.binding import Config, Weights, require_plain_decoding, special_tokens
from shardwright.binding.adapter import Merged, merge_adapter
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
TIED_BY_DEFAULT = {"bart", "gpt2", "gpt_bigcode", "mbart", "phi3small", "starcoder2"}
VISION_ENCODER = ("encoder.*", "enc_to_dec_proj.*")


def describe(
    source: Source, adapter: Source | None = None, overrides: Mapping[str, Any] | None = None
) -> tuple[Model, dict[str, str]]:
    """The model in a source, and the reason for each tensor that it leaves out."""
    config, weights, left_out = Config(source.config), Weights(source.tensors), {}
    model_type = config.text("model_type", "")
    if model_type not in FAMILIES:
        config.refuse("model_type", f"the supported architectures are {', '.join(FAMILIES)}")
    if is_prequantized(config, source.tensors):
        if adapter:
            raise InputError("--lora cannot be merged into a quantised source; give its original")
        weights = PrequantizedWeights(config, source.tensors)
    elif adapter:
        merged = _merged(source, adapter)
        config = Config(merged.settings(source.config))
        weights = Weights(source.tensors, merged.tensors)
        left_out = dict.fromkeys(merged.left_out, "it adapts a part that is not converted")
    require_plain_decoding(config)
    model = FAMILIES[config.text("model_type", "")](config, weights)
    weights.check_all_used()
    tokens = special_tokens(Config(source.generation_config), config, defaults=model.tokens)
    refuse_unread(config, overrides or {})
    return replace(model, tokens=tokens).with_paths(), weights.ignored | left_out


def adapted_tensors(source: Source, adapter: Source) -> dict[str, Expr]:
    """The tensors that the adapter changes or adds, named and oriented as the source's are."""
    return _merged(source, adapter).tensors


def _merged(source: Source, adapter: Source) -> Merged:
    config = Config(source.config)
    has_vision = config.text("model_type", "") == "vision-encoder-decoder"
    decoder = config.section("decoder") if has_vision else config
    model_type = decoder.text("model_type", "")
    return merge_adapter(
        source,
        adapter,
        tied=decoder.flag("tie_word_embeddings", model_type in TIED_BY_DEFAULT),
        inputs_first=model_type == "gpt2",
        leave_out=VISION_ENCODER if has_vision else (),
    )
