"""The table of export rules, and what a rule is given."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from opreg.graph.arguments import argument_values
from opreg.graph.schema import schema_of
from opreg.graph.tensors import Array
from opreg.onnx.exporter.builder import Graph, Value
from opreg.proto.caffe2_pb2 import OperatorDef

OPSET, IR_VERSION = 19, 9

Rule = Callable[..., Value | Sequence[Value]]
R = TypeVar("R", bound=Rule)

RULES: dict[str, Rule] = {}

_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "ints": lambda value: [int(each) for each in np.ravel(value)],
    "floats": lambda value: [float(each) for each in np.ravel(value)],
}


class Unsupported(Exception):
    """A use of an operator that its rule cannot express. The text follows the operator's name."""


class Call:
    """One use of an operator. Its arguments are attributes, which are None if they have no value.

    `results` are the outputs that it gave for the examples.
    """

    def __init__(self, op: OperatorDef, results: list[Array]) -> None:
        self.type, self.schema, self.results = op.type, schema_of(op.type), results
        self._given, self._declared = argument_values(op.arg), self.schema.parameters

    def __getattr__(self, name: str) -> Any:
        if name not in self._declared:
            return None
        parameter = self._declared[name]
        value = self._given.get(name, parameter.default)
        convert = _CONVERSIONS.get(parameter.type)
        return convert(value) if convert and value is not None else value

    @property
    def channels_last(self) -> bool:
        return str(self.order).upper() == "NHWC"


def rule(*names: str) -> Callable[[R], R]:
    """Register `function(g, op, *inputs)`, which returns a value for each output.

    It may leave out trailing outputs, and need not cast its results to their types.
    """

    def register(function: R) -> R:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def rename(name: str, onnx_name: str = "", **attributes: str) -> None:
    """Register a rule of one node. Each keyword is an attribute, and the argument that gives it."""

    @rule(name)
    def renamed(g: Graph, op: Call, *inputs: Value) -> Value:
        values = {attribute: getattr(op, argument) for attribute, argument in attributes.items()}
        return g.call(onnx_name or name, *inputs, **values)


def refuse(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)


def fixed(x: Value | None, otherwise: Any, what: str) -> Any:
    """Return as a list what an input gives, or else `otherwise`. ONNX must know it in advance."""
    if x is None:
        return otherwise
    refuse(not x.constant, f"with computed {what}")
    return x.example.ravel().tolist()


def indices(g: Graph, x: Value | None, otherwise: Iterable[int] | None) -> Any:
    """Return as an int64 vector what an input gives, or else an argument, or else None."""
    if x is None:
        return None if otherwise is None else g.constant(np.array(list(otherwise), np.int64))
    return g.cast(x if x.rank == 1 else g.Reshape(x, [-1]), np.int64)


def channels_first(g: Graph, op: Call, x: Value) -> Value:
    return g.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]) if op.channels_last else x


def in_order(g: Graph, op: Call, y: Value) -> Value:
    """Undo `channels_first` on the operator's result."""
    return g.transpose(y, [0, *range(2, op.results[0].ndim), 1]) if op.channels_last else y
