"""NetDefs and PlanDefs in files, as binary or as text."""

import codecs
import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from google.protobuf.message import DecodeError, EncodeError

from opreg.errors import Error, warn
from opreg.graph.arguments import FLOATS_FIELD, TAGGED_FLOAT
from opreg.graph.dataflow import nested_nets
from opreg.graph.net import Net
from opreg.graph.plans import Plan
from opreg.graph.specs import MAX_NESTING
from opreg.io.files import FilePath, about, atomic_write, check_message_size, read_message_file
from opreg.io.formats import identify
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef, PlanDef

NetSource = Net | NetDef | bytes | FilePath
M = TypeVar("M", NetDef, PlanDef)
TEXT_SUFFIXES = (".pbtxt", ".prototxt", ".txt", ".textproto", ".txtpb")

_LARGE = 1 << 20
_CAFFE_1 = "it is a Caffe 1 model, which Caffe2's caffe_translator must convert first"
# Strings and comments are matched so as to be passed over.
_OLD_FIELD_NAME = (
    r"""("[^"\\\n]*(?:\\.[^"\\\n]*)*"?|'[^'\\\n]*(?:\\.[^'\\\n]*)*'?|#.*)|\bcuda_gpu_id\b"""
)


def load_net(source: NetSource) -> NetDef:
    """Return the NetDef in a file, in bytes or in a Net. Binary and text are told by content."""
    return source.Proto() if isinstance(source, Net) else _load(NetDef, source)


def load_plan(source: Plan | PlanDef | bytes | FilePath) -> PlanDef:
    """Return the PlanDef in a file, in bytes or in a Plan."""
    return source.Proto() if isinstance(source, Plan) else _load(PlanDef, source)


def load_operator(data: bytes) -> OperatorDef:
    if (op := wire.decode(OperatorDef, data)) is None:
        raise Error("the bytes are not a serialized OperatorDef")
    return op


def load_net_or_plan(path: FilePath) -> NetDef | PlanDef:
    with about(path):
        return _parse(read_message_file(path))


def save_net(net: Net | NetDef | Plan | PlanDef, path: FilePath, text: bool | None = None) -> None:
    """Write a net or a plan atomically: as text if `text`, or if the name ends in .pbtxt or so."""
    with saving_net(net, path, text):
        pass


@contextmanager
def saving_net(
    net: Net | NetDef | Plan | PlanDef, path: FilePath, text: bool | None = None
) -> Iterator[None]:
    """Write a net, which takes its place only if the block succeeds."""
    message = net.Proto() if isinstance(net, (Net, Plan)) else net
    if text is None:
        text = os.fspath(path).lower().endswith(TEXT_SUFFIXES)
    with atomic_write(path) as stream:
        check_names(message)
        try:
            data = _to_text(message) if text else message.SerializeToString()
        except EncodeError as error:
            raise Error(f"{error} (a protobuf message is limited to 2 GiB)") from None
        check_message_size(len(data))
        stream.write(data)
        stream.flush()
        yield


def _load(kind: type[M], source: Any) -> M:
    if isinstance(source, kind):
        return source
    if isinstance(source, (str, os.PathLike)):
        with about(source):
            return _expect(kind, _parse(read_message_file(source)))
    if not isinstance(source, (bytes, bytearray, memoryview)):
        raise Error(f"expected a {kind.__name__}, its bytes or a path, got {type(source).__name__}")
    try:
        return _expect(kind, _parse(bytes(source)))
    except Error as error:
        raise Error(f"cannot read the {kind.__name__}: {error}") from None


def _expect(kind: type[M], message: NetDef | PlanDef) -> M:
    if isinstance(message, kind):
        return message
    if not _operators(message):  # Without any, the bytes of a net and of a plan look alike.
        other = wire.decode(kind, message.SerializeToString())
        if other is not None and _is_fully_known(other):
            return other
    raise Error(f"it is a {type(message).__name__}, not a {kind.__name__}")


def _parse(data: bytes) -> NetDef | PlanDef:
    other = identify(data)
    if not other and _is_binary_caffe_1(data):
        raise Error(_CAFFE_1)
    message = _parse_binary(data)
    is_whole = message is not None and (_has_types(message) or _is_fully_known(message))
    if other and not is_whole:
        raise Error(f"it is {other.value}, not a Caffe2 net")
    # Text can pass for a binary net with only a name, but has no byte that could start an operator.
    if message is None or not _operators(message):
        try:
            text = _parse_text(data)
            # A name of 35 bytes starts like a comment.
            message = message if message and is_whole and not text.ListFields() else text
        except Error:
            if message is None or not is_whole:
                raise
    check_names(message)
    return message


def _operators(message: NetDef | PlanDef) -> list[OperatorDef]:
    nets = [message] if isinstance(message, NetDef) else message.network
    return [op for net in nets for op in net.op]


def _has_types(message: NetDef | PlanDef) -> bool:
    return {bool(op.type) for op in _operators(message)} == {True}


def _is_binary_caffe_1(data: bytes) -> bool:
    """Its layers are field 100, or else field 2 with a number where an operator has arguments."""
    for field in islice(wire.fields(data), 64):
        if field.number == 2:
            return any(f[:2] == (5, wire.VARINT) for f in islice(wire.fields(field.payload), 64))
        if field[:2] == (100, wire.DELIMITED):
            return True
    return False


def _parse_binary(data: bytes) -> NetDef | PlanDef | None:
    # A plan's nets can pass for operators, but then lack a type.
    net = _decode_large_net(data) if len(data) > _LARGE else wire.decode(NetDef, data)
    if net is not None and all(op.type for op in net.op):
        return net
    plan = wire.decode(PlanDef, data)
    return plan if plan is not None and (plan.execution_step or _operators(plan)) else net


def _decode_large_net(data: bytes) -> NetDef | None:
    """Decode up to each large operator in turn, so that only one at a time is held packed too."""
    net, view, start = NetDef(), memoryview(data), 0
    ends = [field.end for field in wire.fields(view) if len(field.payload) > _LARGE]
    try:
        for end in [*ends, len(data)]:
            net.MergeFromString(b"".join(_pack_floats(view[start:end])))
            start = end
    except (DecodeError, UnicodeDecodeError):
        return None
    return net


def _pack_floats(message: wire.Buffer, path: Sequence[int] = (2, 5)) -> list[wire.Buffer]:
    """Return a NetDef's bytes with long lists of floats packed. `path` leads to the arguments.

    Caffe2 tags each float, so the parser cannot know how many follow. It doubles the list as it
    goes and keeps every outgrown copy, which takes up to four times the memory.
    """
    data = memoryview(message)
    if not path:
        return _pack_argument(data)
    pieces: list[wire.Buffer] = []
    copied = start = 0
    for field in wire.fields(data):
        if field[:2] == (path[0], wire.DELIMITED) and len(field.payload) > _LARGE:
            packed = _pack_floats(field.payload, path[1:])
            pieces += data[copied:start], *wire.delimited(field.number, *packed)
            copied = field.end
        start = field.end
    return [*pieces, data[copied:]]


def _pack_argument(data: memoryview) -> list[wire.Buffer]:
    """Pack an argument that is its name and then only floats, and leave any other as it is."""
    start = next((field.end for field in wire.fields(data)), 0)
    count, rest = divmod(len(data) - start, TAGGED_FLOAT.itemsize)
    run = np.frombuffer(data, TAGGED_FLOAT, count, start)
    if rest or (run["tag"] != FLOATS_FIELD << 3 | wire.FIXED32).any():
        return [data]
    return [data[:start], *wire.delimited(FLOATS_FIELD, run["value"].copy().view(np.uint8).data)]


def _is_fully_known(message: NetDef | PlanDef) -> bool:
    copy: Any = type(message)()
    copy.CopyFrom(message)
    copy.DiscardUnknownFields()
    return copy.ByteSize() == message.ByteSize()


def _parse_text(data: bytes) -> NetDef | PlanDef:
    from google.protobuf import text_format

    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_wide else "utf-8-sig"
    head = data[:4096].decode(encoding, "replace")
    if re.search(r"[\0-\x08\x0e-\x19]", head) or not re.match(r"\s*([\w#]|$)", head, re.ASCII):
        raise Error("it is truncated or damaged, or is not a Caffe2 net")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except UnicodeDecodeError as error:
        raise Error(
            f"it is damaged, or is text that is neither UTF-8 nor UTF-16: {error}"
        ) from None
    if re.search(r"(?m)^[ \t]*layers?[ \t:]*\{", text):
        raise Error(_CAFFE_1)
    if "cuda_gpu_id" in text:
        text = re.sub(_OLD_FIELD_NAME, lambda match: match[1] or "device_id", text)

    failures = []
    for message in NetDef(), PlanDef():
        try:
            text_format.Parse(text, message)
            return message
        except RecursionError:
            raise Error(f"nets are nested more than {MAX_NESTING} deep, the limit") from None
        except (text_format.ParseError, ValueError) as error:
            place = re.match(r"(\d+):(\d+) : ", str(error))
            failures.append(((int(place[1]), int(place[2])) if place else (0, 0), str(error)))
    # The reading that got further is the one that was meant. Its message quotes a whole line.
    (line, _), cause = max(failures, key=lambda failure: failure[0])
    cause = cause.split(" : ", 1)[-1]
    cause = cause if len(cause) < 200 else f"{cause[:60]} ... {cause[-120:]}"
    raise Error(f"the text is truncated or invalid{f' at line {line}' if line else ''}: {cause}")


def check_names(message: NetDef | PlanDef, depth: int = 1) -> None:
    """Protobuf hands back bytes for a string that is not UTF-8, which only damage explains."""
    if depth > MAX_NESTING:
        raise Error(f"nets are nested more than {MAX_NESTING} deep, which is the limit")
    names: list[Any] = []
    for net in [message] if isinstance(message, NetDef) else message.network:
        names += net.name, *net.external_input, *net.external_output
    for op in _operators(message):
        if not op.type:
            raise Error("it is damaged, or is not a Caffe2 net: an operator has no type")
        names += op.type, op.name, op.engine, *op.input, *op.output, *(a.name for a in op.arg)
        for net in nested_nets(op).values():
            check_names(net, depth + 1)
    for name in names:
        if not isinstance(name, str):
            raise Error(f"it is damaged: the name {name[:40]!r} is not UTF-8")


def _to_text(message: NetDef | PlanDef) -> bytes:
    from google.protobuf import text_format

    if not _is_fully_known(message):
        warn("the net has fields that opreg does not know, which only the binary form keeps")
    return text_format.MessageToString(message, as_utf8=False).encode()
