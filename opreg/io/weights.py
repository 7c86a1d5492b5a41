"""Named arrays in .npz files, safetensors files and checkpoints. Nothing is ever unpickled."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from opreg.errors import Error, warn
from opreg.graph.blobs import blob_name
from opreg.graph.tensors import Array, as_tensor_array, data_type_of, numpy_dtype
from opreg.io.checkpoint.format import read_checkpoint, write_checkpoint
from opreg.io.files import FilePath, about, atomic_write, require
from opreg.io.formats import Format, identify_file
from opreg.proto.caffe2_pb2 import TensorProto

WEIGHT_FORMATS = (Format.ZIP, Format.SAFETENSORS, Format.MINIDB, Format.LMDB)
# By the name that `save_weights` takes, which is also a file suffix.
WRITABLE_FORMATS = ("npz", "safetensors", "minidb", "lmdb")


def load_weights(path: FilePath) -> dict[str, Array]:
    """Return the arrays in an .npz file, a safetensors file or a checkpoint, told by content.

    Blobs of a checkpoint that are not arrays, such as database readers, are left out.
    """
    return {name: blob for name, blob in load_blobs(path).items() if isinstance(blob, np.ndarray)}


def load_blobs(path: FilePath) -> dict[str, Any]:
    with about(path):
        found = identify_file(path)
        if found is Format.ZIP:
            return _read_npz(path)
        if found is Format.SAFETENSORS:
            return _read_safetensors(path)
        return read_checkpoint(path).blobs


def format_for(path: FilePath) -> str | None:
    """Return the weight format that a file's suffix asks for."""
    suffix = os.path.splitext(os.fspath(path).rstrip("/"))[1][1:].lower()
    return suffix if suffix in WRITABLE_FORMATS else {"db": "minidb"}.get(suffix)


def save_weights(weights: Mapping[Any, Any], path: FilePath, format: str | None = None) -> None:
    """Write arrays atomically. `format` is npz, safetensors, minidb or lmdb, or else the suffix."""
    with about(path, "write"):
        chosen = format or format_for(path)
        if chosen not in WRITABLE_FORMATS:
            raise Error(f"the format or the suffix must be one of {', '.join(WRITABLE_FORMATS)}")
        arrays = {blob_name(name): _checked(name, value) for name, value in weights.items()}
        if not arrays:
            raise Error("there are no arrays to write")
        if chosen == "npz":
            _write_npz(arrays, path)
        elif chosen == "safetensors":
            _write_safetensors(arrays, path)
        else:
            write_checkpoint(path, chosen, arrays)


def load_array(path: FilePath) -> Array:
    """Return the array in a .npy file."""
    with about(path):
        found = identify_file(path)
        if found is not Format.NPY:
            raise Error(f"it is {found.value + ', ' if found else ''}not a .npy file")
        with open(path, "rb") as stream:
            return _read_npy(stream, "the array")


def save_array(value: Any, path: FilePath) -> None:
    with about(path, "write"), atomic_write(path) as stream:
        np.lib.format.write_array(stream, _for_npy("array", _checked("array", value)))


def _checked(name: object, value: Any) -> Array:
    array = as_tensor_array(value)
    try:
        data_type_of(array.dtype)
        if array.dtype == object and not all(isinstance(s, (bytes, str)) for s in array.flat):
            raise Error("it is neither numbers nor strings")
    except Error as error:
        raise Error(f"'{name}': {error}") from None
    return array


def _read_npy(stream: Any, name: str) -> Array:
    try:
        array = np.lib.format.read_array(stream, allow_pickle=False)
    except Exception as error:  # The header is parsed as Python, and fails in as many ways.
        if "allow_pickle" in str(error):
            raise Error(f"{name} holds pickled objects, which opreg never loads") from None
        raise Error(f"{name} is truncated or damaged: {error}") from None
    return _checked(name.strip("'"), array)


def _read_npz(path: FilePath) -> dict[str, Array]:
    import zipfile

    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.namelist():
                name = member.removesuffix(".npy")
                if name == member:
                    raise Error(f"it is a zip archive but not an .npz file: it holds {member!r}")
                with archive.open(member) as stream:
                    arrays[name] = _read_npy(stream, f"'{name}'")
    except Error:
        raise
    except (zipfile.BadZipFile, RuntimeError, ValueError, EOFError) as error:
        raise Error(f"it is truncated or damaged: {error}") from None
    return arrays


def _write_npz(arrays: Mapping[str, Array], path: FilePath) -> None:
    """np.savez takes names as keywords, so it cannot store one called "file"."""
    import zipfile

    with atomic_write(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _for_npy(name, array), allow_pickle=False)


def _for_npy(name: str, array: Array) -> Array:
    if array.dtype.name == "bfloat16":
        warn(f".npz has no bfloat16, so '{name}' is stored as float32, with the same values")
        return array.astype(np.float32)
    if array.dtype != object:
        return array
    strings = [s.encode() if isinstance(s, str) else s for s in array.flat]
    if any(s.endswith(b"\0") for s in strings):
        raise Error(f"'{name}' has a string that ends in a zero byte, which .npz would drop")
    return np.array(strings, "S").reshape(array.shape)


def _read_safetensors(path: FilePath) -> dict[str, Array]:
    library = require("safetensors.numpy", "a safetensors file")
    numpy_dtype(TensorProto.BFLOAT16)  # Teaches NumPy the name.
    try:
        arrays = library.load_file(path)
    except Exception as error:
        raise Error(f"it is damaged, or holds a type that opreg lacks: {error}") from None
    return {name: _checked(name, array) for name, array in arrays.items()}


def _write_safetensors(arrays: Mapping[str, Array], path: FilePath) -> None:
    for name, array in arrays.items():
        if array.dtype == object:
            raise Error(f"'{name}' holds strings, and safetensors only numbers")
    data = require("safetensors.numpy", "a safetensors file").save(dict(arrays))
    with atomic_write(path) as stream:
        stream.write(data)
