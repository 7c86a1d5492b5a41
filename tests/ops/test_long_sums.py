"""Sums of very many terms are as accurate in float32 as short ones, at any thread count."""

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.testing import backends

SIDE = 1 << 10
N = SIDE * SIDE
NHWC = {"order": "NHWC"}


def ids(*shape):
    return np.zeros(shape, np.int64)


# The operator, its inputs and its arguments. A tuple is the shape of a float input.
CASES = {
    "global pool": ("AveragePool", [(1, 2, SIDE, SIDE)], {"global_pooling": 1}),
    "global pool, channels last": ("SumPool", [(1, N, 2)], {"global_pooling": 1, **NHWC}),
    "large window": ("AveragePool", [(1, 1, 512, 512)], {"kernel": 511}),
    "large Lp window": ("LpPool", [(1, 512, 512, 1)], {"kernel": 511, **NHWC}),
    "bias": ("Conv", [(1, N, 2), (2, 1, 2), (2,)], NHWC),
    "long depthwise filter": ("Conv", [(1, 1, N // 4), (1, 1, N // 4)], {}),
    "depthwise batch": ("Conv", [(N // 8, 1, 2), (2, 1, 1)], {"group": 2, **NHWC}),
    "depthwise row": ("Conv", [(1, 1, N, 1), (1, 1, 3, 1)], NHWC),
    "region": ("RoIAlign", [(1, 1, 512, 512), np.float32([[0, 0, 511, 511]])], {}),
    "grid": ("GridSample", [(1, 1, 2, 2), np.zeros((1, 512, 512, 2), np.float32)], {}),
    "upsampling": ("ResizeNearest", [(1, 1, 1, 1)], {"width_scale": float(N // 4)}),
    "edge": ("Pad", [(1,)], {"pads": [N, 0], "mode": "edge"}),
    "wrap": ("Pad", [(1,)], {"pads": [N, 0], "mode": "wrap"}),
    "tile": ("Tile", [(1, 2)], {"tiles": N, "axis": 0}),
    "running sum": ("CumSum", [(N,)], {}),
    "running sums": ("CumSum", [(N, 2)], {"reverse": 1}),
    "bag": ("LengthsMean", [(N, 2), np.array([N])], {}),
    "wide row": ("LengthsWeightedSum", [(1, N), (1,), np.array([1])], {"grad_on_weights": 1}),
    "segment": ("UnsortedSegmentSum", [(N,), ids(N)], {}),
    "gather": ("Gather", [(2, 9), ids(N // 4)], {"dense_gradient": 1}),
    "gather by batch": ("BatchGather", [(2, 2), ids(2, N // 4)], {"match_outer": 1}),
    "scatter": ("ScatterAdd", [(2,), ids(N), (N,)], {}),
    "softmax": ("Softmax", [(1, N)], {}),
    "softmax of columns": ("LogSoftmax", [(1, N, 2)], {"single_axis": 1}),
    "recurrent bias": ("RNN", [(1024, 256, 1), (1, 1, 1), (1, 1, 1), (1, 2)], {}),
    "deep product": ("FC", [(1, 2 * N), (2, 2 * N), (2,)], {}),
    "deep products": ("BatchMatMul", [(2, 1, N), (2, N, 1)], {}),
}


def results(name, inputs, args, dtype):
    """Return the output and the gradients, on values that are all about 0.1."""

    def tenths(shape, period):
        return np.resize(np.float32([0.1, 0.11, 0.12][:period]), shape).astype(dtype)

    def call(*floats):
        given = iter(floats)
        fixed = (
            x if isinstance(x, tuple) or x.dtype.kind == "i" else x.astype(dtype) for x in inputs
        )
        return getattr(ops, name)(
            *(next(given) if isinstance(x, tuple) else x for x in fixed), **args
        )

    y, pullback = opreg.vjp(call, *(tenths(x, 1) for x in inputs if isinstance(x, tuple)))
    return [y, *pullback(tenths(y.shape, 3))]


@pytest.mark.parametrize("case", CASES)
def test_a_long_sum_is_accurate(case):
    with backends.ONE_THREAD.active():
        narrow, wide = (results(*CASES[case], dtype) for dtype in (np.float32, np.float64))
    with backends.SEVERAL_THREADS.active():
        threaded = results(*CASES[case], np.float32)
    for actual, again, expected in zip(narrow, threaded, wide, strict=True):
        assert np.abs(actual - expected).max() <= 2e-4 * np.abs(expected).max() + 1e-12
        np.testing.assert_array_equal(again, actual)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_rows_with_many_terms_and_with_few(dtype):
    rng = np.random.default_rng(0)
    indices = rng.zipf(1.3, 50_000) % 3000
    table, slices = (rng.random((rows, 9)).astype(dtype) for rows in (3000, 50_000))
    expected = table.astype(np.float64)
    np.add.at(expected, indices, slices.astype(np.float64))
    with backends.ONE_THREAD.active():
        alone = ops.ScatterAdd(table, indices, slices)
    with backends.SEVERAL_THREADS.active():
        np.testing.assert_array_equal(ops.ScatterAdd(table, indices, slices), alone)
    np.testing.assert_allclose(
        alone.astype(float), expected, max(float(ml_dtypes.finfo(dtype).eps), 3e-6)
    )
