"""Caffe2's interface to autodiff, in which gradients are OperatorDefs and blob names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from opreg.errors import Error
from opreg.graph.arguments import argument_values, fill_argument
from opreg.graph.autodiff import table
from opreg.graph.autodiff.backward import Backward, Seed, differentiate
from opreg.graph.autodiff.builder import Builder, Slice, Value
from opreg.graph.blobs import Blob, BlobReference, GradientSlice, UniqueNames, blob_name, blob_names
from opreg.graph.scope import EmptyNameScope
from opreg.proto.caffe2_pb2 import OperatorDef

Losses = Blob | Iterable[Blob] | Mapping[Any, Seed]
GradientMap = dict[Any, Any]  # From blobs to BlobReferences or GradientSlices.
Maker = Callable[[OperatorDef, list[Any]], tuple[Any, Sequence[Any]]]
M = TypeVar("M", bound=Maker)

_PASSES = "values from inside a branch or a loop"


def seeds_of(ys: Losses) -> dict[str, Seed]:
    if isinstance(ys, Mapping):
        return {blob_name(y): seed for y, seed in ys.items()}
    return dict.fromkeys(blob_names(ys))


def gradient_map(backward: Backward) -> GradientMap:
    return {BlobReference(name): gradient for name, gradient in backward.gradients.items()}


class GradientRegistry:
    """Caffe2's way to give an operator a gradient, by a function that returns OperatorDefs."""

    @classmethod
    def RegisterGradient(cls, op_type: str) -> Callable[[M], M]:
        """Register `maker(op, output_gradients)`, which returns `(ops, input_gradients)`."""

        def register(maker: M) -> M:
            table.overrides[op_type] = lambda g, op: _run_maker(maker, g, op)
            return maker

        return register

    @classmethod
    def GetBackwardPass(
        cls, operators: Iterable[OperatorDef], ys: Losses, ys_generate_gradient: bool = False
    ) -> tuple[list[OperatorDef], GradientMap]:
        """Return the gradient operators, and a map from each blob to its gradient."""
        backward = differentiate(list(operators), seeds_of(ys))
        for op in backward.saves:
            what = f"a value of '{op.input[0]}' that is overwritten" if op.input else _PASSES
            raise Error(f"the gradient needs {what}; Net.AddGradientOperators keeps such values")
        return backward.ops, gradient_map(backward)

    @classmethod
    def GetGradientForOp(
        cls, op: OperatorDef, g_output: Sequence[Seed]
    ) -> tuple[list[OperatorDef], list[Any]]:
        """Return one operator's gradient operators, and the gradient of each input or None."""
        seeds = {y: seed for y, seed in zip(op.output, g_output, strict=False) if seed}
        ops, gradients = cls.GetBackwardPass([op], seeds)
        found = [gradients.get(name) for name in op.input]
        return ops, [str(each) if isinstance(each, BlobReference) else each for each in found]


def _run_maker(maker: Maker, g: Builder, op: table.Op) -> table.Gradients:
    """Show `maker` the operator under blob names, and read its operators back as nodes."""
    unique = UniqueNames(set())
    values: dict[str, Value] = {}

    def name(value: Value | None, wish: str) -> str:
        if value is None:
            return ""
        chosen = unique.take(wish)
        values[chosen] = value
        return chosen

    def named_gradient(j: int) -> Any:
        gradient, wish = op.raw_grad(j), f"{definition.output[j]}_grad"
        if isinstance(gradient, Slice):
            return GradientSlice(*(BlobReference(name(part, wish)) for part in gradient[:2]))
        return name(gradient, wish) or None

    def value_of(blob: Blob) -> Value:
        return values.setdefault(blob_name(blob), Value(g, name=blob_name(blob)))

    definition = OperatorDef(
        type=op.type,
        input=[name(value, value and (value.name or "input")) for value in op.inputs],
        output=[name(value, value and (value.name or "output")) for value in op.outputs],
    )
    nets = {key: block.origin for key, block in op.node.blocks.items()}
    for key, value in (op.node.args | nets).items():
        fill_argument(definition.arg.add(), key, value)
    with EmptyNameScope():
        made, gradients = maker(definition, [named_gradient(j) for j in range(len(op.outputs))])
    for each in [made] if isinstance(made, OperatorDef) else made or []:
        inputs = map(value_of, each.input)
        outputs = g.call(each.type, *inputs, outputs=len(each.output), **argument_values(each.arg))
        values.update(zip(each.output, outputs, strict=True))
    return [
        Slice(value_of(each.indices), value_of(each.values))
        if isinstance(each, GradientSlice)
        else (value_of(each) if each else None)
        for each in gradients
    ]
