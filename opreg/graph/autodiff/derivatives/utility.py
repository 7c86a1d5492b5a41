"""Gradients of the utility family."""

from opreg.graph.autodiff.builder import Builder, Slice
from opreg.graph.autodiff.table import Gradients, Op, gradient

gradient("Alias", "AliasWithName")(lambda g, op: [op.raw_grad()])
# The rows that it changes are those of a parameter, which gets the gradient of its new self.
gradient("GrowRows")(lambda g, op: [op.passed_on()])
gradient("EnsureDense")(lambda g, op: [op.grad()])
gradient("ZeroGradient")(lambda g, op: [g.fill(op.inputs[0], 0)])


@gradient(
    "Copy",
    "CopyFromCPUInput",
    "CopyCPUToGPU",
    "CopyGPUToCPU",
    "CopyOnDeviceLike",
    "EnsureCPUOutput",
)
def copy(g: Builder, op: Op) -> Gradients:
    """A copy, and not the same value, so that a blob named after X holds the gradient."""
    dy = op.raw_grad()
    return [dy._replace(values=g.Copy(dy.values)) if isinstance(dy, Slice) else g.Copy(dy)]
