"""The calibration text's way through the source, with one layer in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from shardwright.errors import InputError
from shardwright.forward.network import Network, Pass
from shardwright.forward.opening import source_network
from shardwright.planning.calibration import BATCHES_TOGETHER, Calibration
from shardwright.quantization.nearest import HESSIAN_BLOCK
from shardwright.quantization.statistics import KEYS, VALUES, Activations, Measured, matrix_names
from shardwright.sources.reading import shown
from shardwright.verification.references.dequantized import dequantized
from shardwright.weights import Array


class Measurer:
    """Keeps the hidden states between layers. `batches` are token ids, `[rows, tokens]` each."""

    def __init__(self, calibration: Calibration, batches: Sequence[Array], device: str) -> None:
        self._network = source_network(dequantized(calibration.source), in_turn, device=device)
        self._network.held_expert_bytes = 0
        self._network.observe(self._see, self._see_cache)
        self._batches = [torch.tensor(ids, dtype=torch.long, device=device) for ids in batches]
        self._passes: list[Pass] = []
        self._next_layer, self._measured = 0, Measured()
        self._weighted = calibration.weighted

    def measure(self, index: int) -> Measured:
        """Any layer may be asked for: the ones before it are run first, if they have not been."""
        if not self._passes or index < self._next_layer:
            self._passes = [self._network.start(input_ids=ids) for ids in self._batches]
            self._next_layer = 0
        while self._next_layer <= index:
            self._advance()
        return self._measured

    def _advance(self) -> None:
        index, self._measured = self._next_layer, Measured()
        self._next_layer += 1
        advance(self._network, index, self._passes)
        for name, found in self._measured.items():
            if not all(np.isfinite(values).all() for values in found.tensors().values()):
                raise non_finite(index, name)

    def _see(self, tensors: Sequence[str], expert: int | None, x: Tensor, y: Tensor) -> None:
        if not len(rows := x.flatten(0, -2)):
            return
        peaks = torch.maximum(rows.amax(0), -rows.amin(0))
        parts = peaks, rows.mean(0), rows.square().mean(0), torch.maximum(y.max(), -y.min())[None]
        found = Activations(np.array([len(rows)]), *(part.cpu().numpy() for part in parts))
        names = [name for tensor in tensors for name in matrix_names(tensor, expert)]
        if not self._weighted.isdisjoint(names):
            blocks = rows.unflatten(1, (-1, HESSIAN_BLOCK)).transpose(0, 1).contiguous()
            found = replace(found, input_products=(blocks.mT @ blocks / len(rows)).cpu().numpy())
        for name in names:
            self._measured.add(name, found)

    def _see_cache(self, keys: Tensor, values: Tensor) -> None:
        for name, side in ((KEYS, keys), (VALUES, values)):
            self._see([name], None, side.reshape(-1, 1), side)


def non_finite(index: int, name: str) -> InputError:
    return InputError(
        f"calibration met NaN or infinity in layer {index} of the source, at {shown(name)}"
    )


def advance(network: Network, index: int, passes: Sequence[Pass]) -> None:
    with network.layer(index) as run:
        for forward, output in expert_by_expert(run, passes):
            # After the last layer, a pass would go on to logits that nobody needs.
            if index + 1 < network.depth:
                forward.resume(output)


def in_turn(tensors: Sequence[str], expert: int | None, x: Tensor) -> Tensor:
    """A pass that comes to another expert waits until `expert_by_expert` lets it go on."""
    if expert is not None and expert != getattr(routine := getcurrent(), "expert", None):
        routine.expert = expert
        routine.parent.switch()
    return x


def expert_by_expert(
    run: Callable[[Pass], Any], passes: Sequence[Pass], together: int | None = None
) -> Iterator[tuple[Pass, Any]]:
    """Each pass with the layer's output. Those that go `together` all use one expert before any
    goes on to the next, so an expert is read once for them all, and only one is held."""
    step = together or BATCHES_TOGETHER
    for first in range(0, len(passes), step):
        routines = {greenlet(partial(run, each)): each for each in passes[first : first + step]}
        while routines:
            routine = min(routines, key=lambda waiting: getattr(waiting, "expert", -1))
            output = routine.switch()
            if routine.dead:
                yield routines.pop(routine), output
