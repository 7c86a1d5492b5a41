"""Shape and type inference, by the same plans that precede the kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opreg import _native
from opreg.errors import Error
from opreg.graph.arguments import argument_values
from opreg.graph.dataflow import access_of
from opreg.graph.specs import Lowering
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef


class TensorType(NamedTuple):
    data_type: int
    shape: tuple[int, ...]


# A tensor stands for its own type, and also settles shapes that depend on its values.
Known = TensorType | _native.Tensor

# For operators written in Python: from the inputs and the arguments to the outputs' types.
python_inference: dict[str, Callable[[Sequence[Any], dict[str, Any]], list[TensorType]]] = {}


def infer_operator(op: OperatorDef, inputs: Sequence[Known | None]) -> list[TensorType | None]:
    """Return each output's type, or None where only running can tell. Raises as running would."""
    if any(known is None and name for known, name in zip(inputs, op.input, strict=True)):
        return [None] * len(op.output)
    inferred = _native.infer(Lowering().operator(op), list(inputs))
    if op.type in python_inference:
        return list(python_inference[op.type](inputs, argument_values(op.arg))[: len(op.output)])
    return [None if shape is None else TensorType(t, tuple(shape)) for t, shape in inferred]


def infer_net(net: NetDef, known: dict[str, Known]) -> None:
    """Update `known` as running the net would, and drop the blobs whose types it cannot tell."""
    for position, op in enumerate(net.op):
        try:
            outputs = infer_operator(op, [known.get(name) for name in op.input])
        except Error as error:
            cause = str(error).removeprefix(f"{op.type}: ")
            place = f"operator {position} of net '{net.name}'"
            raise Error(f"{op.type} ({place}): {cause}{name_note(op)}") from None
        for name in access_of(op).writes:
            known.pop(name, None)
        known.update((y, each) for y, each in zip(op.output, outputs, strict=True) if each)


def name_note(op: OperatorDef) -> str:
    """Return a line for an operator's error. An imported one is named after its ONNX node."""
    return f"\n  name: '{op.name}'" if op.name else ""
