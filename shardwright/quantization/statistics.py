"""What calibration saw of each matrix. It is the same for every split and scheme."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import numpy as np

from shardwright.blocks import Experts, Layer, Linear
from shardwright.tensors import Array

LEAST_EXPERT_TOKENS = 16
"""Fewer say too little of an expert's single inputs to rescale them."""
LEAST_PEAK = 1e-4
"""Stands in for a peak of 0, so that no scale is 0."""


@dataclass(frozen=True)
class Seen:
    """Float32 vectors with an entry for each input, or with one entry. Peaks are magnitudes."""

    tokens: Array
    input_peaks: Array
    input_means: Array
    input_squares: Array
    """The mean squares."""
    output_peak: Array
    weight_peaks: Array

    @property
    def input_peak(self) -> float:
        return float(self.input_peaks.max()) or LEAST_PEAK


@dataclass(frozen=True)
class Statistics:
    """One layer's, by path. An expert's ends in its number, and the cache's in `key` or `value`."""

    seen: Mapping[str, Seen]

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Array]) -> "Statistics":
        paths = {name.rpartition(".")[0] for name in tensors}
        return cls({p: Seen(*(tensors[f"{p}.{f.name}"] for f in fields(Seen))) for p in paths})

    def tensors(self) -> dict[str, Array]:
        return {f"{p}.{name}": v for p, seen in self.seen.items() for name, v in vars(seen).items()}

    def of(self, linear: Linear) -> list[Seen]:
        """For each of its matrices. A rare expert is taken to see the layer's peak on any input."""
        if len(linear.weight.shape) == 2:
            return [self.seen[linear.path]]
        experts = self._experts(linear)
        peak = max(seen.input_peak for seen in experts)
        output_peak = np.max([seen.output_peak for seen in experts], axis=0)
        return [
            replace(
                seen,
                tokens=np.zeros_like(seen.tokens),
                input_peaks=np.full_like(seen.input_peaks, peak),
                output_peak=output_peak,
            )
            if seen.tokens < LEAST_EXPERT_TOKENS
            else seen
            for seen in experts
        ]

    def cache_peak(self, qkv: Linear) -> float:
        return max(self.seen[f"{qkv.path}.{side}"].input_peak for side in ("key", "value"))

    def rare_experts(self, layer: Layer) -> list[str]:
        if not isinstance(layer.mlp, Experts):
            return []
        block, experts = layer.mlp.fc.path.rpartition(".")[0], self.of(layer.mlp.fc)
        return [f"{block}.{number}" for number, seen in enumerate(experts) if not seen.tokens]

    def _experts(self, linear: Linear) -> list[Seen]:
        return [self.seen[f"{linear.path}.{n}"] for n in range(linear.weight.shape[0])]
