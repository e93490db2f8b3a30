"""The outline of a model that has no blocks to hold each tensor against its settings."""

from typing import Any

from shardwright.binding.config import Config
from shardwright.binding.consistency import check_consistency
from shardwright.binding.family import Family
from shardwright.binding.settings import special_tokens
from shardwright.binding.table import decoder_config
from shardwright.blocks import Outline
from shardwright.sources import Source
from shardwright.sources.reading import shown
from shardwright.weights.weight import Weight

UNSTATED_POSITIONS = 2048


def outline_of(source: Source, table: list[Weight], family: Family) -> Outline:
    """Refuses tensors whose names or shapes disagree with the settings."""
    config = Config(source.config)
    decoder = decoder_config(config)
    tables = [w for w in table if w.role in ("table", "head") and len(w.value.shape) == 2]
    layers = {weight.layer for weight in table} - {None}
    if not (tables and layers):
        config.refuse(
            "model_type",
            f"its tensors, such as {shown(max(source.tensors))}, lack the usual names, such as "
            "'model.embed_tokens.weight' and 'model.layers.0.self_attn.q_proj.weight'",
        )
    check_consistency(table, family, config)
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
