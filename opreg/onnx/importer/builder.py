"""The IR's builder, with ONNX's sequences and the idioms that many lowerings share."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.errors import Error
from opreg.graph import builder
from opreg.graph.ir import Block, Node, Value
from opreg.graph.tensors import Array, DType, data_type_of
from opreg.onnx.tensors import widened

MAX_RANK = 16  # kMaxRank in csrc/core/shape.h.
END = 2**63 - 1  # Of a slice that goes all the way.


@dataclass(eq=False, repr=False, kw_only=True)
class TensorList(Value):
    """One of ONNX's sequences. It is no blob, and has no type or shape of its own.

    Its buffers are vectors: all the elements, all the shapes, and for each of those two the offsets
    at which the tensors start and the last one ends. They may go on beyond `count` tensors.
    """

    buffers: list[Value]
    count: Value
    item_rank: int | None = None  # If every tensor is known to have it.
    joined: Value | None = None  # The tensors one after another along axis 0, if that is at hand.


class Builder(builder.Builder):
    """Adds opreg's operators for ONNX's."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: set[Value] = set()  # The results of `dims`.
        self.halves: set[DType] = set()  # The types that have been widened.
        # The first buffer of each of the current loop's sequences, and the count that fills it.
        self.tails: dict[Value, Value] = {}
        self._main, self._widened = self.block, dict[Value, Value]()
        self._makers, self._indexed = dict[Block, dict[Value, Node]](), Counter[Block]()

    def call(self, op_type: str, /, *inputs: Any, **args: Any) -> Any:
        if any(isinstance(x, TensorList) for x in inputs):
            raise Error("expected a tensor, got a sequence")
        return super().call(op_type, *inputs, **args)

    def maker(self, value: Value, op_type: str) -> Node | None:
        """Return the node of this type that made a value in this block, if no variable is in it."""
        makers = self._makers.setdefault(self.block, {})
        for node in self.block.nodes[self._indexed[self.block] :]:
            makers.update(dict.fromkeys(node.outputs, node))
        self._indexed[self.block] = len(self.block.nodes)
        found = makers.get(value)
        if not found or found.type != op_type:
            return None
        return None if any(x and x.is_variable for x in (*found.inputs, value)) else found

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

    def require(self, condition: Value, otherwise: str) -> None:
        """Fail when the net runs, unless every element is true."""
        self.Assert(condition, outputs=0, error_msg=otherwise)

    def append(self, buffer: Value, used: Value, rows: Value) -> Value:
        """Write rows after the `used` ones of a variable, and return how many are used then.

        The buffer doubles when it is full, so that a loop takes time linear in its steps.
        """
        end = self.Add(used, self.dim(rows, 0))
        with self.nested() as grow:
            self.Concat(buffer, buffer, rows, axis=0, outputs=[buffer])
        self.If(end > self.dim(buffer, 0), buffer, rows, outputs=[buffer], then_net=grow)
        self.ScatterAssign(buffer, self.Range(used, end), rows, outputs=[buffer])
        return end

    def is_tail(self, x: Value) -> bool:
        """Whether a sequence may grow in place, since no other has used the room after it."""
        return isinstance(x, TensorList) and self.tails.get(x.buffers[0]) is x.count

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
            with self.nested(self._main):
                self._widened[x] = self.cast(x, wide)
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
        self.shapes.add(shape)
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
