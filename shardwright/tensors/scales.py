"""The notes that quantised sources and calibration put on weights, and that schemes read.

A real value is its stored value times its scale.
"""

from shardwright.tensors.expressions import Expr, Quantized, Scaled
from shardwright.tensors.notes import WHOLE, Note, bare, map_leaves, noted, notes_on

INPUT_SCALE = Note("input_scale", (WHOLE, WHOLE))
"""Of the layer's rounded input. All experts of a layer have the same."""
CACHE_SCALE = Note("cache_scale", (WHOLE, WHOLE))
"""On `qkv`: of the keys and values in the cache."""
TENSOR_SCALE = Note("tensor_scale", (WHOLE, WHOLE))
ROW_SCALES = Note("row_scales", (1, WHOLE))
SMOOTHER = Note("smoother", (WHOLE, 1))
"""Weights are multiplied by it before they are rounded, and inputs divided."""

INPUT_MULTIPLIERS = Note("input_multipliers", (WHOLE, 1))
"""The reciprocal of the smoother, which AWQ stores."""

TO_INT = Note("to_int", (WHOLE, WHOLE))
"""The reciprocal of the input's scale, which static SmoothQuant stores with the next two."""
ACCUMULATOR_SCALES = Note("accumulator_scales", (1, WHOLE))
OUTPUT_SCALE = Note("output_scale", (WHOLE, WHOLE))

INTEGERS = Note("integers", (1, 1), 0, "int8")
"""A source's own, of 8 or 4 bits."""


def group_limits(group_size: int) -> Note:
    """The magnitudes at which smoothed weights are clipped."""
    return Note("group_limits", (1, group_size))


def group_scales(group_size: int) -> Note:
    return Note("group_scales", (1, group_size), 0)


def group_offsets(group_size: int) -> Note:
    """What is added to integer times scale."""
    return Note("group_offsets", (1, group_size), 0)


def scaled(weight: Expr, factor: float) -> Expr:
    """`weight` times a positive number. Codes are kept, and their scales take the factor."""

    def follows(note: Note) -> bool:
        of_groups = (of(note.block[1]) for of in (group_limits, group_scales, group_offsets))
        return note in (TENSOR_SCALE, ROW_SCALES, ACCUMULATOR_SCALES, *of_groups)

    def scaled_leaf(leaf: Expr) -> Expr:
        notes = {n: Scaled(v, factor) if follows(n) else v for n, v in notes_on(leaf).items()}
        if isinstance(base := bare(leaf), Quantized):
            return noted(Quantized(base.values, Scaled(base.scales, factor)), notes)
        return noted(Scaled(base, factor), notes)

    return weight if factor == 1 else map_leaves(weight, scaled_leaf)
