"""The KV cache: the one place where it is written and read."""

from shardwright.blocks import Attention
from shardwright.graph.emitter import Emitter
from shardwright.graph.nodes import Value
from shardwright.graph.rounding import rounded
from shardwright.quantization.peaks import CACHE_CODES


def through_cache(
    emit: Emitter,
    attention: Attention,
    layer: int,
    side: str,
    new: Value,
    starts: Value,
    length: Value,
) -> Value:
    """Write `[batch, kv_heads, tokens, head_size]` at each row's start; read `length` slots.

    `side` is `key` or `value`.
    """
    is_cross = attention.kind == "cross"
    name = f"{layer}.cross_{side}" if is_cross else f"{layer}.{side}"
    slots = "encoder_slots" if is_cross else "slots"
    shape = ("batch", attention.kv_heads, slots, attention.head_size)
    past, written = emit.graph.input(f"past.{name}", emit.dtype, shape), new
    if kind := emit.weights.recipe.kv_cache:
        scale = emit.weights.cache_scale(attention.qkv)
        # TensorRT's cache takes only floats, so it holds what the codes stand for.
        written = rounded(new, CACHE_CODES[kind], scale)
    read = emit.graph.scatter(f"present.{name}", past, written, starts).slice(2, 0, length)
    if emit.taps:
        width = attention.kv_heads * attention.head_size
        by_token = (u.transpose(0, 2, 1, 3).reshape(-1, width) for u in (new, read))
        emit.tap(f"{attention.qkv.path}.{side}", *by_token)
    return read
