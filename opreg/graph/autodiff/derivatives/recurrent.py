"""Gradients of the recurrent layers, and of RecurrentNetwork and its units."""

from collections.abc import Sequence
from typing import Any

from opreg.graph.autodiff.backward import differentiate
from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient
from opreg.graph.recurrence.lowering import lower

OPERANDS = (0, 1, 2, 3, 5, 6, 7)  # A layer's inputs, without the lengths.
SEEDS = (8, 9, 10)  # What follows them among its gradient's.


def _padded(values: Sequence[Value | None], count: int) -> list[Value | None]:
    return [*values, *[None] * count][:count]


def _seeds(op: Op, count: int) -> list[Value | None]:
    return [op.grad(j) if op.has_grad(j) else None for j in range(count)]


def _backward(
    g: Builder, op: Op, op_type: str, wrt: Sequence[int], rest: list[Value | None], **args: Any
) -> Gradients:
    """Call an operator that takes `op`'s inputs, each in its place, and then `rest`."""
    inputs, wanted = _padded(op.inputs, wrt[-1] + 1), [op.needs(i) for i in wrt]
    found = dict(zip(wrt, g.call(op_type, *inputs, *rest, outputs=wanted, **args), strict=True))
    return [found.get(i) for i in range(len(op.inputs))]


@gradient("RNN", "GRU", "LSTM")
def layer(g: Builder, op: Op) -> Gradients:
    results = 3 if op.type == "LSTM" else 2
    rest = _padded(_seeds(op, results), len(SEEDS)) + op.outputs[results:]
    return _backward(g, op, "RecurrentGradient", OPERANDS, rest, cell=op.type, **op.args)


@gradient("RecurrentGradient")
def layer_gradient(g: Builder, op: Op) -> Gradients:
    """What the layer saved gets no gradient: the operands that it came from get all of it."""
    tangents = _seeds(op, len(op.outputs))
    return _backward(g, op, "RecurrentGradientGradient", OPERANDS + SEEDS, tangents, **op.args)


@gradient("RecurrentSteps")
def steps(g: Builder, op: Op) -> Gradients:
    rest = [op.node.input(5), *_seeds(op, 4), *op.outputs[4:]]
    return _backward(g, op, "RecurrentStepsGradient", range(5), rest, **op.args)


@gradient("RecurrentStepsGradient")
def steps_gradient(g: Builder, op: Op) -> Gradients:
    wrt, tangents = [*range(5), *range(6, 10)], _seeds(op, len(op.outputs))
    return _backward(g, op, "RecurrentStepsGradientGradient", wrt, tangents, **op.args)


@gradient("RecurrentNetwork")
def network(g: Builder, op: Op) -> Gradients:
    """Only the lowered operators can tell which inputs have a gradient."""
    origin = op.node.origin
    seeded = [j for j in range(len(op.outputs)) if op.has_grad(j)]
    reached = differentiate(
        lower(origin), dict.fromkeys(origin.output[j] for j in seeded), origin.input
    ).gradients
    states = op.args.get("initial_recurrent_state_ids", [])
    states = states if isinstance(states, list) else [states]
    wanted = [i for i, name in enumerate(origin.input) if name in reached and op.needs(i)]
    params = [i for i in wanted if i and i not in states]
    wrt, blobs = [0, *params, *states], [*origin.input, *origin.output]
    args = op.args | {"outputs_with_grads": seeded, "param": params, "blobs": blobs}
    operands = [*map(op.grad, seeded), *op.inputs, *op.outputs]
    results = g.RecurrentNetworkGradient(*operands, outputs=len(wrt), **args)
    found = dict(reversed(list(zip((op.inputs[i] for i in wrt), results, strict=True))))
    return [found.pop(x, None) if i in wanted else None for i, x in enumerate(op.inputs)]


def _unit_gradient(
    g: Builder, op: Op, when: list[Value], running: list[Value], ended: list[Value]
) -> Outputs:
    """Choose by whether each sequence is still running. The last result is the gates'."""
    if not op.arg("sequence_lengths"):
        return running
    lengths, timestep = (g.Cast(g.FlattenToVec(each), to="int64") for each in when)
    mask = g.ExpandDims(g.GT(lengths, timestep), dims=[0, 2])
    kept = [g.fill(each, 0) if op.arg("drop_states") else each for each in ended]
    others = [*kept, g.fill(running[-1], 0)]
    return [g.Where(mask, a, b) for a, b in zip(running, others, strict=True)]


@decomposition("LSTMUnitGradient")
def lstm_unit_gradient(g: Builder, op: Op) -> Outputs:
    h, c, gates, *when, _, _, dh, dc = op.inputs
    i, f, o, candidate = g.Split(gates, axis=2, outputs=4)
    i, f, o = map(g.Sigmoid, (i, f + op.arg("forget_bias"), o))
    candidate = g.Tanh(candidate)
    squashed = g.Tanh(f * c + i * candidate)
    total = dc + dh * o * (1 - squashed * squashed)
    dgates = g.Concat(
        total * candidate * i * (1 - i),
        total * c * f * (1 - f),
        dh * squashed * o * (1 - o),
        total * i * (1 - candidate * candidate),
        axis=2,
    )
    return _unit_gradient(g, op, when, [g.fill(h, 0), total * f, dgates], [dh, dc])


@decomposition("GRUUnitGradient")
def gru_unit_gradient(g: Builder, op: Op) -> Outputs:
    h, gates, *when, _, dh = op.inputs
    reset, z, candidate = g.Split(gates, axis=2, outputs=3)
    z, candidate = g.Sigmoid(z), g.Tanh(candidate)
    dz, dcandidate = dh * (h - candidate) * z * (1 - z), dh * (1 - z) * (1 - candidate * candidate)
    dgates = g.Concat(g.fill(reset, 0), dz, dcandidate, axis=2)
    return _unit_gradient(g, op, when, [dh * z, dgates], [dh])
