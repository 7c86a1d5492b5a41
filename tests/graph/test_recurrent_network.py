"""Lowering RecurrentNetwork: to a loop or fused layers, and with its gradient near or far."""

from functools import partial

import numpy as np
import pytest
from google.protobuf import text_format
from numpy.testing import assert_allclose

import opreg
from opreg import core, gru_cell, rnn_cell
from opreg.core import CreateOperator as op
from opreg.graph.recurrence import lowering
from opreg.model_helper import ModelHelper
from opreg.proto.caffe2_pb2 import NetDef
from opreg.recurrent import recurrent_net


def run(net, inputs, blobs):
    ws = opreg.Workspace(inputs, seed=0)
    ws.run(net)
    return [ws[blob] for blob in blobs]


@pytest.mark.parametrize("steps", [0, 1, 5])
@pytest.mark.parametrize("drop_states", [False, True])
@pytest.mark.parametrize(
    ("layer", "states"),
    [
        (partial(rnn_cell.LSTM, forget_bias=1.0), ["h", "h", "row", "rows"]),
        (gru_cell.GRU, ["h", "row"]),
        (partial(gru_cell.GRU, linear_before_reset=True), ["h", "rows"]),
    ],
    ids=["lstm", "gru", "gru_linear_first"],
)
def test_fused_layers_equal_the_loop(monkeypatch, layer, states, drop_states, steps):
    model, rng = ModelHelper("layers", dtype="float64"), np.random.default_rng(steps)
    options = {"drop_states": drop_states, "return_last_layer_only": False}
    ys = layer(model, "x", "lengths", states, 3, [4, 131], "cell", **options)
    found = model.AddGradientOperators([model.Sum([model.SumSqrElements(y) for y in ys], "loss")])
    shapes = {"x": (steps, 14, 3), "h": (1, 14, 4), "row": (131,), "rows": (14, 131)}
    shapes |= {str(each): model.get_param_info(each).shape for each in model.params}
    inputs = {name: rng.uniform(-1, 1, shape) for name, shape in shapes.items()}
    inputs["lengths"] = rng.integers(-1, steps + 2, 14)
    blobs = [*ys, *(found[name] for name in shapes if name in found)]

    assert "While" not in {each.type for each in lowering.inlined(model.Proto().op)}
    fused = run(model.net, inputs, blobs)
    monkeypatch.setattr(lowering, "as_layers", lambda *_: None)
    for blob, a, b in zip(blobs, fused, run(model.net, inputs, blobs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), blob
        assert_allclose(a, b, atol=1e-9, err_msg=str(blob))


def scan(net, *ops, x="x"):
    """Add a RecurrentNetwork whose step makes "after" from "before" and "x_t"."""
    step = core.Net(NetDef(op=ops))
    pairs = [("x_t", x)], [("before", "first")], {"before": "after"}
    return recurrent_net(net, step, *pairs, scope="scan")


PRODUCT = op("Mul", ["before", "x_t"], "after")
DROPPED = op("Dropout", "x_t", ["after", "mask"])
INPUTS = {"x": np.float32([2, 3, 5]).reshape(3, 1, 1), "first": np.float32([1])}


def test_the_gradient_may_be_in_a_net_of_its_own():
    net = core.Net("forward")
    _, last = scan(net, PRODUCT)
    ops, found = core.GradientRegistry.GetBackwardPass(net.Proto().op, [last])
    ws = opreg.Workspace(INPUTS)
    ws.run(net)
    ws.run(ops)
    assert ws[found["x"]].ravel().tolist() == [15, 10, 6]


def test_two_uses_of_one_scope_each_get_their_gradient():
    net = core.Net("twice")
    net.Copy(scan(net, PRODUCT)[1], "first")
    _, last = scan(net, PRODUCT, x=net.Sqr("x", "squares"))
    (dx,) = run(net, INPUTS, [net.AddGradientOperators([last])["x"]])
    assert_allclose(dx, 3 * 30**3 / INPUTS["x"])


def test_a_network_inside_a_branch_has_a_gradient():
    net, branch = core.Net("outer"), core.Net("branch")
    _, last = scan(branch, PRODUCT)
    net.If("go", [], then_net=branch)
    (dx,) = run(net, INPUTS | {"go": True}, [net.AddGradientOperators([last])["x"]])
    assert dx.ravel().tolist() == [15, 10, 6]


def test_a_random_step_is_never_run_again():
    net = core.Net("dropout")
    y, _ = scan(net, DROPPED)
    dx = net.AddGradientOperators([y])["x"]
    inputs = {"x": np.ones((20, 1, 3), np.float32), "first": np.zeros(3, np.float32)}
    assert_allclose(*run(net, inputs, [y, dx]))
    with pytest.raises(opreg.Error, match="Dropout, which is random"):
        run([each for each in net.Proto().op if each.is_gradient_op][1:], inputs, [])


def test_a_step_may_look_ids_up_in_a_table():
    net = core.Net("lookups")
    rows = op("Gather", ["table", "x_t"], "rows")
    _, last = scan(net, rows, op("Add", ["before", "rows"], "after"))
    found = net.AddGradientOperators([last])
    inputs = {"x": np.array([[2], [0], [2]]), "first": np.zeros(1), "table": np.ones((3, 1))}
    assert run(net, inputs, [found["table"]])[0].ravel().tolist() == [1, 0, 2]
    assert "x" not in found


def fibonacci(**changes):
    """Each step sums a window of the two states before it."""
    args = {
        "step_net": NetDef(op=[op("ReduceSum", "two", "next", axes=[0])]),
        "recurrent_states": ["all"],
        "initial_recurrent_state_ids": [1],
        "link_internal": ["two", "next"],
        "link_external": ["all", "all"],
        "link_offset": [0, 2],
        "link_window": [2, 1],
    }
    return op("RecurrentNetwork", ["x", "first"], ["all", "scratch"], **args | changes)


PAIR = {"x": np.zeros((4, 1, 1)), "first": np.ones((2, 1, 1))}


def test_a_link_may_be_a_window():
    net = core.Net(NetDef(op=[fibonacci()]))
    numbers, gradient = run(net, PAIR, ["all", net.AddGradientOperators(["all"])["first"]])
    assert (numbers.ravel().tolist(), gradient.ravel().tolist()) == ([1, 1, 2, 3, 5, 8], [8, 12])


def test_a_step_may_be_stored_as_text():
    text = text_format.MessageToString(NetDef(op=[op("ReduceSum", "two", "next", axes=[0])]))
    assert run(fibonacci(step_net=text), PAIR, ["all"])[0][-1] == 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step_net": None}, "'step_net' must be a net"),
        ({"step_net": "op {"}, "not the text of a net"),
        ({"step_net": 'op { type: "Save" }'}, "stored as text cannot use Save"),
        ({"step_net": NetDef()}, "writes no blob that is linked to the state 'all'"),
        ({"link_offset": [0]}, "must have one length"),
        ({"link_offset": ["0", "2"]}, "must be a list of ints"),
        ({"link_offset": [0, 3]}, "out of the range"),
        ({"link_window": [2, -1]}, "bad offset or window"),
        ({"link_internal": ["two", "two"]}, "linked twice"),
        ({"link_external": ["all", "other"]}, "'other', which is no input and no state"),
        ({"initial_recurrent_state_ids": [2]}, "input 2, which does not exist"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(opreg.Error, match=f"RecurrentNetwork.*{message}"):
        run(fibonacci(**changes), PAIR, [])
