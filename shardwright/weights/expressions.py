"""The closed set of operations on stored tensors.

Slicing is pushed down to the views at the leaves, so an expression always knows the bytes behind
it. Evaluation returns a view of the read buffer wherever no arithmetic is needed.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from pydantic_core import core_schema

from shardwright.weights.dtypes import DTYPES, Array

if TYPE_CHECKING:
    from shardwright.weights.view import View

Reader = Callable[["View"], Array]


class Expr(ABC):
    """A tensor that has not been read yet."""

    __slots__ = ()

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def dtype(self) -> str: ...

    @abstractmethod
    def _slice(self, axis: int, start: int, stop: int) -> Expr: ...

    @abstractmethod
    def views(self) -> Iterator[View]:
        """The stored regions that evaluation reads."""

    @abstractmethod
    def evaluate(self, read: Reader) -> Array: ...

    def slice(self, axis: int, start: int, stop: int) -> Expr:
        length = self.shape[axis]
        if not 0 <= start < stop <= length:
            raise ValueError(f"no range {start}:{stop} on an axis of {length}")
        return self if stop - start == length else self._slice(axis % len(self.shape), start, stop)

    def take(self, axis: int, ranges: Sequence[range]) -> Expr:
        """Those ranges of an axis, joined in order."""
        return concat([self.slice(axis, span.start, span.stop) for span in ranges], axis)

    def transpose(self) -> Expr:
        """A matrix with its axes swapped."""
        return Transposed(self)

    def select(self, index: int) -> Expr:
        """One entry of the first axis, without that axis."""
        raise TypeError(f"a {type(self).__name__} has no entries to select")

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """A stored description keeps a tensor's shape, and forgets where it came from."""
        shape = core_schema.list_schema(core_schema.int_schema(ge=1))
        unbound = core_schema.no_info_after_validator_function(lambda s: Unbound(tuple(s)), shape)
        return core_schema.json_or_python_schema(
            json_schema=unbound,
            python_schema=core_schema.union_schema([core_schema.is_instance_schema(cls), unbound]),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda expr: list(expr.shape), return_schema=shape
            ),
        )


def resized(shape: tuple[int, ...], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


@dataclass(frozen=True, slots=True)
class Unbound(Expr):
    """A shape with no values behind it: enough to shard a description and to emit its graph."""

    size: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    @property
    def dtype(self) -> str:
        return "float32"

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        return Unbound(resized(self.size, axis, stop - start))

    def views(self) -> Iterator[View]:
        yield from ()

    def evaluate(self, read: Reader) -> Array:
        raise TypeError("a description without its source has no values")


@dataclass(frozen=True, slots=True)
class Fill(Expr):
    """One value everywhere."""

    size: tuple[int, ...]
    value: float = 0.0
    element: str = "float32"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    @property
    def dtype(self) -> str:
        return self.element

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        return Fill(resized(self.size, axis, stop - start), self.value, self.element)

    def select(self, index: int) -> Expr:
        return Fill(self.size[1:], self.value, self.element)

    def views(self) -> Iterator[View]:
        yield from ()

    def evaluate(self, read: Reader) -> Array:
        return np.full(self.size, self.value, DTYPES[self.element])


@dataclass(frozen=True, slots=True)
class Concat(Expr):
    """Parts joined along an axis. Make one with `concat`."""

    parts: tuple[Expr, ...]
    axis: int

    @property
    def shape(self) -> tuple[int, ...]:
        length = sum(part.shape[self.axis] for part in self.parts)
        return resized(self.parts[0].shape, self.axis, length)

    @property
    def dtype(self) -> str:
        dtypes = {part.dtype for part in self.parts}
        return dtypes.pop() if len(dtypes) == 1 else "float32"

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        if axis != self.axis:
            return Concat(tuple(part.slice(axis, start, stop) for part in self.parts), self.axis)
        kept, position = [], 0
        for part in self.parts:
            end = position + part.shape[axis]
            if start < end and position < stop:
                kept.append(part.slice(axis, max(start - position, 0), min(stop, end) - position))
            position = end
        return concat(kept, axis)

    def select(self, index: int) -> Expr:
        if self.axis == 0:
            return self._slice(0, index, index + 1).select(0)
        return Concat(tuple(part.select(index) for part in self.parts), self.axis - 1)

    def views(self) -> Iterator[View]:
        for part in self.parts:
            yield from part.views()

    def evaluate(self, read: Reader) -> Array:
        dtype = DTYPES[self.dtype]
        arrays = [part.evaluate(read).astype(dtype, copy=False) for part in self.parts]
        return np.concatenate(arrays, self.axis)


def concat(parts: Sequence[Expr], axis: int = 0) -> Expr:
    if len(parts) == 1:
        return parts[0]
    axis %= len(parts[0].shape)
    if axis and isinstance(parts[0], Stacked):
        columns = zip(*(cast(Stacked, part).items for part in parts), strict=True)
        return Stacked(tuple(concat(column, axis - 1) for column in columns))
    flat: list[Expr] = []
    for part in parts:
        flat += part.parts if isinstance(part, Concat) and part.axis == axis else [part]
    if len({resized(part.shape, axis, 0) for part in flat}) != 1:
        raise ValueError(f"cannot join shapes {[part.shape for part in flat]} on axis {axis}")
    return Concat(tuple(flat), axis)


def pad(expr: Expr, axis: int, length: int) -> Expr:
    """`expr` with zeros after it, up to `length` on an axis."""
    axis %= len(expr.shape)
    missing = length - expr.shape[axis]
    if not missing:
        return expr
    if isinstance(expr, Stacked):
        return Stacked(tuple(pad(item, axis - 1, length) for item in expr.items))
    return concat([expr, Fill(resized(expr.shape, axis, missing), 0.0, expr.dtype)], axis)


@dataclass(frozen=True, slots=True)
class Stacked(Expr):
    """Tensors of one shape along a new first axis: one for each expert.

    It stays the outermost operation, whatever is done to it.
    """

    items: tuple[Expr, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.items), *self.items[0].shape)

    @property
    def dtype(self) -> str:
        return self.items[0].dtype

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        if axis == 0:
            return Stacked(self.items[start:stop])
        return Stacked(tuple(item.slice(axis - 1, start, stop) for item in self.items))

    def select(self, index: int) -> Expr:
        return self.items[index]

    def views(self) -> Iterator[View]:
        for item in self.items:
            yield from item.views()

    def evaluate(self, read: Reader) -> Array:
        return np.stack([item.evaluate(read) for item in self.items])


@dataclass(frozen=True, slots=True)
class Transposed(Expr):
    """A matrix with its axes swapped."""

    base: Expr

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape[::-1]

    @property
    def dtype(self) -> str:
        return self.base.dtype

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        return Transposed(self.base.slice(1 - axis, start, stop))

    def views(self) -> Iterator[View]:
        return self.base.views()

    def evaluate(self, read: Reader) -> Array:
        return self.base.evaluate(read).T


@dataclass(frozen=True, slots=True)
class ShapedLikeBase(Expr):
    """Has the shape of `base`, and its dtype and views unless a subclass gives others."""

    base: Expr

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    @property
    def dtype(self) -> str:
        return self.base.dtype

    def views(self) -> Iterator[View]:
        return self.base.views()


@dataclass(frozen=True, slots=True)
class Scaled(ShapedLikeBase):
    """`base` times a number, in float32."""

    factor: float

    @property
    def dtype(self) -> str:
        return "float32"

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        return Scaled(self.base.slice(axis, start, stop), self.factor)

    def evaluate(self, read: Reader) -> Array:
        return np.multiply(self.base.evaluate(read), np.float32(self.factor), dtype=np.float32)


@dataclass(frozen=True, slots=True)
class LowRankSum(ShapedLikeBase):
    """`base + factor * left @ right`, in float32: a merged adapter."""

    left: Expr
    right: Expr
    factor: float

    @property
    def dtype(self) -> str:
        return "float32"

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        left = self.left.slice(0, start, stop) if axis == 0 else self.left
        right = self.right.slice(1, start, stop) if axis == 1 else self.right
        return LowRankSum(self.base.slice(axis, start, stop), left, right, self.factor)

    def transpose(self) -> Expr:
        base, left, right = (part.transpose() for part in (self.base, self.right, self.left))
        return LowRankSum(base, left, right, self.factor)

    def views(self) -> Iterator[View]:
        for operand in (self.base, self.left, self.right):
            yield from operand.views()

    def evaluate(self, read: Reader) -> Array:
        left, right = (side.evaluate(read).astype(np.float32) for side in (self.left, self.right))
        total = left @ right
        total *= np.float32(self.factor)
        return np.add(total, self.base.evaluate(read), out=total, dtype=np.float32)


@dataclass(frozen=True, slots=True)
class Quantized(Expr):
    """A matrix stored as `values [N, K]` and `scales [N, G]`, one for each of G runs of a row.

    It evaluates to their product in float32. A scheme that can keep the values looks inside.
    """

    values: Expr
    scales: Expr

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> str:
        return "float32"

    @property
    def group_size(self) -> int:
        return self.values.shape[1] // self.scales.shape[1]

    def _slice(self, axis: int, start: int, stop: int) -> Expr:
        if axis == 0:
            return Quantized(self.values.slice(0, start, stop), self.scales.slice(0, start, stop))
        size = self.group_size
        first, last = start // size, -(-stop // size)
        if last - first == 1 or start % size == stop % size == 0:
            return Quantized(self.values.slice(1, start, stop), self.scales.slice(1, first, last))
        cut = (first + 1) * size if start % size else (last - 1) * size
        return concat([self._slice(1, start, cut), self._slice(1, cut, stop)], 1)

    def views(self) -> Iterator[View]:
        yield from self.values.views()
        yield from self.scales.views()

    def evaluate(self, read: Reader) -> Array:
        product = self.values.evaluate(read).astype(np.float32)
        scales = self.scales.evaluate(read).astype(np.float32)
        size = self.group_size
        for group in range(scales.shape[1]):
            product[:, group * size : (group + 1) * size] *= scales[:, group, None]
        return product
