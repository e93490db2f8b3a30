"""An artifact's pieces, with graphs that also give the peak of each activation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardwright.artifact import Artifact
from shardwright.blocks import Norm, Stack
from shardwright.graph import Emitter, Graph
from shardwright.graph.nodes import Value
from shardwright.runtime.backend import Tensors
from shardwright.runtime.cpu import Stage, main_result, stage_emitters
from shardwright.runtime.pieces import Piece
from shardwright.verification.ranges import Peaks

MARK = ":peak of "


def watched_piece(
    artifact: Artifact, stack: Stack, pp_rank: int, piece: Callable[[Emitter], Graph], peaks: Peaks
) -> Piece:
    """Every run of it adds to `peaks`."""
    graphs = []
    for plain in stage_emitters(artifact, stack, pp_rank):
        graph = piece(replace(_Watcher(**vars(plain)), taps=True))
        for node in list(graph.nodes):
            if node.operator == "RotaryEmbedding":
                _watch(Value(graph, node.outputs[0], plain.dtype), "a rotated query or key")
        graphs.append(graph)
    return Piece(_WatchedStage(graphs, peaks))


@dataclass(frozen=True)
class _Watcher(Emitter):
    def tap(self, name: str, before: Value, after: Value) -> None:
        _watch(before, f"the input of {name}")
        _watch(after, f"the output of {name}")

    def normalise(self, x: Value, norm: Norm | None) -> Value:
        result = super().normalise(x, norm)
        if norm:
            _watch(x, f"the input of {norm.path}")
            _watch(result, f"the output of {norm.path}")
        return result

    def all_reduce(self, x: Value) -> Value:
        if self.rank.split.tp > 1:
            _watch(x, f"rank {self.rank.index}'s share of a sum")
        return super().all_reduce(x)


def _watch(value: Value, activation: str) -> None:
    name = f"{len(value.graph.outputs)}{MARK}{activation}"
    value.graph.output(name, value.apply("Abs").apply("ReduceMax", keepdims=0))


class _WatchedStage(Stage):
    def __init__(self, graphs: Sequence[Graph], peaks: Peaks) -> None:
        super().__init__(graphs)
        self._peaks, self._gives_logits = peaks, "logits" in graphs[0].outputs

    def run(self, inputs: Tensors, cache: Tensors) -> Tensors:
        results = super().run(inputs, cache)
        for name in [name for name in results if MARK in name]:
            self._peaks.add(name.partition(MARK)[2], float(results.pop(name)))
        if not self._gives_logits:
            self._peaks.add("the residual stream", float(np.abs(main_result(results)).max()))
        return results
