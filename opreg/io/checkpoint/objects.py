"""Blobs that are not arrays, as the BlobProtos that Caffe2 writes for them.

Each object saves and loads itself: a native one through csrc/core/savable.h.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from opreg import _native
from opreg.errors import Error
from opreg.graph.tensors import (
    array_to_proto,
    as_tensor_array,
    numpy_dtype,
    proto_to_array,
)
from opreg.io.db.readers import DBReader
from opreg.proto.caffe2_pb2 import BlobProto, QTensorProto, TensorProto
from opreg.runtime import int8

_STRING = "std::string"
_CODES = TensorProto.UINT8, TensorProto.INT32


class Foreign(NamedTuple):
    """A blob of a type that opreg lacks. It need not keep the rest from loading, nor be lost."""

    proto: BlobProto

    @property
    def type_name(self) -> str:
        return str(self.proto.type)

    def to_proto(self, name: str) -> BlobProto:
        known: Any = {field.name: each for field, each in self.proto.ListFields()}
        return BlobProto(**known | {"name": name})


def _int8_to_proto(name: str, x: int8.Int8Tensor) -> BlobProto:
    codes = QTensorProto(
        name=name,
        dims=x.data.shape,
        data_type=TensorProto.UINT8 if x.data.dtype == np.uint8 else TensorProto.INT32,
        data=x.data.ravel().tolist(),
        precision=8,
        is_signed=False,
        scale=x.scale,
        bias=x.zero_point,
    )
    return BlobProto(name=name, type=int8.TYPE_NAME, qtensor=codes)


def _proto_to_int8(proto: QTensorProto) -> _native.Tensor:
    values, dims = np.array(proto.data, np.int32), list(proto.dims)
    codes = values.astype(numpy_dtype(proto.data_type)) if proto.data_type in _CODES else None
    if codes is None or not np.array_equal(codes, values) or not proto.bias.is_integer():
        raise Error("an Int8 tensor has codes of uint8 or int32, and a whole zero point")
    if min(dims, default=0) < 0 or math.prod(dims) != len(codes):
        raise Error(f"{len(codes)} codes cannot have the shape {dims}")
    return int8.Int8Tensor(codes.reshape(dims), proto.scale, int(proto.bias)).to_native()


def object_to_proto(name: str, value: object) -> BlobProto:
    if isinstance(value, _native.Tensor):
        value = int8.Int8Tensor.of(value) or value
    if isinstance(value, int8.Int8Tensor):
        return _int8_to_proto(name, value)
    if isinstance(value, bytes):
        return BlobProto(name=name, type=_STRING, content=value)
    if isinstance(value, (DBReader, Foreign)):
        return value.to_proto(name)
    if isinstance(value, _native.Tensor) and (saved := value.save_object()):
        kind, tensor, content = saved
        values = None if tensor is None else array_to_proto(tensor.view())
        return BlobProto(name=name, type=kind, tensor=values, content=content)
    kind = getattr(value, "type_name", type(value).__name__)
    raise Error(f"blob '{name}' holds an object that cannot be saved ({kind})")


def proto_to_object(proto: BlobProto) -> Any:
    """Return a string as a 0-d array, a handle on a native object, or a Python object."""
    if proto.type == _STRING:
        return as_tensor_array(proto.content)
    if proto.type == DBReader.type_name:
        return DBReader.from_proto(proto)
    if proto.type == int8.TYPE_NAME:
        return _proto_to_int8(proto.qtensor)
    if proto.type not in _native.object_types():
        return Foreign(proto)
    has_tensor = proto.HasField("tensor")
    tensor = _native.Tensor.from_array(proto_to_array(proto.tensor)) if has_tensor else None
    return _native.load_object(proto.type, tensor, proto.content)
