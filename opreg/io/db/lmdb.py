"""LMDB databases. The lmdb package writes them, and `lmdb_pages` reads them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from opreg.errors import Error
from opreg.io.db.lmdb_pages import Outdated, Tree
from opreg.io.files import make_folders, replacing, require
from opreg.io.formats import Format, identify_file
from opreg.proto.wire import PiecedRecord, Record

MAX_KEY_BYTES = 511

_LEAST_MAP_BYTES = 16 << 20


def data_file(path: str) -> str:
    return os.path.join(path, "data.mdb")


def read(path: str, skip: int) -> Iterator[Record]:
    found, last = identify_file(path), b""
    if found not in (Format.LMDB, Format.LMDB_FILE):
        raise Error("it is not an LMDB database, which is a folder that holds data.mdb")
    with open(data_file(path) if found is Format.LMDB else path, "rb", buffering=0) as stream:
        while True:
            with suppress(Outdated):  # Go on from the same key in the newer tree.
                tree = Tree(stream)
                for node in tree.nodes(after=last):
                    if skip <= 0:
                        yield node.key, tree.value(node)
                    skip, last = skip - 1, node.key
                return


def write(path: str, records: Iterable[PiecedRecord]) -> None:
    """Make a new file, so that whatever state the old one is in, liblmdb never sees it."""
    is_new = not os.path.isdir(path)
    make_folders(path, parents=False)
    try:
        with replacing(data_file(path)) as partial:
            _commit(partial, ([each] for each in records), subdir=False, lock=False, sync=False)
    except BaseException:
        if is_new:
            with suppress(OSError):
                os.rmdir(path)
        raise
    with suppress(FileNotFoundError):  # It describes the old file, while any process has that open.
        os.unlink(os.path.join(path, "lock.mdb"))


def append(path: str, pending: list[PiecedRecord]) -> None:
    os.stat(data_file(path))  # liblmdb would start a new one.
    _commit(path, [pending])
    pending.clear()  # If Ctrl-C comes first, putting the same records again does no harm.


def _commit(path: str, batches: Iterable[list[PiecedRecord]], **options: Any) -> None:
    """The map grows as it fills, since a process's address space may be capped."""
    lmdb = require("lmdb", "writing an LMDB database")

    def fits(batch: list[PiecedRecord]) -> bool:
        with suppress(lmdb.MapFullError, lmdb.MapResizedError):
            with environment.begin(write=True) as transaction:
                for key, parts in batch:
                    transaction.put(key, b"".join(parts))
            return True
        return False

    try:
        with lmdb.open(path, map_size=_LEAST_MAP_BYTES, **options) as environment:
            for batch in batches:
                while not fits(batch):
                    size = environment.info()["map_size"]
                    environment.set_mapsize(size + max(size // 4, _LEAST_MAP_BYTES))
    except lmdb.Error as error:
        raise Error(str(error)) from None
