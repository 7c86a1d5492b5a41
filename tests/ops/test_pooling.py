"""What the pooling records cannot say: worked borders, ties, NaN and large shapes."""

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.testing import assert_close
from opreg.testing.backends import ONE_THREAD, SEVERAL_THREADS, other_instruction_sets
from opreg.testing.reference import _windows as windows
from opreg.testing.reference import pooling as reference


def row(*values):
    return np.array([[values]], np.float32)


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("args", "without_padding", "with_padding"),
    [
        ({"kernel": 2, "stride": 2}, [3, 9], [3, 9]),
        ({"kernel": 2, "stride": 2, "auto_pad": "SAME_UPPER"}, [3, 9, 18], [3, 9, 9]),
        ({"kernel": 2, "stride": 2, "auto_pad": "SAME_LOWER"}, [0, 6, 15], [0, 6, 15]),
        ({"kernel": 4, "stride": 4, "auto_pad": "SAME_UPPER"}, [4, 15], [3, 7.5]),
        ({"kernel": 4, "stride": 4, "auto_pad": "SAME_LOWER"}, [3, 12], [1.5, 9]),
        ({"kernel": 2, "stride": 2, "ceil_mode": 1}, [3, 9, 18], [3, 9, 18]),
        ({"kernel": 2, "stride": 2, "legacy_pad": 3}, [3, 9, 18], [3, 9, 9]),
        ({"kernel": 3, "stride": 3, "pad": 1, "ceil_mode": 1}, [3, 12], [2, 12]),
        ({"kernel": 3, "stride": 3, "pad": 1, "cover_all": 1}, [3, 12, 0], [2, 12, 0]),
        ({"kernel": 1, "stride": 5, "legacy_pad": 2}, [6], [6]),
    ],
)
def test_average_at_the_border(args, without_padding, with_padding):
    x = row(0, 6, 6, 12, 18)
    assert_close(ops.AveragePool(x, **args), row(*without_padding))
    assert_close(ops.AveragePool(x, count_include_pad=1, **args), row(*with_padding))


def test_padding_never_wins():
    assert_close(ops.MaxPool(row(-3, -2, -np.inf), kernel=2, pad=1), row(-3, -2, -2, -np.inf))


@pytest.mark.parametrize("args", [{"kernel": 39}, {"global_pooling": 1}])
def test_nan_wins_wherever_it_is(args):
    x = np.where(np.eye(39), np.nan, 1).astype(np.float32)[None]
    y, index = ops.MaxPoolWithIndex(x, **args)
    assert np.isnan(y).all()
    assert np.isnan(ops.MaxPool(x, **args)).all()
    np.testing.assert_array_equal(index.ravel(), np.arange(39))


def test_ties():
    x, dy, args = row(1, 1, 0, 2), row(5, 7), {"kernel": 2, "stride": 2}
    y, index = ops.MaxPoolWithIndex(x, **args)
    assert_close(ops.MaxPoolGradient(x, y, dy, **args), row(5, 5, 0, 7))
    assert_close(ops.MaxPoolWithIndexGradient(x, dy, index, **args), row(5, 0, 0, 7))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_ties_and_nan_where_windows_overlap(order):
    args = {"kernel": 3, "stride": 2, "order": order}
    x = windows.in_order(row(1, 0, 1, 0, 0, np.nan, 0, 3, 3, 3, 0, 0, 0), args)
    dy = windows.in_order(row(1, 2, np.inf, 8, 16, 32), args)
    dx = ops.MaxPoolGradient(x, ops.MaxPool(x, **args), dy, **args)
    np.testing.assert_array_equal(dx.ravel(), [1, 0, 3, 0, 0, 0, 0, 8, 24, 16, 32, 32, 32])


def test_ties_and_nan_across_a_fourth_axis():
    def column(*values):
        return row(*values)[..., None, None, None]

    x, args = column(1, 1, 0, np.nan, 2, np.nan, 0, 2, 2), {"kernels": [3, 1, 1, 1], "stride": 3}
    y, index = ops.MaxPoolWithIndex(x, **args)
    for each in y, ops.MaxPool(x, **args):
        np.testing.assert_array_equal(each, column(1, np.nan, 2))
    np.testing.assert_array_equal(index, column(0, 3, 7))
    dx = ops.MaxPoolGradient(x, y, column(5, 6, 7), **args)
    np.testing.assert_array_equal(dx, column(5, 5, 0, 0, 0, 0, 0, 7, 7))


def test_the_norm_of_zeros_has_a_zero_gradient():
    x, args = row(0, 0, 0, -2), {"kernel": 2, "stride": 2}
    assert_close(ops.LpPoolGradient(x, ops.LpPool(x, **args), row(1, 1), **args), row(0, 0, 0, -1))


@pytest.mark.parametrize("kernels", [[2**30] * 2, [2**30, 2**15, 5, 5, 5]])
def test_a_huge_window_costs_only_what_it_covers(kernels):
    x = normal(1, 2, *[3] * len(kernels))
    y = ops.MaxPool(x, kernels=kernels, auto_pad="SAME_UPPER")
    assert_close(y, np.broadcast_to(x.max(tuple(range(2, x.ndim)), keepdims=True), x.shape))


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize(
    ("shape", "args"),
    [
        ((2, 9, 75, 47), {"kernel": 3, "stride": 2, "pad": 1, "ceil_mode": 1}),
        ((1, 17, 90, 30), {"kernel": 2, "strides": [5, 1], "dilation": 2}),
        ((2, 19, 6, 13), {"kernel": 3, "stride": 2, "pad": 2, "cover_all": 1}),
        ((2, 3, 9, 35), {"kernels": [2, 5], "strides": [3, 2], "pads": [4, 0, 0, 40]}),
        ((2, 3, 10, 38), {"kernel": 2, "stride": 2}),
        ((1, 18, 3000), {"kernel": 4, "auto_pad": "SAME_LOWER"}),
        ((1, 7, 22, 13, 12), {"kernel": 2, "pad": 1}),
        ((2, 3, 7, 4, 5, 6), {"kernel": 3, "stride": 2, "pad": 1, "ceil_mode": 1}),
        ((2, 3, 3, *[1, 2] * 6, 3), {"kernels": [2, *[1] * 12, 2], "auto_pad": "SAME_LOWER"}),
        ((2, 5, 40, 41), {"global_pooling": 1}),
    ],
)
def test_images_of_several_bands(shape, args, order):
    args = args | {"order": order}
    x, axes = normal(*shape), windows.sliding(shape[2:], args)
    taps = windows.unfold(x, axes, -np.inf)
    y, dy = taps.max(2), normal(*shape[:2], *windows.counts_of(axes))
    shares = np.isfinite(taps) / np.maximum(np.isfinite(taps).sum(2, keepdims=True), 1)
    to_maxima = windows.fold((taps == y[:, :, None]) * dy[:, :, None], axes)
    to_all = windows.fold(shares * dy[:, :, None], axes)
    x, y, dy, *expected = (windows.in_order(each, args) for each in (x, y, dy, to_maxima, to_all))
    expected += [y, reference.average_pool(x, **args)]

    def results(backend):
        with backend.active():
            backward = [f(x, y, dy, **args) for f in (ops.MaxPoolGradient, ops.AveragePoolGradient)]
            return [*backward, ops.MaxPool(x, **args), ops.AveragePool(x, **args)]

    for backend in other_instruction_sets():
        for actual, wanted in zip(results(backend), expected, strict=True):
            assert_close(actual, wanted)
    for one, several, wanted in zip(
        results(ONE_THREAD), results(SEVERAL_THREADS), expected, strict=True
    ):
        assert_close(one, wanted)
        np.testing.assert_array_equal(one, several)


def test_lrn_over_several_blocks():
    x, dy, args = normal(2, 200, 150), normal(2, 200, 150)[::-1], {"alpha": 0.5, "beta": 0.75}
    y = ops.LRN(x, size=4, **args)
    assert_close(y, reference.lrn(x, size=4, **args)[0])
    last = ops.LRNGradient(
        *(each.swapaxes(1, 2) for each in (x, y, dy)), size=4, order="NHWC", **args
    )
    assert_close(ops.LRNGradient(x, y, dy, size=4, **args), last.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.MaxPool(x), "give argument 'kernel'"),
        (lambda x: ops.MaxPool(x, kernel_h=2, kernel_w=2), "is for 2-D images"),
        (lambda x: ops.MaxPool(x, kernel=5), "kernel is larger"),
        (lambda x: ops.AveragePool(x, global_pooling=1, pad=1), "global_pooling takes no pad"),
        (lambda x: ops.AveragePool(x[..., :0], global_pooling=1), "at least one pixel"),
        (lambda x: ops.AveragePoolGradient(x, x[..., 1:], x, kernel=2), "dY"),
        (lambda x: ops.LpPool(x, kernel=2, p=0.0), "'p' must be positive"),
        (lambda x: ops.LRN(x, size=0), "'size'"),
        (lambda x: ops.MaxPoolWithIndexGradient(x, x, x.astype(int), kernel=1), r"4 .*\[0, 4\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(opreg.Error, match=message):
        call(row(1, 2, 3, 4))
