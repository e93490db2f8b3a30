"""Casts equal NumPy's and ml_dtypes', bit for bit."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright import kernels
from shardwright.kernels import reference
from tests.kernels.bands import FLOATS, Guarded, as_band, finite_values, seeds


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
@settings(max_examples=12)
@given(rng=seeds, rows=st.integers(0, 150), length=st.integers(0, 1200))
def test_any_band(source, target, rng, rows, length):
    matrix = rng.normal(size=(rows, length)).astype(source)
    guarded = Guarded(reference.cast(matrix, target))
    guarded.check(kernels.cast(as_band(matrix, rng), guarded.out))


@pytest.mark.parametrize("half", FLOATS[:2])
def test_every_value_and_every_tie(half):
    values = finite_values(half)
    wide = kernels.cast(values, np.empty(values.shape, np.float32))
    assert wide.tobytes() == values.astype(np.float32).tobytes()

    ordered = np.sort(wide).astype(np.float64)
    ties = ((ordered[1:] + ordered[:-1]) / 2).astype(np.float32)
    source = np.stack([wide[1:], ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    guarded = Guarded(reference.cast(source, half))
    guarded.check(kernels.cast(source, guarded.out))


def test_a_strided_vector():
    source = np.arange(100, dtype=np.float32)[::-3]
    np.testing.assert_array_equal(kernels.cast(source, np.empty(34, np.float16)), source)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_nan_and_infinity_are_refused(source, target):
    for position, bad in ((3, np.nan), (34, -np.inf)):
        vector = np.zeros(35, source)
        vector[position] = bad
        with pytest.raises(kernels.NonFiniteError, match="NaN or infinity"):
            kernels.cast(vector, np.empty(35, target))


@pytest.mark.parametrize(
    ("source", "fits", "overflows"),
    [(np.float32, 65519, 65520), (ml_dtypes.bfloat16, 65280, 65536)],
)
def test_overflow_names_a_dtype_that_would_work(source, fits, overflows):
    out = np.empty(1, np.float16)
    assert np.isfinite(kernels.cast(np.array([fits], source), out))
    with pytest.raises(kernels.NonFiniteError, match=f"--dtype {np.dtype(source)}"):
        kernels.cast(np.array([-overflows], source), out)


@pytest.mark.parametrize(("inputs", "shift"), [(1056, 0), (1056, 2), (1050, 0)])
def test_a_large_transposed_matrix_whether_or_not_its_rows_fill_cache_lines(inputs, shift):
    source = np.random.default_rng(0).random((inputs, 2001), np.float32).T
    out = kernels.allocate(source.size * 2 + shift)[shift:].view(np.float16).reshape(source.shape)
    np.testing.assert_array_equal(kernels.cast(source, out), source.astype(np.float16))
