"""minidb: a run of records, each two little-endian int32 lengths, a key and a value."""

import fcntl
import os
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from opreg.errors import Error
from opreg.io.files import atomic_write, locked, read_at
from opreg.io.formats import Format, identify_file
from opreg.proto.wire import PiecedRecord, Record

MAX_KEY_BYTES = 2**16 - 1

_HEADER = struct.Struct("<ii")


def data_file(path: str) -> str:
    return path


def read(path: str, skip: int) -> Iterator[Record]:
    def damaged(cause: str) -> Error:
        if (found := identify_file(path)) in (None, Format.MINIDB):
            return Error(cause)
        return Error(f"it is not a valid minidb database: it is {found.value}")

    if not os.path.isfile(path):
        raise damaged("it is not a regular file")
    with open(path, "rb", buffering=0) as stream:
        with locked(path, fcntl.LOCK_SH):  # Not in the middle of a commit.
            start, end = 0, os.fstat(stream.fileno()).st_size
        while start < end:
            if start + _HEADER.size > end:
                raise damaged(f"it is truncated: the record at byte {start} is only begun")
            key_size, value_size = _HEADER.unpack(read_at(stream, start, _HEADER.size))
            if not 0 < key_size <= MAX_KEY_BYTES or value_size < 0:
                raise damaged(f"it is damaged, or not a minidb: no record starts at byte {start}")
            middle = start + _HEADER.size + key_size
            if middle + value_size > end:
                raise damaged(
                    f"it is truncated or damaged: the record at byte {start} needs "
                    f"{middle + value_size - start} bytes, and {end - start} remain"
                )
            if (skip := skip - 1) < 0:
                key = read_at(stream, middle - key_size, key_size)
                yield key, read_at(stream, middle, value_size)
            start = middle + value_size


def write(path: str, records: Iterable[PiecedRecord]) -> None:
    with atomic_write(path) as stream:
        _put(stream, records)


def append(path: str, pending: list[PiecedRecord]) -> None:
    with open(path, "r+b", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        size = file.seek(0, os.SEEK_END)
        try:
            with open(file.fileno(), "wb", closefd=False) as stream:
                _put(stream, pending)
            os.fsync(file.fileno())
            pending.clear()
        finally:
            if pending:  # They will come again, and half a record would hide all after it.
                file.truncate(size)


def _put(stream: BinaryIO, records: Iterable[PiecedRecord]) -> None:
    for key, parts in records:
        stream.writelines([_HEADER.pack(len(key), sum(map(len, parts))), key, *parts])
