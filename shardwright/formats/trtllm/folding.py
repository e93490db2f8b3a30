"""Rewrites a model as the same function in the settings that TensorRT-LLM's class can have.

What the class fixes, or leaves out, moves into the weights. Folding a second time changes nothing.
"""

from collections.abc import Callable
from dataclasses import replace
from math import isclose, sqrt

from shardwright.binding.trtllm import SAME, ModelClass, unless_same
from shardwright.blocks import (
    Attention,
    Block,
    Linear,
    LongRope,
    Model,
    Norm,
    Rotary,
    Stack,
    YarnScaling,
    fuse,
)
from shardwright.formats.output import Recipe
from shardwright.formats.trtllm.classes import class_of, target_of
from shardwright.weights.scales import scaled


def folded(model: Model, recipe: Recipe) -> Model:
    """What cannot be folded stays as it is, for `obstacle` to name."""
    if recipe.format != "trtllm" or not (own := class_of(model)):
        return model
    as_computed = _as_computed(own, model.decoder, recipe)

    def fold(block: Block) -> Block:
        if not isinstance(block, Attention) or (computed := as_computed(block)) == block:
            return block
        return block if _blocked(block, computed, recipe) else _compensated(block, computed)

    return own.folded(replace(model, decoder=model.decoder.with_blocks(fold)), target_of(recipe))


def is_folded(model: Model, recipe: Recipe) -> bool:
    """Early versions stored every model as its source had it."""
    return folded(model, recipe) == model


def folded_like(model: Model, stored: Model, recipe: Recipe) -> Model:
    """A source's model in the form of `stored`, which an artifact's manifest describes."""
    return folded(model, recipe) if is_folded(stored, recipe) else model


def obstacle(own: ModelClass, stack: Stack, recipe: Recipe) -> str | None:
    """Why some attention's settings differ from the class's and cannot be folded."""
    as_computed = _as_computed(own, stack, recipe)
    reasons = (_blocked(block, as_computed(block), recipe) for block in stack.blocks_of(Attention))
    return next(filter(None, reasons), None)


def _as_computed(own: ModelClass, stack: Stack, recipe: Recipe) -> Callable[[Attention], Attention]:
    """Gives an attention's weights under the settings that the class would run them with."""
    score_scale = own.score_scale(stack, target_of(recipe))

    def with_epsilon(norm: Norm | None) -> Norm | None:
        if norm is None or own.qk_norm_epsilon is None:
            return norm
        return replace(norm, epsilon=unless_same(norm.epsilon, own.qk_norm_epsilon))

    def with_magnitude(rotary: Rotary) -> Rotary:
        scaling = rotary.scaling
        if isinstance(scaling, YarnScaling):
            # Only the plugin's table of cosines would carry a multiplier, and not its frequencies.
            scaling = replace(scaling, magnitude=unless_same(scaling.magnitude, 1.0))
        elif isinstance(scaling, LongRope):
            scaling = own.long_rope(stack, scaling)
        return replace(rotary, scaling=scaling)

    return lambda attention: replace(
        attention,
        score_scale=unless_same(attention.score_scale, score_scale),
        rotary=attention.rotary and with_magnitude(attention.rotary),
        q_norm=with_epsilon(attention.q_norm),
        k_norm=with_epsilon(attention.k_norm),
    )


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
    if computed.q_norm and attention.q_norm and attention.q_norm.epsilon <= 0:
        return f"its norms of queries and keys have an epsilon of {computed.q_norm.epsilon:g}"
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
