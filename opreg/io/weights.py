"""Named arrays in .npz files, safetensors files and checkpoints. Nothing is ever unpickled."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from opreg.errors import Error, warn
from opreg.graph.blobs import blob_name
from opreg.graph.tensors import Array, as_tensor_array, data_type_of, numpy_dtype
from opreg.io.checkpoint.format import Checkpoint, read_checkpoint, write_checkpoint
from opreg.io.files import FilePath, about, atomic_write, replacing, require
from opreg.io.formats import DATABASES, Format, identify_file
from opreg.proto.caffe2_pb2 import TensorProto
from opreg.runtime.workspace import Workspace

WEIGHT_FORMATS = (Format.ZIP, Format.SAFETENSORS, *DATABASES)
# By the name that `save_weights` takes, which is also a file suffix.
WRITABLE_FORMATS = ("npz", "safetensors", "minidb", "lmdb")


def load_weights(path: FilePath) -> dict[str, Array]:
    """Return the arrays in an .npz file, a safetensors file or a checkpoint, told by content.

    Blobs of a checkpoint that are not arrays, such as database readers, are left out.
    """
    blobs = load_blobs(path).blobs
    return {name: blob for name, blob in blobs.items() if isinstance(blob, np.ndarray)}


def load_blobs(path: FilePath) -> Checkpoint:
    with about(path):
        found = identify_file(path)
        if found is Format.ZIP:
            return Checkpoint(_read_npz(path))
        if found is Format.SAFETENSORS:
            return Checkpoint(_read_safetensors(path))
        return read_checkpoint(path)


def only_arrays(blobs: Mapping[str, Any]) -> dict[str, Array]:
    """Return the blobs that any format can hold, and warn of the others."""
    if others := [name for name, blob in blobs.items() if not isinstance(blob, np.ndarray)]:
        warn(f"left out {', '.join(map(repr, others))}: only a checkpoint holds what is no array")
    return {name: blob for name, blob in blobs.items() if isinstance(blob, np.ndarray)}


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
        value_of = weights.view if isinstance(weights, Workspace) else weights.__getitem__
        arrays = {blob_name(name): _checked(name, value_of(name)) for name in weights}
        if "" in arrays or len(arrays) < len(weights):
            raise Error("each array needs a name of its own")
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
        with _decoding("the array"):
            return _checked("array", np.load(path, allow_pickle=False))


def save_array(value: Any, path: FilePath) -> None:
    with atomic_write(path) as stream:
        np.save(stream, _for_npy("array", _checked("array", value)), allow_pickle=False)


def _checked(name: object, value: Any) -> Array:
    array = as_tensor_array(value)
    try:
        data_type_of(array.dtype)
        if array.dtype == object and not all(isinstance(s, (bytes, str)) for s in array.flat):
            raise Error("it is neither numbers nor strings")
    except Error as error:
        raise Error(f"'{name}': {error}") from None
    return array


@contextmanager
def _decoding(what: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # A header is parsed as Python, and fails in as many ways.
        if "allow_pickle" in str(error):
            raise Error(f"{what} holds pickled objects, which opreg never loads") from None
        raise Error(f"{what} is truncated or damaged: {error}") from None


def _read_npz(path: FilePath) -> dict[str, Array]:
    arrays = {}
    with open(path, "rb") as stream, _decoding("it"):
        archive = np.load(stream, allow_pickle=False)
        for member in archive.zip.namelist():  # NumPy's short names confuse "a.npy" with "a".
            name = member.removesuffix(".npy")
            with _decoding(f"'{name}'"):
                array = archive[member]
            if not isinstance(array, np.ndarray):
                raise Error(f"it is a zip archive but not an .npz file: it holds {member!r}")
            arrays[name] = _checked(name, array)
    return arrays


def _write_npz(arrays: Mapping[str, Array], path: FilePath) -> None:
    """np.savez takes names as keywords, so it cannot store one called "file"."""
    import zipfile

    with atomic_write(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            if "\0" in name or len(f"{name}.npy".encode()) >= 2**16:
                raise Error(f"the name {name[:80]!r} is too long for .npz, or has a zero byte")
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
        arrays = library.load_file(path, backend="pread")  # A map would count twice.
    except Exception as error:
        raise Error(f"it is damaged, or holds a type that opreg lacks: {error}") from None
    return {name: _checked(name, array) for name, array in arrays.items()}


def _write_safetensors(arrays: Mapping[str, Array], path: FilePath) -> None:
    for name, array in arrays.items():
        if array.dtype == object:
            raise Error(f"'{name}' holds strings, and safetensors only numbers")
    if "__metadata__" in arrays:
        raise Error("safetensors keeps the name '__metadata__' for itself")
    library = require("safetensors.numpy", "a safetensors file")
    with replacing(path) as partial:
        try:
            library.save_file(dict(arrays), partial)
        except require("safetensors", "a safetensors file").SafetensorError as error:
            raise Error(str(error)) from None
