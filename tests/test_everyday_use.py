"""Slips and corner cases that users meet often, and that cross several parts of the package."""

import multiprocessing

import numpy as np
import pytest
from running import run

import opreg
from opreg import core

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def sparse_update(outputs=("table", "moment"), args=(), **changes):
    blobs = {"table": np.ones((5, 2), "f4"), "moment": np.ones((5, 2), "f4")}
    blobs |= {"ids": np.int32([3, 0]), "grad": np.ones((2, 2), "f4"), "lr": np.float32([-1])}
    op = core.CreateOperator("SparseAdagrad", list(blobs), outputs, **dict(args))
    return opreg.Workspace(blobs | changes), op


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ({"ids": np.float32([3, 0])}, "ids.*float32"),
        ({"ids": np.int32([3, 5])}, r"5 at position 1.*\[0, 5\)"),
        ({"ids": np.int32([3, -1])}, "-1 at position 1"),
        ({"lr": np.float32([])}, "lr.* must have 1 element"),
        ({"outputs": ["new_table", "new_moment"]}, "in.place"),
    ],
)
def test_a_slip_in_a_sparse_update_is_named_and_changes_nothing(slip, message):
    ws, op = sparse_update(**slip)
    with pytest.raises(opreg.Error, match=message):
        ws.run(op)
    assert np.all(ws["table"] == 1) and np.all(ws["moment"] == 1)


def test_a_whole_number_serves_as_a_float_argument():
    ws, op = sparse_update(args={"epsilon": 2})
    ws.run(op)
    assert ws["table"][3] == pytest.approx(1 - 1 / (np.sqrt(2) + 2))


@pytest.mark.parametrize("op_type", ["LabelCrossEntropy", "Accuracy"])
def test_labels_may_have_numpys_own_integer_type(op_type):
    scores, labels = rng.random((4, 3), np.float32), np.array([2, 0, 1, 1])
    assert np.array_equal(run(op_type, scores, labels), run(op_type, scores, np.int32(labels)))


def test_an_empty_batch_leaves_nothing_of_the_last_gradients():
    net = core.Net("step")
    hidden = net.Flatten(net.Conv(["x", "filter"], kernel=2))
    gradients = net.AddGradientOperators([net.AveragedLoss(net.FC([hidden, "w", "b"]))])
    weights = {"filter": normal(2, 1, 2, 2), "w": normal(3, 8), "b": normal(3)}
    ws = opreg.Workspace(weights | {"x": normal(4, 1, 3, 3)})
    step = ws.create_net(net)
    step.run()
    assert all(ws[gradients[name]].any() for name in weights)
    ws["x"] = normal(0, 1, 3, 3)
    step.run()
    for name, weight in weights.items():
        assert np.array_equal(ws[gradients[name]], np.zeros_like(weight))


def test_the_gradient_passes_an_activation_and_dropout_that_share_a_blob():
    net = core.Net("step")
    net.Dropout(net.Relu(net.Scale("x", "h", scale=3.0), "h"), ["h", "kept"], ratio=0.75, is_test=0)
    gradients = net.AddGradientOperators([net.SumElements("h")])
    ws = opreg.Workspace({"x": normal(100)})
    ws.run(net)
    assert np.array_equal(ws[gradients["x"]], 3 * 4 * (ws["kept"] & (ws["x"] > 0)))


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_worker_multiplies_after_its_parents_threads_have(threads):
    threads(2)
    matrix = normal(300, 300)
    expected = run("MatMul", matrix, matrix)

    def check():
        assert np.array_equal(run("MatMul", matrix, matrix), expected)

    worker = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0
