"""Notes: scales and codes that stay with a matrix however it is fused, padded and sharded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from shardwright.tensors.dtypes import Array
from shardwright.tensors.expressions import Concat, Expr, Fill, Reader, Stacked, Unbound, concat
from shardwright.tensors.view import View

WHOLE = 0


@dataclass(frozen=True, slots=True)
class Note:
    """One value for each block of a matrix. `block` counts rows and columns, or is `WHOLE`.

    `padding` is the value where the matrix has only padding.
    """

    name: str
    block: tuple[int, int]
    padding: float = 1.0
    dtype: Literal["float32", "int8"] = "float32"

    def shape_for(self, matrix: Expr) -> tuple[int, ...]:
        sides = zip(matrix.shape, self.block, strict=True)
        return tuple(length // step if step else 1 for length, step in sides)

    def of(self, matrix: Expr) -> Expr:
        """Where the note is not there yet, it has a shape and no values."""
        if isinstance(matrix, Stacked):
            return Stacked(tuple(map(self.of, matrix.items)))
        if next(matrix.views(), None) is None:
            return Fill(self.shape_for(matrix), self.padding, self.dtype)
        if isinstance(matrix, Concat) and self.block[matrix.axis]:
            return concat([self.of(part) for part in matrix.parts], matrix.axis)
        if isinstance(matrix, Concat):
            return self.of(next(part for part in matrix.parts if next(part.views(), None)))
        return notes_on(matrix).get(self, Unbound(self.shape_for(matrix)))

    def is_on(self, matrix: Expr) -> bool:
        return all(self in notes_on(leaf) for leaf in leaves(matrix))

    def sliced(self, values: Expr, axis: int, start: int, stop: int) -> Expr | None:
        """None if the range cuts through a block."""
        step = self.block[axis]
        if step == WHOLE:
            return values
        return (
            None if start % step or stop % step else values.slice(axis, start // step, stop // step)
        )


@dataclass(frozen=True, slots=True)
class Noted(Expr):
    """Evaluates to `base`. Make one with `noted`."""

    base: Expr
    notes: tuple[tuple[Note, Expr], ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> str:
        return self.base.dtype

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        notes = _sliced(dict(self.notes), axis, start, stop)
        return Noted(self.base.slice(axis, start, stop), tuple(notes.items()))

    def views(self) -> Iterator[View]:
        yield from self.base.views()
        for _, values in self.notes:
            yield from values.views()

    def evaluate(self, read: Reader) -> Array:
        return self.base.evaluate(read)


def noted(matrix: Expr, notes: Mapping[Note, Expr]) -> Expr:
    """The notes go on each part of a fused matrix, so that it can still be cut between them.

    Where two parts meet inside a block, the notes go on the whole.
    """
    if isinstance(matrix, Fill) or not notes:
        return matrix
    if not isinstance(matrix, Concat) or not _meet_between_blocks(matrix, notes):
        return Noted(bare(matrix), tuple((notes_on(matrix) | dict(notes)).items()))
    parts, start = [], 0
    for part in matrix.parts:
        stop = start + part.shape[matrix.axis]
        parts.append(noted(part, _sliced(notes, matrix.axis, start, stop)))
        start = stop
    return Concat(tuple(parts), matrix.axis)


def notes_on(leaf: Expr) -> dict[Note, Expr]:
    return dict(leaf.notes) if isinstance(leaf, Noted) else {}


def bare(leaf: Expr) -> Expr:
    return leaf.base if isinstance(leaf, Noted) else leaf


def matrices(weight: Expr) -> tuple[Expr, ...]:
    """One for each expert, or else the weight itself."""
    return weight.items if isinstance(weight, Stacked) else (weight,)


def leaves(weight: Expr) -> Iterator[Expr]:
    """What a weight is stacked and joined from, without its padding."""
    if isinstance(weight, Stacked | Concat):
        for part in weight.items if isinstance(weight, Stacked) else weight.parts:
            yield from leaves(part)
    elif not isinstance(weight, Fill):
        yield weight


def map_leaves(weight: Expr, change: Callable[[Expr], Expr]) -> Expr:
    if isinstance(weight, Stacked):
        return Stacked(tuple(map_leaves(item, change) for item in weight.items))
    if isinstance(weight, Concat):
        return Concat(tuple(map_leaves(part, change) for part in weight.parts), weight.axis)
    return weight if isinstance(weight, Fill) else change(weight)


def _meet_between_blocks(matrix: Concat, notes: Mapping[Note, Expr]) -> bool:
    steps = [note.block[matrix.axis] for note in notes if note.block[matrix.axis] != WHOLE]
    return not any(part.shape[matrix.axis] % step for part in matrix.parts for step in steps)


def _sliced(notes: Mapping[Note, Expr], axis: int, start: int, stop: int) -> dict[Note, Expr]:
    sliced = {note: note.sliced(values, axis, start, stop) for note, values in notes.items()}
    return {note: values for note, values in sliced.items() if values is not None}
