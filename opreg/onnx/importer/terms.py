"""The body of a Loop as formulas, so that a lowering can recognise what it computes.

A term is a Value from outside, a whole number, `ZEROS`, a `Step`, a string for one of the loop's
states, or a tuple of an operator's type and its operands. An index is the same term whether it is
a scalar or a vector of one. What is not understood becomes a term that equals no other.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from opreg.graph.ir import Value
from opreg.graph.tensors import Array

Term = Any
ZEROS = "a row of zeros"

_PLAIN = "Add", "Sub", "Mul", "Div", "Less", "Greater", "Equal", "Not", "Size", "SequenceInsert"
_REDUCTIONS = "ReduceSum", "ReduceMean", "ReduceMax"


@dataclass(frozen=True)
class Step:
    """The number of the present step, plus `ahead`."""

    ahead: int = 0


def term_of(value: Value | None) -> Term:
    return value if value is None or value.known is None else _constant(value.known, value)


def _constant(array: Array, otherwise: Term) -> Term:
    if array.dtype.kind in "bi" and array.size <= 1 >= array.ndim:
        return int(array.item()) if array.size else ()
    is_row = array.ndim == 2 and len(array) == 1 and array.dtype.kind == "f"
    return ZEROS if is_row and not array.any() else otherwise


def _read(tensor: onnx.TensorProto) -> Term:
    try:
        is_here = tensor.data_location != onnx.TensorProto.EXTERNAL
        return _constant(onnx.numpy_helper.to_array(tensor), object()) if is_here else object()
    except (ValueError, TypeError, KeyError):
        return object()


class _Outer(dict[str, Term]):
    def __init__(self, values: Mapping[str, Value]) -> None:
        super().__init__({"": None})
        self._values = values

    def __missing__(self, name: str) -> Term:
        value = self._values.get(name)
        if value and value.array is not None and _constant(value.array, None) == ZEROS:
            return ZEROS  # An initializer of floats is a weight, and so is not `known`.
        return term_of(value) if value else object()


def terms_of(graph: onnx.GraphProto, values: Mapping[str, Value], *inputs: Term) -> list[Term]:
    """Return a term for each output of a graph, which sees `values` around it."""
    return _outputs(graph, ChainMap(_Outer(values)), inputs)


def _outputs(
    graph: onnx.GraphProto, outer: ChainMap[str, Term], inputs: Sequence[Term]
) -> list[Term]:
    if len(inputs) != len(graph.input):
        return []
    names = outer.new_child({each.name: _read(each) for each in graph.initializer})
    names.update(zip((each.name for each in graph.input), inputs, strict=True))
    for node in graph.node:
        results = _results(node, names)
        for j, name in enumerate(node.output):
            names[name] = results[j] if j < len(results) else object()
    return [names[each.name] for each in graph.output]


def _loop(body: onnx.GraphProto, names: ChainMap[str, Term], inputs: list[Term]) -> list[Term]:
    """Exporters list the states in any order. Here those that start empty come first."""
    order = sorted(range(2, len(inputs)), key=lambda i: inputs[i] != ())
    places = [order.index(i) for i in range(2, len(inputs))]
    outputs = _outputs(body, names, ["step", "going", *(f"inner {j}" for j in places)])
    if len(outputs) != len(inputs) - 1:
        return []
    firsts, nexts = ([terms[i] for i in order] for terms in (inputs, [None, *outputs]))
    return [("Loop", j, *inputs[:2], *firsts, outputs[0], *nexts) for j in places]


def _results(node: onnx.NodeProto, names: ChainMap[str, Term]) -> list[Term]:
    if node.domain not in ("", "ai.onnx") or any(each.ref_attr_name for each in node.attribute):
        return []
    inputs = [names[name] for name in node.input]
    attributes = {each.name: each for each in node.attribute}
    if node.op_type == "If" and len(inputs) == 1 and len(attributes) == 2:
        graphs = (attributes.get(f"{side}_branch") for side in ("then", "else"))
        yes, no = (_outputs(each.g, names, ()) if each else [] for each in graphs)
        return [("If", inputs[0], *pair) for pair in zip(yes, no, strict=False)]
    if node.op_type == "Loop" and "body" in attributes and len(inputs) > 2:
        return _loop(attributes["body"].g, names, inputs)
    if node.op_type == "Constant" and "value" in attributes:
        return [_read(attributes["value"].t)]
    numbers = {name: [*each.ints] or [each.i] for name, each in attributes.items()}
    given = {name: each[0] if len(each) == 1 else object() for name, each in numbers.items()}
    return [_applied(node.op_type, inputs, given)]


def _is_index(term: Term) -> bool:
    return isinstance(term, (Step, str)) or (isinstance(term, tuple) and term[:1] == ("at",))


def _applied(op_type: str, inputs: list[Term], given: dict[str, Any]) -> Term:
    if "axes" in given:
        inputs = [*inputs, given["axes"]]  # It became an input in later opsets.
    match op_type, *inputs:
        case ("Constant",):
            return given.get("value_int", given.get("value_ints", object()))
        case ("Identity", x) | ("CastLike", int() as x, Step() | tuple() | str()):
            return x
        case "Cast", int() as x if given.get("to") == onnx.TensorProto.BOOL:
            return int(bool(x))
        case "Cast", x if given.get("to") in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
            return "Cast", x
        case ("Reshape", x, -1 | 1) | ("Unsqueeze", x, 0) if _is_index(x):
            return x
        case "Unsqueeze", x, 1:
            return "column", x
        case "Add", Step(ahead), int() as more:
            return Step(ahead + more)
        case "Gather", x, index if not given.get("axis"):
            return ("at", x, index.ahead) if isinstance(index, Step) else ("Gather", x, index)
        case "Slice", x, start, end, *rest if rest in ([], [0], [0, 1]):
            if isinstance(start, Step) and end == Step(start.ahead + 1):
                return "at", x, start.ahead
            return "Slice", x, start, end
        case "Concat", a, b if given.get("axis") == 0:
            return "Concat", a, b
        case "Shape", x if given.get("end") == 1 and not given.get("start"):
            return "length", x
        case _, x, 0 if op_type in _REDUCTIONS:
            return op_type, given.get("keepdims", 1), x
    return (op_type, *inputs) if op_type in _PLAIN else object()
