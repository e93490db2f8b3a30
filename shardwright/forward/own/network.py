"""What the networks that are written here have in common."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.forward.lazy import Rows
from shardwright.forward.network import Network, Pass, Tap, wait_at_layer
from shardwright.forward.parameters import Parameters

Settings = Mapping[str, Any]


class OwnNetwork(Network):
    """`ids` are `[batch, tokens]`, from position 0, and states `[batch, tokens, hidden]`."""

    def __init__(self, config: Settings, parameters: Parameters, tap: Tap, device: str) -> None:
        super().__init__(parameters, tap, device)
        self._config = config
        self.depth = self._config["num_hidden_layers"]
        self._held: dict[str, Any] = {}

    @staticmethod
    def ties(config: Settings) -> dict[str, str]:
        """The parameters that need no tensor of their own, and whose tensor they take."""
        return {}

    @abstractmethod
    def _embedding(self, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def _layer(self, index: int, x: Tensor, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def _ending(self, x: Tensor) -> Tensor: ...

    def start(self, **inputs: Any) -> Pass:
        def forward(input_ids: Tensor, logits_to_keep: int = 0) -> Tensor:
            x = self._embedding(input_ids)
            for _ in range(self.depth):
                x = wait_at_layer(x, input_ids)
            return self._ending(x[:, -logits_to_keep:])

        return Pass(partial(forward, **inputs))

    @contextmanager
    def layer(self, index: int) -> Iterator[Callable[[Pass], Any]]:
        try:
            yield lambda at: self._layer(index, at.states, at.given[1])
        finally:
            self._held.clear()

    def _hold(self, name: str, make: Callable[[], Any]) -> Any:
        """Made once, and kept until the end of the layer."""
        if name not in self._held:
            self._held[name] = make()
        return self._held[name]

    def _tensor(self, name: str) -> Tensor:
        return self._hold(name, lambda: self.parameters.load(name).to(self.device))

    def _table(self, name: str) -> Any:
        return Rows(self.parameters.shapes[name], partial(self.parameters.bands, name), self.device)

    def _product(self, name: str, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """`matrix` is `[inputs, outputs]`, and `name` its tensor's."""
        x = self._tap([name], None, x)
        y = x @ matrix if bias is None else x @ matrix + bias
        self._see([name], None, x, y)
        return y

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, adjust: Callable[[Tensor, int, Tensor, Tensor], Any]
    ) -> Tensor:
        """Causal, from `[batch, tokens, heads, size]`, with the heads joined in the result.

        `adjust(products, head, query positions, key positions)` gives a head's scores.
        """
        self._see_cache(k, v)
        keys = torch.arange(q.shape[1], device=q.device)
        queries, group = keys[:, None], q.shape[2] // k.shape[2]
        mixed = []
        for head in range(q.shape[2]):
            scores = adjust(q[:, :, head] @ k[:, :, head // group].mT, head, queries, keys)
            shares = scores.masked_fill(keys > queries, torch.finfo(q.dtype).min).softmax(-1)
            mixed.append(shares @ v[:, :, head // group])
        return torch.cat(mixed, -1)


def rotated(x: Tensor, frequencies: Tensor, magnitude: float = 1, adjacent: bool = False) -> Tensor:
    """Turns the first elements of `[batch, tokens, heads, size]`, a pair for each frequency."""
    pairs = len(frequencies)
    first = torch.arange(pairs) * (2 if adjacent else 1)
    second = first + (1 if adjacent else pairs)
    angles = torch.arange(x.shape[1])[:, None, None] * frequencies.float()
    angles = angles.to(x.device)
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles) * magnitude
    result = x.clone()
    result[..., first], result[..., second] = turned.real, turned.imag
    return result
