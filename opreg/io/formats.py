"""Telling what a file is from its first bytes, since its name says little."""

import enum
import os
import re

from opreg.io.files import FilePath


class Format(enum.Enum):
    """Each value completes the sentence "it is ..."."""

    SAFETENSORS = "a safetensors file"
    MINIDB = "a minidb database"
    LMDB = "an LMDB database"
    LMDB_FILE = "an LMDB's data file"
    LEVELDB = "a LevelDB database"
    FOLDER = "a folder"
    ZIP = "a zip archive or .npz file"
    NPY = "a .npy file"
    ONNX = "an ONNX model"
    ONNX_TEXT = "an ONNX model as text"
    LFS_POINTER = "a Git LFS pointer, which `git lfs pull` replaces with the real file"
    HTML = "an HTML or XML page, such as a failed download leaves"
    GZIP = "compressed with gzip"
    PICKLE = "a Python pickle, which opreg never loads"
    HDF5 = "an HDF5 file"


# The first that matches wins. A NetDef's name can imitate the signature of a text format.
_SIGNATURES = {
    Format.SAFETENSORS: rb"....\0\0\0\0\{",
    Format.MINIDB: rb"(?!\0\0)..\0\0...[\0-\x7f]",
    Format.LMDB_FILE: rb"\0{8}.{8,16}\xde\xc0\xef\xbe",
    Format.ZIP: rb"PK(\x03\x04|\x05\x06)",
    Format.NPY: rb"\x93NUMPY",
    Format.ONNX: rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]",
    Format.ONNX_TEXT: rb"\s*ir_version\s*:",
    Format.LFS_POINTER: rb"version https://(git-lfs|hawser)",
    Format.HTML: rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|!--|html|head|body|title|h1|\?xml)",
    Format.GZIP: rb"\x1f\x8b",
    Format.PICKLE: rb"\x80[\x02-\x05]",
    Format.HDF5: rb"\x89HDF",
}
_HEAD_BYTES = 512
_FOLDERS = {Format.LMDB: "data.mdb", Format.LEVELDB: "CURRENT"}  # By a file that each holds.

DATABASES = Format.MINIDB, Format.LMDB, Format.LMDB_FILE, Format.LEVELDB


def identify(data: bytes) -> Format | None:
    """Return the format, or None for one without a signature, such as a NetDef."""
    head = data[:_HEAD_BYTES]
    return next((f for f, start in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)


def identify_file(path: FilePath) -> Format | None:
    if os.path.isdir(path):
        found = (f for f, name in _FOLDERS.items() if os.path.isfile(os.path.join(path, name)))
        return next(found, Format.FOLDER)
    os.stat(path)
    if not os.path.isfile(path):
        return None  # Looking into a pipe would consume it.
    with open(path, "rb") as stream:
        return identify(stream.read(_HEAD_BYTES))
