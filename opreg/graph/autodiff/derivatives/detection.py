"""Gradients of the detection family."""

from opreg.graph.autodiff.builder import Builder
from opreg.graph.autodiff.table import Gradients, Op, gradient


@gradient("RoIPool", "RoIPoolF")
def roi_pool(g: Builder, op: Op) -> Gradients:
    """A net that was built for inference has not kept the maxima's places."""
    outputs = (
        op.outputs
        if op.outputs[1:] and op.outputs[1]
        else g.RoIPool(*op.inputs, outputs=2, **op.args)
    )
    return [g.RoIPoolGradient(*op.inputs, outputs[1], op.grad(), **op.args)]
