"""The net that lowerings add operators to."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.errors import Error
from opreg.graph.arguments import fill_argument
from opreg.graph.schema import schema_of
from opreg.graph.shapes import infer_operator
from opreg.graph.tensors import Array, DType, as_tensor_array, data_type_of
from opreg.onnx.importer.tensors import widened
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef
from opreg.runtime.workspace import Workspace

SMALL = 64  # The most elements in a constant that is computed with while importing.
MAX_RANK = 16  # kMaxRank in csrc/core/shape.h.
END = 2**63 - 1  # Of a slice that goes all the way.

Shape = tuple[int | None, ...]


def _operator(op_type: str, swap: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        other = other if isinstance(other, Value) else self.g.scalar(other, like=self)
        result = self.g.call(op_type, *((other, self) if swap else (self, other)))
        if op_type not in ("LT", "LE", "GT", "GE"):
            result.dtype = other.dtype if self.dtype is None else self.dtype
        return result

    return method


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, and what is known of it. Arithmetic and comparisons add operators."""

    g: Builder
    dtype: DType | None = None
    shape: Shape | None = None  # With None for a size that is not known.
    array: Array | None = None  # Its values, if the init net makes it.
    is_weight: bool = False  # Training or the caller may replace the array.
    name: str = ""  # Its name in the model's main graph. The others are named last, after `hint`.
    hint: str = ""
    source: str = ""  # The type of the ONNX node that computed it.

    __add__, __radd__ = _operator("Add"), _operator("Add", swap=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swap=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", swap=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swap=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("LT", "LE", "GT", "GE"))

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def known(self) -> Array | None:
        """Its values, if they are few and fixed, and so may be built into an argument."""
        if self.array is None or self.is_weight or self.array.size > SMALL:
            return None
        return self.array


@dataclass(eq=False, repr=False)
class TensorList(Value):
    """One of ONNX's sequences. It is no blob, and has no type or shape of its own.

    Its parts are vectors: all the elements, all the shapes, and each tensor's size and rank.
    """

    parts: tuple[Value, ...] = ()
    item_rank: int | None = None  # If every tensor is known to have it.


@dataclass
class Operation:
    type: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    args: dict[str, Any]

    def to_proto(self, name_of: Callable[[Value], str]) -> OperatorDef:
        inputs, outputs = (
            [name_of(value) if value else "" for value in values]
            for values in (self.inputs, self.outputs)
        )
        op = OperatorDef(type=self.type, input=inputs, output=outputs)
        for key, arg in self.args.items():
            if key == "random_seed":
                op.device_option.random_seed = arg
            elif isinstance(arg, Block):
                net = NetDef(name=key, op=[each.to_proto(name_of) for each in arg.operations])
                fill_argument(op.arg.add(), key, net)
            else:
                fill_argument(op.arg.add(), key, arg)
        return op


@dataclass
class Block:
    """The operators of one net."""

    operations: list[Operation] = field(default_factory=list)

    def reads(self) -> list[Value]:
        """Return the values that are read before they are written."""
        found: dict[Value, None] = {}
        written: set[Value | None] = {None}
        for operation in self.operations:
            found.update({x: None for x in operation.inputs if x and x not in written})
            written.update(operation.outputs)
        return list(found)


def _trimmed(values: Sequence[Value | None]) -> list[Value | None]:
    return list(values[: max((i + 1 for i, value in enumerate(values) if value), default=0)])


class Builder:
    """Adds operators: `g.Relu(x)`, `g.Concat(a, b, axis=0)`, `a, b = g.Split(x, outputs=2)`.

    An input that is a number, a list or an array becomes a constant. `outputs` is a count, or a
    list of the variables to write. An operator on small constants is run at once, not added.
    """

    def __init__(self) -> None:
        self.block = self._main = Block()
        self.hint = ""
        self.halves: set[DType] = set()  # The types that have been widened.
        self._widened: dict[Value, Value] = {}
        self._constants: dict[tuple[Any, ...], Value] = {}

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **args: self.call(op_type, *inputs, **args)

    def call(
        self,
        op_type: str,
        /,
        *inputs: Any,
        outputs: int | Sequence[Value] | None = None,
        **args: Any,
    ) -> Any:
        operands = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        if any(isinstance(x, TensorList) for x in operands):
            raise Error("expected a tensor, got a sequence")
        if isinstance(outputs, Sequence):
            results = list(outputs)
        else:
            results = [self.variable(op_type) for _ in range(1 if outputs is None else outputs)]
        given = {key: arg for key, arg in args.items() if arg is not None}
        operation = Operation(op_type, _trimmed(operands), list(results), given)
        if isinstance(outputs, Sequence) or not _evaluate(operation):
            self.block.operations.append(operation)
        return results[0] if outputs is None else results

    def call_with(self, op_type: str, x: Value, operands: dict[str, Any], /, **args: Any) -> Any:
        """Call an operator that takes `operands` either as arguments or as further inputs.

        Arguments are better where they will do: plans are then kept, and passes can read them.
        """
        known = {
            key: each.known.reshape(-1).tolist()
            if isinstance(each, Value) and each.known is not None
            else each
            for key, each in operands.items()
        }
        if any(isinstance(each, Value) for each in known.values()):
            return self.call(op_type, x, *operands.values(), **args)
        return self.call(op_type, x, **known, **args)

    def variable(self, hint: str) -> Value:
        return Value(self, hint=f"{self.hint}_{hint}")

    @contextlib.contextmanager
    def nested(self) -> Iterator[Block]:
        """Collect the operators of a net that another operator runs."""
        outer, self.block = self.block, Block()
        try:
            yield self.block
        finally:
            self.block = outer

    # Constants

    def constant(self, value: Any, dtype: npt.DTypeLike | None = None) -> Value:
        if dtype is None and isinstance(value, list) and not value:
            dtype = np.int64
        array = as_tensor_array(value, dtype)
        result = Value(self, array.dtype, array.shape, array, hint=f"{self.hint}_constant")
        if array.size > SMALL or array.dtype.hasobject:
            return result
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), result)

    def scalar(self, number: float, like: Value) -> Value:
        if like.dtype is None:
            return self.CastLike(number, like)
        return self.constant(number, like.dtype)

    # Idioms that many lowerings share

    def cast(self, x: Value, dtype: npt.DTypeLike) -> Value:
        dtype = np.dtype(dtype)
        if x.dtype is not None and x.dtype == dtype:
            return x
        y = self.Cast(x, to=data_type_of(dtype))
        y.dtype, y.shape = dtype, x.shape
        return y

    def widened(self, x: Value) -> Value:
        """Return halves in float32. A constant, or a value of the main graph, is converted once."""
        if x.dtype is None or (wide := widened(x.dtype)) == x.dtype:
            return x
        self.halves.add(x.dtype)
        if not x.name and x.array is None:
            return self.cast(x, wide)
        if x not in self._widened:
            inner, self.block = self.block, self._main
            self._widened[x], self.block = self.cast(x, wide), inner
        return self._widened[x]

    def built_in(self, x: Value) -> Array | None:
        """Return the values of a setting, such as a bound, which exporters store as a weight.

        It stops being a weight, since replacing it would no longer change the setting.
        """
        if x.is_weight:
            x.is_weight, x.name = False, ""
        return x.array

    def cast_like(self, x: Value, like: Value) -> Value:
        return self.CastLike(x, like) if like.dtype is None else self.cast(x, like.dtype)

    def fill(self, like: Value, number: float) -> Value:
        return self.ConstantFill(like, value=number, like_input=1)

    def zeros(self, shape: Value, like: Value) -> Value:
        return self.Expand(self.scalar(0, like), shape)

    def slice(self, x: Value, start: Any, end: Any = END, axis: int = 0) -> Value:
        """Return `x[start:end]` along an axis. A bound is an int or a vector of one."""
        starts, ends = ([each] if isinstance(each, int) else each for each in (start, end))
        return self.call_with("StridedSlice", x, {"starts": starts, "ends": ends, "axes": [axis]})

    def dims(self, x: Value, start: Any = 0, end: Any = END) -> Value:
        """Return `x.shape[start:end]`, as it is when the net runs."""
        shape = self.Shape(x)
        if (start, end) != (0, END):
            shape = self.slice(shape, start, end)
        shape.dtype = np.dtype(np.int64)
        return shape

    def dim(self, x: Value, axis: int) -> Value:
        """Return one size, as a vector."""
        return self.dims(x, axis, axis + 1 or END)

    def vector(self, *parts: Value | int) -> Value:
        """Join int64 vectors and ints."""
        return self.Concat(*([part] if isinstance(part, int) else part for part in parts), axis=0)

    def reshape(self, x: Value, *parts: Value | int) -> Value:
        y = self.call_with("Reshape", x, {"shape": self.vector(*parts)}, allow_zero=1)
        y.dtype = x.dtype
        return y

    def strides(self, sizes: Value) -> Value:
        """Not by CumProd, which the opset that opreg exports lacks."""
        rank = self.dim(sizes, 0)
        later = self.arange(rank) > self.arange(rank, trailing=1)
        return self.ReduceProd(self.Where(later, sizes, 1), axes=[1], keepdims=0)

    def arange(self, count: Value | int, trailing: int = 0) -> Value:
        """Count from 0 in int64, along an axis that has `trailing` more of size 1 after it."""
        steps = self.Range(count)
        if trailing:
            steps = self.ExpandDims(steps, dims=range(1, trailing + 1))
        steps.dtype = np.dtype(np.int64)
        return steps


def _evaluate(operation: Operation) -> bool:
    """Make constants of the outputs, if they are small and the inputs are known."""
    inputs = {x: x.known for x in operation.inputs if x}
    if not inputs or any(array is None for array in inputs.values()):
        return False
    if schema_of(operation.type).effects or not operation.outputs:
        return False
    op = operation.to_proto(lambda value: str(id(value)))
    workspace = Workspace({str(id(x)): array for x, array in inputs.items()})
    try:
        types = infer_operator(op, [workspace.tensor(name) if name else None for name in op.input])
        if any(each is None or math.prod(each.shape) > SMALL for each in types):
            return False
        workspace.run(op)
    except Error:
        return False  # It may be in a branch that never runs.
    for y in filter(None, operation.outputs):
        y.array = array = workspace[str(id(y))]
        y.dtype, y.shape = array.dtype, array.shape
    return True
