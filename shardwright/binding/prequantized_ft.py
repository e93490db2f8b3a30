"""The int8 weights and scales that a SmoothQuant export keeps beside FasterTransformer's floats.

Its norms and float weights are already smoothed.
"""

from dataclasses import replace

from shardwright.errors import InputError
from shardwright.sources.source import Source
from shardwright.weights import Expr, Fill, StoredTensor, View
from shardwright.weights.attached import ScaleKind, attach_scales, map_leaves
from shardwright.weights.scales import (
    ACCUMULATOR_SCALES,
    CACHE_SCALE,
    INTEGERS,
    OUTPUT_SCALE,
    ROW_SCALES,
    SMOOTHER,
    TO_INT,
)

QKV = "attention.query_key_value"


def with_exported_scales(
    weight: Expr, source: Source, weight_scales: str | None, with_cache: bool
) -> Expr:
    """`weight_scales` picks the export's `per-channel` or `per-tensor` integers, or neither."""
    if "model.layers.0.attention.dense.scale_y_quant_orig" not in source.tensors:
        return weight

    def with_notes(leaf: Expr) -> Expr:
        assert isinstance(leaf, View)
        export, kinds = _Export(leaf, source), {}
        if weight_scales:
            kinds = export.scales(weight_scales == "per-channel")
        if with_cache and export.module.endswith(QKV):
            kinds[CACHE_SCALE] = export.number("scale_y_quant_orig")
        return attach_scales(leaf, kinds)

    return map_leaves(weight, with_notes)


class _Export:
    """`floats` are some outputs of one stored rank's `[inputs, outputs]` matrix."""

    def __init__(self, floats: View, source: Source) -> None:
        self._floats, self._source = floats, source
        self.module, _, self._rank = floats.tensor.name.rpartition(".weight.")

    def scales(self, by_channel: bool) -> dict[ScaleKind, Expr]:
        integers = self._tensor(f"weight.int8{'.col' if by_channel else ''}.{self._rank}")
        return {
            INTEGERS: replace(self._floats, tensor=integers),
            SMOOTHER: Fill(SMOOTHER.shape_for(self._floats), 1.0),
            ROW_SCALES: self._by_row("scale_w_quant_orig", by_channel),
            ACCUMULATOR_SCALES: self._by_row("scale_y_accum_quant", by_channel),
            TO_INT: self.number("scale_x_orig_quant"),
            OUTPUT_SCALE: self.number("scale_y_quant_orig"),
        }

    def number(self, part: str) -> View:
        return View(self._tensor(part), 0, (1, 1), (0, 0))

    def _by_row(self, part: str, by_channel: bool) -> View:
        shape, first = (self._floats.shape[0], 1), self._floats.first
        if by_channel:
            is_whole = self.module.endswith(("attention.dense", "dense_4h_to_h"))
            suffix = "col" if is_whole else f"col.{self._rank}"
            return View(self._tensor(f"{part}.{suffix}"), first, shape, (1, 0))
        scales = self._tensor(part)
        if not self.module.endswith(QKV):
            return View(scales, 0, shape, (0, 0))
        # This file covers all ranks: Q's one scale for each query, then K's, then V's.
        hidden, width = self._floats.tensor.shape
        queries = hidden // self._source.config["tensor_parallelism"]
        keys, all_keys = (width - queries) // 2, (scales.shape[0] - hidden) // 2
        if first >= queries:
            side, within = divmod(first - queries, keys)
            first = hidden + side * all_keys + within
        return View(scales, first, shape, (1, 0))

    def _tensor(self, part: str) -> StoredTensor:
        if tensor := self._source.tensors.get(f"{self.module}.{part}"):
            return tensor
        raise InputError(
            f"the SmoothQuant export lacks {self.module}.{part}.bin. Copy it there, or give "
            "--calibration to quantise the float weights afresh"
        )
