"""Importing this registers Squareplus and the Lion optimizer."""

from pathlib import Path

import opreg
from opreg import optimizer
from opreg.gradients import Builder, Gradients, Op, gradient

opreg.load_library(Path(__file__).with_name("libexample.so"))

# For nets. For PyTorch, the class is `opreg.torch.optimizer_for("Lion")`.
build_lion = optimizer.builder_for("Lion")


# Made of differentiable operators, so second-order gradients come for free.
@gradient("Squareplus")
def squareplus(g: Builder, op: Op) -> Gradients:
    (x,), (y,) = op.inputs, op.outputs
    return [op.grad() * y / (2 * y - x)]
