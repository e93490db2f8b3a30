"""Rewrites a model as the same function in the settings that TensorRT-LLM's class can have.

What the class fixes, or leaves out, moves into the weights. Folding a second time changes nothing.
"""

from dataclasses import replace
from math import isclose, log, sqrt

from shardwright.blocks import (
    MLP,
    Attention,
    Embedding,
    Layer,
    Linear,
    LongRope,
    Model,
    Norm,
    Rotary,
    YarnScaling,
    fuse,
)
from shardwright.formats.output import Recipe
from shardwright.formats.trtllm.classes import CLASSES, GATED_NAMES, GPT
from shardwright.formats.trtllm.quantization import swaps_blocks
from shardwright.tensors.scales import scaled

GROK1_EMBEDDING_MULTIPLIER = 78.38367176906169
QK_NORM_EPSILON = 1e-5
"""The Qwen class does not pass the model's own to its norms of queries and keys."""
SAME = 1e-6
"""Factors this close to 1 are the rounding of a config's decimals."""


def folded(model: Model, recipe: Recipe) -> Model:
    """What cannot be folded stays as it is, for `obstacle` to name."""
    if recipe.format != "trtllm" or model.has_cross_attention:
        return model
    stack, as_llama = model.decoder, _suits_only_llama(model, recipe)
    own_scale = _class_score_scale(model, recipe)

    def folded_layer(layer: Layer) -> Layer:
        attention, mlp = layer.attention, layer.mlp
        computed = _as_computed(model, attention, own_scale)
        if computed != attention and not _blocked(attention, computed, recipe):
            attention = _compensated(attention, computed)
        if as_llama and isinstance(mlp, MLP):
            mlp = _with_separate_gate(mlp)
        return replace(layer, attention=attention, mlp=mlp)

    embedding = stack.embedding
    if embedding and model.family == "grok1":
        embedding = _with_multiplier(embedding, GROK1_EMBEDDING_MULTIPLIER)
    layers = tuple(map(folded_layer, stack.layers))
    return replace(model, decoder=replace(stack, embedding=embedding, layers=layers))


def is_folded(model: Model, recipe: Recipe) -> bool:
    """Early versions stored every model as its source had it."""
    return folded(model, recipe) == model


def folded_like(model: Model, stored: Model, recipe: Recipe) -> Model:
    """A source's model in the form of `stored`, which an artifact's manifest describes."""
    return folded(model, recipe) if is_folded(stored, recipe) else model


def obstacle(model: Model, recipe: Recipe) -> str | None:
    """Why some attention's settings differ from the class's and cannot be folded."""
    if model.has_cross_attention:
        return None
    own_scale = _class_score_scale(model, recipe)
    attentions = (layer.attention for layer in model.decoder.layers)
    reasons = (_blocked(a, _as_computed(model, a, own_scale), recipe) for a in attentions)
    return next(filter(None, reasons), None)


def _class_score_scale(model: Model, recipe: Recipe) -> float:
    """The GPT class has a setting for it, but only one, which its quantised attentions drop."""
    attentions = [layer.attention for layer in model.decoder.layers]
    first = attentions[0]
    if model.family == "phi3small":
        return 1 / first.head_size
    is_uniform = all(attention.score_scale == first.score_scale for attention in attentions)
    if CLASSES[model.family] is GPT and is_uniform and not swaps_blocks(recipe.scheme):
        return first.score_scale
    return float(first.head_size**-0.5)


def _as_computed(model: Model, attention: Attention, score_scale: float) -> Attention:
    """The same weights, under the settings that the class would run them with."""

    def with_epsilon(norm: Norm | None) -> Norm | None:
        return norm and replace(norm, epsilon=_unless_same(norm.epsilon, QK_NORM_EPSILON))

    return replace(
        attention,
        score_scale=_unless_same(attention.score_scale, score_scale),
        rotary=attention.rotary and _with_class_magnitude(model, attention.rotary),
        q_norm=with_epsilon(attention.q_norm),
        k_norm=with_epsilon(attention.k_norm),
    )


def _unless_same(ours: float, theirs: float) -> float:
    return ours if isclose(ours, theirs, rel_tol=SAME) else theirs


def _with_class_magnitude(model: Model, rotary: Rotary) -> Rotary:
    scaling = rotary.scaling
    if isinstance(scaling, YarnScaling):
        # Only the plugin's table of cosines would carry a multiplier, and not its frequencies.
        scaling = replace(scaling, magnitude=_unless_same(scaling.magnitude, 1.0))
    elif isinstance(scaling, LongRope) and model.family != "phi3small":
        original = max(scaling.original_positions, 2)
        derived = sqrt(1 + log(max(model.decoder.max_positions / original, 1)) / log(original))
        scaling = replace(
            scaling,
            short_magnitude=_unless_same(scaling.short_magnitude, derived),
            long_magnitude=_unless_same(scaling.long_magnitude, derived),
        )
    return replace(rotary, scaling=scaling)


def _rotation_factor(attention: Attention, computed: Attention, long: bool = False) -> float:
    """Squared, because the queries make up for the keys too, whose cache keeps its range."""
    if not (attention.rotary and computed.rotary):
        return 1.0
    return (attention.rotary.magnitude(long) / computed.rotary.magnitude(long)) ** 2


def _norm_factor(norm: Norm | None, computed: Norm | None) -> float:
    """Inputs that are larger by this give the same outputs under the other epsilon."""
    return sqrt(computed.epsilon / norm.epsilon) if norm and computed else 1.0


def _blocked(attention: Attention, computed: Attention, recipe: Recipe) -> str | None:
    if computed == attention:
        return None
    factors = (_rotation_factor(attention, computed, long) for long in (False, True))
    if not isclose(*factors, rel_tol=4 * SAME):
        return "it has one LongRoPE multiplier for short and long sequences"
    if attention.clip_qkv is not None:
        return "it needs YaRN's multiplier in the queries' weights, which clip_qkv would then cut"
    if attention.q_norm and attention.q_norm.epsilon <= 0:
        return f"its norms of queries and keys have an epsilon of {QK_NORM_EPSILON:g}"
    if attention.q_norm:
        rescaled = ["attn_qkv", "attn_q", "attn_k"] if computed.q_norm != attention.q_norm else []
    else:
        rescaled = ["attn_qkv", "attn_q"]
    targets = recipe.runtime_adapters.target_modules if recipe.runtime_adapters else ()
    if touched := [name for name in rescaled if name in targets]:
        return (
            f"it needs the weights of {' and '.join(touched)} rescaled, and would not rescale "
            "their run-time adapters"
        )
    return None


def _compensated(attention: Attention, computed: Attention) -> Attention:
    """`computed`, with weights under which it gives what `attention` does."""
    size, heads = attention.head_size, attention.heads
    turned = attention.rotary.size if attention.rotary else size
    score = attention.score_scale / computed.score_scale
    rotation = _rotation_factor(attention, computed)
    if computed.q_norm:
        # The norm would undo a factor on the rows before it. Such families turn whole heads.
        assert turned == size
        q_norm = replace(computed.q_norm, weight=scaled(computed.q_norm.weight, score * rotation))
        runs = [
            (heads * size, _norm_factor(attention.q_norm, computed.q_norm)),
            (attention.kv_heads * size, _norm_factor(attention.k_norm, computed.k_norm)),
        ]
        return replace(computed, qkv=_with_scaled_outputs(attention.qkv, runs), q_norm=q_norm)
    if turned == size or rotation == 1:
        runs = [(heads * size, score * rotation)]
    else:
        runs = [(turned, score * rotation), (size - turned, score)] * heads
    return replace(computed, qkv=_with_scaled_outputs(attention.qkv, runs))


def _with_scaled_outputs(linear: Linear, runs: list[tuple[int, float]]) -> Linear:
    """`runs` give the length and the factor of each run of outputs, from the first on."""
    parts, start = [], 0
    for length, factor in runs:
        part = linear.take_outputs(range(start, start + length))
        bias = part.bias and scaled(part.bias, factor)
        parts.append(replace(part, weight=scaled(part.weight, factor), bias=bias))
        start += length
    return fuse(*parts, linear.take_outputs(range(start, linear.outputs)))


def _with_multiplier(embedding: Embedding, multiplier: float) -> Embedding:
    multiplier = _unless_same(embedding.scale, multiplier)
    weight = scaled(embedding.tokens.weight, embedding.scale / multiplier)
    return replace(embedding, tokens=replace(embedding.tokens, weight=weight), scale=multiplier)


def _suits_only_llama(model: Model, recipe: Recipe) -> bool:
    """The Phi-3 class has no stages, no head size and few gates. Llama's has plainer rotation."""
    stack = model.decoder
    attention, mlp = stack.layers[0].attention, stack.layers[0].mlp
    if model.family != "phi3" or not attention.rotary:
        return False
    is_needed = (
        recipe.split.pp > 1
        or attention.heads * attention.head_size != stack.hidden_size
        or mlp.activation not in GATED_NAMES
    )
    rotary, adapters = attention.rotary, recipe.runtime_adapters
    is_plain = rotary.size == attention.head_size and not isinstance(rotary.scaling, LongRope)
    return is_needed and is_plain and not (adapters and "mlp_h_to_4h" in adapters.target_modules)


def _with_separate_gate(mlp: MLP) -> MLP:
    if mlp.gating != "fused":
        return mlp
    linear, activated = mlp.fc.halves()
    gate = replace(linear, path=linear.path.removesuffix("fc") + "gate")
    return replace(mlp, fc=activated, gate=gate, gating="separate")
