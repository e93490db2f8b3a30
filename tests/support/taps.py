"""What enters and leaves the linear layers of an artifact's graphs."""

from dataclasses import replace
from typing import NamedTuple

from shardwright.graph import Graph, layer_graph
from shardwright.graph.export import rank_prefix
from shardwright.runtime.cpu import Stage, main_result, stage_emitters
from shardwright.runtime.pieces import piece_inputs


class Tap(NamedTuple):
    input: object
    output: object


def tapped_layer(artifact, index, ids, states):
    """The output of a layer, and each rank's taps by the linear layer's path.

    An expert's path ends in its number, and the cache's in `qkv.key` or `qkv.value`.
    """
    stack, split = artifact.manifest.blocks.decoder, artifact.manifest.checkpoint.recipe.split
    stage = next(rank.pp_rank for rank in split.ranks() if index in rank.layers(len(stack.layers)))
    emitters = stage_emitters(artifact, stack, stage)
    graphs = [layer_graph(replace(emit, graph=Graph(), taps=True), index) for emit in emitters]
    results = Stage(graphs).run(piece_inputs(ids, states), {})
    names = [name.removesuffix(":input") for name in results if name.endswith(":input")]
    return main_result(results), [
        {
            name.removeprefix(prefix): Tap(results[f"{name}:input"], results[f"{name}:output"])
            for name in names
            if name.startswith(prefix)
        }
        for prefix in map(rank_prefix, range(len(graphs)))
    ]
