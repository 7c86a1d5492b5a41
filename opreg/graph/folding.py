"""What can be known of a node's outputs before the net runs: their types, or their values."""

import math

from opreg import _native
from opreg.errors import Error
from opreg.graph.ir import Node, Value
from opreg.graph.shapes import Known, TensorType, infer_operator
from opreg.graph.specs import Lowering
from opreg.graph.tensors import OBJECT, as_tensor_array, data_type_of, numpy_dtype


def _address(value: Value) -> str:
    return str(id(value))


def _known(value: Value | None) -> Known | None:
    if value is None or value.dtype is None or value.shape is None or None in value.shape:
        return None
    if value.array is not None:
        return _native.Tensor.from_array(as_tensor_array(value.array))
    return TensorType(data_type_of(value.dtype), tuple(size or 0 for size in value.shape))


def infer(node: Node) -> None:
    """Give the outputs the types and shapes that the inputs' settle. Raises as running would."""
    types = infer_operator(node.to_proto(_address), list(map(_known, node.inputs)))
    for y, found in zip(node.outputs, types, strict=False):
        if y and found and found.data_type != OBJECT:
            y.dtype, y.shape = numpy_dtype(found.data_type), found.shape


def fold(node: Node, max_size: int | None = None) -> bool:
    """Run a node that reads only constants, and make constants of its outputs.

    Returns False if it cannot be dropped: if it has an effect, fails, or gives more than `max_size`
    elements. An error is left for the run, since the node may be in a branch that is never taken.
    """
    inputs, outputs = list(filter(None, node.inputs)), list(filter(None, node.outputs))
    if any(x.array is None for x in inputs) or node.effects or not node.schema.kernels:
        return False
    workspace = _native.Workspace()
    try:
        if max_size is not None:
            infer(node)
            if any(y.shape is None or None in y.shape for y in outputs):
                return False
            if any(math.prod(y.shape) > max_size for y in outputs):
                return False
        for x in inputs:
            workspace.set(_address(x), _native.Tensor.from_array(as_tensor_array(x.array)))
        workspace.run_once(Lowering().ops("", [node.to_proto(_address)]))
    except Error:
        return False
    tensors = [workspace.get(_address(y)) for y in outputs]
    if not tensors or any(tensor.data_type == OBJECT for tensor in tensors):
        return False
    for y, tensor in zip(outputs, tensors, strict=True):
        y.hold(tensor.view())
    return True
