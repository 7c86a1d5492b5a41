"""Gradients of the recurrent layers."""

from collections.abc import Sequence
from typing import Any

from opreg.graph.builder import Builder, Value
from opreg.graph.rules import Gradients, Op, gradient

OPERANDS = (0, 1, 2, 3, 5, 6, 7)  # A layer's inputs, without the lengths.
SEEDS = (8, 9, 10)  # What follows them among its gradient's.


def _backward(g: Builder, op: Op, op_type: str, wrt: Sequence[int], **args: Any) -> Gradients:
    """Call an operator that takes `op`'s inputs and its outputs' gradients, each in its place."""
    inputs = [*op.inputs, *[None] * (wrt[-1] + 1 - len(op.inputs))]
    seeds = [op.grad(j) if op.has_grad(j) else None for j in range(len(op.outputs))]
    while seeds and seeds[-1] is None:
        seeds.pop()
    wanted = [op.needs(i) for i in wrt]
    while wanted and not wanted[-1]:
        wanted.pop()
    results: list[Value | None] = g.call(op_type, *inputs, *seeds, outputs=wanted, **args)
    found = dict(zip(wrt, results, strict=False))
    return [found.get(i) for i in range(len(op.inputs))]


@gradient("RNN", "GRU", "LSTM")
def layer(g: Builder, op: Op) -> Gradients:
    return _backward(g, op, "RecurrentGradient", OPERANDS, cell=op.type, **op.args)


@gradient("RecurrentGradient")
def layer_gradient(g: Builder, op: Op) -> Gradients:
    return _backward(g, op, "RecurrentGradientGradient", OPERANDS + SEEDS, **op.args)
