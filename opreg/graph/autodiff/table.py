"""How each operator is differentiated.

Most operators declare a recipe in C++. The others get a rule or a decomposition from a module in
`opreg.graph.autodiff.derivatives`:

    @gradient("Exp")
    def exp(g: Builder, op: Op) -> Gradients:
        return [op.grad() * op.outputs[0]]

    @decomposition("TanhGradient")
    def tanh_gradient(g: Builder, op: Op) -> Outputs:
        y, dy = op.inputs
        return [dy * (1 - y * y)]
"""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from opreg._threads import imports_once
from opreg.graph.autodiff import derivatives
from opreg.graph.autodiff.builder import Builder, Gradient, Slice, Value
from opreg.graph.ir import Node, trimmed
from opreg.graph.schema import Port, positions, schema_of

Gradients = Sequence[Gradient | None]  # One for each input; trailing Nones may be left out.
Outputs = Sequence[Value | None]


class Op:
    """The operator being differentiated, as a rule sees it."""

    def __init__(
        self, g: Builder, node: Node, grads: Sequence[Gradient | None], needed: Sequence[bool]
    ) -> None:
        self.type = node.type
        self.schema = node.schema
        self.node, self.inputs, self.outputs = node, node.inputs, node.outputs
        self._g, self._grads, self._needed = g, list(grads), needed
        self.unread = {j for j, grad in enumerate(grads) if grad is not None}

    @property
    def args(self) -> dict[str, Any]:
        """The declared arguments that were given."""
        return self.args_for(self.type)

    @property
    def partner(self) -> str:
        """The operator that its rule was registered with."""
        return partners[self.type]

    def args_for(self, op_type: str) -> dict[str, Any]:
        """Return the given arguments that `op_type` declares too."""
        declared = schema_of(op_type).parameters
        return {name: value for name, value in self.node.args.items() if name in declared}

    def arg(self, name: str) -> Any:
        """Return an argument's value, or its default, or None."""
        return self.node.args.get(name, self.schema.parameters[name].default)

    def needs(self, i: int) -> bool:
        """Whether input `i` exists and its gradient is wanted."""
        return i < len(self._needed) and self._needed[i]

    def has_grad(self, j: int) -> bool:
        return j < len(self._grads) and self._grads[j] is not None

    def passed_on(self) -> Gradient | None:
        """Return the gradient of output 0 for a rule that does not read it: it may be pooled."""
        self.unread.discard(0)
        return self._grads[0]

    def raw_grad(self, j: int = 0) -> Value | Slice | None:
        """Return the gradient of output `j` as it came: dense, sparse or absent."""
        self.unread.discard(j)
        grad = self._grads[j]
        return None if grad is None else self._g.spread(grad)

    def grad(self, j: int = 0) -> Value:
        """Return the dense gradient of output `j`, zero if none came.

        It is an error for a gradient to arrive that the rule never reads.
        """
        raw = self.raw_grad(j)
        output = self.outputs[j]
        dense = self._g.fill(output, 0) if raw is None else self._g.dense(raw, output)
        self._grads[j] = dense
        return dense


Rule = Callable[[Builder, Op], Gradients]
Decomposition = Callable[[Builder, Op], Outputs]
F = TypeVar("F", bound=Rule)

rules: dict[str, Rule] = {}
decompositions: dict[str, Decomposition] = {}
partners: dict[str, str] = {}
overrides: dict[str, Rule] = {}  # From outside opreg; these come before everything else.


def _registrar(table: dict[str, Any], names: Sequence[str]) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def gradient(*op_types: str, **partnered: str) -> Callable[[F], F]:
    """Register a function that returns the gradients of an operator's inputs.

    With `FC="FCGradient"` it serves FC, and finds "FCGradient" in `op.partner`.
    """
    partners.update(partnered)
    return _registrar(rules, [*op_types, *partnered])


def decomposition(*op_types: str) -> Callable[[F], F]:
    """Register a function that computes an operator's outputs with differentiable operators.

    It is expanded only to be differentiated. An operator with a recipe or a rule may have one
    too, which is used when a gradient arrives for an output that the other does not read.
    """
    return _registrar(decompositions, op_types)


@imports_once
def load_builtin_rules() -> None:
    for module in pkgutil.walk_packages(derivatives.__path__, derivatives.__name__ + "."):
        importlib.import_module(module.name)


def _by_port(ports: Sequence[Port], count: int) -> dict[str, range]:
    return {port.name: positions(ports, index, count) for index, port in enumerate(ports)}


def apply_recipe(g: Builder, op: Op) -> Gradients:
    """The rule of every operator whose declaration names its gradient operator."""
    recipe = op.schema.gradient
    inputs = _by_port(op.schema.inputs, len(op.inputs))
    outputs = _by_port(op.schema.outputs, len(op.outputs))
    operands: list[Value | None] = []
    for name in recipe.inputs:
        if name in inputs:
            operands += [op.inputs[i] for i in inputs[name]] or [None]
        elif name in outputs:
            operands += [op.outputs[j] for j in outputs[name]] or [None]
        else:
            operands += [op.grad(j) for j in outputs[name[1:]]]
    targets: list[int | None] = []
    for name in recipe.outputs:
        targets += [i for i in inputs[name[1:]] if op.inputs[i] is not None] or [None]
    flags = [i is not None for i in trimmed(targets)]
    results = g.call(recipe.type, *trimmed(operands), outputs=flags, **op.args_for(recipe.type))
    found = dict(zip(targets, results, strict=False))
    return [found.get(i) for i in range(len(op.inputs))]


def rule_for(op_type: str) -> Rule | None:
    load_builtin_rules()
    if op_type in overrides:
        return overrides[op_type]
    return apply_recipe if schema_of(op_type).gradient.kind == "recipe" else rules.get(op_type)


def is_differentiable(op_type: str) -> bool:
    return rule_for(op_type) is not None or op_type in decompositions
