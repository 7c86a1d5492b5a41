"""Recurrent layers: stacking, padding, learning and refusals."""

import numpy as np
import pytest

import opreg
from opreg import brew, ops
from opreg.model_helper import ModelHelper
from opreg.testing.gradients import Function, Pullback, check_pullback
from opreg.testing.reference import recurrent as reference

rng = np.random.default_rng(0)


def floats(*shape, bound=1.0):
    return rng.uniform(-bound, bound, shape).astype(np.float32)


@pytest.mark.parametrize("name", ["rnn", "gru", "lstm"])
def test_stacked_bidirectional_layers(name):
    states = {"h0": floats(4, 3, 2)} | ({"c0": floats(4, 3, 2)} if name == "lstm" else {})
    model = ModelHelper("stack")
    options = {"lengths": "lengths", "num_layers": 2, "bidirectional": True}
    results = getattr(brew, name)(model, "x", "out", 5, 2, *states, **options)
    lengths = np.int32([2, 4, 0])
    ws = opreg.Workspace({"x": floats(4, 3, 5), "lengths": lengths, **states})
    ws.run(model.param_init_net)
    ws.run(model.net)

    y, finals = ws["x"], []
    for k in range(2):
        parameters = [ws[f"out_{k}_{role}"] for role in "wrb"]
        first = [state[2 * k : 2 * k + 2] for state in states.values()]
        y, *last = getattr(reference, name)(y, *parameters, lengths, *first)
        finals.append(last)
    for blob, expected in zip(results, [y, *np.concatenate(finals, axis=1)], strict=True):
        np.testing.assert_allclose(ws[blob], expected, atol=1e-5)

    wrt = ["x", *states, *map(str, model.params)]
    feeds = {blob: ws[blob].astype(float) for blob in wrt} | {"lengths": lengths}
    stack = Function(list(model.net.Proto().op), feeds, list(map(str, results)))
    check_pullback(Pullback.seeded_at_random(stack, wrt).second_order())


def test_dropout_between_layers_is_for_training_only():
    for is_test, expected in ((False, 2), (True, 0)):
        model = ModelHelper("dropped")
        brew.gru(model, "x", "y", 2, 2, num_layers=3, dropout=0.5, is_test=is_test)
        assert [op.type for op in model.net.Proto().op].count("Dropout") == expected
        ws = opreg.Workspace({"x": floats(4, 3, 2)})
        ws.run(model.param_init_net)
        ws.run(model.net)
        assert ws["y_h"].shape == (3, 3, 2)


def test_padding_is_never_read_and_threads_change_nothing(threads):
    lengths = rng.integers(0, 10, 50)
    x, dy = floats(9, 50, 20), floats(9, 50, 40)
    padding = np.arange(9)[:, None] >= lengths
    x[padding] = dy[padding] = np.nan
    inputs = [x, floats(1, 160, 20), floats(1, 160, 40, bound=0.2), floats(1, 320), lengths]
    results = []
    for count in (1, 3):
        threads(count)
        y = ops.LSTM(*inputs, direction="reverse", outputs=1)
        seeded = [*inputs, None, None, None, dy]
        results.append([y, *ops.RecurrentGradient(*seeded, direction="reverse", outputs=4)])
    for one, several in zip(*results, strict=True):
        assert np.isfinite(one).all()
        np.testing.assert_array_equal(one, several)
    np.testing.assert_allclose(y, reference.lstm(*inputs, direction="reverse")[0], atol=1e-5)
    assert not results[0][1][padding].any()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("cell", "gates", "args"),
    [("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})],
)
def test_saved_activations_give_the_same_gradients(cell, gates, args, dtype):
    shapes = [(4, 3, 5), (2, 2 * gates, 5), (2, 2 * gates, 2), (2, 4 * gates), (4, 3, 4), (2, 6)]
    *operands, dy, peepholes = (floats(*shape).astype(dtype) for shape in shapes)
    inputs = [*operands, np.int32([2, 4, 0]), None]
    cell_inputs = [None, peepholes] if cell == "LSTM" else []
    args = {**args, "direction": "bidirectional"}
    *_, saved = getattr(ops, cell)(*inputs, *cell_inputs, outputs=3 + (cell == "LSTM"), **args)
    assert not saved[:, 6:].any()

    def gradients(saved):
        given = [*inputs, *(cell_inputs or [None, None]), dy, None, None, saved]
        return ops.RecurrentGradient(*given, cell=cell, outputs=4, **args)

    for again, spared in zip(gradients(None), gradients(saved), strict=True):
        np.testing.assert_array_equal(spared, again)
    assert not gradients(0 * saved)[2].any()
    with pytest.raises(opreg.Error, match=r"saved.*\[2, 12, "):
        gradients(saved[:, 1:])
    with pytest.raises(opreg.Error, match=r"saved.*must be float"):
        gradients(saved.astype("float16"))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([floats(1, 6, 4), floats(1, 8, 2)], r"W.*\[1, 8, 4\]"),
        ([floats(1, 8, 4), floats(1, 8, 2), None, np.int32([3, 4])], "has 4 at position 1"),
        ([floats(1, 8, 4), floats(1, 8, 2), None, np.int32([-1, 0])], "has -1 at position 0"),
        ([floats(1, 0, 4), floats(1, 0, 0)], "must be positive"),
    ],
)
def test_refusals(inputs, message):
    with pytest.raises(opreg.Error, match=message):
        ops.LSTM(floats(3, 2, 4), *inputs)
