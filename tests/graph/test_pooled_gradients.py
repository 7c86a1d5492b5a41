"""A lookup's gradient stays pooled until something reads it."""

import numpy as np
import pytest

import opreg
from opreg import core, optimizer
from opreg.initializers import Initializer
from opreg.model_helper import ModelHelper
from opreg.proto.caffe2_pb2 import NetDef

FEEDS = {"ids": np.array([1, 1, 2]), "lengths": np.array([2, 1]), "weights": np.float32([1, 2, 3])}
ROWS = {"Sum": [1, 1, 1], "Mean": [0.5, 0.5, 1], "WeightedSum": [1, 2, 3]}


def differentiated(reducer="Sum", net=None):
    net = net or core.Net("lookup")
    weights = ["weights"] * (reducer == "WeightedSum")
    y = net.add_operator(f"SparseLengths{reducer}", ["table", *weights, "ids", "lengths"], "y")
    return net, net.AddGradientOperators([y])["table"]


def run(net):
    ws = opreg.Workspace({**FEEDS, "table": np.ones((4, 1), np.float32)})
    ws.run(net)
    return ws


@pytest.mark.parametrize("reducer", ROWS)
def test_one_that_no_optimizer_took_can_be_fetched(reducer):
    net, (indices, values) = differentiated(reducer)
    ws = run(net)
    assert (indices, values) == ("ids", "table_grad")
    assert ws[values].ravel().tolist() == ROWS[reducer]


@pytest.mark.parametrize("reducer", ROWS)
def test_one_that_is_taken_is_never_spread(reducer):
    net, grad = differentiated(reducer)
    pooled = net.take_pooled_gradient(grad)
    assert pooled.pooling == {"Sum": "sum", "Mean": "mean", "WeightedSum": "weighted_sum"}[reducer]
    assert (pooled.ports["indices"], pooled.ports["lengths"]) == ("ids", "lengths")
    ws = run(net)
    assert ws[pooled.ports["grad"]].shape == (2, 1)
    assert grad.values not in ws


@pytest.mark.parametrize("taken", [False, True])
def test_a_reader_gets_the_rows_of_the_backward_pass(taken):
    net, grad = differentiated("WeightedSum")
    if taken:
        net.take_pooled_gradient(grad)
    net.Negative("weights", "weights")
    assert net.take_pooled_gradient(grad) is None
    net.Scale(grad.values, "doubled", scale=2.0)
    assert run(net)["doubled"].ravel().tolist() == [2, 4, 6]


def test_the_netdef_under_a_net_made_in_place_is_always_whole():
    proto = NetDef()
    _, grad = differentiated(net=core.Net(proto, inplace=True))
    assert run(proto)[grad.values].shape == (3, 1)


def table_model(dtype, ids, dense=False):
    """The loss is the sum of the rows that `ids` names, and every element starts at 1."""
    model = ModelHelper("table", dtype=dtype)
    table = model.create_param("table", [3, 2], Initializer("ConstantFill", value=1.0), "WEIGHT")
    model.AddGradientOperators([model.net.Gather([table, "ids"], dense_gradient=dense)])
    return model, opreg.Workspace({"ids": np.array(ids)})


def gradient_after_step(model, ws):
    ws.run(model.param_init_net)
    ws.run(model.net)
    return ws[model.param_to_grad["table"].values]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_weight_decay_counts_a_repeated_row_once(dtype):
    model, ws = table_model(dtype, [2, 2, 2])
    optimizer.add_weight_decay(model, 0.5)
    assert gradient_after_step(model, ws).tolist() == [[3.5, 3.5]]


@pytest.mark.parametrize(("aggregator", "expected"), [("sum", 70_001), ("mean", 1)])
def test_duplicates_of_half_precision_are_combined_in_float32(aggregator, expected):
    model, ws = table_model(np.float16, [1] * 70_001)
    grads = model.param_to_grad
    grads["table"] = model.net.DeduplicateGradientSlices(grads["table"], aggregator)
    assert gradient_after_step(model, ws).tolist() == [[expected, expected]]


def test_the_norm_of_a_sparse_gradient_is_the_dense_one():
    tables = []
    for dense in (False, True):
        model, ws = table_model(np.float32, [0, 2, 2, 2], dense)
        optimizer.build_sgd(model, 1.0, max_gradient_norm=0.5)
        ws.run(model.param_init_net)
        ws.run(model.net)
        tables.append(ws["table"])
    np.testing.assert_allclose(*tables, rtol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(tables[0] - 1), 0.5, rtol=1e-6)
