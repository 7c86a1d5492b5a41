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
    """Return an operator's argument named `key`, whose type follows from `value`."""
    return make_argument(key, value)


def ArgsToDict(args: Iterable[Argument]) -> dict[str, Any]:
    """Return an operator's arguments as Python values, by name."""
    values = {argument.name: raw_value(argument) for argument in args}
    return {k: v.tolist() if isinstance(v, np.ndarray) else v for k, v in values.items()}


def NumpyArrayToCaffe2Tensor(arr: Any, name: str | None = None) -> TensorProto:
    """Return an array as a TensorProto."""
    return array_to_proto(arr, name)


def Caffe2TensorToNumpyArray(tensor: TensorProto) -> Array:
    """Return the array that a TensorProto holds."""
    return proto_to_array(tensor)


def NHWC2NCHW(tensor: Array) -> Array:
    """Return a view with the channels moved from the last axis to the second."""
    return np.moveaxis(tensor, -1, 1) if tensor.ndim > 1 else tensor


def NCHW2NHWC(tensor: Array) -> Array:
    """Return a view with the channels moved from the second axis to the last."""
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
    """Raise a ValueError that starts with `msg`, unless `a` equals `b`."""
    if a != b:
        raise ValueError(f"{msg}: expected {b}, got {a}")
