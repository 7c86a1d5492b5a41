"""Writing gradient rules for operators from outside. See docs/writing-operators.md."""

from opreg.graph.builder import Builder, Slice, Value
from opreg.graph.rules import Gradients, Op, Outputs, decomposition, gradient

__all__ = ["Builder", "Gradients", "Op", "Outputs", "Slice", "Value", "decomposition", "gradient"]
