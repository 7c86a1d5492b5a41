"""What the image records cannot say: large shapes, wild coordinates and refusals."""

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.testing import assert_close
from opreg.testing.backends import SEVERAL_THREADS
from opreg.testing.reference import image as reference
from opreg.testing.reference._windows import in_order


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


@pytest.mark.parametrize("scales", [[1, 1, 2.5, 1.5], [1, 0.5, 0.75, 3], [2, 1, 1, 0.25]])
def test_resizing_in_several_blocks(scales):
    x, scales = normal(3, 14, 37, 45), np.array(scales)
    args = {"mode": "cubic", "coordinate_transformation_mode": "half_pixel", "antialias": 1}
    with SEVERAL_THREADS.active():
        y = ops.Resize(x, None, scales, **args)
        dx = ops.ResizeGradient(y, x, None, scales, **args)
    assert_close(y, reference.resize(x, None, scales, **args))
    assert_close((dx * x).sum(), (y * y).sum())


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_sampling_in_several_blocks(mode, order):
    args = {"order": order, "mode": mode, "padding_mode": "zeros", "align_corners": 0}
    x, grid = in_order(normal(2, 21, 9, 11), args), normal(2, 30, 25, 2)
    along = normal(*grid.shape)[::-1]
    with SEVERAL_THREADS.active():
        y = ops.GridSample(x, grid, **args)
        dx, dgrid = ops.GridSampleGradient(x, grid, y, outputs=2, **args)
    assert_close(y, reference.grid_sample(x, grid, **args))
    assert_close((dx * x).sum(), (y * y).sum())
    slopes = ops.GridSampleDerivative(x, grid, along, **args)
    assert_close((dgrid * along).sum(), (slopes * y).sum())


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_pixel_that_is_not_finite_reaches_only_the_points_around_it(value, order):
    x = np.ones((1, 12, 4, 4))
    x[..., 0, 0] = value
    grid = np.array([[[[-1, -1], [1, 1], [3, 0], [0, 0]]]], float)
    y = ops.GridSample(in_order(x, {"order": order}), grid, order=order)
    expected = np.broadcast_to([value, 0.25, 0, 1], (1, 12, 1, 4))
    np.testing.assert_array_equal(y, in_order(expected, {"order": order}))


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
def test_an_empty_image_reads_as_zeros(padding_mode):
    y = ops.GridSample(np.ones((2, 5, 0, 3)), normal(2, 3, 3, 2), padding_mode=padding_mode)
    np.testing.assert_array_equal(y, np.zeros((2, 5, 3, 3)))


@pytest.mark.parametrize("align_corners", [0, 1])
def test_the_identity_transform(align_corners):
    x = normal(1, 2, 4, 5)
    grid = ops.AffineGrid(np.eye(2, 3)[None], size=x.shape, align_corners=align_corners)
    assert_close(ops.GridSample(x, grid, align_corners=align_corners), x)


@pytest.mark.parametrize(("padding_mode", "far"), [("zeros", [0, 0, 0]), ("border", [1, 3, 3])])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_wild_coordinates(mode, padding_mode, far):
    x, grid = np.array([[[1.0, 2, 3]]]), np.array([[[-np.inf], [1e30], [np.inf], [np.nan]]])
    y = ops.GridSample(x, grid, mode=mode, padding_mode=padding_mode)
    assert_close(y, np.array([[[*far, np.nan]]]))


def test_nearest_copies_infinities():
    x = np.array([[[[np.inf, 1]]]], np.float32)
    np.testing.assert_array_equal(ops.ResizeNearest(x, width_scale=2), x.repeat(2, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.ResizeNearest(x, width_scale=0.0), "scale must be positive"),
        (lambda x: ops.ResizeNearest(x, np.array([1, np.nan])), "scale must be positive"),
        (lambda x: ops.UpsampleBilinear(x, height_scale=1e30), "would have size"),
        (lambda x: ops.ResizeNearestGradient(x, x, width_scale=2.0), r"dY.*\[1, 1, 4, 8\]"),
        (lambda x: ops.Resize(x), "exactly one of"),
        (lambda x: ops.Resize(x, None, np.ones(2), axes=[3, -1]), "twice"),
        (lambda x: ops.Resize(x[:0], None, None, np.array([2]), axes=[0]), "is empty"),
        (lambda x: ops.GridSample(x, x), r"grid.*\[1, 1, 4, 2\]"),
        (lambda x: ops.AffineGrid(x[0], size=[2, 2]), r"\[N, R, R \+ 1\]"),
        (lambda x: ops.AffineGrid(x[0, :, :3], size=[2, 2]), "'size' must have 3 or 5 values"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(opreg.Error, match=message):
        call(normal(1, 1, 4, 4))
