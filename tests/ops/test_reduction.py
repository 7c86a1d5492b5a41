"""What the reduction records cannot say: long dimensions, rounding, NaN and messages."""

import numpy as np
import pytest
from running import each_backend, run

from opreg.testing import backends

rng = np.random.default_rng(0)

LARGE = [
    ((70_001,), [0]),
    ((3, 9001), [1]),
    ((5000, 3), [1]),
    ((5000, 3), [0]),
    ((2, 140, 2100), [1]),
    ((300, 70), [0]),
    ((9, 5, 31, 2, 17), [0, 2, 4]),
]


@each_backend
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64"])
@pytest.mark.parametrize(("shape", "axes"), LARGE)
def test_every_element_counts_once(shape, axes, dtype, backend):
    x = rng.integers(-1, 2, shape).astype(dtype)
    wide, args = x.astype(float), {"axes": axes, "keepdims": 0}
    with backend.active():
        np.testing.assert_array_equal(run("ReduceSum", x, **args), wide.sum(tuple(axes)))
        norms = abs(wide).sum(tuple(axes)).astype(dtype)
        np.testing.assert_array_equal(run("ReduceL1", x, **args), norms)
        x = rng.permutation(x.size).reshape(shape).astype(dtype if x.size < 60_000 else "float32")
        np.testing.assert_array_equal(run("ReduceMin", x, **args), x.min(tuple(axes)))


@pytest.mark.parametrize(("shape", "axes"), LARGE)
def test_rounding_does_not_depend_on_threads(shape, axes):
    x = rng.normal(size=shape).astype("float32")
    results = []
    for threads in (1, 2, 5):
        with backends.Backend(threads=threads).active():
            results.append(np.stack(run("Moments", x, axes=axes, outputs=2)).tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("shape", [(1 << 21, 1), (1 << 16, 32)])
def test_long_sums_stay_accurate(shape):
    mean = run("ReduceMean", np.full(shape, 0.1, "float32"), axes=[0])
    np.testing.assert_allclose(mean, 0.1, rtol=2e-6)


def test_variance_survives_a_large_mean():
    _, variance = run("Moments", np.float32([1e6 - 1, 1e6 + 1]), outputs=2)
    assert variance == 1


@each_backend
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_wins_wherever_it_is(axis, backend):
    x = np.where(np.eye(83), np.nan, rng.normal(size=(83, 83))).astype("float32")
    with backend.active():
        for name in ("Max", "Min"):
            assert np.isnan(run("Reduce" + name, x, axes=[axis])).all()
            assert (run("Arg" + name, x, axis=axis, keepdims=0) == np.arange(83)).all()
        assert (run("TopK", x, k=1, axis=axis, outputs=2)[1].ravel() == np.arange(83)).all()


def test_log_sum_exp_neither_overflows_nor_loses_infinities():
    x = np.float32([[1000, 1000], [-1000, -1000], [-np.inf, -np.inf], [np.inf, 0]])
    expected = [1000 + np.log(2), np.log(2) - 1000, -np.inf, np.inf]
    np.testing.assert_allclose(run("ReduceLogSumExp", x, axes=[1], keepdims=0), expected)


@pytest.mark.parametrize(("shape", "axis"), [((3, 5000), 1), ((40, 1100), 0)])
def test_long_lines_with_ties(shape, axis):
    x = rng.integers(-300, 300, shape).astype("float32")
    order = np.argsort(-x, axis, kind="stable").take(range(17), axis)
    np.testing.assert_array_equal(run("TopK", x, k=17, axis=axis, outputs=2)[1], order)
    np.testing.assert_array_equal(run("ArgMax", x, axis=axis, keepdims=0), x.argmax(axis))
    last = shape[axis] - 1 - np.flip(x, axis).argmin(axis)
    found = run("ArgMin", x, axis=axis, keepdims=0, select_last_index=1)
    np.testing.assert_array_equal(found, last)
    np.testing.assert_array_equal(run("CumSum", x, axis=axis), x.cumsum(axis))


def test_gradient_takes_a_shape_in_place_of_its_tensor():
    dx = run("ReduceFrontMeanGradient", np.float32([2, 4]), np.int64([2, 2]))
    assert dx.tolist() == [[1, 2], [1, 2]]


MATRIX = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    ("op_type", "inputs", "args", "message"),
    [
        ("ReduceSum", [MATRIX], {"axes": [2]}, "axis"),
        ("ReduceSum", [MATRIX], {"axes": [1, -1]}, "must not repeat"),
        ("ReduceSumGradient", [MATRIX] * 3, {"axes": [0]}, "must have 3 elements"),
        ("ReduceBackSum", [MATRIX, np.int32([1, 4])], {}, "has 4 at position 1"),
        ("ReduceBackSum", [MATRIX], {"num_reduce_dim": 3}, "at most 2"),
        ("SumToShape", [MATRIX[0], MATRIX], {}, r"\[2, 3\] does not broadcast to.*\[3\]"),
        ("Expand", [MATRIX, np.int64([2**40, 2**40, 1, 1])], {}, "shape"),
        ("ArgMax", [MATRIX[:, :0]], {}, "empty along axis 1"),
        ("TopKGradient", [MATRIX, np.full((2, 3), 3), MATRIX], {}, "has 3 at position 0"),
        ("Mellowmax", [MATRIX], {"omega": 0.0}, "'omega'"),
    ],
)
def test_mistakes_are_named(op_type, inputs, args, message):
    with pytest.raises(RuntimeError, match=message):
        run(op_type, *inputs, **args)
