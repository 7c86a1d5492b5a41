"""What operators compute when a net gives no arguments, as Caffe2's nets often do not.

The references are handed every argument, so they cannot tell a wrong default. These values are
worked out from Caffe2's.
"""

import numpy as np
import pytest
from running import run

import opreg
from opreg import core

X = np.float32([[-2, 0.5, 7], [1, -0.25, 3]])
CUBE = np.arange(12, dtype="f4").reshape(2, 3, 2) / 4
IMAGE = np.arange(16, dtype="f4").reshape(1, 1, 4, 4)
ONES = np.ones(3, "f4")


def softmax_of_rows(x):
    powers = np.exp(x.reshape(len(x), -1))
    return (powers / powers.sum(1, keepdims=True)).reshape(x.shape)


CASES = {
    "LeakyRelu": ([X], np.where(X > 0, X, 0.01 * X)),
    "Elu": ([X], np.where(X > 0, X, np.expm1(X))),
    "Selu": ([X], 1.050701 * np.where(X > 0, X, 1.673263 * np.expm1(X))),
    "HardSigmoid": ([X], np.clip(0.2 * X + 0.5, 0, 1)),
    "ThresholdedRelu": ([X], X * (X > 1)),
    "ReluN": ([X], np.clip(X, 0, 6)),
    "Clip": ([X], X),
    "Scale": ([X], X),
    "Logit": ([np.float32([0, 0.5])], [np.log(1e-6), 0]),
    "ReplaceNaN": ([np.float32([np.nan, 1])], [0, 1]),
    "Softmax": ([CUBE], softmax_of_rows(CUBE)),
    "Flatten": ([CUBE], CUBE.reshape(2, 6)),
    "Transpose": ([CUBE], CUBE.T),
    "ReduceSum": ([X], [[9.25]]),
    "ReduceFrontSum": ([CUBE], CUBE.sum(0)),
    "ReduceBackMean": ([CUBE], CUBE.mean(2)),
    "SumElements": ([X], 9.25),
    "LpNorm": ([X], [np.sum(X**2)]),
    "ArgMax": ([X], [[2], [2]]),
    "Normalize": ([X], X / np.linalg.norm(X, axis=1, keepdims=True)),
    "FC": ([CUBE, np.ones((1, 6), "f4"), ONES[:1]], CUBE.sum((1, 2))[:, None] + 1),
    "MatMul": ([X, X.T], X @ X.T),
    "Gather": ([X, np.int32([1])], X[1:]),
    "ResizeNearest": ([IMAGE], IMAGE),
    "MarginRankingCriterion": ([X[0], X[1], np.int32([1, 1, -1])], [4, 0.25, 5]),
}


@pytest.mark.parametrize("op_type", CASES)
def test_result(op_type):
    inputs, expected = CASES[op_type]
    np.testing.assert_allclose(run(op_type, *inputs), np.float32(expected), 1e-5)
    assert run(op_type, *inputs).shape == np.shape(expected)


def test_windows_move_by_one_without_padding():
    np.testing.assert_array_equal(run("MaxPool", IMAGE, kernel=2), IMAGE[..., 1:, 1:])
    result = run("Conv", IMAGE, np.ones((1, 1, 3, 3), "f4"), kernel=3)
    np.testing.assert_array_equal(result, 9 * IMAGE[..., 1:3, 1:3])


def test_concat_joins_channels():
    np.testing.assert_array_equal(run("Concat", X, X, outputs=2)[0], np.hstack([X, X]))


def test_batch_normalization_keeps_nine_tenths_of_its_statistics():
    y, mean, variance, *_ = run("SpatialBN", X, ONES, 0 * ONES, ONES, ONES, outputs=5)
    np.testing.assert_allclose(y, (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5), 1e-6)
    np.testing.assert_allclose(mean, 0.9 + 0.1 * X.mean(0), 1e-6)
    np.testing.assert_allclose(variance, 0.9 + 0.1 * X.var(0, ddof=1), 1e-6)


G = 0.002  # Small, so that each epsilon shows.


@pytest.mark.parametrize(
    ("op_type", "states", "step"),
    [
        ("Adagrad", ["a"], G / (G + 1e-5)),
        ("Adadelta", ["a", "b"], G * np.sqrt(1e-5 / (0.05 * G**2 + 1e-5))),
        ("Adam", ["a", "b"], G / (G + 1e-5 / np.sqrt(0.001))),
    ],
)
def test_first_step_of_an_optimizer(op_type, states, step):
    ws = opreg.Workspace({name: np.zeros(1, "f4") for name in ["w", *states]})
    ws.update(g=np.float32([G]), lr=ONES[:1], t=np.int64([0]))
    inputs = ["w", *states, "g", "lr", *["t"] * (op_type == "Adam")]
    ws.run(core.CreateOperator(op_type, inputs, ["w", *states]))
    assert ws["w"].item() == pytest.approx(step, rel=1e-4)
