"""Fill operators that hold an array's values, as an init net does."""

from typing import Any

from opreg.graph.arguments import make_argument
from opreg.graph.tensors import array_to_proto, as_tensor_array, data_type_of
from opreg.proto.caffe2_pb2 import OperatorDef

# The types that Caffe2 has an exact fill for. The others go in a tensor argument.
_FILLS = {
    "float32": "GivenTensorFill",
    "int16": "GivenTensorInt16Fill",
    "int32": "GivenTensorIntFill",
    "int64": "GivenTensorInt64Fill",
    "bool": "GivenTensorBoolFill",
    "object": "GivenTensorStringFill",
}


def constant_fill(name: str, value: Any) -> OperatorDef:
    """Return an operator that writes exactly `value` to the blob `name`."""
    array = as_tensor_array(value)
    fill = _FILLS.get(array.dtype.name)
    args: dict[str, Any] = {
        "shape": array.shape,
        "values": array if fill else array_to_proto(array),
    }
    if fill is None:
        args["dtype"] = data_type_of(array.dtype)
    arguments = [make_argument(key, each) for key, each in args.items()]
    return OperatorDef(type=fill or "GivenTensorFill", output=[name], arg=arguments)
