"""The actors that measure a source's layers, and that fit a scheme's scales to the measurements."""

from collections.abc import Sequence

from shardwright.actors.worker import Worker
from shardwright.calibration.stored import CalibrationStore
from shardwright.errors import JobError
from shardwright.weights import Array


class MeasuringActor(Worker):
    """`device` is the job's option, or `cpu` if the actor was given no GPU."""

    def __init__(
        self, calibration_store: CalibrationStore, batches: Sequence[Array], device: str
    ) -> None:
        self._calibration_store, self._batches, self._device = calibration_store, batches, device

    def prepare(self) -> None:
        import torch

        has_cuda = self._device != "cpu" and torch.cuda.is_available()
        if self._device == "cuda" and not has_cuda:
            raise JobError("the worker's torch cannot use its GPU; install a CUDA build of torch")
        self._device = "cuda" if has_cuda else "cpu"

    def measure(self, share: int) -> None:
        """Stores each layer's statistics for that share of the batches, unless they are stored."""
        from shardwright.calibration.measuring import Measurer

        calibration_store = self._calibration_store
        measurer = Measurer(
            calibration_store.calibration,
            self._batches[share :: calibration_store.shares],
            self._device,
        )
        for index in calibration_store.unmeasured_layers(share):
            calibration_store.keep_statistics(index, measurer.measure(index), share)

    def round(self, _: int) -> list[str]:
        """Stores GPTQ's codes for the layers that lack them. Returns the rarely chosen experts."""
        from shardwright.calibration.rounding import Rounder

        return list(Rounder(self._calibration_store, self._batches, self._device).run())


class FittingActor(Worker):
    def __init__(self, calibration_store: CalibrationStore) -> None:
        self._calibration_store = calibration_store

    def fit(self, index: int) -> list[str]:
        return self._calibration_store.fit(index)
