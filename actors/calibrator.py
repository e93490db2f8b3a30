"""The actors that measure a source's layers, and that fit a scheme's scales to the measurements."""

from collections.abc import Sequence

from shardwright.actors.worker import Worker
from shardwright.calibration.stored import Shelf
from shardwright.errors import JobError
from shardwright.tensors import Array


class MeasuringActor(Worker):
    """`device` is the job's option, or `cpu` if the actor was given no GPU."""

    def __init__(self, shelf: Shelf, batches: Sequence[Array], device: str) -> None:
        self._shelf, self._batches, self._device = shelf, batches, device

    def prepare(self) -> None:
        import torch

        has_cuda = self._device != "cpu" and torch.cuda.is_available()
        if self._device == "cuda" and not has_cuda:
            raise JobError("the worker's torch cannot use its GPU; install a CUDA build of torch")
        self._device = "cuda" if has_cuda else "cpu"

    def measure(self, share: int) -> None:
        """Stores each layer's statistics for that share of the batches, unless they are stored."""
        from shardwright.calibration.measuring import Measurer

        shelf = self._shelf
        measurer = Measurer(shelf.calibration, self._batches[share :: shelf.shares], self._device)
        for index in shelf.unmeasured_layers(share):
            shelf.keep_statistics(index, measurer.measure(index), share)


class FittingActor(Worker):
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def fit(self, index: int) -> list[str]:
        return self._shelf.fit(index)
