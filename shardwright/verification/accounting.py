"""Holds each tensor of a source against what a Hugging Face folder has for it."""

from collections.abc import Iterable, Iterator
from math import prod
from operator import attrgetter

import numpy as np

from shardwright.artifact.verification import TensorError
from shardwright.formats.hf.checkpoint import in_rows
from shardwright.sources import read_array
from shardwright.verification.measures import LEAST_PEAK, UNBOUNDED, row_errors
from shardwright.verification.stored import tensor_error
from shardwright.weights import Array, Expr, View
from shardwright.weights.attached import matrices
from shardwright.weights.weight import Weight

BAND_ELEMENTS = 1 << 22


class Accounts:
    """Each is quantised or cast within its limit, or else is carried byte for byte."""

    def __init__(self, table: Iterable[Weight], stored: dict[str, Weight]) -> None:
        self._open = {weight.name: weight for weight in table}
        self._stored, self._surplus = stored, dict.fromkeys(stored)
        self._tables = [name for name, w in self._open.items() if w.role in ("table", "head")]

    def worst(self, names: Iterable[str] | None) -> tuple[TensorError | None, TensorError | None]:
        """Among the floats and among the quantised matrices. None stands for all that are left."""
        floats: list[TensorError] = []
        quantized: list[TensorError] = []
        for name in sorted(self._open.keys() & set(self._open if names is None else names)):
            weight = self._open.pop(name)
            is_split = name not in self._stored and weight.stacking != "interleaved"
            for expected in weight.matrices() if is_split else [weight]:
                found = self._find(expected.name)
                (quantized if found and found.quant else floats).append(_error(found, expected))
        if names is None:
            floats += [_fault(f"{name}, which the source lacks,") for name in self._surplus]
        by_error = attrgetter("error")
        return max(floats, key=by_error, default=None), max(quantized, key=by_error, default=None)

    def _find(self, name: str) -> Weight | None:
        """A tied table is stored under one of its names."""
        names = [name, *self._tables] if name in self._tables else [name]
        self._surplus.pop(name, None)
        return next(filter(None, map(self._stored.get, names)), None)


def _fault(tensor: str) -> TensorError:
    return TensorError(tensor=tensor, error=UNBOUNDED)


def _error(found: Weight | None, expected: Weight) -> TensorError:
    name, value = expected.name, expected.value
    if found is None or found.value.shape != value.shape:
        return _fault(f"{name}, which is missing or has another shape,")
    bands = _bands(found.value, value)
    if isinstance(value, View) and not found.quant and found.value.dtype == value.dtype:
        is_same = all(ours.tobytes() == theirs.tobytes() for ours, theirs in bands)
        return TensorError(tensor=name, error=0 if is_same else UNBOUNDED)
    rows = np.hstack([row_errors(*band) for band in bands])
    # A bias is added to far larger values, so a tiny one may be lost.
    least = np.full(rows.shape[1], LEAST_PEAK if name.endswith("bias") else 0)
    return tensor_error(name, np.vstack([rows, least]))


def _bands(found: Expr, expected: Expr) -> Iterator[tuple[Array, Array]]:
    if 0 in expected.shape:
        return
    sides = [matrices(in_rows(value)) for value in (found, expected)]
    if [part.shape for part in sides[0]] != [part.shape for part in sides[1]]:
        # Only one side lies in one run of bytes.
        for index in range(expected.shape[0]):
            yield from _bands(found.select(index), expected.select(index))
        return
    for ours, theirs in zip(*sides, strict=True):
        rows, step = theirs.shape[0], max(BAND_ELEMENTS // prod(theirs.shape[1:]), 1)
        for start in range(0, rows, step):
            band = 0, start, min(start + step, rows)
            yield ours.slice(*band).evaluate(read_array), theirs.slice(*band).evaluate(read_array)
