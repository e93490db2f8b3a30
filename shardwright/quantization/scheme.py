"""The contract of a scheme, and the scheme that changes nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from shardwright.blocks import Layer, Linear, Norm, Rank, Split, Stack, parameters
from shardwright.kernels.layouts import Layout, Packing
from shardwright.quantization.encoding import Product, plain
from shardwright.quantization.loaded import LoadedWeight
from shardwright.quantization.statistics import Statistics
from shardwright.tensors import Array, Reader
from shardwright.tensors.notes import Note, matrices


class Fitted(dict[str, Array]):
    """What a scheme derives from statistics, by a parameter's path and a suffix."""

    def note(self, linear: Linear, note: Note, values: Sequence[ArrayLike]) -> None:
        """`values` has an entry for each of the layer's matrices."""
        shape = note.shape_for(matrices(linear.weight)[0])
        self[f"{linear.path}.{note.name}"] = np.array(values).reshape(-1, *shape)


def projections(block: object) -> list[Linear]:
    """The layers that a scheme applies to."""
    return [p for p in parameters(block) if isinstance(p, Linear) and p.role == "projection"]


class Scheme(ABC):
    """Applies to projections, after sharding. `name` is what `--quant` takes."""

    name: str
    sums_biases: ClassVar[bool] = False
    """If so, a layer that is split by its inputs has its bias on one rank and zeros on the rest."""

    @property
    def notes(self) -> tuple[Note, ...]:
        """What `products` needs on a weight. Those that the source lacks come from `fit`."""
        return ()

    def fit(
        self, layer: Layer, linears: Sequence[Linear], statistics: Statistics, read: Reader
    ) -> Fitted:
        """The notes for those projections of a whole layer, and any norms that must change."""
        return Fitted()

    def folds(self, layer: Layer) -> Iterator[tuple[Norm, tuple[Linear, ...]]]:
        """Each norm whose values are divided by what its readers' weights are multiplied by."""
        yield from ()

    @property
    def shape_multiple(self) -> int:
        """What both sides of a rank's matrix must be multiples of."""
        return 1

    def misfit(self, stack: Stack, split: Split) -> str | None:
        """Why the scheme cannot take that split. Feed-forward widths are padded, so they fit."""
        multiple = self.shape_multiple
        if multiple == 1:
            return None
        # TensorRT-LLM rounds both sides of a quantised layer up, whichever side is split.
        widths = [("the hidden size", stack.hidden_size)]
        for attention in {
            (a.heads, a.kv_heads, a.head_size): a for a in stack.self_attentions
        }.values():
            shard = attention.shard(Rank(split, 0))
            widths.append(("the query heads' width", shard.dense.inputs * split.tp))
            widths.append(("the width of Q, K and V", shard.qkv.outputs * split.tp))
        for what, width in widths:
            if width % (multiple * split.tp):
                return (
                    f"{self.name} needs {what}, {width}, to be a multiple of {multiple} times "
                    f"tp {split.tp}"
                )
        return None

    def packing(self, linear: Linear) -> Packing | None:
        """How the layer's `weight` is laid out, if it is packed for the mixed GEMM."""
        return None

    def with_layouts(self, choose: Callable[[], tuple[Layout, Layout]]) -> Self:
        """The scheme for another GPU. `choose` gives its layouts for dense layers and experts."""
        return self

    @abstractmethod
    def products(self, name: str, linear: Linear, dtype: str) -> list[Product]:
        """The tensors that stand for the layer's weight. `name` is the layer's own."""

    @abstractmethod
    def load(self, linear: Linear, tensor: Callable[[str], Array]) -> LoadedWeight:
        """Read the weight back. `tensor(suffix)` gives a stored tensor, or one expert's of it."""


@dataclass(frozen=True)
class Unquantized(Scheme):
    name: Literal["none"] = "none"

    def products(self, name: str, linear: Linear, dtype: str) -> list[Product]:
        return [plain(f"{name}.weight", linear.weight, dtype)]

    def load(self, linear: Linear, tensor: Callable[[str], Array]) -> LoadedWeight:
        return LoadedWeight(tensor("weight"))
