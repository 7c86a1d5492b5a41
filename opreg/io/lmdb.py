"""LMDB databases, through the lmdb package.

LMDB forbids opening a database twice in one process, and two readers of one data set are common.
So none stays open: reading takes a batch of records at a time, under one lock.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opreg.errors import Error
from opreg.io.files import require
from opreg.io.formats import Format, identify_file
from opreg.io.wire import Buffer

_BATCH_RECORDS, _BATCH_BYTES = 1024, 8 << 20
_MAP_BYTES = 1 << 40  # Address space, not disk: the most that a database may grow to.

_lock = threading.RLock()


def size(path: str) -> int:
    return os.path.getsize(os.path.join(path, "data.mdb"))


@contextmanager
def _opened(path: str, **options: Any) -> Iterator[Any]:
    lmdb = require("lmdb", "an LMDB database")
    try:
        with _lock, lmdb.open(path, **options) as environment:
            # The file is mapped, so reading a page that it lacks would end the process.
            pages = environment.info()["last_pgno"] + 1
            if size(path) < pages * environment.stat()["psize"]:
                raise Error(f"it is truncated: data.mdb is too short for its {pages} pages")
            yield environment
    except lmdb.Error as error:
        raise Error(str(error)) from None


def read(path: str, skip: int) -> Iterator[tuple[bytes, bytes]]:
    if identify_file(path) is not Format.LMDB:
        raise Error("it is not an LMDB database, which is a folder that holds data.mdb")
    following = b""
    while True:
        batch: list[tuple[bytes, bytes]] = []
        batch_bytes = 0
        with _opened(path, readonly=True, lock=False) as environment, environment.begin() as txn:
            cursor = txn.cursor()
            more = cursor.set_range(following)
            while more and skip:
                more, skip = cursor.next(), skip - 1
            while more and len(batch) < _BATCH_RECORDS and batch_bytes < _BATCH_BYTES:
                batch.append(cursor.item())
                batch_bytes += len(batch[-1][1])
                more = cursor.next()
            following = cursor.key()
        yield from batch
        if not more:
            return


def write(path: str, records: Iterable[tuple[bytes, Sequence[Buffer]]], append: bool) -> None:
    with _opened(path, map_size=_MAP_BYTES) as environment, environment.begin(write=True) as txn:
        if not append:
            txn.drop(environment.open_db(txn=txn), delete=False)
        for key, parts in records:
            txn.put(key, b"".join(parts))
