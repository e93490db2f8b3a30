"""Stand-ins for the parameters that are too large to hold: tables, heads and stacks of experts."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardwright.tensors import FLOAT_DTYPES, Expr, Reader

BAND_ELEMENTS = 1 << 24


def tensor_of(value: Expr, read: Reader) -> Tensor:
    """Floats of any width become float32."""
    array = value.evaluate(read)
    dtype = np.float32 if value.dtype in (*FLOAT_DTYPES, "float64") else array.dtype
    return torch.from_numpy(np.require(array, dtype, ("C", "W")))


class StandIn:
    """torch hands it each operation that it is an operand of."""

    dtype, device = torch.float32, torch.device("cpu")
    shape: tuple[int, ...]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None
    ) -> Any:
        x, stand_in, *rest = arguments
        return stand_in.apply(function, x, *rest, **keywords or {})

    def apply(self, function: Any, x: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        raise NotImplementedError


class Rows(StandIn):
    """A token table or a head, which is read in bands."""

    def __init__(self, value: Expr, read: Reader) -> None:
        self._value, self._read, self.shape = value, read, value.shape

    def __getitem__(self, index: Any) -> Tensor:
        row, *rest = index if isinstance(index, tuple) else (index,)
        return self.apply(functional.embedding, torch.as_tensor(row))[(..., *rest)]

    def apply(self, function: Any, x: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        if function is not functional.embedding:
            bias = rest[0] if rest else keywords.get("bias")
            products = torch.cat([function(x, self._band(*span)) for span in self._spans()], -1)
            return products if bias is None else products + bias
        found = torch.empty(*x.shape, self.shape[1])
        for start, stop in self._spans():
            if len(wanted := x[is_inside := (start <= x) & (x < stop)]):
                first = int(wanted.min())
                found[is_inside] = self._band(first, int(wanted.max()) + 1)[wanted - first]
        return found

    def _spans(self) -> Iterator[tuple[int, int]]:
        rows, step = self.shape[0], max(BAND_ELEMENTS // self.shape[1], 1)
        return ((start, min(start + step, rows)) for start in range(0, rows, step))

    def _band(self, start: int, stop: int) -> Tensor:
        return tensor_of(self._value.slice(0, start, stop), self._read)


class Experts(StandIn):
    """One matrix for each expert, read when a token chooses it. `tap` sees each one's inputs."""

    def __init__(
        self,
        shape: tuple[int, ...],
        load: Callable[[int], Tensor],
        tap: Callable[[int, Tensor], Tensor],
    ) -> None:
        self.shape, self._load, self._tap = shape, load, tap

    def __getitem__(self, expert: Any) -> StandIn:
        return _Expert(self, int(expert))

    def apply(self, function: Any, x: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        """A batched product, in which every expert is given every token."""
        return torch.stack([self.multiply(torch.matmul, rows, n) for n, rows in enumerate(x)])

    def multiply(self, function: Any, x: Tensor, expert: int, *rest: Any) -> Tensor:
        return function(self._tap(expert, x), self._load(expert), *rest)


class _Expert(StandIn):
    def __init__(self, experts: Experts, number: int) -> None:
        self._experts, self._number, self.shape = experts, number, experts.shape[1:]

    def apply(self, function: Any, x: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        return self._experts.multiply(function, x, self._number, *rest, *keywords.values())
