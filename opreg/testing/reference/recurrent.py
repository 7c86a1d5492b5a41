"""References for the recurrent layers: one sequence and one step at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record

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
