"""The calibration text's way through the source, with one layer in memory at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from shardwright.errors import InputError
from shardwright.forward.network import Pass
from shardwright.forward.opening import source_network
from shardwright.planning.calibration import BATCHES_TOGETHER, Calibration
from shardwright.quantization.statistics import KEYS, VALUES, Activations, Measured, matrix_names
from shardwright.sources.reading import shown
from shardwright.verification.references.dequantized import dequantized
from shardwright.weights import Array


class Measurer:
    """Keeps the hidden states between layers. `batches` are token ids, `[rows, tokens]` each."""

    def __init__(self, calibration: Calibration, batches: Sequence[Array], device: str) -> None:
        self._network = source_network(dequantized(calibration.source), _in_turn, device=device)
        self._network.held_expert_bytes = 0
        self._network.observe(self._see, self._see_cache)
        self._batches = [torch.tensor(ids, dtype=torch.long, device=device) for ids in batches]
        self._passes: list[Pass] = []
        self._next_layer, self._measured = 0, Measured()

    def measure(self, index: int) -> Measured:
        """Any layer may be asked for: the ones before it are run first, if they have not been."""
        if not self._passes or index < self._next_layer:
            self._passes = [self._network.start(input_ids=ids) for ids in self._batches]
            self._next_layer = 0
        while self._next_layer <= index:
            self._advance()
        return self._measured

    def _advance(self) -> None:
        index, passes, self._measured = self._next_layer, self._passes, Measured()
        self._next_layer += 1
        with self._network.layer(index) as run:
            for first in range(0, len(passes), BATCHES_TOGETHER):
                for forward, output in _expert_by_expert(run, passes[first:][:BATCHES_TOGETHER]):
                    # After the last layer, a pass would go on to logits that nobody needs.
                    if self._next_layer < self._network.depth:
                        forward.resume(output)
        for name, found in self._measured.items():
            if not all(np.isfinite(values).all() for values in vars(found).values()):
                raise InputError(
                    f"calibration met NaN or infinity in layer {index} of the source, at "
                    f"{shown(name)}"
                )

    def _see(self, tensors: Sequence[str], expert: int | None, x: Tensor, y: Tensor) -> None:
        if not len(rows := x.flatten(0, -2)):
            return
        peaks = torch.maximum(rows.amax(0), -rows.amin(0))
        parts = peaks, rows.mean(0), rows.square().mean(0), torch.maximum(y.max(), -y.min())[None]
        found = Activations(np.array([len(rows)]), *(part.cpu().numpy() for part in parts))
        for name in (name for tensor in tensors for name in matrix_names(tensor, expert)):
            self._measured.add(name, found)

    def _see_cache(self, keys: Tensor, values: Tensor) -> None:
        for name, side in ((KEYS, keys), (VALUES, values)):
            self._see([name], None, side.reshape(-1, 1), side)


def _in_turn(tensors: Sequence[str], expert: int | None, x: Tensor) -> Tensor:
    """A pass that comes to another expert waits until `_expert_by_expert` lets it go on."""
    if expert is not None and expert != getattr(routine := getcurrent(), "expert", None):
        routine.expert = expert
        routine.parent.switch()
    return x


def _expert_by_expert(
    run: Callable[[Pass], Any], passes: Sequence[Pass]
) -> Iterator[tuple[Pass, Any]]:
    """Each pass with the layer's output. All use one expert before any goes on to the next, so an
    expert is read once for them all, and only one is held."""
    routines = {greenlet(partial(run, forward)): forward for forward in passes}
    while routines:
        routine = min(routines, key=lambda waiting: getattr(waiting, "expert", -1))
        output = routine.switch()
        if routine.dead:
            yield routines.pop(routine), output
