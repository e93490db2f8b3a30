"""The models that TensorRT-LLM's classes would run wrongly or cannot load, even when folded."""

from collections.abc import Iterator
from typing import NamedTuple

from shardwright.blocks import Attention, Model, Split, Stack, YarnScaling
from shardwright.formats.output import Recipe
from shardwright.formats.trtllm.classes import UNKNOWN_GATE, class_of, first_experts
from shardwright.formats.trtllm.folding import is_folded, obstacle
from shardwright.formats.trtllm.names import RENAMED_ENCODER_DECODER
from shardwright.formats.trtllm.quantization import unloadable
from shardwright.options import Release

PARTIAL_ROTARY_PHI3_SINCE = (0, 20)
YARN_SINCE = (1, 2)
"""The earliest release that is known to apply it. Some before it accept it and do not."""


class Limit(NamedTuple):
    """`reason` calls TensorRT-LLM "it". `cure` is a change that would suit it, if there is one."""

    reason: str
    cure: str | None = None


def limit(model: Model, recipe: Recipe) -> Limit | None:
    """Why TensorRT-LLM must not be given this checkpoint, if it must not."""
    return next(_limits(model, recipe), None)


def _limits(model: Model, recipe: Recipe) -> Iterator[Limit]:
    if not is_folded(model, recipe):
        yield Limit(
            "the artifact was stored without the changes to its weights that the class needs",
            "convert the original source again",
        )
    for stack in model.stacks:
        yield from _of_blocks(model, stack)
    if class_of(model).architecture.startswith("Phi3"):
        yield from _of_phi3(model.decoder, recipe)
    if reason := obstacle(model, recipe):
        yield Limit(reason)
    yield from _of_release(model, recipe)
    for stack in model.stacks:
        if reason := unloadable(model, stack, recipe):
            yield Limit(reason, "choose another --quant or --exclude")


def _of_blocks(model: Model, stack: Stack) -> Iterator[Limit]:
    first, experts = stack.layers[0], first_experts(stack)
    if first.attention.q_norm and first.attention.dense.bias:
        yield Limit("its Qwen class leaves out the bias of the attention's output")
    if first.post_norm and not model.has_cross_attention:
        yield Limit("its GPT class normalises only before each block")
    if class_of(model).settings(model, stack)["hidden_act"].startswith(UNKNOWN_GATE):
        yield Limit(f"its class has no gated {first.mlp.activation}")
    if experts and any(layer.mlp.kind == "dense" for layer in stack.layers):
        yield Limit("its class has experts in every layer or in none")
    if experts and experts.top_k > 1 and experts.norm_order not in (None, 1):
        yield Limit(
            "it divides the chosen experts' weights by their sum, where the source takes their "
            f"{experts.norm_order:g}-norm"
        )


def _of_phi3(stack: Stack, recipe: Recipe) -> Iterator[Limit]:
    attention, tp = stack.layers[0].attention, recipe.split.tp
    if attention.heads * attention.head_size != stack.hidden_size:
        yield Limit("its Phi-3 class derives the head size from the hidden size")
    if recipe.split.pp > 1:
        yield Limit("its Phi-3 class has no pipeline stages", "use --pp 1")
    is_partial = attention.rotary and attention.rotary.size < attention.head_size
    if is_partial and recipe.release < PARTIAL_ROTARY_PHI3_SINCE:
        yield _too_early("its Phi-3 class may rotate whole heads", PARTIAL_ROTARY_PHI3_SINCE)
    sparse = next((layer.attention for layer in stack.layers if layer.attention.sparsity), None)
    if sparse and not _keeps_sparse_pattern(sparse, tp):
        sizes = (n for n in range(1, sparse.heads + 1) if not sparse.misfit(Split(n)))
        fitting = ", ".join(str(n) for n in sizes if _keeps_sparse_pattern(sparse, n))
        yield Limit(
            "its block-sparse mask numbers the heads from 0 on each rank", f"use --tp {fitting}"
        )


def _keeps_sparse_pattern(attention: Attention, tp: int) -> bool:
    """The kernel derives both a head's number and the step between heads from the rank's heads."""
    pattern, own = attention.sparsity, attention.heads // tp
    assert pattern
    step = max(1, pattern.vertical_stride // own) if pattern.head_step else 0
    shifts = (head % own * step - head * pattern.head_step for head in range(attention.heads))
    return not any(shift % pattern.vertical_stride for shift in shifts)


def _of_release(model: Model, recipe: Recipe) -> Iterator[Limit]:
    (architecture, _, since), stack = class_of(model), model.decoder
    if recipe.release < since:
        yield _too_early(f"it is not known to have {architecture}", since)
    rotary = stack.layers[0].attention.rotary
    if rotary and isinstance(rotary.scaling, YarnScaling) and recipe.release < YARN_SINCE:
        yield _too_early("it is not known to apply YaRN", YARN_SINCE)
    is_padded = stack.vocab_size % recipe.split.tp
    if model.has_cross_attention and is_padded and recipe.release < RENAMED_ENCODER_DECODER:
        reason, cure = _too_early("its decoder takes no padded vocabulary", RENAMED_ENCODER_DECODER)
        yield Limit(reason, f"{cure}, or a --tp that divides {stack.vocab_size}")


def _too_early(reason: str, since: Release) -> Limit:
    release = ".".join(map(str, since))
    return Limit(f"before {release}, {reason}", f"use --trtllm-version {release} or later")
