"""Losses and softmax at extreme values and at sizes that span tiles, and their refusals."""

import numpy as np
import pytest

import opreg
from opreg import brew, ops
from opreg.model_helper import ModelHelper
from opreg.testing.reference import loss, softmax

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.uniform(-2, 2, shape).astype(np.float32)


def test_log_softmax_is_exact_where_softmax_underflows(instruction_set):
    x = np.float32([[-1000, 1], [-1000, -1000], [0, -np.inf]])
    expected = [[-1001, 0], [-np.log(2)] * 2, [0, -np.inf]]
    np.testing.assert_allclose(ops.LogSoftmax(x), expected, rtol=1e-6)
    np.testing.assert_allclose(ops.LogSoftmax(x.T, axis=0, single_axis=1).T, expected, rtol=1e-6)


def test_softmax_loss_is_not_capped():
    x = np.float32([[0, 200, -np.inf]])
    assert ops.SoftmaxWithLoss(x, np.int32([0]))[1] == 200
    assert ops.SoftmaxWithLoss(x, np.float32([[1, 0, 0]]), label_prob=1)[1] == 200
    assert ops.SpatialSoftmaxWithLoss(x[..., None], np.int64([[0]]), scale=2.0)[1] == 400


def test_sigmoid_cross_entropy_keeps_its_relative_accuracy(instruction_set):
    logits = np.float32([[-1e4], [-40], [-17], [17], [40], [1e4]])
    for target in (0, 1):
        actual = ops.SigmoidCrossEntropyWithLogits(logits, np.full_like(logits, target))
        expected = np.logaddexp(0, (1 - 2 * target) * logits[:, 0].astype(float))
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(70_001, 1), (3000, 7), (9, 2048), (3, 40_001)])
def test_rows_of_any_length(shape, threads):
    x, y, dz = floats(*shape), floats(*shape), floats(shape[0])
    results = []
    for count in (1, 3):
        threads(count)
        results.append(ops.SquaredL2Distance(x, y))
        dx = ops.SquaredL2DistanceGradient(x, y, dz, outputs=1)
        np.testing.assert_allclose(dx, (x - y) * dz[:, None], rtol=1e-6)
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], loss.squared_l2_distance(x, y), rtol=1e-5)


def test_a_long_mean_does_not_drift():
    assert ops.AveragedLoss(np.full(3_000_000, 0.1, np.float32)) == pytest.approx(0.1, rel=1e-5)


def test_softmax_along_a_middle_axis_across_threads(threads):
    threads(3)
    x = floats(5, 21, 1003)
    np.testing.assert_allclose(ops.Softmax(x, single_axis=1), softmax.softmax(x, 1, 1), rtol=1e-5)


def test_a_diverged_model_is_not_accurate():
    assert ops.Accuracy(np.full((2, 3), np.nan, np.float32), np.int32([0, 1])) == 0


@pytest.mark.parametrize(
    ("name", "inputs", "args", "message"),
    [
        ("LabelCrossEntropy", [floats(2, 3), [0, 3]], {}, "has 3 at position 1"),
        ("SoftmaxWithLoss", [floats(2, 3), [-1, 0]], {}, "has -1 at position 0"),
        ("SoftmaxWithLoss", [floats(2, 3), floats(2, 3)], {}, "without label_prob"),
        ("SoftmaxWithLoss", [floats(1, 2), np.ones((1, 2), "f")], {"label_prob": 1}, "sums to 2"),
        ("SpatialSoftmaxWithLoss", [floats(1, 2, 2), [[-1, -2]]], {}, "has -2 at position 1"),
        ("Accuracy", [floats(1, 3), [3]], {}, "has 3 at position 0"),
        ("BinaryAccuracy", [floats(2), [0, 2]], {}, "must be 0, 1 or -1"),
        ("HuberLoss", [floats(2), floats(2)], {"delta": 0.0}, "delta must be positive"),
        ("MSELoss", [floats(2, 1), floats(2)], {}, r"\[2, 1\]"),
        ("SampleNegatives", [[0], np.zeros(2)], {}, "positive, finite total"),
    ],
)
def test_refusals(name, inputs, args, message):
    with pytest.raises(opreg.Error, match=message):
        getattr(ops, name)(*map(np.asarray, inputs), **args)


def test_negative_sampling():
    counts, x, w, labels = np.array([16, 0, 1, 81]), floats(500, 3), floats(4, 3), [1] * 500
    model = ModelHelper("words")
    out = brew.negative_sampling(model, "x", "out", "labels", 3, counts, sample_size=20)
    gradients = model.AddGradientOperators([out])
    ws = opreg.Workspace({"x": x, "labels": np.int32(labels)}, seed=0)
    ws.run(model.param_init_net)
    ws["out_w"] = w
    ws.run(model.net)

    samples = ws["out_samples"]
    shares = np.bincount(samples[:, 1:].ravel()) / samples[:, 1:].size
    np.testing.assert_allclose(shares, np.array([8, 0, 1, 27]) / 36, atol=0.02)
    signs = np.array([-1] + [1] * 20)
    errors = np.einsum("nkd,nd->nk", w[samples], x) * signs
    np.testing.assert_allclose(ws["out"], np.logaddexp(0, errors).sum(1), rtol=1e-5)
    dscores = signs / (1 + np.exp(-errors))
    dw = gradients["out_w"]
    np.testing.assert_array_equal(ws[dw.indices], samples)
    np.testing.assert_allclose(ws[dw.values], dscores[..., None] * x[:, None], atol=1e-5)
