"""The leaves of every expression: strided windows on the bytes of a file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from shardwright.storage.store import File, Location
from shardwright.weights.dtypes import DTYPES, Array
from shardwright.weights.expressions import Expr, Reader, resized


def row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """One row of a source's index. `offset` counts bytes, and `strides` elements."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    location: Location = field(repr=False)
    file: File
    offset: int

    def view(self) -> View:
        return View(self, 0, self.shape, self.strides)


@dataclass(frozen=True, slots=True)
class View(Expr):
    """Some elements of a stored tensor. `first` and `strides` count elements."""

    tensor: StoredTensor
    first: int
    size: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.size

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    @property
    def extent(self) -> tuple[int, int]:
        """The file offsets of its first byte and of the one after its last."""
        itemsize = DTYPES[self.tensor.dtype].itemsize
        start = self.tensor.offset + self.first * itemsize
        last = sum((n - 1) * stride for n, stride in zip(self.size, self.strides, strict=True))
        return start, start + (last + 1) * itemsize

    def _slice(self, axis: int, start: int, stop: int) -> View:
        first = self.first + start * self.strides[axis]
        return View(self.tensor, first, resized(self.size, axis, stop - start), self.strides)

    def transpose(self) -> View:
        return View(self.tensor, self.first, self.size[::-1], self.strides[::-1])

    def select(self, index: int) -> View:
        """One entry of the first axis, without that axis."""
        if not 0 <= index < self.size[0]:
            raise ValueError(f"no entry {index} on an axis of {self.size[0]}")
        first = self.first + index * self.strides[0]
        return View(self.tensor, first, self.size[1:], self.strides[1:])

    def every(self, step: int, first: int) -> View:
        """Every `step`th entry of the last axis, from `first` on."""
        size = (*self.size[:-1], len(range(first, self.size[-1], step)))
        strides = (*self.strides[:-1], self.strides[-1] * step)
        return View(self.tensor, self.first + first * self.strides[-1], size, strides)

    def views(self) -> Iterator[View]:
        yield self

    def evaluate(self, read: Reader) -> Array:
        return read(self)

    def array_over(self, extent_bytes: Array | bytes) -> Array:
        """Its elements, given the bytes of its extent. Nothing is copied."""
        dtype = DTYPES[self.tensor.dtype]
        strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.size, dtype, extent_bytes, strides=strides)
