"""Any slice of any expression equals the same slice of what NumPy computes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.storage import File, Location
from shardwright.weights import (
    LowRankSum,
    Quantized,
    Scaled,
    Stacked,
    StoredTensor,
    concat,
    pad,
)


class Memory:
    """Stored tensors of small integers, so that float32 arithmetic on them is exact."""

    def __init__(self):
        self.data = bytearray(b"odd")
        self.random = np.random.default_rng(0)
        self.touched = []

    def store(self, rows, columns, transposed=False):
        shape = (columns, rows) if transposed else (rows, columns)
        array = self.random.integers(-9, 9, shape).astype(np.float32)
        file, strides = File("file", 0, ""), (shape[1], 1)
        view = StoredTensor(
            "t", "float32", shape, strides, Location(""), file, len(self.data)
        ).view()
        self.data += array.tobytes()
        return (view.transpose(), array.T) if transposed else (view, array)

    def read(self, view):
        self.touched.append(view)
        return view.array_over(bytes(self.data[slice(*view.extent)]))


def matrix(draw, memory, shape, depth):
    kinds = ["view", "concat", "pad", "slice", "scaled", "low rank", "quantized"]
    kind, axis = draw(st.sampled_from(kinds if depth else kinds[:1])), draw(st.integers(0, 1))

    def inner(length=shape[axis]):
        return matrix(draw, memory, (shape[0], length) if axis else (length, shape[1]), depth - 1)

    if kind in ("concat", "pad") and shape[axis] > 1:
        cut = draw(st.integers(1, shape[axis] - 1))
        (first, a), (second, b) = inner(cut), inner(shape[axis] - cut)
        if kind == "pad":
            return pad(first, axis, shape[axis]), np.concatenate([a, 0 * b], axis)
        return concat([first, second], axis), np.concatenate([a, b], axis)
    if kind == "slice":
        start = draw(st.integers(0, 3))
        expr, array = inner(shape[axis] + 3)
        stop = start + shape[axis]
        return expr.slice(axis, start, stop), array.take(range(start, stop), axis)
    if kind == "scaled":
        expr, array = inner()
        return Scaled(expr, -2.0), array * -2
    if kind == "low rank":
        (base, w), (left, b), (right, a) = inner(), *map(memory.store, (shape[0], 2), (2, shape[1]))
        return LowRankSum(base, left, right, 0.5), w + 0.5 * b @ a
    if kind == "quantized":
        groups = draw(st.sampled_from([n for n in range(1, shape[1] + 1) if shape[1] % n == 0]))
        (values, q), (scales, s) = memory.store(*shape), memory.store(shape[0], groups)
        return Quantized(values, scales), q * s.repeat(shape[1] // groups, 1)
    return memory.store(*shape, transposed=bool(axis))


@settings(max_examples=300)
@given(st.data(), st.tuples(st.integers(1, 9), st.integers(1, 12)), st.integers(0, 3))
def test_a_slice_equals_numpys(data, shape, experts):
    memory = Memory()
    made = [matrix(data.draw, memory, shape, 3) for _ in range(experts or 1)]
    expr, expected = made[0]
    if experts:
        expr, expected = Stacked(tuple(e for e, _ in made)), np.stack([a for _, a in made])
    for axis, length in enumerate(expected.shape):
        start = data.draw(st.integers(0, length - 1))
        stop = data.draw(st.integers(start + 1, length))
        expr, expected = expr.slice(axis, start, stop), expected.take(range(start, stop), axis)

    assert expr.shape == expected.shape
    np.testing.assert_array_equal(expr.evaluate(memory.read), expected)
    assert set(memory.touched) == set(expr.views())


def test_a_slice_of_a_join_reads_only_its_own_part():
    memory = Memory()
    (first, _), (second, _) = memory.store(4, 6), memory.store(5, 6)
    [view] = concat([first, second]).slice(0, 5, 7).views()
    start = second.extent[0] + 6 * 4
    assert view.extent == (start, start + 2 * 6 * 4)
