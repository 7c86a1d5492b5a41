"""Gradients of the operators that merge features or make them dense.

Each only moves values, so its gradient moves them back, and the gradient of that is the operator.
"""

from typing import Any, NamedTuple

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, gradient


class _Merge(NamedTuple):
    """The inputs of one group, and which of them the gradient takes."""

    ports: tuple[str, ...]

    @property
    def layout(self) -> list[str]:
        return [port for port in self.ports if port in ("counts", "lengths", "presence")]

    def register(self, forward: str, backward: str) -> None:
        gradient(**{forward: backward})(self.through_merge)
        gradient(**{backward: forward})(self.through_gradient)

    def through_merge(self, g: Builder, op: Op) -> Gradients:
        roles = self.ports * (len(op.inputs) // len(self.ports))
        layout = [x for x, role in zip(op.inputs, roles, strict=True) if role in self.layout]
        merged = op.grad(len(op.outputs) - 1)
        parts = iter(g.call(op.partner, *layout, merged, outputs=roles.count("values")))
        return [next(parts) if role == "values" else None for role in roles]

    def through_gradient(self, g: Builder, op: Op) -> Gradients:
        given, inputs = iter(op.inputs), []
        for j in range(len(op.outputs)):
            group = {port: next(given) for port in self.layout}
            group["values"] = group["keys"] = op.grad(j)
            if "ids" in self.ports:  # Any will do.
                group["ids"] = g.LengthsRangeFill(group["counts"])
            inputs += [group[port] for port in self.ports]
        args: dict[str, Any] = {} if "ids" in self.ports else {"feature_ids": [0] * len(op.outputs)}
        count = 3 + ("lengths" in self.ports) + ("keys" in self.ports)
        merged = g.call(op.partner, *inputs, outputs=count, **args)[-1]
        return [*(None for _ in op.inputs[1:]), merged]


for _name, _ports in {
    "MergeSingleScalarFeatureTensors": ("values", "presence"),
    "MergeSingleListFeatureTensors": ("lengths", "values", "presence"),
    "MergeSingleMapFeatureTensors": ("lengths", "keys", "values", "presence"),
    "MergeMultiScalarFeatureTensors": ("counts", "ids", "values"),
    "MergeMultiListFeatureTensors": ("counts", "ids", "lengths", "values"),
    "MergeMultiMapFeatureTensors": ("counts", "ids", "lengths", "keys", "values"),
}.items():
    _Merge(_ports).register(_name, f"{_name}Gradient")


def _zero_row(g: Builder, rows: Value) -> Value:
    return g.fill(g.ReduceFrontSum(rows), 0)


@gradient("SparseToDenseMaskGradient")
def mask_gradient(g: Builder, op: Op) -> Gradients:
    indices, _, *lengths = op.inputs
    values, args = op.grad(), op.args | {"max_skipped_indices": 2**62}
    return [None, g.SparseToDenseMask(indices, values, _zero_row(g, values), *lengths, **args)]


@gradient("BatchSparseToDense")
def to_dense(g: Builder, op: Op) -> Gradients:
    lengths, indices, *_ = op.inputs
    adjoint = int(not op.arg("adjoint"))
    return [None, None, g.BatchDenseToSparse(lengths, indices, op.grad(), adjoint=adjoint)]


@gradient("BatchDenseToSparse")
def to_sparse(g: Builder, op: Op) -> Gradients:
    lengths, indices, dense = op.inputs
    adjoint = int(not op.arg("adjoint"))
    return [None, None, g.BatchSparseToDense(lengths, indices, op.grad(), dense, adjoint=adjoint)]
