"""An artifact's ranks as they would be if nothing had been rounded: read from the source."""

from dataclasses import dataclass

import numpy as np

from shardwright.artifact import Artifact
from shardwright.blocks import Linear, Model, Parameter, Rank, Stack, parameters
from shardwright.formats import Recipe
from shardwright.formats.trtllm import RankWeights
from shardwright.quantization import LoadedWeight, Scheme
from shardwright.sources import read_array
from shardwright.weights import Array, Expr, Reader, Stacked, StoredTensor, View


class TensorCache:
    """A reader that fetches each stored tensor once, whatever slices are asked of it."""

    def __init__(self) -> None:
        self._held: dict[StoredTensor, Array] = {}

    def __call__(self, view: View) -> Array:
        tensor = view.tensor
        if tensor not in self._held:
            last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.strides, strict=True))
            self._held[tensor] = read_array(View(tensor, 0, (last + 1,), (1,)))
        return view.array_over(self._held[tensor][view.first :].view(np.uint8))

    def clear(self) -> None:
        self._held.clear()


class SourceWeights(RankWeights):
    """`shard` is a rank as the manifest describes it, and `bound` has the source's values."""

    def __init__(self, shard: Stack, bound: Stack, recipe: Recipe, read: Reader) -> None:
        exact = Recipe(recipe.format, recipe.release, recipe.split, "float32", Scheme())
        super().__init__(shard, exact, {}, read)
        self._bound = {parameter.path: parameter for parameter in parameters(bound)}

    def expression(self, parameter: Parameter, suffix: str, expert: int | None = None) -> Expr:
        expr = getattr(self._bound[parameter.path], suffix)
        return expr.items[expert] if isinstance(expr, Stacked) and expert is not None else expr

    def tensor(self, parameter: Parameter, suffix: str, expert: int | None = None) -> Array:
        return self.expression(parameter, suffix, expert).evaluate(self._read)

    def matrix(self, linear: Linear, expert: int | None = None) -> LoadedWeight:
        return LoadedWeight(self.tensor(linear, "weight", expert))


@dataclass(frozen=True)
class Unconverted(Artifact):
    """`bound` is the model as the source describes it now, padded as the artifact is."""

    bound: Model
    read: Reader

    def rank_weights(self, stack: Stack, rank: Rank) -> SourceWeights:
        bound = next(other for other in self.bound.stacks if other.role == stack.role)
        recipe = self.manifest.checkpoint.recipe
        return SourceWeights(stack.shard(rank), bound.shard(rank), recipe, self.read)
