"""What a dtype can hold. Verification computes in float32, so an overflow has to be looked for."""

import ml_dtypes
import numpy as np

from shardwright.artifact.verification import Peak
from shardwright.weights import DTYPES


class Peaks:
    """The largest of one piece's activations, among those that a server holds in its dtype."""

    def __init__(self) -> None:
        self.largest: Peak | None = None

    def add(self, activation: str, magnitude: float) -> None:
        """NaN is passed over: it is no overflow, and the other checks flag it."""
        if magnitude > (self.largest.magnitude if self.largest else 0):
            finite = min(magnitude, float(np.finfo(np.float32).max))
            self.largest = Peak(activation=activation, magnitude=finite)


def largest_value(dtype: str) -> float:
    return float(ml_dtypes.finfo(DTYPES[dtype]).max)


def range_fault(peak: Peak | None, dtype: str | None) -> str | None:
    if peak is None or dtype is None or peak.magnitude <= largest_value(dtype):
        return None
    cure = ". Build with --dtype bfloat16" if dtype == "float16" else ""
    return (
        f"{peak.activation} reaches {peak.magnitude:.3g}, and {dtype} ends at "
        f"{largest_value(dtype):,.6g}, so a server would compute infinity or NaN{cure}"
    )
