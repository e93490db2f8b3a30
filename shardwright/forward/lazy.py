"""Stand-ins for the parameters that are too large to hold: tables, heads and stacks of experts."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardwright.weights import FLOAT_DTYPES, Expr, Reader

Product = Callable[[Tensor, Tensor], Tensor]
Band = tuple[range, Callable[[int, int], Tensor]]
"""Some rows of a table, and a function that reads any run of them."""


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

    def __init__(
        self, shape: tuple[int, ...], bands: Callable[[], Iterator[Band]], device: str
    ) -> None:
        self.shape, self._bands, self.device = shape, bands, torch.device(device)

    def __getitem__(self, index: Any) -> Tensor:
        row, *rest = index if isinstance(index, tuple) else (index,)
        return self.apply(functional.embedding, torch.as_tensor(row, device=self.device))[
            (..., *rest)
        ]

    def apply(self, function: Any, x: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        if function is not functional.embedding:
            bias = rest[0] if rest else keywords.get("bias")
            bands = (read(rows.start, rows.stop).to(self.device) for rows, read in self._bands())
            products = torch.cat([function(x, band) for band in bands], -1)
            return products if bias is None else products + bias
        found = torch.empty(*x.shape, self.shape[1], device=self.device)
        for rows, read in self._bands():
            if len(wanted := x[is_inside := (rows.start <= x) & (x < rows.stop)]):
                first = int(wanted.min())
                band = read(first, int(wanted.max()) + 1).to(self.device)
                found[is_inside] = band[wanted - first]
        return found


class Experts(StandIn):
    """One matrix for each expert, which `multiply` reads when a token chooses it."""

    def __init__(
        self, shape: tuple[int, ...], multiply: Callable[[int, Tensor, Product], Tensor]
    ) -> None:
        self.shape, self._multiply = shape, multiply

    def __getitem__(self, expert: Any) -> StandIn:
        return _Expert(partial(self._multiply, int(expert)))

    def view(self, *shape: Any) -> "Experts":
        """DBRX splits its matrix of all experts this way, and it is split already."""
        return self


class _Expert(StandIn):
    def __init__(self, multiply: Callable[[Tensor, Product], Tensor]) -> None:
        self._multiply = multiply

    @property
    def T(self) -> StandIn:
        return _Expert(lambda x, product: self._multiply(x, lambda x, w: product(x, w.T)))

    def apply(self, function: Any, x: Tensor, *rest: Any, **keywords: Any) -> Tensor:
        return self._multiply(x, lambda x, matrix: function(x, matrix, *rest, **keywords))
