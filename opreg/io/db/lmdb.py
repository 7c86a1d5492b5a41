"""LMDB databases. The lmdb package writes them, and `lmdb_pages` reads them."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.io.db.lmdb_pages import Outdated, Tree
from opreg.io.files import replacing, require
from opreg.io.formats import Format, identify_file
from opreg.io.wire import Buffer

_Records = Iterable[tuple[bytes, Sequence[Buffer]]]

_MAP_BYTES = 1 << 40  # Address space, not disk: the most that a database may grow to.

_appending = new_lock()  # LMDB forbids opening a database twice in one process.


def data_file(path: str) -> str:
    return os.path.join(path, "data.mdb")


def read(path: str, skip: int) -> Iterator[tuple[bytes, bytes]]:
    if identify_file(path) is not Format.LMDB:
        raise Error("it is not an LMDB database, which is a folder that holds data.mdb")
    last = b""
    with open(data_file(path), "rb", buffering=0) as stream:
        while True:
            with suppress(Outdated):  # Go on from the same key in the newer tree.
                tree = Tree(stream.fileno())
                for node in tree.nodes(after=last):
                    if skip:
                        skip -= 1
                    else:
                        yield node.key, tree.value(node)
                    last = node.key
                return


def write(path: str, records: _Records, append: bool) -> None:
    if append:
        with _appending:
            _put(path, records)
        return
    # A new file, so that whatever state the old one is in, liblmdb never sees it.
    is_new = not os.path.isdir(path)
    if is_new:
        os.mkdir(path)
    try:
        with replacing(data_file(path)) as partial:
            _put(partial, records, subdir=False, lock=False)
    except BaseException:
        if is_new:
            with suppress(OSError):
                os.rmdir(path)
        raise
    with suppress(FileNotFoundError):  # It describes the old file, while any process has that open.
        os.unlink(os.path.join(path, "lock.mdb"))


def _put(path: str, records: _Records, **options: Any) -> None:
    lmdb = require("lmdb", "writing an LMDB database")
    try:
        with (
            lmdb.open(path, map_size=_MAP_BYTES, **options) as environment,
            environment.begin(write=True) as transaction,
        ):
            for key, parts in records:
                transaction.put(key, b"".join(parts))
    except lmdb.Error as error:
        raise Error(str(error)) from None
