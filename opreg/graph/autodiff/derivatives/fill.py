"""Gradients of the fill family."""

from opreg.errors import Error
from opreg.graph.autodiff.builder import Builder
from opreg.graph.autodiff.table import Gradients, Op, gradient


@gradient("Dropout")
def dropout(g: Builder, op: Op) -> Gradients:
    if op.arg("is_test"):
        return [g.DropoutGrad(op.grad(), **op.args)]
    if len(op.outputs) < 2 or op.outputs[1] is None:
        raise Error(f"the gradient of Dropout to {op.outputs[0].name!r} needs its mask output")
    return [g.DropoutGrad(op.grad(), op.outputs[1], **op.args)]
