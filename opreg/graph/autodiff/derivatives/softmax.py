"""Gradients of the softmax family."""

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient


def _lane_sum(g: Builder, op: Op, x: Value) -> Value:
    return g.GroupSum(x, over="axes" if op.arg("single_axis") else "row", axis=op.arg("axis"))


@decomposition("SoftmaxGradient")
def softmax_gradient(g: Builder, op: Op) -> Outputs:
    y, dy = op.inputs
    return [y * (dy - _lane_sum(g, op, y * dy))]


@decomposition("LogSoftmaxGradient")
def log_softmax_gradient(g: Builder, op: Op) -> Outputs:
    y, dy = op.inputs
    return [dy - g.Exp(y) * _lane_sum(g, op, dy)]


@gradient(
    SoftmaxWithLoss="SoftmaxWithLossGradient",
    SpatialSoftmaxWithLoss="SpatialSoftmaxWithLossGradient",
)
def softmax_with_loss(g: Builder, op: Op) -> Gradients:
    p, parts = op.outputs[0], []
    if op.has_grad(1):
        given = [each for each in op.inputs if each is not None]
        parts.append(g.call(op.partner, *given, p, op.grad(1), **op.args))
    if op.has_grad(0):
        lanes = (
            op.args_for("SoftmaxGradient") if op.type == "SoftmaxWithLoss" else {"single_axis": 1}
        )
        parts.append(g.SoftmaxGradient(p, op.grad(0), **lanes))
    return [g.add_up(parts, p)]


@gradient("SoftmaxWithLossGradient", "SpatialSoftmaxWithLossGradient")
def softmax_with_loss_gradient(g: Builder, op: Op) -> Gradients:
    *fixed, p, dloss = (each for each in op.inputs if each is not None)

    def at(probabilities: Value, seed: Value) -> Value:
        return g.call(op.type, *fixed, probabilities, seed, **op.args)

    # The operator is dloss * share * (P - target), so two values of P give each lane's slope.
    slope = at(g.fill(p, 1), dloss) - at(g.fill(p, 0), dloss)
    d_dloss = g.SumToShape(op.grad() * at(p, g.fill(dloss, 1)), dloss)
    return [*(None for _ in fixed), op.grad() * slope, d_dloss]
