"""The graph that gradient rules read and extend: values that are written once, and their nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opreg.graph.schema import schema_of
from opreg.proto.caffe2_pb2 import OperatorDef


class Value:
    """One version of a blob. Arithmetic on values adds operators, with NumPy's broadcasting."""

    __slots__ = ("g", "name", "overwritten_at", "updates")

    def __init__(self, g: Builder, name: str | None = None) -> None:
        self.g = g
        self.name = name  # New values are named last of all.
        self.overwritten_at: int | None = None  # The forward operator that replaces it.
        self.updates: Value | None = None  # The value whose blob it must take over.

    def _like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else self.g.fill(self, other)

    def __neg__(self) -> Value:
        return self.g.Negative(self)

    def __add__(self, other: Value | float) -> Value:
        return self.g.Add(self, self._like(other))

    def __sub__(self, other: Value | float) -> Value:
        return self.g.Sub(self, self._like(other))

    def __rsub__(self, other: float) -> Value:
        return self.g.Sub(self._like(other), self)

    def __mul__(self, other: Value | float) -> Value:
        if isinstance(other, Value):
            return self.g.Mul(self, other)
        return self.g.Scale(self, scale=float(other))

    def __truediv__(self, other: Value | float) -> Value:
        return self.g.Div(self, other) if isinstance(other, Value) else self * (1 / other)

    def __rtruediv__(self, other: float) -> Value:
        return self.g.Div(self._like(other), self)

    __radd__ = __add__
    __rmul__ = __mul__


class Slice(NamedTuple):
    """A sparse gradient. `flat` promises that the indices are a vector."""

    indices: Value
    values: Value
    flat: bool = False


@dataclass(eq=False)
class Node:
    type: str
    inputs: list[Value | None]  # None for an optional one that is left out.
    outputs: list[Value | None]
    args: dict[str, Any]
    origin: OperatorDef  # The forward operator that it is, or was made for.


class Builder:
    """Adds nodes: `g.Relu(x)`, `g.Concat(a, b, axis=0)`, `a, b = g.Split(x, outputs=2)`.

    A call returns the first output, or with `outputs=` a list. That is a count, or one flag for
    each output, false for an optional one that is not wanted. Nodes that nothing needs are dropped.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origin = OperatorDef()

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **args: self.call(op_type, *inputs, **args)

    def call(
        self,
        op_type: str,
        /,
        *inputs: Value | None,
        outputs: int | Sequence[bool] | None = None,
        **args: Any,
    ) -> Any:
        schema = schema_of(op_type)
        wanted = max(schema.min_outputs, 1) if outputs is None else outputs
        flags = [True] * wanted if isinstance(wanted, int) else wanted
        results = [Value(self) if flag else None for flag in flags]
        given = list(inputs)
        for i, j, required in schema.in_place_pairs(len(given), len(results)):
            if required and (result := results[j]) is not None:
                given[i] = result.updates = self.Copy(given[i])
        self.nodes.append(Node(op_type, given, results, args, self.origin))
        return results[0] if outputs is None else results

    def fill(self, like: Value, value: float) -> Value:
        """Return a constant with the shape and dtype of `like`."""
        return self.ConstantFill(like, value=float(value), like_input=1)

    def dense(self, gradient: Value | Slice, like: Value) -> Value:
        if isinstance(gradient, Value):
            return gradient
        return self.SparseToDense(gradient.indices, gradient.values, like)

    def add_up(self, parts: Sequence[Value | Slice], like: Value) -> Value | Slice:
        """Sum the gradients of `like`. The result is sparse if all of them are."""
        if len(parts) == 1:
            return parts[0]
        slices = [self._flat(part, like) for part in parts if isinstance(part, Slice)]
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
