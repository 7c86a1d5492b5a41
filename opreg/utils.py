"""Conversions between NumPy and protobuf, and other helpers, under Caffe2's names."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opreg.graph.arguments import make_argument, raw_value
from opreg.graph.blobs import Blob
from opreg.graph.tensors import Array, array_to_proto, proto_to_array
from opreg.proto.caffe2_pb2 import Argument, OperatorDef, TensorProto
from opreg.runtime.current import current_workspace

__all__ = [
    "NCHW2NHWC",
    "NHWC2NCHW",
    "ArgsToDict",
    "Caffe2TensorToNumpyArray",
    "MakeArgument",
    "NumpyArrayToCaffe2Tensor",
    "OpAlmostEqual",
    "ResetBlobs",
    "raiseIfNotEqual",
]


def MakeArgument(key: str, value: Any) -> Argument:
    return make_argument(key, value)


def ArgsToDict(args: Iterable[Argument]) -> dict[str, Any]:
    values = {argument.name: raw_value(argument) for argument in args}
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}


def NumpyArrayToCaffe2Tensor(arr: Any, name: str | None = None) -> TensorProto:
    return array_to_proto(arr, name)


def Caffe2TensorToNumpyArray(tensor: TensorProto) -> Array:
    return proto_to_array(tensor)


def NHWC2NCHW(tensor: Array) -> Array:
    return np.moveaxis(tensor, -1, 1) if tensor.ndim > 1 else tensor


def NCHW2NHWC(tensor: Array) -> Array:
    return np.moveaxis(tensor, 1, -1) if tensor.ndim > 1 else tensor


def OpAlmostEqual(
    op_a: OperatorDef, op_b: OperatorDef, ignore_fields: str | Iterable[str] | None = None
) -> bool:
    """Whether two operators are equal in all but the named fields."""
    ignored = [ignore_fields] if isinstance(ignore_fields, str) else list(ignore_fields or ())
    a, b = (
        {f.name: value for f, value in op.ListFields() if f.name not in ignored}
        for op in (op_a, op_b)
    )
    return a == b


def ResetBlobs(blobs: Iterable[Blob]) -> None:
    """Free the values of blobs in the current workspace."""
    workspace = current_workspace()
    for blob in blobs:
        del workspace[blob]
        workspace.declare(blob)


def raiseIfNotEqual(a: object, b: object, msg: str) -> None:
    if a != b:
        raise ValueError(f"{msg}: expected {b}, got {a}")
