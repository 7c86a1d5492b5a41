"""Gradients of the image family."""

from opreg.graph.autodiff.builder import Builder
from opreg.graph.autodiff.derivatives._multilinear import Multilinear
from opreg.graph.autodiff.table import Gradients, Op, gradient

_BOTH = ("X", "position")
Multilinear("GridSample", "GridSampleGradient", _BOTH, _BOTH, "GridSampleDerivative").register()


@gradient("ResizeGradient")
def resize_gradient(g: Builder, op: Op) -> Gradients:
    return [g.Resize(op.grad(), *op.inputs[2:], **op.args | {"extrapolation_value": 0.0})]


@gradient("IntegralImage")
def integral_image(g: Builder, op: Op) -> Gradients:
    """Each pixel is in the sums below it and to its right."""
    inner = g.Slice(op.grad(), starts=[0, 0, 1, 1], ends=[-1] * 4)
    return [g.CumSum(g.CumSum(inner, axis=2, reverse=1), axis=3, reverse=1)]
