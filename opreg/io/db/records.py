"""A database of any type as a stream of records."""

import os
from collections.abc import Iterable, Iterator
from types import ModuleType

from opreg.errors import Error
from opreg.io.db import leveldb, lmdb, minidb
from opreg.io.files import MAX_MESSAGE_BYTES, FilePath, about
from opreg.io.formats import Format, identify_file
from opreg.proto.wire import PiecedRecord, Record

BACKENDS = {"leveldb": leveldb, "lmdb": lmdb, "minidb": minidb}


def resolve_type(db_type: str, path: FilePath) -> str:
    """Return the type's own name. With none given, it is what is there, or else minidb."""
    found = identify_file(path) if not db_type and os.path.exists(path) else None
    is_lmdb = found in (Format.LMDB, Format.LMDB_FILE, Format.FOLDER)
    name = db_type.lower() or (
        "leveldb" if found is Format.LEVELDB else "lmdb" if is_lmdb else "minidb"
    )
    if name not in BACKENDS:
        raise Error(f"db_type must be 'minidb', 'lmdb' or 'leveldb', got {db_type!r}")
    return name


def _backend(db_type: str, path: FilePath) -> ModuleType:
    return BACKENDS[resolve_type(db_type, path)]


def data_file(path: FilePath, db_type: str = "") -> str:
    """Return the name of the file that holds the records."""
    return os.fspath(path) if os.path.isfile(path) else _backend(db_type, path).data_file(path)


def read_records(path: FilePath, db_type: str = "", skip: int = 0) -> Iterator[Record]:
    """Yield the records after the first `skip`: a minidb's as written, the others' by key."""
    with about(path):
        yield from _backend(db_type, path).read(os.fspath(path), skip)


def checked(record: PiecedRecord, db_type: str) -> PiecedRecord:
    """Return the record, if a database of that type can hold it."""
    key, size, most = record[0], sum(map(len, record[1])), BACKENDS[db_type].MAX_KEY_BYTES
    if not 0 < len(key) <= most:
        raise Error(f"a key has from 1 to {most} bytes in {db_type}, got {len(key)}")
    if size > MAX_MESSAGE_BYTES:
        raise Error(f"record {key!r} has {size} bytes, and the limit is 2 GiB")
    return record


def write_records(path: FilePath, db_type: str, records: Iterable[PiecedRecord]) -> None:
    """Replace a database, or leave it as it was."""
    with about(path, "write"):
        name = resolve_type(db_type, path)
        BACKENDS[name].write(os.fspath(path), (checked(record, name) for record in records))


def append_records(path: FilePath, db_type: str, pending: list[PiecedRecord]) -> None:
    """Move checked records from the list to the disk. What is still listed is not yet stored."""
    with about(path, "write"):
        _backend(db_type, path).append(os.fspath(path), pending)
