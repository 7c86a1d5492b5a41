"""LevelDB databases, through plyvel. One process at a time can have one open."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.io.files import make_folders, require
from opreg.proto.wire import PiecedRecord, Record

MAX_KEY_BYTES = 2**16 - 1


@dataclass
class _Handle:
    db: Any
    lock_file: os.stat_result  # Which tells the database from a later one at the same path.
    users: int = 0


# LevelDB's lock refuses a second opening even by the same process, so readers and writers share.
_handles: dict[str, _Handle] = {}
_lock = new_lock()


def data_file(path: str) -> str:
    return os.path.join(path, "CURRENT")


def _handle(plyvel: Any, path: str, create: bool) -> _Handle:
    lock_file = os.path.join(path, "LOCK")
    if (old := _handles.get(path)) and not old.db.closed:
        if os.path.exists(lock_file) and os.path.samestat(old.lock_file, os.stat(lock_file)):
            return old
        old.db.close()
    db = plyvel.DB(path, create_if_missing=create, paranoid_checks=True)
    _handles[path] = _Handle(db, os.stat(lock_file))
    return _handles[path]


@contextmanager
def _opened(path: str, create: bool = False) -> Iterator[Any]:
    plyvel = require("plyvel", "a LevelDB database", "leveldb")
    os.stat(path)
    # Opening leaves files in any folder, and deletes those with names like its own.
    if not os.path.isfile(data_file(path)) and (not create or os.listdir(path)):
        raise Error("it is not a LevelDB database, which is a folder that holds CURRENT")
    try:
        with _lock:
            handle = _handle(plyvel, os.path.realpath(path), create)
            handle.users += 1
        try:
            yield handle.db
        except RuntimeError:
            if handle.db.closed:
                raise Error("it was deleted while it was being read") from None
            raise
        finally:
            with _lock:
                handle.users -= 1
                if not handle.users:
                    handle.db.close()
    except plyvel.Error as error:
        cause = os.fsdecode(error.args[0])
        if cause.startswith("IO error: lock "):
            cause = f"another program has it open, and LevelDB allows only one ({cause})"
        raise Error(cause) from None


def read(path: str, skip: int) -> Iterator[Record]:
    with _opened(path) as db, db.iterator(verify_checksums=True, fill_cache=False) as records:
        yield from islice(records, skip, None)


def write(path: str, records: Iterable[PiecedRecord]) -> None:
    """No folder can be renamed over another, so one commit replaces the old records."""
    is_new = not os.path.isdir(path)
    make_folders(path, parents=False)
    try:
        with _opened(path, create=True) as db, db.iterator(include_value=False) as old:
            _commit(db, records, old)
    except BaseException:
        if is_new:
            shutil.rmtree(path, ignore_errors=True)
        raise


def append(path: str, pending: list[PiecedRecord]) -> None:
    with _opened(path) as db:
        _commit(db, pending)
    pending.clear()  # If Ctrl-C comes first, putting the same records again does no harm.


def _commit(db: Any, records: Iterable[PiecedRecord], dropped: Iterable[bytes] = ()) -> None:
    with db.write_batch(transaction=True, sync=True) as batch:
        for key in dropped:
            batch.delete(key)
        for key, parts in records:
            batch.put(key, b"".join(parts))
