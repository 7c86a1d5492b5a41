"""Message classes from the descriptors that the build compiled.

Generated `_pb2.py` files refuse runtimes older than their protoc, and would clash with Caffe2's
own in the default pool. A descriptor set in a private pool works on every protobuf version.
"""

import os
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

_POOL = descriptor_pool.DescriptorPool()
with open(os.path.join(os.path.dirname(__file__), "messages.desc"), "rb") as _stream:
    for _file in descriptor_pb2.FileDescriptorSet.FromString(_stream.read()).file:
        _POOL.AddSerializedFile(_file.SerializeToString())

_factory: Any = message_factory
_message_class = (
    getattr(_factory, "GetMessageClass", None) or _factory.MessageFactory(_POOL).GetPrototype
)


def definitions(file_name: str, module_name: str) -> dict[str, Any]:
    """Return what a generated module would define for one .proto file."""
    file = _POOL.FindFileByName(file_name)
    names: dict[str, Any] = {"DESCRIPTOR": file}
    for name, descriptor in file.message_types_by_name.items():
        names[name] = _message_class(descriptor)
        names[name].__module__ = module_name  # For pickle.
        for nested in descriptor.nested_types:
            setattr(names[name], nested.name, _message_class(nested))
    for name, enum in file.enum_types_by_name.items():
        names[name] = EnumTypeWrapper(enum)
        names.update(names[name].items())
    return names
