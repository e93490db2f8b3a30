"""`config.json`: the keys that every TensorRT-LLM model class reads."""

import json
from typing import Any

from shardwright.binding.trtllm import ModelClass, first_experts, stated_layer
from shardwright.blocks import (
    LinearScaling,
    Llama3Scaling,
    LongRope,
    Model,
    Rotary,
    Split,
    Stack,
    YarnScaling,
)
from shardwright.errors import InputError
from shardwright.formats.output import Recipe
from shardwright.formats.trtllm.classes import class_of
from shardwright.formats.trtllm.limits import limit
from shardwright.formats.trtllm.quantization import quantization_settings

EXPERT_MAPPING_SINCE = (0, 11)
UNEVEN_STAGES_SINCE = (0, 20)
LAST_RELEASE_WITH_CHECKPOINTS = (1, 2)
REJECTED = "NotLoadableAs"
"""Starts the name of an architecture that TensorRT-LLM does not have, so that it stops there."""


def stack_config(model: Model, stack: Stack, recipe: Recipe) -> dict[str, Any]:
    _check_release(stack, recipe)
    own = class_of(model)
    config = _loadable(own, model, stack, recipe) if own else {"architecture": model.family}
    if found := limit(model, recipe):
        config["architecture"] = f"{REJECTED}{config['architecture']}"
        config["not_loadable_because"] = found.reason
    return config


def _loadable(own: ModelClass, model: Model, stack: Stack, recipe: Recipe) -> dict[str, Any]:
    maps_experts = first_experts(stack) is not None and recipe.release >= EXPERT_MAPPING_SINCE
    layer = stated_layer(stack)
    attention = layer.attention
    config = {
        "architecture": own.architecture,
        "dtype": recipe.dtype,
        "hidden_size": stack.hidden_size,
        "intermediate_size": layer.mlp.width,
        "num_hidden_layers": len(stack.layers),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_size": attention.head_size,
        "vocab_size": stack.vocab_size,
        "max_position_embeddings": stack.max_positions,
        "norm_epsilon": layer.attention_norm.epsilon,
        "position_embedding_type": "alibi" if attention.alibi else "learned_absolute",
        **(_rotary(attention.rotary) if attention.rotary else {}),
        "use_parallel_embedding": recipe.split.embedding_axis is not None,
        "embedding_sharding_dim": recipe.split.embedding_axis or 0,
        "mapping": _mapping(recipe.split, maps_experts),
        "quantization": quantization_settings(stack, recipe),
    }
    if adapters := recipe.runtime_adapters:
        config["lora_target_modules"] = adapters.targets_in(stack)
        config["max_lora_rank"] = adapters.max_rank
    return config | own.settings(model, stack)


def config_text(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2) + "\n"


def _check_release(stack: Stack, recipe: Recipe) -> None:
    if recipe.release > LAST_RELEASE_WITH_CHECKPOINTS:
        raise InputError(
            "TensorRT-LLM 1.3 and later load no rank checkpoints. Use --trtllm-version 1.2 or older"
        )
    if recipe.split.moe_ep > 1 and recipe.release < EXPERT_MAPPING_SINCE:
        raise InputError("--moe-ep needs --trtllm-version 0.11 or later")
    layers, pp = len(stack.layers), recipe.split.pp
    if layers % pp and recipe.release < UNEVEN_STAGES_SINCE:
        raise InputError(
            f"{layers} layers do not divide into {pp} stages, and TensorRT-LLM before 0.20 would "
            f"drop the last {layers % pp}. Use a --pp that divides {layers}, or a later "
            "--trtllm-version"
        )


def _mapping(split: Split, has_experts: bool) -> dict[str, int]:
    mapping = {"world_size": split.world_size, "tp_size": split.tp, "pp_size": split.pp}
    # The loader resets moe_ep_size to 1 unless moe_tp_size comes with it.
    experts = {"moe_tp_size": split.moe_tp, "moe_ep_size": split.moe_ep}
    return mapping | experts if has_experts else mapping


def _rotary(rotary: Rotary) -> dict[str, Any]:
    scaling: dict[str, Any] | None = None
    match rotary.scaling:
        case LongRope(short_factors, long_factors, original):
            return {
                "position_embedding_type": "long_rope",
                "rotary_base": rotary.base,
                "original_max_position_embeddings": original,
                "longrope_scaling_short_factors": short_factors,
                "longrope_scaling_long_factors": long_factors,
            }
        case LinearScaling(factor):
            scaling = {"type": "linear", "factor": factor}
        case Llama3Scaling(factor, low, high, original):
            scaling = {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": low,
                "high_freq_factor": high,
                "original_max_position_embeddings": original,
            }
        case YarnScaling(factor, original, _, beta_fast, beta_slow):
            scaling = {
                "type": "yarn",
                "factor": factor,
                "original_max_position_embeddings": original,
                "beta_fast": beta_fast,
                "beta_slow": beta_slow,
                # These give a multiplier of 1. The source's is in the queries' weights.
                "mscale": 0.0,
                "mscale_all_dim": 0.0,
            }
    return {
        "position_embedding_type": "rope_gptj" if rotary.adjacent_pairs else "rope_gpt_neox",
        "rotary_base": rotary.base,
        "rotary_scaling": scaling,
    }
