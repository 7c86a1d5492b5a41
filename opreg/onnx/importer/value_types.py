"""The types and shapes of values, as the model declares them and as ONNX infers them."""

from collections.abc import Mapping, Sequence

import onnx

from opreg.graph.ir import Shape, Value
from opreg.graph.tensors import DType
from opreg.onnx.importer.builder import TensorList
from opreg.onnx.tensors import Unsupported, dtype_of, onnx_type, widened


def type_proto(value: Value | None) -> onnx.TypeProto:
    if isinstance(value, TensorList):
        item = Value(value.g, value.buffers[0].dtype)
        return onnx.helper.make_sequence_type_proto(type_proto(item))
    if value is None or value.dtype is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx_type(value.dtype), value.shape)


def read_type(proto: onnx.TypeProto) -> tuple[DType | None, Shape | None]:
    kind, tensor = proto.WhichOneof("value"), proto.tensor_type
    if kind not in (None, "tensor_type"):
        raise Unsupported(f"{kind.removesuffix('_type').replace('_', ' ')} values")
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return dtype, read_shape(proto)


def read_shape(proto: onnx.TypeProto) -> Shape | None:
    if not proto.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in proto.tensor_type.shape.dim
    )


def learn(value: Value, dtype: DType | None, shape: Shape | None) -> None:
    """Fill in whatever is not yet known of a value."""
    if value.dtype is None:
        value.dtype = dtype
    if value.shape is None:
        value.shape = shape
    elif shape is not None and len(value.shape) == len(shape):
        pairs = zip(value.shape, shape, strict=True)
        value.shape = tuple(new if old is None else old for old, new in pairs)


def learn_declared(value: Value, declared: onnx.TypeProto) -> None:
    """What a model says of its inner sizes holds for one batch at best, so only ranks count."""
    if not isinstance(value, TensorList):
        dtype, shape = read_type(declared)
        learn(value, None if dtype is None else widened(dtype), shape and (None,) * len(shape))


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
