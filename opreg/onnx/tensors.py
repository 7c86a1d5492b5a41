"""ONNX's element types and tensors, those kept in other files included."""

import math
from pathlib import Path

import numpy as np
import onnx

from opreg.errors import Error
from opreg.graph.tensors import DTYPE_NAMES, Array, DType, as_tensor_array

HALVES = "float16", "bfloat16"


class Unsupported(Error):
    """Valid ONNX that opreg cannot run. The message completes "Operator (...)"."""


def dtype_of(elem_type: int) -> DType:
    """Return the dtype for one of ONNX's type numbers, which are not opreg's."""
    try:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(elem_type))
    except KeyError:
        raise Error(f"ONNX has no element type with the number {elem_type}") from None
    if dtype.name not in DTYPE_NAMES.values():
        raise Unsupported(f"{onnx.TensorProto.DataType.Name(elem_type).lower()} tensors")
    return dtype


def widened(dtype: DType) -> DType:
    """Return the type that a graph's values are computed in, since halves overflow so easily."""
    return np.dtype(np.float32) if dtype.name in HALVES else dtype


def onnx_type(dtype: DType) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(dtype)


def _external_path(location: str, folder: Path | None) -> Path:
    if folder is None:
        raise Error(f"its data is in the file '{location}', so import the model by its path")
    path = (folder / location).resolve()  # Follows every link.
    if not path.is_relative_to(folder.resolve()):
        raise Error(f"its data is in '{location}', which is outside the model's folder")
    if not path.is_file():
        raise Error(f"its data is in '{location}', which is not a file")
    if path.stat().st_nlink > 1:
        raise Error(f"its data is in '{location}', a hard link, which may lead outside the folder")
    return path


def _read_external(tensor: onnx.TensorProto, dtype: DType, folder: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = _external_path(entries.get("location", ""), folder)
    offset, count = int(entries.get("offset", 0)), math.prod(tensor.dims)
    size = count * dtype.itemsize
    if dtype.hasobject:
        raise Error("strings cannot be external data")
    if int(entries.get("length", size)) != size:
        raise Error(f"its shape needs {size} bytes, but its length is {entries['length']}")
    if not 0 <= offset <= path.stat().st_size - size:
        raise Error(f"'{path.name}' does not have {size} bytes at offset {offset}")
    return np.fromfile(path, dtype, count, offset=offset).reshape(tuple(tensor.dims))


def read_tensor(tensor: onnx.TensorProto | onnx.SparseTensorProto, folder: Path | None) -> Array:
    """Return a tensor's values. External data is read from within `folder`, and nowhere else."""
    if isinstance(tensor, onnx.SparseTensorProto):
        return _read_sparse(tensor, folder)
    dtype = dtype_of(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise Error(f"its shape is {list(tensor.dims)}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _read_external(tensor, dtype, folder)
        return as_tensor_array(onnx.numpy_helper.to_array(tensor))
    except (Error, ValueError, OSError, RuntimeError) as error:
        raise Error(f"cannot read the tensor '{tensor.name}': {error}") from None


def _read_sparse(tensor: onnx.SparseTensorProto, folder: Path | None) -> Array:
    values, indices = read_tensor(tensor.values, folder), read_tensor(tensor.indices, folder)
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (IndexError, ValueError, MemoryError) as error:
        raise Error(f"cannot read the sparse tensor '{tensor.values.name}': {error}") from None
    return dense
