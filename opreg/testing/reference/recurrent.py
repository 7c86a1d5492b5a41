"""References for the recurrent layers: one sequence and one step at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.graph.net import Net
from opreg.graph.tensors import Array
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, scenario
from opreg.train.recurrent.network import recurrent_net

# (W x + its bias, R, R's bias, h, c, peepholes) -> (h, c)
Cell = Callable[[Array, Array, Array, Array, Array, Array], tuple[Array, Array]]


def sequences(d: Draw, gates: int, **args: Any) -> Case:
    steps, batch, size, hidden = d.size(0, 4), d.size(0, 3), d.size(1, 3), d.choice(3, 1, 17)
    direction = d.choice("bidirectional", None, "reverse")
    count, width = 2 if direction == "bidirectional" else 1, gates * hidden

    def values(*shape: int, bound: float = 1.0) -> Array:
        return d.tensor(shape, -bound, bound)

    optional = [values(count, 2 * width), d.indices(batch, steps + 1), values(count, batch, hidden)]
    if gates == 4:
        optional += [values(count, batch, hidden), values(count, 3 * hidden)]
    weights = values(count, width, size), values(count, width, hidden, bound=hidden**-0.5)
    given = [None if d.flag() else each for each in optional]
    return Case(values(steps, batch, size), *weights, *given, direction=direction, **args)


def unroll(
    cell: Cell,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    h0: Array | None = None,
    c0: Array | None = None,
    peepholes: Array | None = None,
    direction: str = "forward",
) -> tuple[Array, Array, Array]:
    (steps, batch, _), (count, width, hidden) = x.shape, r.shape
    biases = np.zeros((count, 2, width)) if bias is None else bias.reshape(count, 2, width)
    peepholes = np.zeros((count, 3 * hidden)) if peepholes is None else peepholes
    h, c = (np.zeros((count, batch, hidden), x.dtype) if s is None else s.copy() for s in (h0, c0))
    y = np.zeros((steps, batch, count, hidden), x.dtype)
    for k, n in np.ndindex(count, batch):
        times = range(steps if lengths is None else lengths[n])
        for t in reversed(times) if k == 1 or direction == "reverse" else times:
            given = w[k] @ x[t, n] + biases[k, 0]
            h[k, n], c[k, n] = cell(given, r[k], biases[k, 1], h[k, n], c[k, n], peepholes[k])
            y[t, n, k] = h[k, n]
    return y.reshape(steps, batch, count * hidden), h, c


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


@record("RNN", lambda d: sequences(d, 1, activation=d.maybe("relu")), gradient_outputs=(0, 1))
def rnn(*inputs: Any, activation: str = "tanh", **args: Any) -> tuple[Array, ...]:
    def cell(x: Array, r: Array, bias: Array, h: Array, c: Array, _: Array) -> tuple[Array, Array]:
        total = x + r @ h + bias
        return np.tanh(total) if activation == "tanh" else np.maximum(total, 0), c

    return unroll(cell, *inputs, **args)[:2]


@record("GRU", lambda d: sequences(d, 3, linear_before_reset=d.maybe(1)), gradient_outputs=(0, 1))
def gru(*inputs: Any, linear_before_reset: int = 0, **args: Any) -> tuple[Array, ...]:
    def cell(x: Array, r: Array, bias: Array, h: Array, c: Array, _: Array) -> tuple[Array, Array]:
        update, reset, _ = sigmoid(x + r @ h + bias).reshape(3, -1)
        x, r, bias = (each[2 * len(h) :] for each in (x, r, bias))
        past = reset * (r @ h + bias) if linear_before_reset else r @ (reset * h) + bias
        return (1 - update) * np.tanh(x + past) + update * h, c

    return unroll(cell, *inputs, **args)[:2]


@record("LSTM", lambda d: sequences(d, 4), gradient_outputs=(0, 1, 2))
def lstm(*inputs: Any, **args: Any) -> tuple[Array, ...]:
    def cell(x: Array, r: Array, bias: Array, h: Array, c: Array, p: Array) -> tuple[Array, Array]:
        i, o, f, g = (x + r @ h + bias).reshape(4, -1)
        peep_i, peep_o, peep_f = p.reshape(3, -1)
        c = sigmoid(f + peep_f * c) * c + sigmoid(i + peep_i * c) * np.tanh(g)
        return sigmoid(o + peep_o * c) * np.tanh(c), c

    return unroll(cell, *inputs, **args)


def seeded_lstm(d: Draw) -> Case:
    steps, batch = d.size(0, 3), d.size(0, 2)
    x, w, r = (d.tensor(shape, -1, 1) for shape in ((steps, batch, 1), (1, 8, 1), (1, 8, 2)))
    lengths, dy = d.indices(batch, steps + 1), d.tensor((steps, batch, 2), -1, 1)
    return Case(x, w, r, None, lengths, None, None, None, dy, wrt=[])


@record("RecurrentGradient", seeded_lstm)
def recurrent_gradient(*inputs: Any) -> list[Array]:
    """By complex steps, which are exact. The layers' records check it further, to second order."""
    *operands, dy = inputs
    gradients = [np.zeros_like(each) for each in operands[:3]]
    for i, gradient in enumerate(gradients):
        for position in np.ndindex(gradient.shape):
            stepped = [each.astype(complex) for each in operands[:3]]
            stepped[i][position] += 1e-30j
            gradient[position] = (lstm(*stepped, *operands[3:])[0] * dy).sum().imag * 1e30
    return gradients


def unit_case(d: Draw, states: int) -> Case:
    batch, hidden, has_lengths = d.size(), d.width(), d.flag()
    values = [d.tensor((1, batch, size * hidden), -2, 2) for size in [1] * states + [states + 2]]
    when = [*([d.indices(batch, 4)] if has_lengths else []), d.indices(1, 3)]
    bias = d.maybe(0.5) if states == 2 else None
    return Case(
        *values, *when, sequence_lengths=int(has_lengths), drop_states=d.maybe(1), forget_bias=bias
    )


def while_running(after: Array, before: Array, when: tuple[Array, ...], drop: int) -> Array:
    running = when[0][:, None] > when[1] if len(when) == 2 else True
    return np.where(running, after, 0 if drop else before)


@record("LSTMUnit", lambda d: unit_case(d, 2), gradient_outputs=(0, 1))
def lstm_unit(
    h: Array,
    c: Array,
    gates: Array,
    *when: Array,
    forget_bias: float = 0.0,
    drop_states: int = 0,
    sequence_lengths: int = 1,
) -> tuple[Array, Array]:
    i, f, o, g = np.split(gates, 4, axis=2)
    cell = sigmoid(f + forget_bias) * c + sigmoid(i) * np.tanh(g)
    hidden = sigmoid(o) * np.tanh(cell)
    return while_running(hidden, h, when, drop_states), while_running(cell, c, when, drop_states)


@record("GRUUnit", lambda d: unit_case(d, 1))
def gru_unit(
    h: Array, gates: Array, *when: Array, drop_states: int = 0, sequence_lengths: int = 1
) -> Array:
    _, z, g = np.split(gates, 3, axis=2)
    return while_running(sigmoid(z) * h + (1 - sigmoid(z)) * np.tanh(g), h, when, drop_states)


def steps_case(d: Draw, gates: int, **args: Any) -> Case:
    steps, batch, n = d.size(0, 4), d.size(0, 3), d.choice(3, 1, 17)
    x, bias = d.tensor((steps, batch, gates * n), -1, 1), d.tensor(gates * n, -1, 1)
    r, (h, c) = d.tensor((gates * n, n), -(n**-0.5), n**-0.5), d.tensor((2, 1, batch, n), -1, 1)
    lengths = d.maybe(d.indices(batch, steps + 2))
    return Case(x, r, bias, h, c if gates == 4 else None, lengths, drop_states=d.maybe(1), **args)


@record(
    "RecurrentSteps",
    lambda d: steps_case(d, 4, forget_bias=d.maybe(0.5)),
    gradient_outputs=(0, 1, 2, 3),
)
def lstm_steps(
    x: Array, r: Array, bias: Array, h: Array, c: Array, *lengths: Array, **args: Any
) -> tuple[Array, ...]:
    states = np.empty((2, len(x), *h.shape[1:]))
    for t, row in enumerate(x):
        h, c = lstm_unit(h, c, row + h @ r.T + bias, *lengths, np.array(t), **args)
        states[:, t] = h[0], c[0]
    return *states, h, c


@record("RecurrentSteps", lambda d: steps_case(d, 3, cell="GRU", linear_before_reset=d.maybe(1)))
def gru_steps(
    x: Array,
    r: Array,
    bias: Array,
    h: Array,
    _: None = None,
    *lengths: Array,
    cell: str,
    linear_before_reset: int = 0,
    drop_states: int = 0,
) -> Array:
    n, states = h.shape[2], np.empty((len(x), *h.shape[1:]))
    for t, row in enumerate(x):
        past = h @ r.T + bias
        reset = sigmoid(row + past)[..., :n]
        later = (reset * h) @ r[2 * n :].T + bias[2 * n :]
        past[..., 2 * n :] = reset * past[..., 2 * n :] if linear_before_reset else later
        h = gru_unit(h, row + past, *lengths, np.array(t), drop_states=drop_states)
        states[t] = h[0]
    return states


@scenario("RecurrentNetwork")
def recurrent_network(d: Draw, workspace: Workspace) -> None:
    """A running sum, in which each element counts once for every step from its own on."""
    x, first = d.tensor((d.size(), d.size(), 3)), d.tensor(3)
    net, step = Net("sums"), Net("step")
    step.Add(["before", "x_t"], "after")
    sums, _ = recurrent_net(net, step, [("x_t", "x")], [("before", "first")], {"before": "after"})
    gradients = net.AddGradientOperators([sums])
    workspace.update({"x": x, "first": first})
    workspace.run(net)
    np.testing.assert_allclose(workspace[sums], first + x.cumsum(0), atol=1e-5)
    counts = np.arange(len(x), 0, -1)[:, None, None]
    np.testing.assert_array_equal(workspace[gradients["x"]], np.broadcast_to(counts, x.shape))
