"""Gradients of the softmax family."""

from opreg.graph.builder import Builder
from opreg.graph.rules import Op, Outputs, decomposition


@decomposition("SoftmaxGradient")
def softmax_gradient(g: Builder, op: Op) -> Outputs:
    y, dy = (g.Flatten(each, axis=op.arg("axis")) for each in op.inputs)
    return [g.ResizeLike(y * (dy - g.ReduceSum(y * dy, axes=[1], keepdims=1)), op.inputs[0])]
