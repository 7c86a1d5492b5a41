"""What the convolution records cannot say: large shapes, chosen gradients and refusals."""

import numpy as np
import pytest

import opreg
from opreg import core, ops
from opreg.testing import assert_close
from opreg.testing.backends import ONE_THREAD, SEVERAL_THREADS, other_instruction_sets
from opreg.testing.reference import convolution as reference
from opreg.testing.reference._windows import in_order


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


# Each is cut into several pieces, panels or blocks by one of the methods.
LARGE = {
    "bands": ((1, 9, 45, 31), (20, 9, 3, 3), {"pad": 1}),
    "several images to a piece": ((23, 10, 7, 7), (7, 10, 3, 3), {"pad": 1}),
    "several panels, deep": ((2, 70, 5, 6), (67, 70, 3, 2), {"pads": [0, 1, 2, 0]}),
    "strided groups": ((2, 18, 50, 27), (10, 9, 3, 4), {"stride": 2, "pad": 2, "group": 2}),
    "sparse windows": ((1, 9, 90, 40), (5, 9, 2, 1), {"strides": [1, 3], "dilations": [11, 1]}),
    "few channels": ((2, 2, 70, 41), (6, 2, 5, 5), {"stride": 2, "auto_pad": "SAME_LOWER"}),
    "pointwise": ((3, 40, 9, 11), (34, 20, 1, 1), {"group": 2}),
    "depthwise": ((2, 19, 60, 43), (19, 1, 3, 3), {"pad": 1, "group": 19}),
    "strided depthwise": ((1, 20, 71, 38), (20, 1, 5, 3), {"stride": 2, "pad": 2, "group": 20}),
    "padding alone": ((1, 9, 3, 40), (4, 9, 2, 2), {"pads": [30, 0, 30, 0]}),
    "padding alone, in a batch": ((3, 9, 4, 5), (4, 9, 1, 1), {"pad": 1}),
    "long": ((2, 9, 1500), (5, 9, 5), {"dilation": 2, "pad": 3}),
    "volume": ((1, 9, 12, 10, 11), (6, 9, 3, 2, 3), {"pad": 1, "strides": [2, 1, 1]}),
    "four axes": ((2, 18, 5, 4, 3, 6), (6, 9, 3, 2, 1, 3), {"pad": 1, "stride": 2, "group": 2}),
    "sections of padding": ((1, 2, 2, 3, 2, 2, 3), (3, 2, 2, 2, 1, 2, 2), {"pads": [3, 0] * 5}),
    "the most axes": (
        (2, 2, 3, *[1, 2] * 6, 3),
        (3, 2, 2, *[1] * 12, 2),
        {"pads": [1, *[0] * 26, 1]},
    ),
}


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("name", LARGE)
def test_large_shapes(name, order):
    image, filters, args = LARGE[name]
    args = args | {"order": order}
    x, w, b = in_order(normal(*image), args), in_order(normal(*filters), args), normal(filters[0])
    y = reference.conv(x.astype(float), w, b, **args)
    dy = normal(*y.shape)
    expected = [
        y,
        reference.filter_gradient(x.astype(float), w, dy, **args),
        reference.bias_gradient(dy.astype(float), **args),
        reference.data_gradient(x, w, dy.astype(float), **args),
    ]

    def results(backend):
        with backend.active():
            return [ops.Conv(x, w, b, **args), *ops.ConvGradient(x, w, dy, outputs=3, **args)]

    for backend in [ONE_THREAD, *other_instruction_sets()]:
        for actual, wanted in zip(results(backend), expected, strict=True):
            assert_close(actual, wanted)
    for one, several in zip(results(ONE_THREAD), results(SEVERAL_THREADS), strict=True):
        np.testing.assert_array_equal(one, several)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_deformable_convolution_without_offsets_is_convolution(order):
    args = {"order": order, "pad": 1, "group": 2}
    shapes = (9, 18, 13, 14), (4, 9, 3, 3), (9, 4, 13, 14), (9, 18, 13, 14)
    x, w, dy, offset = (in_order(normal(*shape), args) for shape in shapes)
    assert_close(ops.DeformConv(x, 0 * offset, w, **args), ops.Conv(x, w, **args))
    _, *actual = ops.DeformConvGradient(x, 0 * offset, w, dy, outputs=4, **args)
    for each, wanted in zip(actual, ops.ConvGradient(x, w, dy, outputs=3, **args), strict=True):
        assert_close(each, wanted)


def test_a_huge_dilation_needs_no_huge_padding():
    x, w = normal(1, 9, 4, 4), normal(2, 9, 3, 3)
    y = ops.Conv(x, w, dilation=2**30, pad=2**30)
    assert_close(y, ops.Conv(x, w[:, :, 1:2, 1:2]))
    assert_close(
        ops.ConvDataGradient(x, w, y, dilation=2**30, pad=2**30),
        ops.ConvDataGradient(x, w[:, :, 1:2, 1:2], y),
    )


@pytest.mark.parametrize("wanted", range(3))
def test_one_gradient_alone(wanted):
    inputs = {"x": normal(2, 3, 6, 6), "w": normal(4, 3, 3, 3), "dy": normal(2, 4, 4, 4)}
    workspace = opreg.Workspace(inputs)
    workspace.run(core.CreateOperator("ConvGradient", list(inputs), [""] * wanted + ["alone"]))
    every = ops.ConvGradient(*inputs.values(), outputs=3)
    np.testing.assert_array_equal(workspace["alone"], every[wanted])


@pytest.mark.parametrize(
    ("inputs", "args", "outputs"),
    [
        (["x", "w", "b"], {}, ["w_grad", "b_grad", "x_grad"]),
        (["x", "w"], {}, ["w_grad", "x_grad"]),
        (["x", "w", "b"], {"no_gradient_to_input": 1}, ["w_grad", "b_grad"]),
    ],
)
def test_the_gradient_operator_is_caffe2s(inputs, args, outputs):
    net = core.Net("net")
    net.AddGradientOperators({net.Conv(inputs, "y", kernel=3, **args): "y_grad"})
    op = net.Proto().op[-1]
    assert (op.type, op.input, op.output) == ("ConvGradient", ["x", "w", "y_grad"], outputs)
    assert ("no_bias" in [arg.name for arg in op.arg]) == ("b" not in inputs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stride": 0}, "'stride'"),
        ({"strides": [1]}, "'strides' needs 2 values"),
        ({"pads": [0, 0, -1, 0]}, "'pads' must have values from 0"),
        ({"dilation": 4}, "kernel is larger than the padded input"),
        ({"kernel": 2}, r"kernel of \[2, 2\], but the filter"),
        ({"group": 3}, "'group' is 3, which does not divide the 4 channels"),
        ({"group": 2}, "must have 2 channels"),
        ({"auto_pad": "SAME_UPPER", "pad": 1}, "pads must be 0"),
        ({"auto_pad": "VALID", "legacy_pad": 1}, "not both"),
        ({"order": "CHWN"}, "'order'"),
        ({"x": normal(4, 8)}, "rank 3 or more"),
        ({"x": normal(2, 4, 8)}, "filter must have rank 3"),
        ({"x": np.ones((2, 4, 8, 8), np.int32)}, "int32"),
        ({"dy": normal(2, 6, 4, 4)}, r"dY.*\[2, 6, 6, 6\]"),
        ({"no_bias": 1}, "at most 2 outputs"),
    ],
)
def test_refusals(change, message):
    args = {"x": normal(2, 4, 8, 8), "w": normal(6, 4, 3, 3), "dy": normal(2, 6, 6, 6)} | change
    inputs = [args.pop(name) for name in ("x", "w", "dy")]
    with pytest.raises(opreg.Error, match=message):
        ops.ConvGradient(*inputs, outputs=3, **args)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.DeformConv(x, x, x), "rank.* 3.* 5"),
        (lambda x: ops.Im2Col(x, kernel=1), "at most 3 spatial dimensions"),
        (lambda x: ops.Conv(x, x, pads=[0] * 6), "'pads' needs 8 values for a 4-D image"),
        (lambda x: ops.Conv(x[:, :, :1], x), "spans 2 on spatial axis 0"),
    ],
)
def test_refusals_of_four_axes(call, message):
    with pytest.raises(opreg.Error, match=message):
        call(normal(1, 1, 2, 2, 2, 2))


def test_empty_images_with_many_sections_cost_nothing():
    w, bias = normal(2, 1, 1, 1, 1, 1, 1), normal(2)
    assert ops.Conv(normal(0, 1, 2**20, 2**20, 1, 1, 1), w, bias).size == 0
    y = ops.Conv(normal(1, 1, 0, 1, 1, 1, 2**30), w, bias, pads=[1] + [0] * 9, stride=2**30)
    np.testing.assert_array_equal(y.ravel(), bias)


def test_padding_that_leaves_nothing_of_a_transposed_convolution():
    with pytest.raises(opreg.Error, match="would have size -1"):
        ops.ConvTranspose(normal(1, 1, 2, 2), normal(1, 1, 2, 2), pad=2)
