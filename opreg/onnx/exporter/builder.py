"""The ONNX graph that rules extend. Its values are written once, and named last of all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.graph import ir
from opreg.graph.dataflow import needed
from opreg.graph.tensors import Array, DType
from opreg.onnx.tensors import onnx_type
from opreg.proto.caffe2_pb2 import OperatorDef

END = 2**63 - 1  # Where a slice that runs to the end stops.

# An operator's result has the type of its first input, unless it is listed here.
_RESULT_TYPES = {
    **dict.fromkeys(["ArgMax", "ArgMin", "Shape", "Size"], "int64"),
    **dict.fromkeys(["Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"], "bool"),
    **dict.fromkeys(["IsInf", "IsNaN"], "bool"),
}


@dataclass(eq=False, repr=False)
class Value(ir.Value):
    """A tensor in the graph. Arithmetic on values adds nodes.

    A blob's value has an `example`: what it held when the net ran. Rules may rely on its rank, but
    take from it no size that could be the batch's, and no elements unless it is `constant`.
    """

    g: Any
    dtype: DType
    example: Array = field(init=False)

    @property
    def constant(self) -> bool:
        return self.array is not None

    @property
    def rank(self) -> int:
        return self.example.ndim


Operand = Value | Array | np.generic | float | Sequence[int]


class Graph:
    """Adds ONNX nodes: `g.Relu(x)`, `g.Concat(a, b, axis=0)`, `a, b = g.TopK(x, [1], outputs=2)`.

    Among the inputs, a Python number takes the type of the value beside it, a list is int64, and
    an array keeps its type. The methods with lowercase names add no node where none is needed.
    """

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []
        self.scope = ""  # The blob that the new nodes help to compute.
        self.sequence_batches: set[int] = set()  # Recurrent layers have the batch on axis 1.
        self._literals: dict[tuple[DType, int, bytes], Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.call(op_type, *inputs, **attributes)

    def call(
        self,
        op_type: str,
        /,
        *inputs: Operand | None,
        outputs: int | None = None,
        dtype: npt.DTypeLike | None = None,
        **attributes: Any,
    ) -> Any:
        typed = [x for x in inputs[op_type == "Where" :] if isinstance(x, Value)]
        like = typed[0].dtype if typed else np.dtype(np.int64 if dtype is None else dtype)
        operands = [None if x is None else self._operand(x, like) for x in inputs]
        if dtype is None:
            first = operands[op_type == "Where"]
            dtype = _RESULT_TYPES.get(op_type) or (first.dtype if first else like)
        results = [
            Value(self, np.dtype(dtype), hint=f"{self.scope}/{op_type}")
            for _ in range(outputs or 1)
        ]
        self.nodes.append(ir.Node(op_type, operands, results, attributes, OperatorDef()))
        return results if outputs else results[0]

    arithmetic = call

    def _operand(self, x: Operand, like: DType) -> Value:
        if isinstance(x, Value):
            return x
        if isinstance(x, (np.ndarray, np.generic)):
            return self.constant(x)
        with np.errstate(over="ignore"):
            array = np.array(x, np.int64 if isinstance(x, Sequence) else like)
        key = array.dtype, array.ndim, array.tobytes()
        return self._literals.setdefault(key, self.constant(array))

    def constant(self, array: Any, hint: str = "") -> Value:
        array = np.asarray(array)
        value = Value(self, array.dtype, hint=hint or f"{self.scope}/constant")
        value.hold(array)
        value.example = array
        return value

    def cast(self, x: Value, dtype: npt.DTypeLike) -> Value:
        if x.dtype == dtype:
            return x
        if x.constant:
            return self.constant(x.example.astype(dtype), x.hint)
        return self.Cast(x, to=onnx_type(np.dtype(dtype)), dtype=dtype)

    def transpose(self, x: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return x
        if x.constant:
            return self.constant(x.example.transpose(order), x.hint)
        return self.Transpose(x, perm=order)

    def unsqueeze(self, x: Value, axes: Iterable[int]) -> Value:
        if not (axes := list(axes)):
            return x
        if x.constant:
            return self.constant(np.expand_dims(x.example, axes), x.hint)
        return self.Unsqueeze(x, axes)

    def matrix(self, x: Value, axis: int) -> Value:
        """Flatten the dimensions before `axis`, and those from it on."""
        return x if x.rank == 2 and axis in (1, -1) else self.Flatten(x, axis=axis)

    def size(self, x: Value, axis: int) -> Value:
        """Return one dimension, as a vector of one element."""
        return self.Shape(x, start=axis, end=axis + 1 or None)

    def join(self, *parts: Value | Sequence[int]) -> Value:
        """Return a shape made of vectors and lists."""
        return self.Concat(*(part for part in parts if part), axis=0)

    def reshape(self, x: Value, *parts: Value | Sequence[int]) -> Value:
        return self.Reshape(x, parts[0] if len(parts) == 1 else self.join(*parts), allowzero=1)

    def scalar(self, x: Value) -> Value:
        return self.Reshape(x, [])

    def fill(self, shape: Value, value: Any, dtype: npt.DTypeLike) -> Value:
        return self.ConstantOfShape(shape, value=np.array([value]).astype(dtype), dtype=dtype)

    def pad(
        self, x: Value, rank: int, axes: Iterable[int], pads: Sequence[int], *value: Any, **how: Any
    ) -> Value:
        """Pad some axes. ONNX Runtime misreads Pad's `axes` when it moves a Transpose across it."""
        every = np.zeros((2, rank), np.int64)
        every[:, list(axes)] = np.reshape(pads, (2, -1))
        return self.Pad(x, every.ravel(), *value, **how)

    def reduce(self, op_type: str, x: Value, axes: Iterable[int], keepdims: int = 0) -> Value:
        """Reduce over exactly these axes. ONNX would take none to mean all."""
        if not (axes := list(axes)):
            x, axes, keepdims = self.Unsqueeze(x, [0]), [0], 0
        return self.call(op_type, x, axes, keepdims=keepdims)

    def needed_nodes(self, outputs: Iterable[Value]) -> list[ir.Node]:
        return [self.nodes[i] for i in needed([node.access for node in self.nodes], outputs)]
