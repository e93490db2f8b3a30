"""What emitting any block needs: the graph, the rank's weights, and the other ranks."""

from dataclasses import dataclass, field

from shardwright.blocks import Norm, Parameter, Rank
from shardwright.formats.trtllm import RankWeights
from shardwright.graph.nodes import COLLECTIVE, Graph, Value


@dataclass(frozen=True)
class Emitter:
    """`dtype` is what the graph computes in. Stored floats are widened to it if need be."""

    weights: RankWeights
    rank: Rank
    dtype: str
    pad_token: int | None
    has_prompt_table: bool = False
    taps: bool = False
    """Also output what enters and leaves each linear layer and the cache. Only for the CPU."""
    graph: Graph = field(default_factory=Graph)
    has_fp4: bool = False
    """Whether the runtime has FP4 operators. If not, the graph emulates them."""

    def stored(self, parameter: Parameter, suffix: str, dtype: str | None = None) -> Value:
        values = self.weights.tensor(parameter, suffix)
        return self.graph.weight(f"{parameter.path}.{suffix}", values, dtype or self.dtype)

    def normalise(self, x: Value, norm: Norm | None) -> Value:
        if norm is None:
            return x
        operator = "LayerNormalization" if norm.kind == "layer" else "RMSNormalization"
        gain = self.stored(norm, "weight", "float32")
        result = x.cast("float32").apply(operator, gain, axis=-1, epsilon=float(norm.epsilon))
        if norm.bias:
            result += self.stored(norm, "bias", "float32")
        return result.cast(x.dtype)

    def tap(self, name: str, before: Value, after: Value) -> None:
        self.graph.output(f"{name}:input", before)
        self.graph.output(f"{name}:output", after)

    def all_reduce(self, x: Value) -> Value:
        return x if self.rank.split.tp == 1 else self._collective(x, "all_reduce", "sum")

    def all_gather(self, x: Value, columns: int) -> Value:
        """The ranks' `[rows, columns]` matrices side by side."""
        tp = self.rank.split.tp
        if tp == 1:
            return x
        stacked = self._collective(x, "all_gather", "none").reshape(tp, -1, columns)
        return stacked.transpose(1, 0, 2).reshape(-1, tp * columns)

    def _collective(self, x: Value, operation: str, reduction: str) -> Value:
        return x.apply(
            COLLECTIVE,
            collective_operation=operation,
            reduce_op=reduction,
            root=-1,
            nb_rank=self.rank.split.tp,
        )
