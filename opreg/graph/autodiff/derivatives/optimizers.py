"""Gradients of the optimizers family, of which only WeightedSum has one."""

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, gradient


@gradient("WeightedSum")
def weighted_sum(g: Builder, op: Op) -> Gradients:
    terms, on_weights = len(op.inputs) // 2, bool(op.arg("grad_on_w"))
    count = 2 * terms if on_weights else terms
    results = g.WeightedSumGradient(op.grad(), *op.inputs, outputs=count, **op.args)
    to_weights = results[terms:] or [None] * terms
    return [each for pair in zip(results[:terms], to_weights, strict=True) for each in pair]


@gradient("WeightedSumGradient")
def weighted_sum_gradient(g: Builder, op: Op) -> Gradients:
    dy, *pairs = op.inputs
    terms = len(pairs) // 2
    to_dy: list[Value] = []
    to_pairs: list[Value | None] = [None] * len(pairs)

    def gradients(tensor: Value, weight: Value) -> list[Value]:
        return g.WeightedSumGradient(dy, tensor, weight, outputs=2, grad_on_w=1)

    for k in range(terms):
        x, weight = pairs[2 * k : 2 * k + 2]
        if op.has_grad(k):
            to_dy += [op.grad(k), weight]
            to_pairs[2 * k + 1] = gradients(op.grad(k), weight)[1]
        if op.has_grad(terms + k):
            to_dy += [x, op.grad(terms + k)]
            to_pairs[2 * k] = gradients(x, op.grad(terms + k))[0]
    return [g.WeightedSum(*to_dy, grad_on_w=1), *to_pairs]
