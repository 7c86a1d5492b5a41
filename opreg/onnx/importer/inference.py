"""The types and shapes of values, as the model declares them and as ONNX infers them."""

from collections.abc import Mapping, Sequence

import onnx

from opreg.onnx.importer.builder import TensorList, Value
from opreg.onnx.importer.tensors import Unsupported, dtype_of, onnx_type


def type_proto(value: Value | None) -> onnx.TypeProto:
    if isinstance(value, TensorList):
        item = Value(value.g, value.parts[0].dtype)
        return onnx.helper.make_sequence_type_proto(type_proto(item))
    if value is None or value.dtype is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx_type(value.dtype), value.shape)


def learn(value: Value, declared: onnx.TypeProto) -> None:
    """Fill in whatever is not yet known of a value."""
    if isinstance(value, TensorList):
        return
    kind = declared.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise Unsupported(f"{kind.removesuffix('_type').replace('_', ' ')} values")
    tensor = declared.tensor_type
    if value.dtype is None and tensor.elem_type:
        value.dtype = dtype_of(tensor.elem_type)
    if tensor.HasField("shape"):
        sizes = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
            for dim in tensor.shape.dim
        ]
        if value.shape is None:
            value.shape = tuple(sizes)
        elif len(value.shape) == len(sizes):
            pairs = zip(value.shape, sizes, strict=True)
            value.shape = tuple(new if old is None else old for old, new in pairs)


def infer(
    schema: onnx.defs.OpSchema, node: onnx.NodeProto, inputs: Sequence[Value | None]
) -> Mapping[str, onnx.TypeProto]:
    """Return the outputs' types as far as ONNX can tell. Mistakes are left for the operators."""
    named = {name: value for name, value in zip(node.input, inputs, strict=False) if value}
    if any(value.dtype is None for value in named.values()):
        return {}
    types = {name: type_proto(value) for name, value in named.items()}
    data = {
        name: onnx.numpy_helper.from_array(value.known)
        for name, value in named.items()
        if value.known is not None
    }
    try:
        return onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
