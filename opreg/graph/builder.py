"""Adding nodes to the IR, by calling operators as functions."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.graph.folding import fold
from opreg.graph.ir import SMALL, Block, Node, Value
from opreg.graph.schema import schema_of
from opreg.graph.tensors import as_tensor_array
from opreg.proto.caffe2_pb2 import DeviceOption, OperatorDef


class Builder:
    """Adds nodes: `g.Relu(x)`, `g.Concat(a, b, axis=0)`, `a, b = g.Split(x, outputs=2)`.

    A call returns the first output, or with `outputs=` a list. That is a count, or has an item for
    each output: true for a new value, false for one that is not wanted, or the Value to write.

    An input that is a number, a list or an array becomes a constant, and an operator on small
    constants is run at once, not added. An argument may be a Block, from `nested`.
    """

    def __init__(self) -> None:
        self.block = Block()
        self.origin = OperatorDef()  # Of the nodes that are added next.
        self.hint = ""  # What the names of their outputs start with.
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
        outputs: int | Sequence[Value | bool | None] | None = None,
        random_seed: int | None = None,
        **args: Any,
    ) -> Any:
        schema, origin = schema_of(op_type), self.origin
        wanted = max(schema.min_outputs, 1) if outputs is None else outputs
        items = [True] * wanted if isinstance(wanted, int) else wanted
        results = [y if isinstance(y, Value) else self.value(op_type) if y else None for y in items]
        operands = [x if x is None or isinstance(x, Value) else self.constant(x) for x in inputs]
        for i, j, required in schema.in_place_pairs(len(operands), len(results)):
            if required and (result := results[j]) and result is not items[j]:
                (result.previous,) = self.Copy(operands[i], outputs=[self.value(op_type)])
                operands[i] = result.previous
        if random_seed is not None:
            origin = OperatorDef(
                name=origin.name, device_option=DeviceOption(random_seed=random_seed)
            )
        node = Node(op_type, operands, results, args, origin)
        is_known = node.inputs and all(x is None or x.known is not None for x in operands)
        if not is_known or any(isinstance(y, Value) for y in items) or not fold(node, SMALL):
            self.block.nodes.append(node)
        return results[0] if outputs is None else results

    def value(self, hint: str) -> Value:
        """Return a new value, for one node to write."""
        return Value(self, hint=f"{self.hint}_{hint}")

    def variable(self, hint: str) -> Value:
        """Return a new blob that any number of nodes may write, in any block."""
        return Value(self, hint=f"{self.hint}_{hint}", is_variable=True)

    @contextlib.contextmanager
    def nested(self, block: Block | None = None) -> Iterator[Block]:
        """Collect the nodes of a net that another operator runs, or add to the end of `block`."""
        outer, self.block = self.block, block or Block()
        try:
            yield self.block
        finally:
            self.block = outer

    def constant(self, value: Any, dtype: npt.DTypeLike | None = None) -> Value:
        if dtype is None and isinstance(value, list) and not value:
            dtype = np.int64
        array = as_tensor_array(value, dtype)
        result = self.value("constant").hold(array)
        if array.size > SMALL or array.dtype.hasobject:
            return result
        return self._constants.setdefault((array.dtype, array.shape, array.tobytes()), result)

    def fill(self, like: Value, value: float) -> Value:
        """Return a tensor of one number, with the shape and dtype of `like`."""
        return self.ConstantFill(like, value=value, like_input=1)

    def scalar(self, number: float, like: Value) -> Value:
        """Return a number with the dtype of `like`, to be broadcast against it."""
        if like.dtype is None:
            return self.CastLike(number, like)
        return self.constant(number, like.dtype)

    def arithmetic(self, op_type: str, a: Any, b: Any) -> Value:
        """Apply a binary operator to two values, or to a value and a number."""
        a = a if isinstance(a, Value) else self.scalar(a, like=b)
        b = b if isinstance(b, Value) else self.scalar(b, like=a)
        result: Value = self.call(op_type, a, b)
        if schema_of(op_type).traits.get("elementwise"):  # Arithmetic, and no comparison.
            result.dtype = b.dtype if a.dtype is None else a.dtype
        return result
