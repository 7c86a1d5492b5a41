"""Gradients of the recurrent layers."""

from collections.abc import Sequence
from typing import Any

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, gradient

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
