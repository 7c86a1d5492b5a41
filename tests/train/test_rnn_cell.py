"""Layers from rnn_cell and gru_cell: their names, their values and their training."""

import runpy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from paths import ROOT

import opreg
from opreg import brew, core, gru_cell, rnn_cell
from opreg.compat import memonger
from opreg.model_helper import ExtractPredictorNet, ModelHelper
from opreg.proto.caffe2_pb2 import NetDef

# Caffe2 1.10.2 built each of these under this name, and ran it. The archive has its training net,
# its inputs and parameters, and its outputs and gradients.
RECORDED = np.load(ROOT / "tests" / "data" / "recurrent_caffe2.npz")


def residual(model, x, lengths, states):
    cells = [
        rnn_cell.DropoutCell(rnn_cell.LSTMCell(size, 3, name=name), 0.3, is_test=True, name=name)
        for size, name in [(2, "a"), (3, None), (3, "c")]
    ]
    stack = rnn_cell.MultiRNNCell(cells, residual_output_layers=[1, 2], name="m")
    return stack.apply_over_sequence(model, x, lengths, states)


LAYERS = {
    "lstm": lambda *given: rnn_cell.LSTM(*given, 2, 3, "cell", forget_bias=0.5),
    "lstm2_own": lambda *given: rnn_cell.LSTM(*given[:3], None, 2, [3, 5], "cell")[:1],
    "gru_l": lambda *given: gru_cell.GRU(
        *given, 2, 3, "cell", linear_before_reset=True, drop_states=True
    )[:1],
    "gru2": lambda *given: gru_cell.GRU(*given, 2, [3, 5], "cell")[:1],
    "rnn": lambda *given: rnn_cell.BasicRNN(
        *given[:2], None, given[3], 2, 3, "cell", activation="tanh"
    )[:1],
    "multi": lambda *given: residual(*given)[:1],
}


def recorded(name, part):
    prefix = f"{name}:{part}:"
    return {key.removeprefix(prefix): RECORDED[key] for key in RECORDED if key.startswith(prefix)}


def assert_as_recorded(name, net):
    ws = opreg.Workspace(recorded(name, "in"))
    ws.run(net)
    for blob, expected in recorded(name, "out").items():
        assert_allclose(ws[blob], expected, rtol=1e-4, atol=1e-5, err_msg=blob)


def built(name):
    model, inputs = ModelHelper(name), recorded(name, "in")
    ys = LAYERS[name](model, "x", "L", [x for x in inputs if x[0] == "s"])
    return model, ys


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_has_caffe2_s_blobs_and_values(name):
    model, ys = built(name)
    model.AddGradientOperators([model.Sum([model.SumSqrElements(y) for y in ys], "loss")])
    assert set(map(str, model.params)) == {x for x in recorded(name, "in") if "/" in x}
    assert_as_recorded(name, model.net)


@pytest.mark.parametrize("name", LAYERS)
def test_a_training_net_that_caffe2_saved_runs(name):
    assert_as_recorded(name, NetDef.FromString(RECORDED[f"{name}:net"].tobytes()))


@pytest.mark.parametrize("name", LAYERS)
def test_a_predictor_is_cut_from_a_training_net_and_optimized(name):
    _, (y, *_) = built(name)
    training = NetDef.FromString(RECORDED[f"{name}:net"].tobytes())
    net, _ = ExtractPredictorNet(training, ["x"], [y], renames={"x": "data", "cell/i2h": "share"})
    ws = opreg.Workspace(recorded(name, "in"))
    ws["data"] = ws.pop("x")
    optimized = opreg.optimize(net, ws, inputs=["data"])
    ws.run(optimized)
    assert_allclose(ws[y], recorded(name, "out")[str(y)], atol=1e-5)
    assert ("While" if name == "rnn" else "RecurrentSteps") in {op.type for op in optimized.op}


def test_memonger_leaves_a_training_net_right():
    training = NetDef.FromString(RECORDED["gru2:net"].tobytes())
    kept = list(recorded("gru2", "out"))
    assert_as_recorded("gru2", memonger.share_grad_blobs(training, kept, [], ""))


class Decay(rnn_cell.RNNCell):
    def get_state_names_override(self):
        return ["level"]

    def apply_override(self, model, input_t, seq_lengths, states, timestep):
        return [model.Add([brew.fc(model, states[0], "kept", 1, 1, axis=2), input_t], "level")]


def test_a_cell_of_one_s_own_runs_in_a_name_scope():
    model = ModelHelper("own")
    with core.NameScope("outer"):
        y, _ = Decay("decay").apply_over_sequence(model, "x", initial_states=["first"])
    dw = model.AddGradientOperators([y])["outer/decay/kept_w"]
    values = {
        "x": np.ones((3, 1, 1)),
        "first": [0.0],
        "decay/kept_w": [[2.0]],
        "decay/kept_b": [0.0],
    }
    ws = opreg.Workspace({f"outer/{name}": np.array(value) for name, value in values.items()})
    ws.run(model.net)
    assert (ws[y].ravel().tolist(), ws[dw].item()) == ([1, 3, 7], 6)


def test_a_model_without_initializers_fills_no_parameter():
    model = ModelHelper("test", init_params=False)
    rnn_cell.LSTM(model, "x", None, None, 2, [3, 3], "cell")
    assert not model.param_init_net.Proto().op


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda m: rnn_cell.LSTM(m, "x", None, ["h"], 2, 3), "2 states, but got 1"),
        (lambda m: gru_cell.GRU(m, "x", None, None, 2, 3), "needs its first states"),
        (lambda m: rnn_cell.LSTM(m, "x", None, None, 2, 0), "must be positive"),
        (lambda m: rnn_cell.LSTM(m, "x", None, None, 2, []), "at least one cell"),
        (lambda m: rnn_cell.BasicRNN(m, "x", None, ["h"], 2, 3), "'tanh' or 'relu'"),
    ],
)
def test_mistakes_are_named(add, message):
    with pytest.raises(opreg.Error, match=message):
        add(ModelHelper())


def test_the_example_learns_a_text():
    main = runpy.run_path(str(ROOT / "examples" / "char_lstm.py"))["main"]
    bits, sample = main(b"the cat sat on the mat, and that was that. " * 50, steps=100, size=32)
    assert bits < 0.2
    assert "the cat sat on the mat" in sample
