"""Blobs that are not arrays, as the BlobProtos that Caffe2 writes for them.

A native object is read and rebuilt by its own operators, in a scratch workspace.
"""

import re
from typing import Any, NamedTuple

from opreg import _native
from opreg.errors import Error
from opreg.graph.arguments import make_argument
from opreg.graph.tensors import array_to_proto, as_tensor_array, proto_to_array
from opreg.io.db.readers import DBReader
from opreg.proto.caffe2_pb2 import BlobProto, OperatorDef
from opreg.runtime.workspace import Workspace

_STRING = "std::string"
_READER = "DBReader"
_MUTEX = "std::unique_ptr<std::mutex>"
_INDEX = "std::unique_ptr<caffe2::IndexBase>"
_INDEX_MAKERS = {
    "int32": "IntIndexCreate",
    "int64": "LongIndexCreate",
    "object": "StringIndexCreate",
}


class Foreign(NamedTuple):
    """A blob of a type that opreg lacks. It need not keep the rest from loading, nor be lost."""

    proto: BlobProto


def kind_of(value: object) -> str:
    """Return a short name for what an object blob holds."""
    if isinstance(value, _native.Tensor):
        return repr(value).removeprefix("<opreg ").removesuffix(">")
    return str(value.proto.type) if isinstance(value, Foreign) else type(value).__name__


def _run(scratch: Workspace, op_type: str, inputs: str, outputs: str, **args: Any) -> None:
    arguments = [make_argument(name, value) for name, value in args.items()]
    scratch.run(
        OperatorDef(type=op_type, input=inputs.split(), output=outputs.split(), arg=arguments)
    )


def object_to_proto(name: str, value: object) -> BlobProto:
    if isinstance(value, bytes):
        return BlobProto(name=name, type=_STRING, content=value)
    if isinstance(value, DBReader):
        return BlobProto(name=name, type=_READER, content=value.serialize(name))
    if isinstance(value, Foreign):
        known: Any = {field.name: each for field, each in value.proto.ListFields()}
        return BlobProto(**known | {"name": name})
    kind = kind_of(value)
    if isinstance(value, _native.Tensor) and kind == "mutex":
        return BlobProto(name=name, type=_MUTEX, content=b"")
    if isinstance(value, _native.Tensor) and kind == "Index":
        scratch = Workspace()
        scratch.share("index", value)
        _run(scratch, "IndexStore", "index", "keys limit frozen")
        content = b"%d %d" % (int(scratch["limit"]), int(scratch["frozen"]))
        keys = array_to_proto(scratch.view("keys"))
        return BlobProto(name=name, type=_INDEX, tensor=keys, content=content)
    raise Error(f"blob '{name}' holds an object that cannot be saved ({kind})")


def proto_to_object(proto: BlobProto) -> Any:
    """Return a string as a 0-d array, a handle on a native object, or a Python object."""
    if proto.type == _STRING:
        return as_tensor_array(proto.content)
    if proto.type == _READER:
        return DBReader.deserialize(proto.content)
    scratch = Workspace()
    if proto.type == _MUTEX:
        _run(scratch, "CreateMutex", "", "made")
    elif proto.type == _INDEX:
        scratch["keys"] = keys = proto_to_array(proto.tensor)
        settings = re.fullmatch(rb"(\d{1,19}) ([01])", proto.content)
        if not settings or keys.dtype.name not in _INDEX_MAKERS:
            raise Error("the index is damaged")
        _run(scratch, _INDEX_MAKERS[keys.dtype.name], "", "made", max_elements=int(settings[1]))
        _run(scratch, "IndexLoad", "made keys", "made")
        if int(settings[2]):
            _run(scratch, "IndexFreeze", "made", "made")
    else:
        return Foreign(proto)
    return scratch.tensor("made")
