"""Keeping a quantised source's own codes, and telling which of them can be kept."""

from functools import reduce

from shardwright.quantization.method import Method
from shardwright.tensors import Expr, Quantized
from shardwright.tensors.derived import Elementwise
from shardwright.tensors.notes import Note, bare, leaves, notes_on
from shardwright.tensors.scales import INPUT_SCALE, TENSOR_SCALE, group_scales


class Kept(Method):
    """Nothing is chosen: the source's integers, scales and zero points are on its weights."""

    name = "exact"


def is_fp8(leaf: Expr) -> bool:
    base = bare(leaf)
    return isinstance(base, Quantized) and base.values.dtype == "float8_e4m3fn"


def is_static_fp8(leaf: Expr) -> bool:
    return TENSOR_SCALE.is_on(leaf) and INPUT_SCALE.is_on(leaf)


def source_group_size(leaf: Expr) -> int | None:
    sizes = (note.block[1] for note in notes_on(leaf) if note == group_scales(note.block[1]))
    return next(sizes, None)


def largest(note: Note, weight: Expr) -> Expr:
    """The note's largest value among the parts of a weight, each of which has one value."""
    values = list(dict.fromkeys(note.of(leaf) for leaf in leaves(weight)))
    while len(values) > 1:
        runs = (values[start : start + 2] for start in range(0, len(values), 2))
        values = [reduce(lambda a, b: Elementwise("maximum", a, b), run) for run in runs]
    return values[0]
