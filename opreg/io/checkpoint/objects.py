"""Blobs that are not arrays, as the BlobProtos that Caffe2 writes for them.

Each object saves and loads itself: a native one through csrc/core/savable.h.
"""

from typing import Any, NamedTuple

from opreg import _native
from opreg.errors import Error
from opreg.graph.tensors import array_to_proto, as_tensor_array, proto_to_array
from opreg.io.db.readers import DBReader
from opreg.proto.caffe2_pb2 import BlobProto

_STRING = "std::string"


class Foreign(NamedTuple):
    """A blob of a type that opreg lacks. It need not keep the rest from loading, nor be lost."""

    proto: BlobProto

    @property
    def type_name(self) -> str:
        return str(self.proto.type)

    def to_proto(self, name: str) -> BlobProto:
        known: Any = {field.name: each for field, each in self.proto.ListFields()}
        return BlobProto(**known | {"name": name})


def object_to_proto(name: str, value: object) -> BlobProto:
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
    if proto.type not in _native.object_types():
        return Foreign(proto)
    has_tensor = proto.HasField("tensor")
    tensor = _native.Tensor.from_array(proto_to_array(proto.tensor)) if has_tensor else None
    return _native.load_object(proto.type, tensor, proto.content)
