"""Databases under the classes of `core.C`."""

import enum
import os
import sys
import threading
import weakref
from collections.abc import Iterator

from opreg.errors import Error
from opreg.io.db import records
from opreg.io.files import FilePath, locked
from opreg.proto.wire import PiecedRecord, Record

_PENDING_BYTES = 32 << 20

# One for every database, since LMDB forbids opening one twice in a process.
_writing = threading.RLock()
_databases: "weakref.WeakSet[DB]" = weakref.WeakSet()


def _leave_pending_to_parent() -> None:
    for db in _databases:
        db._pending.clear()
    _writing.release()


# A fork waits for a commit, so that no child inherits half of one, or its lock on the file.
os.register_at_fork(
    before=_writing.acquire,
    after_in_parent=_writing.release,
    after_in_child=_leave_pending_to_parent,
)


def registered_dbs() -> list[str]:
    return list(records.BACKENDS)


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
        self._records: Iterator[Record] | None = None
        self._passed = 0
        self.next()

    def supports_seek(self) -> bool:
        return False

    def next(self) -> None:
        # A stream that has raised is dropped, or the next call would take the failure for the end.
        stream, self._records = self._records, None
        stream = stream or records.read_records(self._path, self._db_type, self._passed)
        self._record, self._passed, self._records = next(stream, None), self._passed + 1, stream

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
    """An open database. A record that `put` has taken stays pending until it is on the disk."""

    def __init__(self, db_type: str, source: FilePath, mode: Mode) -> None:
        self._pending: list[PiecedRecord] = []
        self._pending_bytes, self._is_committing = 0, False
        self._path, self._db_type = os.path.abspath(source), records.resolve_type(db_type, source)
        self._mode: Mode | None = Mode(mode)
        if self._mode is Mode.read:
            next(records.read_records(source, self._db_type), None)
            return
        with _writing:
            _databases.add(self)
            with locked(os.path.dirname(self._path)):  # So that only one process makes it.
                if self._mode is Mode.new or not os.path.isfile(records.data_file(source, db_type)):
                    records.write_records(source, db_type, [])
            next(records.read_records(source, db_type, skip=sys.maxsize), None)  # Is it sound?
            records.append_records(source, db_type, [])  # And may we write it?

    def new_cursor(self) -> Cursor:
        self._expect("read", Mode.read)
        return Cursor(self._path, self._db_type)

    def new_transaction(self) -> "Transaction":
        self._expect("write", Mode.write, Mode.new)
        return Transaction(self)

    def close(self) -> None:
        with _writing:
            self._commit()
            self._mode = None

    def _expect(self, verb: str, *modes: Mode) -> None:
        if self._mode not in modes:
            state = "closed" if self._mode is None else f"open in {self._mode}"
            raise Error(f"cannot {verb} {self._path!r}: it is {state}")

    def _put(self, key: bytes, value: bytes) -> None:
        with _writing:
            self._expect("write", Mode.write, Mode.new)
            record = records.checked((key, [value]), self._db_type)
            if self._pending_bytes > _PENDING_BYTES:
                self._commit()  # First, so that a put which raises has not taken its record.
            self._pending_bytes += len(key) + len(value)
            self._pending.append(record)

    def _commit(self) -> None:
        with _writing:
            # The garbage collector may drop another transaction in the middle of a commit.
            if self._pending and not self._is_committing:
                try:
                    self._is_committing = True
                    records.append_records(self._path, self._db_type, self._pending)
                    self._pending_bytes = 0
                finally:
                    self._is_committing = False


class Transaction:
    """Adds records. As in Caffe2 there is no rollback, and dropping it commits it."""

    def __init__(self, db: DB) -> None:
        self._db = db
        weakref.finalize(self, db._commit)  # Unlike __del__, it runs before modules are torn down.

    def put(self, key: str | bytes, value: str | bytes) -> None:
        self._db._put(_as_bytes(key), _as_bytes(value))

    def commit(self) -> None:
        self._db._commit()


def _as_bytes(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else memoryview(text).tobytes()


def create_db(db_type: str, source: FilePath, mode: Mode) -> DB:
    """Open a minidb file, or an LMDB or LevelDB folder. `Mode.new` empties it."""
    return DB(db_type, source, mode)
