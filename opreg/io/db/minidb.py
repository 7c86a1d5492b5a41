"""minidb: a run of records, each two little-endian int32 lengths, a key and a value."""

import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import BinaryIO

from opreg.errors import Error
from opreg.io.files import MAX_MESSAGE_BYTES, atomic_write
from opreg.io.formats import Format, identify_file
from opreg.io.wire import Buffer

MAX_KEY_BYTES = 2**16 - 1

_HEADER = struct.Struct("<ii")


def data_file(path: str) -> str:
    return path


def read(path: str, skip: int) -> Iterator[tuple[bytes, bytes]]:
    found = identify_file(path)
    if found not in (None, Format.MINIDB):
        raise Error(f"it is not a valid minidb database: it is {found.value}")
    if not os.path.isfile(path):
        raise Error("it is not a regular file")
    with open(path, "rb") as stream:
        start, end = 0, os.fstat(stream.fileno()).st_size
        while start < end:
            header = stream.read(_HEADER.size)
            if len(header) < _HEADER.size:
                raise Error(f"it is truncated: the record at byte {start} is only begun")
            key_size, value_size = _HEADER.unpack(header)
            if not 0 < key_size <= MAX_KEY_BYTES or value_size < 0:
                raise Error(f"it is damaged, or not a minidb: no record starts at byte {start}")
            following = start + _HEADER.size + key_size + value_size
            if following > end:
                raise Error(
                    f"it is truncated or damaged: the record at byte {start} needs "
                    f"{following - start} bytes, and {end - start} remain"
                )
            if skip:
                skip -= 1
                stream.seek(following)
            else:
                yield stream.read(key_size), stream.read(value_size)
            start = following


def check_record(key: bytes, value_size: int) -> None:
    if not 0 < len(key) <= MAX_KEY_BYTES:
        raise Error(f"a key has from 1 to {MAX_KEY_BYTES} bytes, got {len(key)}")
    if value_size > MAX_MESSAGE_BYTES:
        raise Error(f"record {key!r} has {value_size} bytes, and the limit is 2 GiB")


@contextmanager
def _appending(path: str) -> Iterator[BinaryIO]:
    """Half a record would hide every record that is added after it."""
    size = os.path.getsize(path) if os.path.exists(path) else 0
    try:
        with open(path, "ab") as stream:
            yield stream
    except BaseException:
        with suppress(OSError):
            os.truncate(path, size)
        raise


def write(path: str, records: Iterable[tuple[bytes, Sequence[Buffer]]], append: bool) -> None:
    with _appending(path) if append else atomic_write(path) as stream:
        for key, parts in records:
            value_size = sum(map(len, parts))
            check_record(key, value_size)
            stream.write(_HEADER.pack(len(key), value_size) + key)
            stream.writelines(parts)
