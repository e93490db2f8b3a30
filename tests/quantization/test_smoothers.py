"""With one scale for a matrix, smoothing is kept only where it lowers the outputs' real error."""

import numpy as np
import pytest

from shardwright.quantization.smoothquant import per_tensor_smoother
from shardwright.quantization.statistics import MatrixStatistics


def rounded(values):
    step = np.abs(values).max() / 127
    return np.rint(values / step) * step


@pytest.mark.parametrize(("outlier", "alpha", "smooths"), [(100, 0.5, True), (8, 1.0, False)])
def test_the_better_smoother_is_taken(outlier, alpha, smooths):
    random = np.random.default_rng(0)
    inputs = random.standard_normal((512, 96), np.float32)
    weight = random.standard_normal((64, 96), np.float32)
    inputs[:, 3] *= outlier
    weight[:, 3] *= 1 if smooths else outlier * 4
    peaks, one = np.abs(inputs).max(0), np.ones(1, np.float32)
    seen = MatrixStatistics(
        512 * one, peaks, inputs.mean(0), (inputs**2).mean(0), one, np.abs(weight).max(0)
    )
    formula = peaks**alpha / seen.weight_peaks ** (1 - alpha)

    def error(smoother):
        return np.linalg.norm(
            rounded(inputs / smoother) @ rounded(weight * smoother).T - inputs @ weight.T
        )

    assert (error(formula) < error(np.ones(96))) == smooths
    found = per_tensor_smoother(weight, seen, alpha)
    np.testing.assert_allclose(found, formula if smooths else 1, 1e-5)
