"""Distances between the source's values and the artifact's."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from shardwright.weights import Array

UNBOUNDED = 1e9
"""Stands for NaN and infinity, which JSON lacks and which no comparison would flag."""
BANNED_LOGIT = -1e30
LEAST_UPDATE = 0.02
"""Of a layer's output. Below it, the residual's rounding would pose as the layer's error."""
LEAST_PEAK = 2**-8
"""Of a row among larger ones. Smaller rows have float16 scales that are subnormal."""


class Agreement(NamedTuple):
    kl_divergence: float
    top1: float


def bounded(errors: Array) -> Array:
    return np.nan_to_num(errors, nan=UNBOUNDED).clip(max=UNBOUNDED)


def token_errors(found: Array, expected: Array, given: Array | None = None) -> Array:
    """Each token's error, relative to its output, or to what a layer added to `given`."""
    size = np.linalg.norm(expected, axis=-1)
    if given is not None:
        size = np.maximum(np.linalg.norm(expected - given, axis=-1), LEAST_UPDATE * size)
    with np.errstate(over="ignore", invalid="ignore"):
        distance = np.linalg.norm(found - expected, axis=-1)
        return bounded(distance / np.maximum(size, 1e-12)).ravel()


def worst_token(errors: Array, is_routed: bool) -> float:
    """Rounding alone can tip a near tie between experts, so there the worst 1% are left out."""
    return float(np.quantile(errors, 0.99 if is_routed else 1, method="lower"))


def row_errors(found: Array, expected: Array) -> Array:
    """`[2, rows]`: each row's largest error, and its largest magnitude."""
    found, expected = found.astype(np.float32, copy=False), expected.astype(np.float32, copy=False)
    return np.stack([np.abs(found - expected).max(-1), np.abs(expected).max(-1)]).reshape(2, -1)


def stored_error(errors: Array, peaks: Array, least_peaks: Array | float = 0) -> float:
    """The largest of a matrix's `row_errors` over its row's peak, which rounding bounds.

    A dead row may be lost beside larger ones. A matrix that is small throughout may not.
    """
    least = min(LEAST_PEAK, max(peaks.max(), np.finfo(np.float32).tiny))
    with np.errstate(over="ignore", invalid="ignore"):
        return float(bounded(errors / np.maximum(peaks, np.maximum(least_peaks, least))).max())


def log_probabilities(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def kl_divergences(found: Array, expected: Array) -> Array:
    """For each position, in nats."""
    divergences = []
    for pair in zip(*(x.reshape(-1, x.shape[-1]) for x in (found, expected)), strict=True):
        ours, theirs = map(log_probabilities, pair)
        divergences.append(np.exp(theirs) @ (theirs - ours))
    return bounded(np.maximum(divergences, 0))


def agreement(logits: Iterable[tuple[Array, Array]]) -> Agreement:
    """Over all positions of the artifact's and the source's logits, a batch at a time."""
    divergences, matches = [], []
    for found, expected in logits:
        divergences.append(kl_divergences(found, expected))
        matches.append((found.argmax(-1) == expected.argmax(-1)).ravel())
    return Agreement(*(float(np.concatenate(each).mean()) for each in (divergences, matches)))


def centred(logits: Array, expected: Array) -> Array:
    """Without their mean, which no softmax sees, and without the tokens that both sides ban."""
    is_allowed = expected > BANNED_LOGIT
    mean = logits.mean(-1, keepdims=True, where=is_allowed)
    return np.where(is_allowed | (logits > BANNED_LOGIT), logits - mean, 0)
