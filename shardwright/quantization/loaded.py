"""A stored matrix as graphs and checks take it, whatever scheme stored it."""

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from shardwright.weights import Array

Code = Literal["int8", "float8_e4m3fn", "float4_e2m1fn"]
FP8: Code = "float8_e4m3fn"
FP4: Code = "float4_e2m1fn"
LARGEST_CODE: dict[str, int] = {"int8": 127, FP8: 448, FP4: 6}
LEAST_NORMAL_FP8 = 2**-6


@dataclass(frozen=True)
class Rounding:
    """How inputs are rounded. Without a `scale`, each token's peak becomes the largest code."""

    code: Code
    scale: float | None = None


@dataclass(frozen=True)
class LoadedWeight:
    """One stored matrix, freed of its layout.

    `values` is `[N, K]`, or with 4 bits `[N, K / 2]` with the even input in the low nibble. Codes
    are multiplied by `scales`, `[N]` or `[N, groups]`, and then `offsets` are added. The layer's
    input is multiplied by `input_multipliers`, `[K]`, and then rounded. With a `global_scale`,
    which multiplies the scales, the 4-bit codes are e2m1 and not integers.
    """

    values: Array
    bits: Literal[4, 8] | None = None
    scales: Array | None = None
    offsets: Array | None = None
    input_multipliers: Array | None = None
    input_rounding: Rounding | None = None
    global_scale: float | None = None

    def floats(self, rows: slice = slice(None)) -> Array:
        """What those rows stand for. The input multipliers are not in it."""
        values = self.values[rows]
        if self.scales is None:
            return values
        if self.global_scale:
            nibbles = np.stack([values & 15, values >> 4], -1)
            values = nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32) * self.global_scale
        elif self.bits == 4:
            pairs = values.view(np.int8)
            values = np.stack([pairs << 4 >> 4, pairs >> 4], -1)
        scales = self.scales[rows].astype(np.float32).reshape(len(values), -1, 1)
        groups = values.astype(np.float32).reshape(*scales.shape[:2], -1) * scales
        if self.offsets is not None:
            groups += self.offsets[rows, :, None].astype(np.float32)
        return groups.reshape(len(values), -1)
