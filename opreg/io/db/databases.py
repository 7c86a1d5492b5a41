"""Key-value databases: as streams of records, and under the classes of `core.C`."""

import enum
import os
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType

from opreg.errors import Error
from opreg.io.db import lmdb, minidb
from opreg.io.files import FilePath, about
from opreg.io.wire import Buffer

Record = tuple[bytes, bytes]
PiecedRecord = tuple[bytes, Sequence[Buffer]]  # The value in pieces, to spare joining them.

_BACKENDS = {"lmdb": lmdb, "minidb": minidb}
_PENDING_BYTES = 32 << 20


def registered_dbs() -> list[str]:
    return list(_BACKENDS)


def resolve_type(db_type: str, path: FilePath) -> str:
    """Return the type's own name. With none given, a folder is an LMDB and all else a minidb."""
    name = db_type.lower() or ("lmdb" if os.path.isdir(path) else "minidb")
    if name not in _BACKENDS:
        raise Error(f"db_type must be 'minidb' or 'lmdb', got {db_type!r}")
    return name


def _backend(db_type: str, path: FilePath) -> ModuleType:
    return _BACKENDS[resolve_type(db_type, path)]


def read_records(path: FilePath, db_type: str = "", skip: int = 0) -> Iterator[Record]:
    """Yield the records after the first `skip`: a minidb's as written, an LMDB's by key."""
    with about(path):
        yield from _backend(db_type, path).read(os.fspath(path), skip)


def write_records(
    path: FilePath, db_type: str, records: Iterable[PiecedRecord], append: bool = False
) -> None:
    """Replace a database's records, or add to them: all or none."""
    with about(path, "write"):
        _backend(db_type, path).write(os.fspath(path), records, append)


def exists(path: FilePath, db_type: str = "") -> bool:
    return os.path.isfile(_backend(db_type, path).data_file(os.fspath(path)))


def stored_bytes(path: FilePath, db_type: str = "") -> int:
    return os.path.getsize(_backend(db_type, path).data_file(os.fspath(path)))


class Mode(enum.Enum):
    read = 0
    write = 1  # Add to what is there.
    new = 2


class Cursor:
    """A place in a database, at first its first record."""

    def __init__(self, path: FilePath, db_type: str) -> None:
        self._path, self._db_type = path, db_type
        self.seek_to_first()

    def seek_to_first(self) -> None:
        self._records = read_records(self._path, self._db_type)
        self.next()

    def supports_seek(self) -> bool:
        return False

    def next(self) -> None:
        self._record = next(self._records, None)

    def valid(self) -> bool:
        return self._record is not None

    def key(self) -> bytes:
        return self._current()[0]

    def value(self) -> bytes:
        return self._current()[1]

    def _current(self) -> Record:
        if self._record is None:
            raise Error("the cursor is past the last record")
        return self._record


class DB:
    """An open database. `create_db` makes one."""

    def __init__(self, db_type: str, source: FilePath, mode: Mode) -> None:
        self._pending: list[PiecedRecord] = []
        self._pending_bytes = 0
        self._path, self._db_type = os.path.abspath(source), resolve_type(db_type, source)
        self._mode: Mode | None = Mode(mode)
        if self._mode is Mode.read:
            next(read_records(source, self._db_type), None)
        elif self._mode is Mode.write and exists(source, self._db_type):
            next(read_records(source, self._db_type, skip=sys.maxsize), None)  # Is it sound?
            write_records(source, self._db_type, [], append=True)
        else:
            write_records(source, self._db_type, [])

    def new_cursor(self) -> Cursor:
        self._expect("read", Mode.read)
        return Cursor(self._path, self._db_type)

    def new_transaction(self) -> "Transaction":
        self._expect("write", Mode.write, Mode.new)
        return Transaction(self)

    def close(self) -> None:
        self._flush()
        self._mode = None

    def _expect(self, verb: str, *modes: Mode) -> None:
        if self._mode not in modes:
            state = "closed" if self._mode is None else f"open in {self._mode}"
            raise Error(f"cannot {verb} {self._path!r}: it is {state}")

    def _put(self, key: bytes, value: bytes) -> None:
        self._expect("write", Mode.write, Mode.new)
        minidb.check_record(key, len(value))
        self._pending.append((key, [value]))
        self._pending_bytes += len(key) + len(value)
        if self._pending_bytes > _PENDING_BYTES:
            self._flush()

    def _flush(self) -> None:
        pending, self._pending, self._pending_bytes = self._pending, [], 0
        if pending:
            write_records(self._path, self._db_type, pending, append=True)


class Transaction:
    """Adds records. As in Caffe2 there is no rollback, and dropping it commits it."""

    def __init__(self, db: DB) -> None:
        self._db = db
        weakref.finalize(self, db._flush)  # Unlike __del__, it runs before modules are torn down.

    def put(self, key: str | bytes, value: str | bytes) -> None:
        self._db._put(_as_bytes(key), _as_bytes(value))

    def commit(self) -> None:
        self._db._flush()


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else memoryview(text).tobytes()


def create_db(db_type: str, source: FilePath, mode: Mode) -> DB:
    """Open a minidb file or an LMDB folder. `Mode.new` empties it."""
    return DB(db_type, source, mode)
