"""Reading within limits, writing atomically, and saying which file an error is about."""

import importlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from opreg.errors import Error

FilePath = str | os.PathLike[str]

MAX_MESSAGE_BYTES = 2**31 - 1  # Protobuf's limit, and that of a minidb record.


def _file_error(verb: str, name: str, cause: object) -> Error:
    """Return a plain Error, since the executor adds the operator's place to no subclass."""
    error = Error(f"cannot {verb} {name!r}: {cause}")
    vars(error)["file"] = name
    return error


@contextmanager
def about(path: FilePath, verb: str = "read") -> Iterator[None]:
    """Turn whatever a file causes inside the block into an Error that names it."""
    name = os.fspath(path)
    if not name or "\0" in name:
        raise _file_error(verb, name, "it is not a file name")
    try:
        yield
    except (Error, OSError, MemoryError) as error:
        if hasattr(error, "file"):
            raise
        cause = "out of memory" if isinstance(error, MemoryError) else error
        raise _file_error(verb, name, getattr(error, "strerror", None) or cause) from None


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that XML forbids."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def require(package: str, purpose: str) -> Any:
    """Import one of the packages of the `io` extra."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise Error(
            f"{purpose} needs the {package.partition('.')[0]} package: pip install 'opreg[io]'"
        ) from None


def read_message_file(path: FilePath) -> bytes:
    """Return the contents of a file or a pipe that is meant to hold one message."""
    with open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        if stat.S_ISREG(status.st_mode):
            _check_message_size(status.st_size)
            return stream.read()
        if not stat.S_ISFIFO(status.st_mode):
            raise Error("it is a device, not a file")
        data = bytearray()
        while block := stream.read(1 << 20):
            data += block
            _check_message_size(len(data))
        return bytes(data)


def _check_message_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise Error(f"it has {size} bytes, and a protobuf message is limited to 2 GiB")


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete and on the disk."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:  # A pipe or a device must stay what it is.
            yield stream
        return
    with replacing(path) as partial, open(partial, "wb") as stream:
        yield stream


@contextmanager
def replacing(path: FilePath) -> Iterator[str]:
    """Give the name of an empty file, which is synced and renamed to `path` if all goes well."""
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    partial = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        with open(partial, "xb") as held:
            old = None
            with suppress(OSError):  # There is no old file, or the file system has no modes.
                old = stat.S_IMODE(os.stat(target).st_mode)
                os.fchmod(held.fileno(), old | stat.S_IRUSR | stat.S_IWUSR)
            yield partial
            if old is not None:
                with suppress(OSError):
                    os.fchmod(held.fileno(), old)
            os.fsync(held.fileno())
        os.replace(partial, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
    _sync_folder(folder)


def _sync_folder(folder: str) -> None:
    with suppress(OSError):  # Some file systems cannot, and the rename has happened.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
