"""The outline of a model that has no blocks to hold each tensor against its settings."""

import re
from collections import defaultdict
from typing import Any

from shardwright.binding.config import Config
from shardwright.binding.family import Family
from shardwright.binding.settings import special_tokens
from shardwright.binding.table import decoder_config
from shardwright.blocks import Outline
from shardwright.errors import InputError
from shardwright.sources import Source
from shardwright.sources.reading import shown
from shardwright.weights.weight import Weight

UNSTATED_POSITIONS = 2048
ONE_EXPERT = re.compile(r"(?P<block>.*\bexperts)\.(?P<number>\d{1,9})\.(?P<part>.+)")
EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")


def outline_of(source: Source, table: list[Weight], family: Family) -> Outline:
    """Refuses what the headers show to be wrong."""
    config = Config(source.config)
    decoder = decoder_config(config)
    tables = [w for w in table if w.role in ("table", "head") and len(w.value.shape) == 2]
    layers = {weight.layer for weight in table} - {None}
    if not (tables and layers):
        config.refuse(
            "model_type",
            "Shardwright does not know that family, and its tensors lack the usual names, such as "
            "'model.embed_tokens.weight' and 'model.layers.0.self_attn.q_proj.weight'",
        )
    _check_tables(tables, table, config)
    _check_layers(table, family, decoder)
    _check_experts(table, decoder)
    is_paired = any(".encoder_attn." in weight.name for weight in table)
    has_encoder = any("encoder.layers." in w.name for w in table if w.layer is not None)
    stacks = ("encoder", "decoder") if has_encoder else ("decoder",)
    vocab_size, hidden_size = tables[0].value.shape
    return Outline(
        family=config.text("model_type"),
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        max_positions=decoder.count("max_position_embeddings", UNSTATED_POSITIONS),
        layers={role: decoder.count(f"{role}_layers", len(layers)) for role in stacks},
        has_cross_attention=is_paired,
        tokens=special_tokens(
            Config(source.generation_config), Config({**decoder.values, **_set(config)})
        ),
    )


def _set(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.values.items() if value is not None}


def _check_tables(tables: list[Weight], table: list[Weight], config: Config) -> None:
    decoder = decoder_config(config)
    for weight in tables:
        for key, size in zip(("vocab_size", "hidden_size"), weight.value.shape, strict=True):
            if decoder.count(key, size) != size:
                decoder.refuse(key, f"{shown(weight.name)} has shape {list(weight.value.shape)}")
    ties = (section.values.get("tie_word_embeddings") for section in (config, decoder))
    has_head = any(re.search("head|embed_out|^output", w.name) for w in table if w.layer is None)
    if {tie for tie in ties if isinstance(tie, bool)} == {False} and not has_head:
        raise InputError("the source lacks 'lm_head.weight', and its settings tie no table")


def _check_layers(table: list[Weight], family: Family, decoder: Config) -> None:
    numbered = (re.match(rf"(?:{family.prefix})\.(?P<n>\d{{1,9}})\.", w.name) for w in table)
    layers = {int(found["n"]) for found in numbered if found}
    depth = decoder.count("num_hidden_layers", None)
    if not layers or depth is None:
        return
    if (missing := min(set(range(len(layers) + 1)) - layers)) < depth:
        decoder.refuse("num_hidden_layers", f"the source has no tensors for layer {missing}")
    stated = (decoder.values.get(key) for key in DRAFT_LAYERS)
    drafts = max((n for n in stated if type(n) is int), default=0)
    if max(layers) >= depth + max(drafts, family.has_draft_layer):
        decoder.refuse("num_hidden_layers", f"the source has tensors for layer {max(layers)}")


def _check_experts(table: list[Weight], decoder: Config) -> None:
    key = decoder.spelling(*EXPERT_COUNTS)
    count = decoder.values.get(key)
    numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
    for weight in (weight for weight in table if weight.role == "experts"):
        if found := ONE_EXPERT.fullmatch(weight.name):
            numbers[found["block"], found["part"]].add(int(found["number"]))
        elif weight.stacking and type(count) is int and weight.value.shape[0] != count:
            decoder.refuse(key, f"{shown(weight.name)} holds {weight.value.shape[0]} experts")
    for (block, part), present in numbers.items():
        missing = min(set(range(len(present) + 1)) - present)
        if missing < max(present) or (type(count) is int and missing < count):
            raise InputError(f"the source lacks the tensor {shown(f'{block}.{missing}.{part}')}")
        if type(count) is int and missing > count:
            decoder.refuse(key, f"{shown(block)} has {missing} experts")
