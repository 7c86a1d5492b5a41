"""Gradients of every order for operators that are linear in all their operands but one.

Such an operator, weighted by dY and summed, is one number that is linear in dY too. The operator
and its gradients are that number's partial derivatives, so each one's gradients are others of the
same kind. The exception is a `position`, at which images are sampled. Differentiating by it adds a
direction, and the number is linear in each direction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, gradient

_FIRST_ORDER_ARGS = ("no_bias", "no_gradient_to_input")


@dataclass(frozen=True)
class Multilinear:
    forward: str
    backward: str
    operands: Sequence[str]  # The inputs that the operator and its gradient start with.
    results: Sequence[str]  # The operands, and perhaps "bias", by the gradient's outputs.
    derivative: str = ""  # The operator's derivative along directions, if it has a position.
    args: dict[str, int] = field(default_factory=dict)  # For every operator that the rules add.
    local: bool = False  # Whether each position has biases of its own.

    def register(self) -> None:
        """Give the operator, its gradient and its derivative their rules."""
        gradient(self.forward)(self.through_forward)
        gradient(self.backward)(self.through_gradient)
        if self.derivative:
            gradient(self.derivative)(self.through_derivative)

    def _partial(
        self, g: Builder, op: Op, values: dict[str, Value], directions: list[Value], by: str | int
    ) -> Value:
        """Differentiate by an operand, by "dY", or by the direction with that number."""
        if isinstance(by, int):
            others = directions[:by] + directions[by + 1 :]
            return self._partial(g, op, values, others, "position")
        args = {k: v for k, v in (op.args | self.args).items() if k not in _FIRST_ORDER_ARGS}
        operands = [values[name] for name in self.operands]
        if by == "dY":
            name = self.derivative if directions else self.forward
            return g.call(name, *operands, *directions, **args)
        wanted = [name == by for name in self.results]
        inputs = [*operands, values["dY"], *directions]
        found = g.call(self.backward, *inputs, outputs=wanted, **args)
        return found[wanted.index(True)]

    def _spread_bias(self, g: Builder, op: Op, bias: Value, values: dict[str, Value]) -> Value:
        if not self.local:
            return over_channels(g, op, bias, values["dY"])
        zeros = (g.fill(values[name], 0) for name in self.operands)
        return g.call(self.forward, *zeros, bias, **op.args_for(self.forward))

    def through_forward(self, g: Builder, op: Op) -> Gradients:
        """Without a bias, Caffe2 moves up the results that come after its gradient."""
        inputs, count = [*self.operands, "bias"], len(self.operands)
        results = [name for name in self.results if op.node.input(inputs.index(name))]
        args = op.args_for(self.backward) | ({"no_bias": 1} if results != [*self.results] else {})
        unwanted = "X" if op.node.arg("no_gradient_to_input") else None
        wanted = [op.needs(inputs.index(name)) and name != unwanted for name in results]
        found = g.call(self.backward, *op.inputs[:count], op.grad(), outputs=wanted, **args)
        return list(map(dict(zip(results, found, strict=True)).get, inputs))

    def through_derivative(self, g: Builder, op: Op) -> Gradients:
        count = len(self.operands)
        values = dict(zip(self.operands, op.inputs, strict=False)) | {"dY": op.grad()}
        directions = op.inputs[count:]
        slots: list[str | int] = [*self.operands, *range(len(directions))]
        return [self._partial(g, op, values, directions, by) for by in slots]

    def through_gradient(self, g: Builder, op: Op, results: Sequence[str] = ()) -> Gradients:
        """`results` names the outputs of an operator that gives only some of the gradients."""
        names = [*self.operands, "dY"]
        values, directions = dict(zip(names, op.inputs, strict=False)), op.inputs[len(names) :]
        terms: dict[str | int, list[Value]] = {by: [] for by in (*names, *range(len(directions)))}
        no_bias = op.args.get("no_bias")
        outputs = results or [name for name in self.results if not (no_bias and name == "bias")]
        for j, name in enumerate(outputs):
            if not op.has_grad(j):
                continue
            if name == "bias":
                terms["dY"].append(self._spread_bias(g, op, op.grad(j), values))
                continue
            for by, found in terms.items():
                if name == "position":
                    found.append(self._partial(g, op, values, [*directions, op.grad(j)], by))
                elif name != by:
                    found.append(self._partial(g, op, values | {name: op.grad(j)}, directions, by))
        sums = zip(terms.values(), op.inputs, strict=True)
        return [g.add_up(found, like) if found else None for found, like in sums]


def over_channels(g: Builder, op: Op, values: Value, image: Value) -> Value:
    """Spread one value for each channel over the shape of `image`."""
    is_last = op.node.is_channels_last or "order" not in op.schema.parameters  # As for FC.
    where = {} if is_last else {"broadcast": 1, "axis": 1}
    return g.Add(g.fill(image, 0), values, **where)
