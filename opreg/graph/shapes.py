"""Shape and type inference, by the same plans that precede the kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opreg import _native
from opreg.graph.arguments import argument_values
from opreg.graph.dataflow import access_of
from opreg.graph.specs import Lowering
from opreg.proto.caffe2_pb2 import OperatorDef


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
        return list(python_inference[op.type](inputs, argument_values(op.arg)))
    return [None if shape is None else TensorType(t, tuple(shape)) for t, shape in inferred]


def infer_types(ops: Iterable[OperatorDef], inputs: Mapping[str, Known]) -> dict[str, TensorType]:
    """Return the last type of every blob whose type can be known without running."""
    known = dict(inputs)
    for op in ops:
        outputs = infer_operator(op, [known.get(name) for name in op.input])
        for name in access_of(op).writes:
            known.pop(name, None)
        known.update((y, each) for y, each in zip(op.output, outputs, strict=True) if each)
    return {name: TensorType(each.data_type, each.shape) for name, each in known.items()}
