"""Blobs as BlobProtos: a tensor in chunks, anything else whole."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.graph.tensors import (
    Array,
    DType,
    array_to_proto,
    data_type_of,
    numpy_dtype,
    proto_values,
)
from opreg.io.checkpoint.objects import object_to_proto, proto_to_object
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import BlobProto, TensorProto
from opreg.runtime.workspace import Workspace

DEFAULT_CHUNK = 1_000_000
MAX_CHUNK = 2**27  # At up to ten bytes an element, it still fits a record.
MAX_RANK = 16
_CHUNK_MARK = re.compile(r"#%\d+\Z")

# Gives the memory for a named tensor. If that is read-only, the values are only checked.
Allocate = Callable[[str, tuple[int, ...], DType], Array]

_TENSOR_FIELD = 3
# The fields of a TensorProto that can take a type's memory as it is. Bools are one-byte varints.
_VERBATIM_FIELDS = {"float32": 3, "float64": 9, "bool": 4}
_BYTE_DATA, _RAW_DATA = 5, 13


class Layout(NamedTuple):
    """How a tensor is stored."""

    chunk_size: int = DEFAULT_CHUNK
    as_bfloat16: bool = False  # For float32 only.


def _is_tensor(value: object) -> bool:
    """A lone string is a blob type of its own in Caffe2."""
    return isinstance(value, np.ndarray) and (value.ndim > 0 or value.dtype != object)


def chunk_starts(value: Any, layout: Layout) -> range:
    """Return where each of a value's records starts. An empty tensor has one too."""
    return range(0, max(value.size, 1) if _is_tensor(value) else 1, layout.chunk_size)


def blob_records(name: str, value: Any, layout: Layout) -> Iterator[wire.PiecedRecord]:
    """Yield a blob's records, which borrow its memory where they can."""
    if not _is_tensor(value):
        key = f"{name}#%0" if _CHUNK_MARK.search(name) else name  # Reading takes one mark off.
        yield key.encode(), [_object_bytes(name, value)]
        return
    _check_shape(value.shape)
    flat, data_type = value.reshape(-1), data_type_of(value.dtype)
    opening = BlobProto(name=name, type="Tensor").SerializeToString()
    for number, begin in enumerate(chunk_starts(value, layout)):
        chunk = flat[begin : begin + layout.chunk_size]
        tensor, values = _encode_values(chunk, layout.as_bfloat16)
        tensor.MergeFrom(_describe(name, data_type, value.shape, begin, begin + chunk.size))
        pieces = wire.delimited(_TENSOR_FIELD, tensor.SerializeToString(), *values)
        yield f"{name}#%{number}".encode(), [opening, *pieces]


def name_in(key: bytes) -> str:
    """Return the name of the blob that a record belongs to."""
    try:
        return _CHUNK_MARK.sub("", key.decode())
    except UnicodeDecodeError:
        raise Error(f"it is damaged: the key {key[:40]!r} is not UTF-8") from None


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) > MAX_RANK:
        raise Error(f"a tensor has {len(shape)} dimensions, and the limit is {MAX_RANK}")
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
        raise Error(f"no tensor has the shape {list(shape)}")


def _object_bytes(name: str, value: Any) -> bytes:
    plain = value.item() if isinstance(value, np.ndarray) else value
    plain = plain.encode() if isinstance(plain, str) else plain
    return object_to_proto(name, plain).SerializeToString()


def _describe(name: str, data_type: Any, shape: tuple[int, ...], begin: int, end: int) -> Any:
    place: Any = {"device_detail": {"device_type": 0}, "segment": {"begin": begin, "end": end}}
    return TensorProto(name=name, data_type=data_type, dims=shape, **place)


def _encode_values(chunk: Array, as_bfloat16: bool) -> tuple[TensorProto, list[wire.Buffer]]:
    """Return a chunk's values: either in a message, or as a field to put after one."""
    tensor = TensorProto()
    number = _VERBATIM_FIELDS.get(chunk.dtype.name, _BYTE_DATA if chunk.itemsize <= 2 else None)
    if as_bfloat16 and chunk.dtype == np.float32:
        tensor.data_format = TensorProto.FMT_BFLOAT16
        with np.errstate(invalid="ignore"):  # A signalling NaN stays a NaN.
            chunk, number = chunk.astype(numpy_dtype(TensorProto.BFLOAT16)), _RAW_DATA
    elif chunk.dtype == bool:
        chunk = chunk.view(np.uint8) != 0  # Shared memory may spell true with any byte.
    if number is not None:
        return tensor, wire.delimited(number, chunk.view(np.uint8).data)
    tensor = array_to_proto(chunk)
    tensor.ClearField("dims")
    return tensor, []


def serialize_blob(name: str, value: Any) -> bytes:
    """Return one BlobProto with all of a value, in the fields where scripts look for it."""
    if not _is_tensor(value):
        return _object_bytes(name, value)
    tensor = array_to_proto(value)
    tensor.MergeFrom(_describe(name, tensor.data_type, (), 0, value.size))
    return BlobProto(name=name, type="Tensor", tensor=tensor).SerializeToString()


def deserialize_blob(data: bytes) -> Any:
    assembly = Assembly(len(data))
    assembly.add("", data)
    return assembly.finish()[""]


def tensor_memory(name: str, shape: tuple[int, ...], dtype: DType) -> Array:
    """Return memory that a workspace can take as its own: aligned, and on huge pages."""
    return np.empty(shape, dtype) if dtype.hasobject else Workspace().allocate("new", shape, dtype)


class Assembly:
    """Puts blobs together from their records, which may come in any order.

    An element takes at least a byte to store, so `stored_bytes` bounds what may be allocated.
    """

    def __init__(self, stored_bytes: int, allocate: Allocate = tensor_memory) -> None:
        self._room, self._allocate = stored_bytes, allocate
        self._types: dict[str, tuple[tuple[int, ...], DType]] = {}
        self._values: dict[str, Any] = {}
        self._segments: dict[str, list[tuple[int, int]]] = {}

    def add(self, name: str, record: bytes) -> None:
        proto = wire.decode(BlobProto, record)
        if proto is None or not proto.type or not isinstance(proto.type, str):
            raise Error(f"it is damaged, or not a checkpoint: record '{name}' is not a blob")
        try:
            if name in self._values and (proto.type != "Tensor" or name not in self._segments):
                raise Error("it is stored twice")
            if proto.type == "Tensor":
                self._add_chunk(name, proto.tensor)
            else:
                self._values[name] = proto_to_object(proto)
        except Error as error:
            raise Error(f"blob '{name}' is invalid: {error}") from None

    def _add_chunk(self, name: str, tensor: TensorProto) -> None:
        values, shape = proto_values(tensor), tuple(tensor.dims)
        if name not in self._values:
            _check_shape(shape)
            self._room -= math.prod(shape)
            if self._room < 0:
                raise Error(f"the data is truncated or damaged, being too short for {list(shape)}")
            self._values[name], self._segments[name] = self._allocate(name, shape, values.dtype), []
        if self._types.setdefault(name, (shape, values.dtype)) != (shape, values.dtype):
            raise Error("its chunks disagree on its shape or type")
        array = self._values[name]
        begin, end = tensor.segment.begin, tensor.segment.end
        if not tensor.HasField("segment"):
            begin, end = 0, array.size
        if not 0 <= begin <= end <= array.size or end - begin != values.size:
            raise Error(f"{values.size} values cannot be elements {begin} to {end} of {array.size}")
        if array.flags.writeable:
            array.reshape(-1)[begin:end] = values.view(np.uint8) if values.dtype == bool else values
        self._segments[name].append((begin, end))

    def finish(self) -> dict[str, Any]:
        """Return the blobs, if every element of each came exactly once."""
        for name, segments in self._segments.items():
            size, reached = self._values[name].size, 0
            for begin, end in [*sorted(segments), (size, size)]:
                if begin > reached:
                    raise Error(
                        f"blob '{name}' is incomplete: it lacks elements {reached} to {begin}"
                    )
                if begin < reached:
                    raise Error(f"blob '{name}' is invalid: element {begin} is stored twice")
                reached = end
        return self._values
