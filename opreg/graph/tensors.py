"""NumPy arrays, their dtypes, and TensorProtos."""

from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.errors import Error
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import TensorProto

Array = npt.NDArray[Any]
DType = np.dtype[Any]

OBJECT = 31  # The data type of a blob that holds something other than a tensor.

# NumPy's name for each TensorProto.DataType. Strings are arrays of bytes objects.
DTYPE_NAMES: dict[int, str] = {
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float64",
    TensorProto.FLOAT16: "float16",
    TensorProto.BFLOAT16: "bfloat16",
    TensorProto.INT32: "int32",
    TensorProto.INT64: "int64",
    TensorProto.INT8: "int8",
    TensorProto.INT16: "int16",
    TensorProto.UINT8: "uint8",
    TensorProto.UINT16: "uint16",
    TensorProto.UINT32: "uint32",
    TensorProto.UINT64: "uint64",
    TensorProto.BOOL: "bool",
    TensorProto.STRING: "object",
}
_DATA_TYPES = {name: number for number, name in DTYPE_NAMES.items()}
# The field that holds a type's values, and the type that they have there. Halves are bit patterns.
_FIELDS = {
    "float32": ("float_data", "float32"),
    "float64": ("double_data", "float64"),
    "float16": ("int32_data", "uint16"),
    "bfloat16": ("int32_data", "uint16"),
    "bool": ("int32_data", "uint8"),
    "int64": ("int64_data", "int64"),
    "uint32": ("int64_data", "uint32"),
    "uint64": ("int64_data", "int64"),
}


def numpy_dtype(data_type: int) -> DType:
    """Return the dtype for a TensorProto.DataType."""
    if data_type == TensorProto.BFLOAT16:
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    if data_type not in DTYPE_NAMES:
        raise Error(f"no tensor type has the number {data_type}")
    return np.dtype(DTYPE_NAMES[data_type])


def data_type_of(dtype: npt.DTypeLike) -> int:
    """Return the TensorProto.DataType for a dtype."""
    if isinstance(dtype, str) and dtype in _DATA_TYPES:
        return _DATA_TYPES[dtype]
    dtype = np.dtype(dtype)
    name = "object" if dtype.kind in "SUT" else dtype.name
    if name not in _DATA_TYPES:
        raise Error(f"tensors cannot hold {dtype}")
    return _DATA_TYPES[name]


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def as_tensor_array(value: Any, dtype: npt.DTypeLike | None = None) -> Array:
    """Return `value` laid out as a tensor is, copying only if it is not already."""
    array = np.asarray(value, dtype)
    if array.dtype.kind in "SUT":
        # From the value itself, since NumPy's own strings drop trailing zero bytes.
        return np.array(value, object, order="C")
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), "C")


def array_to_proto(value: Any, name: str | None = None) -> TensorProto:
    """Return a TensorProto with the values in the field where Caffe2 looks for them."""
    array = as_tensor_array(value)
    data_type: Any = data_type_of(array.dtype)
    proto = TensorProto(name=name, dims=array.shape, data_type=data_type)
    flat = array.reshape(-1)
    if array.dtype == object:
        proto.string_data.extend(s.encode() if isinstance(s, str) else s for s in flat)
        return proto
    field, stored = _FIELDS.get(array.dtype.name, ("int32_data", array.dtype.name))
    if field in ("float_data", "double_data"):
        number = TensorProto.DESCRIPTOR.fields_by_name[field].number
        proto.MergeFromString(packed_field(number, flat))
    else:
        getattr(proto, field).extend(flat.view(stored).tolist())
    return proto


def packed_field(number: int, values: Array) -> bytes:
    """Encode fixed-width values as a packed field: parsing that is far faster than `extend`."""
    stored = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return b"".join(wire.delimited(number, stored.view(np.uint8).data))


def proto_values(proto: TensorProto) -> Array:
    """Return a TensorProto's values as a flat array, whatever its `dims` say."""
    if proto.data_type == TensorProto.BYTE:
        return np.frombuffer(proto.byte_data, np.uint8).copy()
    dtype = numpy_dtype(proto.data_type)
    if proto.data_type == TensorProto.STRING:
        return np.array(list(proto.string_data), dtype=object)
    if proto.HasField("raw_data"):
        narrowed = proto.data_format == TensorProto.FMT_BFLOAT16
        raw = np.dtype(np.uint16) if narrowed else dtype
        if len(proto.raw_data) % raw.itemsize:
            raise Error(f"{len(proto.raw_data)} bytes are not a whole number of {raw} values")
        values = np.frombuffer(proto.raw_data, raw)
        if narrowed:
            values = (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(dtype)
    if proto.HasField("byte_data") and dtype.itemsize <= 2:
        usable = len(proto.byte_data) // dtype.itemsize
        return np.frombuffer(proto.byte_data, dtype, usable).copy()
    field, stored = _FIELDS.get(dtype.name, ("int32_data", dtype.name))
    return np.array(getattr(proto, field)).astype(stored, copy=False).view(dtype)


def proto_to_array(proto: TensorProto) -> Array:
    values = proto_values(proto)
    try:
        if min(proto.dims, default=0) >= 0:
            return values.reshape(tuple(proto.dims))
    except ValueError:
        pass
    raise Error(f"a tensor of shape {list(proto.dims)} cannot hold its {values.size} values")
