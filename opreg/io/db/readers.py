"""The reader that CreateDB puts in a blob."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, takewhile

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.io.db.records import read_records, resolve_type
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import BlobProto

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

    type_name = "DBReader"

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
        self._records: Iterator[wire.Record] | None = None
        self._lock = new_lock()

    def __repr__(self) -> str:
        return f"<DBReader of {self.source!r}>"

    @contextmanager
    def batch(self) -> Iterator[None]:
        """Keep other threads out, and after Ctrl-C go back to where the batch began."""
        with self._lock:
            start = self._position, self._first_key
            try:
                yield
            except KeyboardInterrupt:
                (self._position, self._first_key), self._records = start, None
                raise

    def read(self) -> wire.Record:
        """Return the next record. Call it inside `batch`."""
        record = self._next()
        if record is None:
            self._position = self._shard_id
            record = self._next()
        if record is None:
            shard = f" for shard {self._shard_id}" if self._shard_id else ""
            raise Error(f"the database {self.source!r} is empty: it has no records{shard}")
        return record

    def _next(self) -> wire.Record | None:
        # The stream is kept only once it has given a record, so neither an error nor a fork leaves
        # one behind that disagrees with the position.
        stream, self._records = self._records, None
        if key := self._first_key:
            earlier = takewhile(lambda r: r[0] != key, read_records(self.path, self.db_type))
            self._position, self._first_key = sum(1 for _ in earlier), b""
        if stream is None:
            records = read_records(self.path, self.db_type, skip=self._position)
            stream = islice(records, 0, None, self._num_shards)
        if record := next(stream, None):
            self._position, self._records = self._position + self._num_shards, stream
        return record

    def to_proto(self, name: str) -> BlobProto:
        """The DBReaderProto in it is put together here, since paths and keys need not be UTF-8."""
        values = {
            _NAME: name.encode(),
            _SOURCE: os.fsencode(self.source),
            _DB_TYPE: resolve_type(self.db_type, self.path).encode(),
            _KEY: self._first_key,
            _PLACE_FIELD: _PLACE.pack(self._position, self._num_shards, self._shard_id),
        }
        fields = (wire.delimited(number, value) for number, value in values.items() if value)
        content = b"".join(piece for field in fields for piece in field)
        return BlobProto(name=name, type=self.type_name, content=content)

    @classmethod
    def from_proto(cls, proto: BlobProto) -> "DBReader":
        found = {field.number: bytes(field.payload) for field in wire.fields(proto.content)}
        source, db_type, key = (found.get(number, b"") for number in (_SOURCE, _DB_TYPE, _KEY))
        place = found.get(_PLACE_FIELD, b"")
        position, *shards = _PLACE.unpack(place) if len(place) == _PLACE.size else (0, 1, 0)
        reader = cls(os.fsdecode(source), db_type.decode(errors="replace"), *shards)
        reader._position, reader._first_key = position, key
        return reader
