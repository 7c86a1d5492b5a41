"""The reader that CreateDB puts in a blob."""

import os
import struct
from collections.abc import Iterator
from itertools import islice, takewhile

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.io import wire
from opreg.io.db.databases import Record, read_records, resolve_type

_NAME, _SOURCE, _DB_TYPE, _KEY = 1, 2, 3, 4  # The fields of a DBReaderProto.
# That has no room for shards, nor for a place in a minidb, whose keys may repeat.
_PLACE_FIELD = 1000
_PLACE = struct.Struct("<QQQ")
_MAX_COUNT = 2**62


class DBReader:
    """Goes round and round every `num_shards`th record, starting from record `shard_id`.

    The database is opened on first use, so that loading a checkpoint with a reader in it touches
    no other file.
    """

    def __init__(self, source: str, db_type: str, num_shards: int = 1, shard_id: int = 0) -> None:
        if not 0 <= shard_id < num_shards <= _MAX_COUNT:
            raise Error(
                f"shard_id must be at least 0 and below num_shards, got {shard_id} and {num_shards}"
            )
        self.source, self.db_type = source, db_type
        self.path = os.path.abspath(source) if source else source
        self._num_shards, self._shard_id = num_shards, shard_id
        self._position = shard_id  # Of the next record.
        self._first_key = b""  # Where Caffe2 left off, in place of a position.
        self._records: Iterator[Record] | None = None
        self._process = 0
        self._lock = new_lock()

    def __repr__(self) -> str:
        return f"<DBReader of {self.source!r}>"

    def check(self) -> None:
        """Raise unless the database can be opened."""
        next(read_records(self.source, self.db_type), None)

    def read(self) -> Record:
        with self._lock:
            record = self._next()
            if record is None:
                self._position, self._records = self._shard_id, None
                record = self._next()
            if record is None:
                shard = f" for shard {self._shard_id}" if self._shard_id else ""
                raise Error(f"the database {self.source!r} is empty: it has no records{shard}")
            self._position += self._num_shards
            return record

    def _next(self) -> Record | None:
        # A forked child shares the offset of an open file with its parent, so it opens its own.
        if self._records is None or self._process != os.getpid():
            if key := self._first_key:
                earlier = takewhile(lambda r: r[0] != key, read_records(self.path, self.db_type))
                self._position, self._first_key = sum(1 for _ in earlier), b""
            records = read_records(self.path, self.db_type, skip=self._position)
            self._records, self._process = islice(records, 0, None, self._num_shards), os.getpid()
        try:
            return next(self._records, None)
        except BaseException:
            self._records = None  # Or the next read would take the failure for the end.
            raise

    def serialize(self, name: str) -> bytes:
        """Return a DBReaderProto, put together here because paths and keys need not be UTF-8."""
        values = {
            _NAME: name.encode(),
            _SOURCE: os.fsencode(self.source),
            _DB_TYPE: resolve_type(self.db_type, self.path).encode(),
            _KEY: self._first_key,
            _PLACE_FIELD: _PLACE.pack(self._position, self._num_shards, self._shard_id),
        }
        fields = (wire.delimited(number, value) for number, value in values.items() if value)
        return b"".join(piece for field in fields for piece in field)

    @classmethod
    def deserialize(cls, content: bytes) -> "DBReader":
        found = {field.number: bytes(field.payload) for field in wire.fields(content)}
        source, db_type, key = (found.get(number, b"") for number in (_SOURCE, _DB_TYPE, _KEY))
        place = found.get(_PLACE_FIELD, b"")
        position, *shards = _PLACE.unpack(place) if len(place) == _PLACE.size else (0, 1, 0)
        reader = cls(os.fsdecode(source), db_type.decode(errors="replace"), *shards)
        reader._position, reader._first_key = position, key
        return reader
