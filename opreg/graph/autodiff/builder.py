"""The builder that gradient rules add to, and the forms that a gradient takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opreg.graph import builder
from opreg.graph.ir import Value
from opreg.proto.caffe2_pb2 import OperatorDef

__all__ = ["Builder", "Gradient", "Pooled", "Slice", "Value"]


class Slice(NamedTuple):
    """A sparse gradient. `flat` promises that the indices are a vector."""

    indices: Value
    values: Value
    flat: bool = False


@dataclass(eq=False)
class Pooled:
    """The gradient of a table that was looked up in bags: one row of `grad` for each bag.

    An optimizer can apply it as it is. For any other reader, `Builder.spread` makes it a Slice.
    """

    pooling: str  # The lookup's trait of that name.
    spread_by: str  # The operator that gives each index its row, from `ports` in order.
    ports: dict[str, Value]  # Perhaps `weights`, then `grad`, `lengths` and `indices`.
    origin: OperatorDef
    spread: Slice | None = None


Gradient = Value | Slice | Pooled


class Builder(builder.Builder):
    """Adds the nodes of a backward pass. Those that nothing needs are dropped."""

    def fill(self, like: Value, value: float) -> Value:
        return super().fill(like, float(value))

    def scalar(self, number: float, like: Value) -> Value:
        return self.fill(like, number)

    def arithmetic(self, op_type: str, a: Any, b: Any) -> Value:
        if op_type == "Div" and not isinstance(b, Value):
            op_type, b = "Mul", 1 / b
        if op_type == "Mul" and isinstance(a, Value) != isinstance(b, Value):
            x, factor = (a, b) if isinstance(a, Value) else (b, a)
            return self.Scale(x, scale=float(factor))
        return super().arithmetic(op_type, a, b)

    def spread(self, gradient: Gradient) -> Value | Slice:
        if not isinstance(gradient, Pooled):
            return gradient
        if gradient.spread is None:
            rows = self.call(gradient.spread_by, *gradient.ports.values())
            self.block.nodes[-1].origin = gradient.origin
            gradient.spread = Slice(gradient.ports["indices"], rows, flat=True)
        return gradient.spread

    def dense(self, gradient: Gradient, like: Value) -> Value:
        rows = self.spread(gradient)
        if isinstance(rows, Value):
            return rows
        return self.SparseToDense(rows.indices, rows.values, like)

    def add_up(self, parts: Sequence[Gradient], like: Value) -> Gradient:
        """Sum the gradients of `like`. The result is sparse if all of them are."""
        if len(parts) == 1:
            return parts[0]
        slices = [self._flat(p, like) for p in map(self.spread, parts) if isinstance(p, Slice)]
        if len(slices) < len(parts):
            return self.Sum(*(self.dense(part, like) for part in parts))
        # Ids may be int32 or int64, and a half table's rows of gradient half or float32.
        indices, _ = self.Concat(*(part.indices for part in slices), axis=0, widen=1, outputs=2)
        values, _ = self.Concat(*(part.values for part in slices), axis=0, widen=1, outputs=2)
        return Slice(indices, values, flat=True)

    def _flat(self, part: Slice, like: Value) -> Slice:
        if part.flat:
            return part
        indices = self.FlattenToVec(part.indices)
        return Slice(indices, self.ResizeLike(part.values, self.Gather(like, indices)), flat=True)
