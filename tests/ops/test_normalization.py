"""Normalizations on large and ill-conditioned data, their rarer modes, and their refusals."""

import numpy as np
import pytest

import opreg
from opreg import brew, core, ops
from opreg.model_helper import ExtractPredictorNet, ModelHelper
from opreg.testing.gradients import Function, Pullback, check_pullback
from opreg.testing.reference import normalization as reference
from opreg.testing.tolerances import assert_same

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.uniform(0.5, 2, shape).astype(np.float32)


def unit_gradient(dunit, unit, rstd, axes):
    along = (dunit * unit).mean(axes, keepdims=True)
    return rstd * (dunit - dunit.mean(axes, keepdims=True) - unit * along)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((300, 5, 150), (0, 2)),
        ((2, 3, 9001), (0, 2)),
        ((4000, 37), (0,)),
        ((140, 2100), (0,)),
        ((9, 40, 11, 30), (0, 2)),
    ],
)
def test_large_batch_norm_and_its_gradient(shape, axes, threads):
    x, dy = floats(*shape), rng.standard_normal(shape, np.float32)
    scale = floats(*np.delete(shape, axes))
    results = []
    for count in (1, 3):
        threads(count)
        y, _, _, mean, rstd = ops.SpatialBN(x, *[scale] * 4, axes=axes, outputs=5)
        results.append([y, *ops.SpatialBNGradient(x, scale, dy, mean, rstd, axes=axes, outputs=3)])
    unit, _, rstd = reference.standardize(x.astype(float), axes, 1e-5)
    spread = np.expand_dims(scale, axes).astype(float)
    dx = unit_gradient(dy * spread, unit, rstd, axes)
    expected = [unit * spread + spread, dx, (dy * unit).sum(axes), dy.sum(axes, float)]
    for one, several, wanted in zip(*results, expected, strict=True):
        np.testing.assert_array_equal(one, several)
        np.testing.assert_allclose(one, wanted, atol=3e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("shape", [(2000, 50), (20, 9001)])
def test_large_layer_norm_gradient(shape, threads):
    threads(3)
    x, dy, scale = floats(*shape), floats(*shape), floats(shape[1])
    saved = ops.LayerNorm(x, scale, elementwise_affine=1, outputs=3)
    actual = ops.LayerNormGradient(dy, *saved, x, scale, elementwise_affine=1, outputs=3)
    unit, _, rstd = reference.standardize(x.astype(float), (1,), 1e-5)
    expected = [unit_gradient(dy * scale, unit, rstd, 1), (dy * unit).sum(0), dy.sum(0, float)]
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_large_group_norm(order, threads):
    threads(3)
    x = floats(3, 24, 700) if order == "NCHW" else floats(3, 700, 24)
    scale, bias = floats(24), floats(24)
    expected = reference.group_norm(x.astype(float), scale, bias, 1e-5, order, 8)[0]
    actual = ops.GroupNorm(x, scale, bias, group=8, order=order, outputs=1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_large_mean_does_not_cancel_the_variance(instruction_set):
    x, one = 1e4 + floats(64, 2, 100), np.ones(2, np.float32)
    x[0, :, 0] = 9990
    exact = x.astype(float)
    rstd = ops.SpatialBN(x, one, one, one, one, outputs=5)[4]
    np.testing.assert_allclose(rstd, (exact.var((0, 2)) + 1e-5) ** -0.5, rtol=1e-5)
    rstd = ops.InstanceNorm(x, one, one, outputs=3)[2]
    np.testing.assert_allclose(rstd, (exact.var(2) + 1e-5) ** -0.5, rtol=1e-5)
    std = ops.LayerNorm(x, outputs=3)[2]
    np.testing.assert_allclose(std[:, 0], (exact.var((1, 2)) + 1e-5) ** 0.5, rtol=1e-4)


def test_halves_take_float32_parameters():
    x, parameters = floats(4, 3, 5).astype(np.float16), [floats(3) for _ in range(4)]
    y, *statistics = ops.SpatialBN(x, *parameters, outputs=5)
    wide_y, *wide_statistics = ops.SpatialBN(x.astype(np.float32), *parameters, outputs=5)
    assert_same(y, wide_y.astype(np.float16), "the result")
    np.testing.assert_array_equal(statistics, wide_statistics)


def test_sums_over_several_batches_stand_in_for_one_large_batch():
    x, dy, parameters = floats(6, 3, 5), floats(6, 3, 5), [floats(3) for _ in range(4)]
    y, *statistics = ops.SpatialBN(x, *parameters, outputs=5)
    sums = x.sum((0, 2)), (x * x).sum((0, 2))
    part_y, *part_statistics = ops.SpatialBN(x[:2], *parameters, *sums, num_batches=3, outputs=5)
    np.testing.assert_allclose(part_y, y[:2], atol=1e-4)
    np.testing.assert_allclose(part_statistics, statistics, rtol=1e-4)

    dx, *totals = ops.SpatialBNGradient(x, parameters[0], dy, *statistics[2:], outputs=3)
    inputs = [x[:2], parameters[0], dy[:2], *statistics[2:], *totals]
    part_dx = ops.SpatialBNGradient(*inputs, num_batches=3, outputs=1)
    np.testing.assert_allclose(part_dx, dx[:2], atol=1e-5)

    feeds = {f"x{i}": each.astype(float) for i, each in enumerate(inputs)}
    op = core.CreateOperator("SpatialBNGradient", list(feeds), ["dx", "ds", "db"], num_batches=3)
    check_pullback(Pullback.seeded_at_random(Function([op], feeds, list(op.output)), list(feeds)))


def test_unclipped_renormalization_matches_inference_and_exports_as_it():
    model = ModelHelper("renorm")
    brew.batch_renorm(model, "x", "y", 3, rmax=100.0, dmax=100.0, momentum=1.0)
    ws = opreg.Workspace({"x": floats(8, 3)})
    ws.run(model.param_init_net)
    ws.run(model.net)
    np.testing.assert_allclose(ws["y"], ws["x"], rtol=1e-4)
    predictor, _ = ExtractPredictorNet(model.net.Proto(), ["x"], ["y"])
    ws["y_rm"], ws["x"] = np.full(3, 1000, np.float32), np.full((1, 3), 1, np.float32)
    ws.run(predictor)
    np.testing.assert_allclose(ws["y"], -999, rtol=1e-4)


def test_one_example_leaves_the_running_variance_finite():
    one = np.ones(1, np.float32)
    assert ops.SpatialBN(floats(1, 1), one, one, one, one, outputs=3)[2] == pytest.approx(0.9)


@pytest.mark.parametrize("name", ["Normalize", "NormalizeL1"])
def test_zero_vectors_stay_zero(name):
    assert not getattr(ops, name)(np.zeros((2, 3), np.float32)).any()


@pytest.mark.parametrize(
    ("name", "inputs", "args", "message"),
    [
        ("SpatialBN", [floats(2, 3), *[floats(3)] * 4], {"outputs": 1}, "set is_test=1"),
        ("SpatialBN", [floats(2, 3), *[floats(3)] * 4], {"num_batches": 2}, "take 7 inputs"),
        ("SpatialBN", [floats(2, 3), *[floats(2)] * 4], {"is_test": 1}, "scale.*3"),
        ("GroupNorm", [floats(2, 6), floats(6), floats(6)], {"group": 4}, "6 channels.*4 groups"),
        ("InstanceNorm", [floats(2, 3), np.ones(3), floats(3)], {}, "must be float32"),
        ("LayerNorm", [floats(2, 3)], {"elementwise_affine": 1}, "needs a scale"),
        ("LayerNorm", [floats(2, 3)], {"epsilon": -1.0}, "must not be negative"),
        ("Normalize", [floats(2, 3)], {"axes": [1, -1]}, "twice"),
    ],
)
def test_refusals(name, inputs, args, message):
    with pytest.raises(opreg.Error, match=message):
        getattr(ops, name)(*inputs, **args)
