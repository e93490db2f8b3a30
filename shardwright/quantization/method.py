"""The contract of a method. The base class rounds to the nearest code, and needs no statistics."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from shardwright.blocks import Layer, Linear, Norm, parameters
from shardwright.quantization.nearest import Codes, nearest
from shardwright.quantization.statistics import Statistics
from shardwright.weights import Array, Expr, Reader
from shardwright.weights.attached import ScaleKind, matrices
from shardwright.weights.quant import Quant


class Fitted(dict[str, Array]):
    """What a method derives from statistics, by a parameter's path and a suffix."""

    def add(self, linear: Linear, kind: ScaleKind, values: Sequence[ArrayLike]) -> None:
        """`values` has an entry for each of the layer's matrices."""
        shape = kind.shape_for(matrices(linear.weight)[0])
        self[f"{linear.path}.{kind.name}"] = np.array(values).reshape(-1, *shape)


def projections(block: object) -> list[Linear]:
    """The layers that a scheme applies to."""
    return [p for p in parameters(block) if isinstance(p, Linear) and p.role == "projection"]


@dataclass(frozen=True)
class Method:
    """`fit` sees whole matrices before they are sharded, and `round` any band of a shard."""

    quant: Quant
    name: ClassVar[str] = "nearest"

    @property
    def needed_scales(self) -> tuple[ScaleKind, ...]:
        """The scales that must be on a weight. Those that the source lacks come from `fit`."""
        return ()

    def folds(self, layer: Layer) -> Iterator[tuple[Norm, tuple[Linear, ...]]]:
        """Each norm whose values are divided by what its readers' weights are multiplied by."""
        yield from ()

    def fit(
        self, layer: Layer, linears: Sequence[Linear], statistics: Statistics, read: Reader
    ) -> Fitted:
        """The scales for those projections of a layer, and any norms that must change."""
        return Fitted()

    def round(self, rows: Expr, read: Reader, dtype: str, out: Array | None = None) -> Codes:
        """`dtype` is the model's, and `out` takes the codes."""
        return nearest(rows, read, self.quant.weights, dtype, out)
