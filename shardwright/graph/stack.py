"""A rank's whole graph, and graphs of its pieces: the embedding, one layer, the ending.

Between blocks the hidden states are a matrix, `[batch * tokens, hidden]`.
"""

from shardwright.graph.emitter import Emitter
from shardwright.graph.nodes import Graph, Value
from shardwright.graph.positions import Positions


def rank_graph(emit: Emitter) -> Graph:
    shard = emit.weights.shard
    x, at = _embedded(emit) if shard.embedding else _received(emit)
    for index in range(len(shard.layers)):
        x = _layer(emit, x, at, shard.first_layer + index)
    return _ended(emit, x, at)


def embedding_graph(emit: Emitter) -> Graph:
    """Of a rank of the first stage."""
    return _handed_over(emit, *_embedded(emit))


def layer_graph(emit: Emitter, index: int) -> Graph:
    """`index` counts in the whole stack, and is one of the rank's stage."""
    x, at = _received(emit)
    return _handed_over(emit, _layer(emit, x, at, index), at)


def ending_graph(emit: Emitter) -> Graph:
    """The final norm and the head, as far as the stack has them, of a rank of the last stage."""
    return _ended(emit, *_received(emit))


def _embedded(emit: Emitter) -> tuple[Value, Positions]:
    embedding = emit.weights.shard.embedding
    assert embedding
    ids = emit.graph.input("input_ids", "int32", ("batch", "tokens"))
    at = Positions(emit, ids)
    return embedding.forward(emit, ids, at), at


def _received(emit: Emitter) -> tuple[Value, Positions]:
    hidden = emit.weights.shard.hidden_size
    states = emit.graph.input("hidden_states", emit.dtype, ("batch", "tokens", hidden))
    return states.reshape(-1, hidden), Positions(emit, states)


def _layer(emit: Emitter, x: Value, at: Positions, index: int) -> Value:
    shard = emit.weights.shard
    for branch in shard.layers[index - shard.first_layer].branches:
        x = branch.forward(emit, x, at, index)
    return x


def _ended(emit: Emitter, x: Value, at: Positions) -> Graph:
    graph, shard = emit.graph, emit.weights.shard
    if shard.head is None:
        return _handed_over(emit, emit.normalise(x, shard.final_norm), at)
    picks = graph.input("logit_indices", "int32", ("batch", "picks"))
    first_rows = (graph.count(at.batch) * at.tokens.cast("int32")).unsqueeze(1)
    picked = x.apply("Gather", (first_rows + picks).reshape(-1))
    logits = shard.head.forward(emit, emit.normalise(picked, shard.final_norm), shard.vocab_size)
    by_row = logits.reshape(at.batch, -1, shard.vocab_size)
    graph.output("logits", by_row, ("batch", "picks", shard.vocab_size))
    return graph


def _handed_over(emit: Emitter, x: Value, at: Positions) -> Graph:
    hidden = emit.weights.shard.hidden_size
    by_row = x.reshape(at.batch, at.tokens, hidden)
    emit.graph.output("output_states", by_row, ("batch", "tokens", hidden))
    return emit.graph
