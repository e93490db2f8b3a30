"""Runs a stack piece by piece on the CPU, in memory that does not grow with its depth."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardwright.artifact import Artifact
from shardwright.blocks import Stack
from shardwright.graph import Emitter, Graph, embedding_graph, ending_graph, layer_graph
from shardwright.runtime.backend import Tensors
from shardwright.runtime.cpu import Stage, main_result, stage_emitters
from shardwright.weights import Array


@dataclass(frozen=True)
class Piece:
    """One loaded piece, across its stage's ranks. It can be run on any number of batches.

    `ids` are `[batch, tokens]`, from position 0, with -1 after the end of a shorter row. `states`
    are what the previous piece gave; the embedding takes none.
    """

    stage: Stage

    def __call__(
        self, ids: Array, states: Array | None = None, encoder_states: Array | None = None
    ) -> Array:
        return main_result(self.stage.run(piece_inputs(ids, states, encoder_states), {}))


def piece_inputs(ids: Array, states: Array | None, encoder_states: Array | None = None) -> Tensors:
    batch, tokens = ids.shape
    inputs: Tensors = {
        "input_ids": np.maximum(ids, 0),
        "sequence_ids": ids,
        "start_positions": np.zeros(batch, np.int32),
        "logit_indices": np.tile(np.arange(tokens), (batch, 1)),
    }
    if states is not None:
        inputs["hidden_states"] = states
    if encoder_states is not None:
        inputs["encoder_states"] = encoder_states
        inputs["encoder_mask"] = np.ones(encoder_states.shape[:2], bool)
    return inputs


class Pieces:
    """Each call reads just that piece's weights, which are freed with the piece."""

    def __init__(self, artifact: Artifact, stack: Stack) -> None:
        split = artifact.manifest.checkpoint.recipe.split
        self._stages = [stage_emitters(artifact, stack, pp_rank) for pp_rank in range(split.pp)]
        self._stage_of_layer = [s for s in self._stages for _ in s[0].weights.shard.layers]

    def embedding(self) -> Piece:
        return _load(self._stages[0], embedding_graph)

    def layer(self, index: int) -> Piece:
        return _load(self._stage_of_layer[index], partial(layer_graph, index=index))

    def ending(self) -> Piece:
        """Gives a decoder's logits, or an encoder's final states."""
        return _load(self._stages[-1], ending_graph)


def _load(emitters: list[Emitter], piece: Callable[[Emitter], Graph]) -> Piece:
    graphs = [piece(replace(emit, graph=Graph())) for emit in emitters]
    return Piece(Stage(graphs))
