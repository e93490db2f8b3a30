"""For each family: its TensorRT-LLM class, and the settings that only that class reads."""

from collections.abc import Callable
from math import nextafter
from typing import Any, NamedTuple

from shardwright.blocks import Experts, FeedForward, LongRope, Model, Stack
from shardwright.options import Release

Settings = dict[str, Any]
GATED_NAMES = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu", "gegelu": "gegelu"}
UNKNOWN_GATE = "gated_"
"""Starts a name that TensorRT-LLM refuses, so that it cannot run the layer without its gate."""
GPT_VARIANTS = {"gpt_bigcode": "starcoder", "fastertransformer_gpt": "gpt2"}


class ModelClass(NamedTuple):
    """`since` is the first release known to have it. An encoder's class is `EncoderModel`."""

    architecture: str
    settings: Callable[[Model, Stack], Settings]
    since: Release = (0, 0)


def _plain_name(mlp: FeedForward) -> str:
    return "gelu_new" if mlp.activation == "gelu_tanh" else mlp.activation


def _gated_name(mlp: FeedForward) -> str:
    return GATED_NAMES.get(mlp.activation, UNKNOWN_GATE + mlp.activation)


def first_experts(stack: Stack) -> Experts | None:
    return next((layer.mlp for layer in stack.layers if isinstance(layer.mlp, Experts)), None)


def _moe(experts: Experts) -> Settings:
    renormalises = int(experts.norm_order is not None)
    return {
        "num_experts": experts.count,
        "top_k": experts.top_k,
        "normalization_mode": renormalises,
    }


def _feed_forward(stack: Stack) -> Settings:
    """These classes gate a dense layer whatever its activation, but experts only by its name."""
    if experts := first_experts(stack):
        return {"hidden_act": _gated_name(experts), "moe": _moe(experts)}
    return {"hidden_act": _plain_name(stack.layers[0].mlp)}


def _rotary_share(stack: Stack) -> Settings:
    attention = stack.layers[0].attention
    if not attention.rotary:
        return {}
    share = attention.rotary.size / attention.head_size
    # The class truncates the share's product with the head size.
    falls_short = int(attention.head_size * share) < attention.rotary.size
    return {"rotary_pct": nextafter(share, 1) if falls_short else share}


def _gpt(model: Model, stack: Stack) -> Settings:
    attention, mlp = stack.layers[0].attention, stack.layers[0].mlp
    is_gated = mlp.kind == "dense" and mlp.gating != "none"
    return {
        "gpt_variant": GPT_VARIANTS.get(model.family, model.family),
        "hidden_act": _gated_name(mlp) if is_gated else _plain_name(mlp),
        "bias": attention.qkv.bias is not None,
        "q_scaling": attention.head_size**-0.5 / attention.score_scale,
        **_rotary_share(stack),
    }


def _llama(model: Model, stack: Stack) -> Settings:
    layer = stack.layers[0]
    return {
        **_feed_forward(stack),
        "attn_bias": layer.attention.qkv.bias is not None,
        "mlp_bias": layer.mlp.proj.bias is not None,
    }


def _qwen(model: Model, stack: Stack) -> Settings:
    settings = _llama(model, stack) | {"qwen_type": model.family, "seq_length": stack.max_positions}
    if model.family == "qwen3_moe":
        settings["moe_intermediate_size"] = (first_experts(stack) or stack.layers[0].mlp).width
    return settings


def _dbrx(model: Model, stack: Stack) -> Settings:
    return _feed_forward(stack) | {"clip_qkv": stack.layers[0].attention.clip_qkv, "bias": False}


def _grok1(model: Model, stack: Stack) -> Settings:
    attention, experts = stack.layers[0].attention, first_experts(stack)
    assert experts
    assert stack.embedding
    assert stack.head
    return {
        "hidden_act": _gated_name(experts),
        "attn_bias": False,
        **{f"moe_{key}": value for key, value in _moe(experts).items()},
        "max_attn_value": attention.score_cap,
        "attn_output_multiplier": attention.score_scale,
        "embedding_multiplier_scale": stack.embedding.scale,
        "output_multiplier_scale": stack.head.scale,
    }


def _phi3(model: Model, stack: Stack) -> Settings:
    return {"hidden_act": _gated_name(stack.layers[0].mlp), **_rotary_share(stack)}


def _phi3_small(model: Model, stack: Stack) -> Settings:
    attentions = [layer.attention for layer in stack.layers]
    first, mlp = attentions[0], stack.layers[0].mlp
    assert mlp.kind == "dense"
    assert stack.embedding
    assert stack.head
    dense_layers = (n for n, attention in enumerate(attentions) if not attention.sparsity)
    # With no sparse layer the pattern is never used, but the class still wants one.
    pattern = next((attention.sparsity for attention in attentions if attention.sparsity), None)
    settings = {
        **_phi3(model, stack),
        "gegelu_limit": mlp.limit,
        "mup_embedding_multiplier": stack.embedding.scale,
        "mup_width_multiplier": 1 / stack.head.scale,
        "mup_attn_multiplier": first.score_scale * first.head_size,
        "mup_use_scaling": True,
        "dense_attention_every_n_layers": next(dense_layers, len(attentions)) + 1,
        "blocksparse_block_size": pattern.block_size if pattern else 64,
        "blocksparse_homo_head_pattern": not (pattern and pattern.head_step),
        "blocksparse_num_local_blocks": pattern.local_blocks if pattern else 16,
        "blocksparse_vertical_stride": pattern.vertical_stride if pattern else 8,
    }
    if first.rotary and isinstance(scaling := first.rotary.scaling, LongRope):
        settings["longrope_short_mscale"] = scaling.short_magnitude
        settings["longrope_long_mscale"] = scaling.long_magnitude
    return settings


def _bart(model: Model, stack: Stack) -> Settings:
    layer = stack.layers[0]
    assert stack.embedding
    settings = {
        "model_type": "bart",
        "hidden_act": _plain_name(layer.mlp),
        "q_scaling": 1.0,
        "layernorm_type": 0,
        "layernorm_position": int(layer.post_norm),
        "mlp_type": 0,
        "gated_act": False,
        "relative_attention": False,
        "max_distance": 0,
        "num_buckets": 0,
        "has_position_embedding": True,
        "has_embedding_layernorm": True,
        "has_embedding_scale": stack.embedding.scale != 1,
        "has_attention_qkvo_bias": True,
        "has_mlp_bias": True,
        "has_model_final_layernorm": stack.final_norm is not None,
    }
    if not stack.head:
        return settings | {"architecture": "EncoderModel"}
    encoder, tokens = model.stacks[0].layers[0].attention, model.tokens
    return settings | {
        "has_lm_head_bias": stack.head.projection.bias is not None,
        "encoder_hidden_size": stack.hidden_size,
        "encoder_num_heads": encoder.heads,
        "encoder_head_size": encoder.head_size,
        "rescale_before_lm_head": False,
        "skip_cross_kv": False,
        "use_implicit_relative_attention": False,
        "decoder_start_token_id": tokens.decoder_start,
        "bos_token_id": tokens.bos,
        "eos_token_id": next(iter(tokens.eos), None),
        "pad_token_id": tokens.pad,
    }


GPT = ModelClass("GPTForCausalLM", _gpt)
_BART = ModelClass("DecoderModel", _bart, (0, 10))
CLASSES = {
    "bart": _BART,
    "dbrx": ModelClass("DbrxForCausalLM", _dbrx, (0, 10)),
    "fastertransformer_gpt": GPT,
    "gpt2": GPT,
    "gpt_bigcode": GPT,
    "grok1": ModelClass("Grok1ModelForCausalLM", _grok1, (0, 11)),
    "llama": ModelClass("LlamaForCausalLM", _llama),
    "mbart": _BART,
    "mistral": ModelClass("MistralForCausalLM", _llama),
    "mixtral": ModelClass("MixtralForCausalLM", _llama),
    "nougat": _BART,
    "phi3": ModelClass("Phi3ForCausalLM", _phi3, (0, 10)),
    "phi3small": ModelClass("Phi3SmallForCausalLM", _phi3_small, (0, 11)),
    "qwen2": ModelClass("Qwen2ForCausalLM", _qwen),
    "qwen3": ModelClass("Qwen3ForCausalLM", _qwen, (1, 1)),
    "qwen3_moe": ModelClass("Qwen3MoeForCausalLM", _qwen, (1, 1)),
    "santacoder": GPT,
    "starcoder2": GPT,
}


def class_of(model: Model) -> ModelClass:
    """A Phi-3 whose gate has been folded into a layer of its own is a Llama."""
    mlp = model.decoder.layers[0].mlp
    is_llama = model.family == "phi3" and mlp.kind == "dense" and mlp.gating == "separate"
    return CLASSES["llama" if is_llama else model.family]
