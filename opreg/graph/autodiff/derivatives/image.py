"""Gradients of the image family."""

from opreg.graph.autodiff.builder import Builder
from opreg.graph.autodiff.derivatives._multilinear import Multilinear
from opreg.graph.autodiff.table import Gradients, Op, gradient

_SAMPLER = Multilinear(
    "GridSample", "GridSampleGradient", ("X", "position"), ("X", "position"), "GridSampleDerivative"
)


@gradient("GridSample")
def grid_sample(g: Builder, op: Op) -> Gradients:
    wanted = [op.needs(0), op.needs(1)]
    return list(g.GridSampleGradient(*op.inputs, op.grad(), outputs=wanted, **op.args))


gradient("GridSampleGradient")(_SAMPLER.through_gradient)
gradient("GridSampleDerivative")(_SAMPLER.through_derivative)


@gradient("ResizeGradient")
def resize_gradient(g: Builder, op: Op) -> Gradients:
    return [g.Resize(op.grad(), *op.inputs[2:], **op.args | {"extrapolation_value": 0.0})]


@gradient("RoIAlignGradient")
def roi_align_gradient(g: Builder, op: Op) -> Gradients:
    return [None, None, g.RoIAlign(op.grad(), op.inputs[1], **op.args)]
