"""The builder that gradient rules add to, and the forms that a gradient takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opreg.graph import builder
from opreg.graph.ir import Node, Value
from opreg.graph.schema import positions, traits_of
from opreg.proto.caffe2_pb2 import OperatorDef

__all__ = ["Builder", "Gradient", "Pooled", "Slice", "Total", "Value"]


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

    def __init__(self) -> None:
        super().__init__()
        self.depth = 0  # How many branches and loops the next node lies in.
        self.totals: dict[Value, Total] = {}  # For the values that those only read.
        self.replayed: set[Value] = set()  # The values of their nets that come from a tape.
        self._among_zeros: dict[Gradient, Node] = {}  # What nodes with `added_by` have written.

    def call(self, op_type: str, /, *inputs: Any, **args: Any) -> Any:
        nodes, count = self.block.nodes, len(self.block.nodes)
        results = super().call(op_type, *inputs, **args)
        if self.depth and len(nodes) > count and "added_by" in traits_of(op_type):
            self._among_zeros[nodes[-1].outputs[0]] = nodes[-1]
        return results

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
        whole = [p for p in parts if isinstance(p, Value) and p not in self._among_zeros]
        if self.depth and 0 < len(whole) < len(parts):
            total = whole[0] if len(whole) == 1 else self.Sum(*whole)
            for part in (p for p in parts if p not in whole):
                total = self.add_to(total, part, self.value("sum"))
            return total
        slices = [self.flat(p, like) for p in map(self.spread, parts) if isinstance(p, Slice)]
        if len(slices) < len(parts):
            return self.Sum(*(self.dense(part, like) for part in parts))
        # Ids may be int32 or int64, and a half table's rows of gradient half or float32.
        indices, _ = self.Concat(*(part.indices for part in slices), axis=0, widen=1, outputs=2)
        values, _ = self.Concat(*(part.values for part in slices), axis=0, widen=1, outputs=2)
        return Slice(indices, values, flat=True)

    def add_to(self, total: Value, part: Gradient, result: Value) -> Value:
        """Write `total + part`. Made in place, that takes time only for the elements of `part`."""
        rows = self.spread(part)
        if isinstance(rows, Slice):
            self.ScatterAdd(
                total, rows.indices, self.CastLike(rows.values, total), outputs=[result]
            )
        elif node := self._among_zeros.get(rows):
            ports, inputs = node.schema.inputs, [total, *node.inputs[1:]]
            (i,) = positions(ports, [port.name for port in ports].index("dY"), len(inputs))
            inputs[i] = self.CastLike(inputs[i], total)
            self.call(node.schema.traits["added_by"], *inputs, outputs=[result], **node.args)
        else:
            self.Sum(total, self.CastLike(rows, total), outputs=[result])
        return result

    def flat(self, part: Slice, like: Value) -> Slice:
        if part.flat:
            return part
        indices = self.FlattenToVec(part.indices)
        return Slice(indices, self.ResizeLike(part.values, self.Gather(like, indices)), flat=True)


class Total:
    """The gradient of a value that a branch or a loop only reads, summed over all their passes.

    Dense parts are added up in place, in at least float32. Sparse ones are gathered on a tape.
    """

    def __init__(self, g: Builder, like: Value) -> None:
        self._g, self._like = g, like
        self.variables = self._dense, self._tape = g.variable("total"), g.variable("rows")
        self._used: set[Value] = set()

    def start(self) -> None:
        """Call it outside the nets, once `add` has been called inside them."""
        g = self._g
        if self._dense in self._used:
            g.Widen(g.fill(self._like, 0), outputs=[self._dense])
        if self._tape in self._used:
            g.CreateTape(outputs=[self._tape])

    def add(self, part: Gradient) -> None:
        g = self._g
        rows = g.spread(part)
        if isinstance(rows, Slice):
            g.TapeRecord(self._tape, *g.flat(rows, self._like)[:2], outputs=[self._tape])
        else:
            g.add_to(self._dense, rows, self._dense)
        self._used.add(self._tape if isinstance(rows, Slice) else self._dense)

    def sum(self) -> Gradient | None:
        g, parts = self._g, list[Gradient]()
        if self._dense in self._used:
            parts.append(g.CastLike(self._dense, self._like))
        if self._tape in self._used:
            none = g.constant([])
            indices, rows = g.TapeConcat(self._tape, none, g.Gather(self._like, none), outputs=2)
            parts.append(Slice(indices, rows, flat=True))
        return g.add_up(parts, self._like) if parts else None
