"""The operations that DoRA and trainable tokens need, besides a low-rank sum."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from shardwright.weights.dtypes import Array
from shardwright.weights.expressions import Expr, Reader, ShapedLikeBase
from shardwright.weights.view import View

NORM_BAND_ELEMENTS = 1 << 22


@dataclass(frozen=True, slots=True)
class RowNormalized(Expr):
    """Some columns of `whole`, after each of its rows is scaled to the length in `magnitudes`.

    A slice of columns still reads whole rows, because their norms depend on every column.
    """

    whole: Expr
    magnitudes: Expr
    columns: range

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole.shape[0], len(self.columns)

    @property
    def dtype(self) -> str:
        return "float32"

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        if axis == 1:
            return replace(self, columns=self.columns[start:stop])
        whole, magnitudes = (part.slice(0, start, stop) for part in (self.whole, self.magnitudes))
        return RowNormalized(whole, magnitudes, self.columns)

    def views(self) -> Iterator[View]:
        yield from self.whole.views()
        yield from self.magnitudes.views()

    def evaluate(self, read: Reader) -> Array:
        rows = self.whole.evaluate(read)
        squares = np.einsum("ij,ij->i", rows, rows, dtype=np.float64)
        factors = _factors(self.magnitudes.evaluate(read), squares)
        return rows[:, self.columns.start : self.columns.stop] * factors[:, None]


@dataclass(frozen=True, slots=True)
class ColumnNormalized(Expr):
    """`part` of `whole`, after each of its columns is scaled to the length in `magnitudes`.

    The norms depend on every row, and a token table is too large for each unit to hold. So they
    are not among its `views`: each process sums them once, in bands that `stream` reads.
    """

    part: Expr
    columns: range
    whole: Expr
    magnitudes: Expr
    stream: Reader = field(repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.part.shape

    @property
    def dtype(self) -> str:
        return "float32"

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        columns = self.columns[start:stop] if axis == 1 else self.columns
        return replace(self, part=self.part.slice(axis, start, stop), columns=columns)

    def views(self) -> Iterator[View]:
        return self.part.views()

    def evaluate(self, read: Reader) -> Array:
        factors = _column_factors(self.whole, self.magnitudes, self.stream)
        return self.part.evaluate(read) * factors[self.columns.start : self.columns.stop]


@lru_cache(256)
def _column_factors(whole: Expr, magnitudes: Expr, read: Reader) -> Array:
    height, width = whole.shape
    step, squares = max(NORM_BAND_ELEMENTS // width, 1), np.zeros(width)
    for start in range(0, height, step):
        band = whole.slice(0, start, min(start + step, height)).evaluate(read)
        squares += np.einsum("ij,ij->j", band, band, dtype=np.float64)
    return _factors(magnitudes.evaluate(read), squares)


def _factors(magnitudes: Array, squares: Array) -> Array:
    return (magnitudes.astype(np.float64) / np.sqrt(squares)).astype(np.float32)


@dataclass(frozen=True, slots=True)
class ReplacedRows(ShapedLikeBase):
    """`base` with some rows replaced, in float32. `places` pairs each with its row of `rows`."""

    rows: Expr
    places: tuple[tuple[int, int], ...]

    @property
    def dtype(self) -> str:
        return "float32"

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        base = self.base.slice(axis, start, stop)
        if axis == 1:
            return ReplacedRows(base, self.rows.slice(1, start, stop), self.places)
        kept = [(place - start, row) for place, row in self.places if start <= place < stop]
        if not kept:
            return base
        first, last = min(row for _, row in kept), max(row for _, row in kept)
        places = tuple((place, row - first) for place, row in kept)
        return ReplacedRows(base, self.rows.slice(0, first, last + 1), places)

    def views(self) -> Iterator[View]:
        yield from self.base.views()
        yield from self.rows.views()

    def evaluate(self, read: Reader) -> Array:
        places, rows = np.array(self.places).T
        result = self.base.evaluate(read).astype(np.float32)
        result[places] = self.rows.evaluate(read)[rows]
        return result
