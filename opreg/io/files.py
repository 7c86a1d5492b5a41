"""Reading within limits, writing atomically, and saying which file an error is about."""

import errno
import fcntl
import importlib
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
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
    except (Error, OSError, MemoryError, UnicodeError) as error:
        if hasattr(error, "file"):
            raise
        cause = "out of memory" if isinstance(error, MemoryError) else error
        raise _file_error(verb, name, getattr(error, "strerror", None) or cause) from None


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, or that XML forbids."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def require(package: str, purpose: str, extra: str = "io") -> Any:
    """Import one of the packages of an extra."""
    try:
        return importlib.import_module(package)
    except ImportError:
        raise Error(
            f"{purpose} needs the {package.partition('.')[0]} package: pip install 'opreg[{extra}]'"
        ) from None


def read_message_file(path: FilePath) -> bytes:
    """Return the contents of a file or a pipe that is meant to hold one message."""
    with open(path, "rb") as stream:
        status = os.fstat(stream.fileno())
        if stat.S_ISREG(status.st_mode):
            check_message_size(status.st_size)
            return stream.read()
        if not stat.S_ISFIFO(status.st_mode):
            raise Error("it is a device, not a file")
        data = bytearray()
        while block := stream.read(1 << 20):
            data += block
            check_message_size(len(data))
        return bytes(data)


def check_message_size(size: int) -> None:
    if size > MAX_MESSAGE_BYTES:
        raise Error(f"it has {size} bytes, and a protobuf message is limited to 2 GiB")


def read_at(stream: BinaryIO, start: int, size: int) -> bytes:
    """Read without using the file's offset, which a forked child shares with its parent."""
    data = os.pread(stream.fileno(), size, start)
    if size and not data:
        raise Error(f"it is truncated: it ends before byte {start + size}")
    return (
        data if len(data) == size else data + read_at(stream, start + len(data), size - len(data))
    )


@contextmanager
def locked(path: FilePath, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Take turns with other processes at a file or a folder, if its file system has locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            fcntl.flock(descriptor, operation)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may share it.
        yield


@contextmanager
def atomic_write(path: FilePath) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is complete and on the disk."""
    with about(path, "write"), replacing(path) as partial, open(partial, "wb") as stream:
        yield stream


@contextmanager
def replacing(path: FilePath) -> Iterator[str]:
    """Give the name of an empty file, which is synced and renamed to `path` if all goes well."""
    if is_stream(path):  # It must stay what it is, so it is sent a copy.
        number = _descriptor(path)
        with (
            open(path if number is None else os.dup(number), "wb") as stream,
            tempfile.TemporaryDirectory() as folder,
        ):
            yield (partial := os.path.join(folder, "partial"))
            with open(partial, "rb") as whole:
                shutil.copyfileobj(whole, stream)
        return
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    if exists := os.path.exists(target):
        os.close(os.open(target, os.O_WRONLY))  # Renaming would not ask whether we may write it.
    partial = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.partial")
    try:
        os.close(os.open(partial, os.O_CREAT | os.O_EXCL, 0o600 if exists else 0o666))
        mode = os.stat(partial).st_mode
        yield partial
        with open(partial, "rb") as written:
            with suppress(OSError):  # The old file is gone, or the file system has no modes.
                os.chmod(partial, mode)  # A writer may have put a file of its own in its place.
                _copy_permissions(target, partial)
            os.fsync(written.fileno())
        os.replace(partial, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
    _sync_folder(folder)


def is_stream(path: FilePath) -> bool:
    """Whether it is a pipe, a device, or a name such as /dev/stdout for what is open already."""
    return os.path.exists(path) and (not os.path.isfile(path) or _descriptor(path) is not None)


def _descriptor(path: FilePath) -> int | None:
    folder, name = os.path.split(path)
    if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
        return int(name)
    return _descriptor(os.path.join(folder, os.readlink(path))) if os.path.islink(path) else None


def _copy_permissions(source: str, target: str) -> None:
    old = os.stat(source)
    for owners in (-1, old.st_gid), (old.st_uid, -1):
        with suppress(OSError):  # Only root gives a file away, and only a member to a group.
            os.chown(target, *owners)
    shutil.copystat(source, target)  # Access lists too.
    if os.stat(target).st_gid != old.st_gid:  # Another group gets what everyone does.
        os.chmod(target, old.st_mode & 0o707 | (old.st_mode & 0o7) << 3)
    os.utime(target)


def make_folders(path: FilePath, parents: bool = True) -> None:
    """Make a folder unless it exists, such that it is still there after a loss of power."""
    if not os.path.isdir(path):
        parent = os.path.dirname(os.path.abspath(path))
        if parents:
            make_folders(parent)
        Path(path).mkdir(exist_ok=True)
        _sync_folder(parent)


def _sync_folder(folder: str) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # A folder may be closed to reading, and some file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP):
            raise
