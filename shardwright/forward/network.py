"""What every forward pass offers: batches that stop before each layer, which is loaded once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from math import prod
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor

from shardwright.forward.lazy import Experts
from shardwright.forward.parameters import Parameters

Tap = Callable[[Sequence[str], int | None, Tensor], Tensor]
"""Given the tensors of a linear layer, its expert and its input, it returns the input to use."""
Observer = Callable[[Sequence[str], int | None, Tensor, Tensor], None]
"""It is given the tensors of a linear layer, its expert, its input and its output."""


class Network(ABC):
    """All in float32. An encoder's layers come before its decoder's."""

    depth: int
    held_expert_bytes = 1 << 30
    """For each stack of experts. Beyond it, an expert is read again for each pass."""

    def __init__(self, parameters: Parameters, tap: Tap, device: str) -> None:
        self.parameters, self.device, self._tap = parameters, device, tap
        self._see: Observer = lambda names, expert, x, y: None
        self._see_cache: Callable[[Tensor, Tensor], None] = lambda keys, values: None

    @abstractmethod
    def start(self, **inputs: Any) -> "Pass":
        """`inputs` have the names that transformers gives them."""

    @abstractmethod
    def layer(self, index: int) -> AbstractContextManager[Callable[["Pass"], Any]]:
        """Holds that layer's weights. The function runs it on what a pass is waiting with."""

    def observe(self, see: Observer, see_cache: Callable[[Tensor, Tensor], None]) -> None:
        """`see_cache` is given keys and values as a cache would hold them, after any rotation."""
        self._see, self._see_cache = see, see_cache

    def logits(self, **inputs: Any) -> Tensor:
        forward = self.start(**inputs)
        for index in range(self.depth):
            with self.layer(index) as run:
                forward.resume(run(forward))
        return forward.logits

    def _experts(self, name: str, shape: tuple[int, ...], load: Callable[[int], Tensor]) -> Experts:
        held = lru_cache(max(self.held_expert_bytes // (4 * prod(shape[1:])), 1))
        matrix = held(lambda expert: load(expert).to(self.device))

        def multiply(expert: int, x: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            names = self.parameters.tensors(name, expert)
            x = self._tap(names, expert, x)
            self._see(names, expert, x, y := product(x, matrix(expert)))
            return y

        return Experts(shape, multiply)


class Pass:
    """One batch on its way through a model. Several can wait at a layer that is loaded once."""

    given: tuple[Any, ...]
    named: dict[str, Any]
    """The arguments of the layer that it waits at."""
    logits: Tensor
    """Set once the last layer has been passed."""

    def __init__(self, forward: Callable[[], Tensor]) -> None:
        self._routine = greenlet(lambda _: forward())
        self.resume(None)

    @property
    def states(self) -> Tensor:
        """What the next layer is to be given."""
        return self.given[0] if self.given else self.named["hidden_states"]

    def resume(self, output: Any) -> None:
        """Goes on, as if the layer that it waits at had returned `output`."""
        reached = self._routine.switch(output)
        if self._routine.dead:
            self.logits, self.given, self.named = reached, (), {}
        else:
            self.given, self.named = reached


def wait_at_layer(*given: Any, **named: Any) -> Any:
    """A model calls this in place of a layer. It returns what its pass is resumed with."""
    return getcurrent().parent.switch((given, named))


def states_of(output: Any) -> Tensor:
    """The hidden states among what a layer returns."""
    return output if isinstance(output, Tensor) else output[0]
