"""Where a pass's tokens stand: the inputs that all of its blocks share."""

from collections.abc import Callable, Hashable
from functools import cached_property
from typing import Any, TypeVar

from shardwright.graph.emitter import Emitter
from shardwright.graph.nodes import Value

Shared = TypeVar("Shared")


class Positions:
    """Each input is declared, and each value emitted, once: when a layer first needs it."""

    def __init__(self, emit: Emitter, first_input: Value) -> None:
        self._emit, self._graph = emit, emit.graph
        self._first_input = first_input
        self._shared: dict[Hashable, Any] = {}

    @cached_property
    def batch(self) -> Value:
        return self._first_input.size(0)

    @cached_property
    def tokens(self) -> Value:
        return self._first_input.size(1)

    @cached_property
    def keys(self) -> Value:
        return self.sequence_ids.size(1)

    @cached_property
    def zeros(self) -> Value:
        return self._graph.value([0], "int32").apply("Expand", self.batch)

    @cached_property
    def starts(self) -> Value:
        if self._emit.weights.shard.role == "encoder":
            return self.zeros
        return self._graph.input("start_positions", "int32", ("batch",))

    @cached_property
    def of_tokens(self) -> Value:
        """`[batch, tokens]`."""
        return self.starts.unsqueeze(1) + self._graph.count(self.tokens).unsqueeze(0)

    @cached_property
    def encoder_mask(self) -> Value:
        return self._graph.input("encoder_mask", "bool", ("batch", "encoder_keys"))

    def once(self, key: Hashable, emit: Callable[[], Shared]) -> Shared:
        """For what layers share, such as a mask. `key` holds all that the value depends on."""
        if key not in self._shared:
            self._shared[key] = emit()
        return self._shared[key]

    @cached_property
    def sequence_ids(self) -> Value:
        keys = "tokens" if self._emit.weights.shard.role == "encoder" else "keys"
        return self._graph.input("sequence_ids", "int32", ("batch", keys))

    @cached_property
    def of_queries(self) -> Value:
        return self.of_tokens.unsqueeze(1, 3)

    @cached_property
    def of_keys(self) -> Value:
        return self._graph.count(self.keys).unsqueeze(0, 1, 2)

    @cached_property
    def distances(self) -> Value:
        return self.of_queries - self.of_keys
