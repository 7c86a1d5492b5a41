"""Gradients of the detection family."""

from opreg.graph.autodiff.builder import Builder
from opreg.graph.autodiff.table import Gradients, Op, gradient


@gradient("RoIAlignGradient")
def roi_align_gradient(g: Builder, op: Op) -> Gradients:
    return [None, None, g.RoIAlign(op.grad(), op.inputs[1], **op.args)]
