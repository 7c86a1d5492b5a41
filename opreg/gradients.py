"""Writing gradient rules for operators from outside. See docs/writing-operators.md."""

from opreg.graph.autodiff.builder import Builder, Slice, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient

__all__ = ["Builder", "Gradients", "Op", "Outputs", "Slice", "Value", "decomposition", "gradient"]
