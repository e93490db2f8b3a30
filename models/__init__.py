"""The model families, and a source as its family reads it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from shardwright.binding import Config, Weights, require_plain_decoding, special_tokens
from shardwright.binding.adapter import merge_adapter
from shardwright.binding.family import Family
from shardwright.binding.overrides import refuse_unread
from shardwright.binding.prequantized import PrequantizedWeights, is_prequantized
from shardwright.binding.table import HEAD, decoder_config, weight_table
from shardwright.blocks import Model
from shardwright.errors import InputError, UnsupportedError
from shardwright.models.families import FAMILIES, USUAL
from shardwright.sources.source import Source
from shardwright.tensors.weight import Weight

DRAFT = "mtp.*"


def family_of(config: Mapping[str, Any]) -> Family:
    return FAMILIES.get(str(config.get("model_type")).lower(), USUAL)


def table_of(source: Source) -> list[Weight]:
    """In the order in which the tensors are stored, and without buffers."""
    family = family_of(source.config)
    values = {name: tensor.view() for name, tensor in source.tensors.items()} | source.adapted
    places = {name: next(value.views()).tensor for name, value in values.items()}
    names = sorted(values, key=lambda name: (places[name].file.name, places[name].offset))
    kept = {name: values[name] for name in names if not re.fullmatch(family.buffers, name)}
    return weight_table(kept, family, Config(source.config))


def describe(
    source: Source, overrides: Mapping[str, Any] | None = None
) -> tuple[Model, dict[str, str]]:
    """The source's blocks, and the reason for each tensor that they leave out."""
    config, blocks = Config(source.config), family_of(source.config).blocks
    config.text("model_type", "")
    if blocks is None:
        known = ", ".join(name for name, family in FAMILIES.items() if family.blocks)
        reason = f"rank files and engines are only for {known}. For others, use --format hf"
        config.refuse("model_type", reason, UnsupportedError)
    weights = Weights(source.tensors, source.adapted)
    if is_prequantized(config, source.tensors):
        weights = PrequantizedWeights(config, source.tensors)
    require_plain_decoding(config)
    model = blocks(config, weights)
    weights.ignore(DRAFT, "a draft layer, which only --format hf carries")
    weights.check_all_used()
    tokens = special_tokens(Config(source.generation_config), config, defaults=model.tokens)
    refuse_unread(config, overrides or {})
    return replace(model, tokens=tokens).with_paths(), weights.ignored


def with_adapter(
    source: Source, adapter: Source, leave_out: tuple[str, ...] = ()
) -> tuple[Source, tuple[str, ...]]:
    """The source as it was trained, and the adapter's tensors for the modules of `leave_out`."""
    config, family = Config(source.config), family_of(source.config)
    if is_prequantized(config, source.tensors):
        raise InputError("--lora cannot be merged into a quantised source; give its original")
    key, has_head = "tie_word_embeddings", any(map(HEAD.fullmatch, source.tensors))
    tied = decoder_config(config).flag(key, family.ties_by_default or not has_head)
    stackings = {weight.stacking for weight in table_of(source)} - {None, "outputs_first"}
    has_own_table = any(name.endswith("embed_tokens.weight") for name in source.tensors)

    def stored_name(module: str) -> str:
        renamed = module
        for pattern, replacement in family.stored_names:
            renamed = re.sub(pattern, replacement, renamed)
        return module if module.endswith("embed_tokens") and has_own_table else renamed

    merged = merge_adapter(
        source,
        adapter,
        tied=config.flag(key, tied) if "text_config" in source.config else tied,
        inputs_first=family.is_conv1d,
        experts_inputs_first=bool(stackings),
        stored_name=stored_name,
        leave_out=leave_out,
    )
    adapted = replace(source, config=merged.settings(source.config), adapted=merged.tensors)
    return adapted, merged.left_out
