"""Recognising the functions that exporters spell out in arithmetic.

A pass here rewrites the last node of a formula, and leaves the others for `drop_dead`.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np

from opreg.graph.ir import Node, Shape, Value
from opreg.graph.tensors import is_float
from opreg.inference.passes.graph import Graph

# A pattern is a name, which stands for the same value wherever it appears; a number; a `Times`; or
# an operator's type and then its operands. With the type, a dict may give arguments.
Pattern = Any
Bound = dict[str, Value]


class Times(NamedTuple):
    """A product, however it is bracketed, and whether it multiplies or divides by its constants."""

    coefficient: float
    factors: Sequence[Pattern]


def _is_weight(value: Value, shape: Shape) -> bool:
    return value.array is not None and value.shape == shape and value.dtype == np.float32


def number_in(value: Value) -> float | None:
    return float(value.array) if value.array is not None and _is_weight(value, ()) else None


def _is_near(number: float | None, wanted: float) -> bool:
    return number is not None and math.isclose(number, wanted, rel_tol=1e-6)


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.makers = graph, graph.makers()
        self._whole: Value | None = None  # Unlike its parts, a product may have many readers.
        self._read: list[Value] = []  # What has been taken for a number.

    def maker(self, value: Value) -> Node | None:
        node = self.makers.get(value)
        return node if node and not node.arg("broadcast") else None

    def number(self, value: Value) -> float | None:
        self._read.append(value)
        return number_in(value)

    def match(self, pattern: Pattern, value: Value, bound: Bound) -> Iterator[Bound]:
        if isinstance(pattern, str):
            if bound.get(pattern, value) is value:
                yield bound | {pattern: value}
        elif isinstance(pattern, Times):
            coefficient, factors = self._factors(value, 3)
            if len(factors) == len(pattern.factors) and _is_near(coefficient, pattern.coefficient):
                for order in permutations(factors):
                    yield from self._match_all(pattern.factors, order, bound)
        elif not isinstance(pattern, tuple):
            if _is_near(self.number(value), pattern):
                yield bound
        elif (node := self.maker(value)) and node.type == pattern[0]:
            args, *operands = pattern[1:] if isinstance(pattern[1], dict) else ({}, *pattern[1:])
            if len(operands) == len(node.inputs) and all(node.arg(k) == args[k] for k in args):
                commutes = node.type in ("Add", "Mul")
                for order in permutations(node.inputs) if commutes else [tuple(node.inputs)]:
                    yield from self._match_all(operands, order, bound)

    def _match_all(
        self, patterns: Sequence[Pattern], values: Sequence[Value], bound: Bound
    ) -> Iterator[Bound]:
        if not patterns:
            yield bound
            return
        for more in self.match(patterns[0], values[0], bound):
            yield from self._match_all(patterns[1:], values[1:], more)

    def _factors(self, value: Value, depth: int) -> tuple[float, list[Value]]:
        if (number := self.number(value)) is not None:
            return number, []
        node = self.maker(value)
        if node and depth and (value is self._whole or self.graph.uses[value] == 1):
            if node.type == "Mul":
                (a, left), (b, right) = (self._factors(x, depth - 1) for x in node.inputs)
                return a * b, left + right
            if node.type == "Div" and (divisor := self.number(node.inputs[1])):
                a, left = self._factors(node.inputs[0], depth - 1)
                return a / divisor, left
        return 1.0, [value]

    def find(self, pattern: Pattern, node: Node) -> Bound | None:
        """Match the node's result. The numbers of a match can no longer be changed."""
        self._read.clear()
        self._whole = node.outputs[0]
        found = next(self.match(pattern, self._whole, {}), None)
        if found:
            self.graph.rely_on(*(x for x in self._read if number_in(x) is not None))
        return found


def _gated(gate: Pattern) -> Times:
    return Times(0.5, ["x", ("Add", gate, 1.0)])


_CUBIC = ("Add", "x", Times(0.044715, [("Pow", {"exponent": 3}, "x")]))
_ACTIVATIONS: list[tuple[Pattern, str, dict[str, Any]]] = [
    (_gated(("Erf", Times(math.sqrt(0.5), ["x"]))), "Gelu", {}),
    (_gated(("Tanh", Times(math.sqrt(2 / math.pi), [_CUBIC]))), "Gelu", {"fast_gelu": 1}),
    (("Mul", "x", ("Sigmoid", "x")), "Swish", {}),
]

_OF_ROWS = {"axes": [-1], "keepdims": 1}


def _deviation(x: Pattern) -> Pattern:
    return "Sqrt", ("Add", ("ReduceMean", _OF_ROWS, ("Sqr", x)), "epsilon")


_CENTRED = ("Sub", "x", ("ReduceMean", _OF_ROWS, "x"))
_STANDARDIZED = ("Div", _CENTRED, _deviation(_CENTRED))
_LAYER_NORM = ("Add", ("Mul", _STANDARDIZED, "scale"), "bias")
_RMS_NORMS = [
    ("Mul", "scale", unit)
    for unit in (
        ("Div", "x", _deviation("x")),
        ("Mul", "x", ("Div", 1.0, _deviation("x"))),
        ("Mul", "x", ("Reciprocal", _deviation("x"))),
    )
]


def fix_exponents(graph: Graph) -> None:
    """Make a constant exponent an argument, so that small whole ones become multiplications."""
    for node in graph.nodes:
        if node.type == "Pow" and len(node.inputs) == 2 and graph.is_free(node):
            exponent = node.inputs[1].array
            if exponent is None or exponent.ndim or not is_float(exponent.dtype):
                continue
            if abs(number := float(exponent)) <= 64 and number % 0.5 == 0:  # Arguments are float32.
                graph.bake(node.inputs.pop())
                node.args = {}
                node.become("Sqr") if number == 2 else node.set_args(exponent=number)
    graph.set_nodes(graph.nodes)


def _normalize(matcher: _Matcher, node: Node, pattern: Pattern, op_type: str) -> None:
    if not (found := matcher.find(pattern, node)):
        return
    weights = [found[name] for name in ("scale", "bias") if name in found]
    epsilon, width = number_in(found["epsilon"]), weights[0].shape or ()
    if len(width) != 1 or width == (1,) or not 0 < (epsilon or 0) < math.inf:
        return
    if all(_is_weight(w, width) for w in weights):
        matcher.graph.rely_on(found["epsilon"])
        node.inputs, node.args = [found["x"], *weights], {}
        if op_type == "LayerNorm":
            node.become(op_type, axis=-1, epsilon=epsilon, elementwise_affine=1)
        else:
            node.become(op_type, axis=-1, eps=epsilon)


def fuse_formulas(graph: Graph) -> None:
    """Make Gelu, Swish, LayerNorm and RMSNorm of their float32 formulas."""
    matcher = _Matcher(graph)
    for node in reversed(graph.nodes):  # A LayerNorm holds an RMSNorm, and so must be seen first.
        if node.type == "Add":
            _normalize(matcher, node, _LAYER_NORM, "LayerNorm")
        for pattern in _RMS_NORMS:
            if node.type == "Mul":
                _normalize(matcher, node, pattern, "RMSNorm")
        for pattern, op_type, args in _ACTIVATIONS:
            if node.type == "Mul" and (found := matcher.find(pattern, node)):
                node.inputs, node.args = [found["x"]], {}
                node.become(op_type, **args)
    graph.set_nodes(graph.nodes)
