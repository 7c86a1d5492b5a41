"""Checkpoints: Caffe2's databases of BlobProtos, with two more fields that Caffe2 skips.

Each record opens with a stamp and closes with a checksum. A record with either must have both,
so damage to one cannot make it pass for a record of Caffe2's, which has neither. docs/files.md
specifies the format.
"""

import os
import struct
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from opreg.errors import Error
from opreg.io.checkpoint.blobs import (
    Allocate,
    Assembly,
    Layout,
    blob_records,
    chunk_starts,
    name_in,
    tensor_memory,
)
from opreg.io.db.records import data_file, read_records, write_records
from opreg.io.files import FilePath, about
from opreg.io.formats import Format, identify_file
from opreg.proto import wire
from opreg.runtime.workspace import RandomState

VERSION = 1

_STAMP_FIELD, _RANDOM_FIELD, _CHECKSUM_FIELD = 1000, 1001, 1002
_STAMP = struct.Struct("<IQ")  # The version, and the number of records.
_SEED = struct.Struct("<Q")
_DRAWS = struct.Struct("<QI")  # A count, and the length of the name that follows.
_STAMP_OPENING = wire.tag(_STAMP_FIELD, wire.DELIMITED)
_CHECKSUM_OPENING = wire.tag(_CHECKSUM_FIELD, wire.FIXED32)


class Checkpoint(NamedTuple):
    blobs: dict[str, Any]
    is_whole: bool = True  # Whether every blob was asked for.
    random_state: RandomState | None = None


def write_checkpoint(
    path: FilePath,
    db_type: str,
    blobs: Mapping[str, Any],
    random_state: RandomState | None = None,
    layout_of: Callable[[str], Layout] = lambda name: Layout(),
) -> None:
    """Replace the database at `path`, or leave it as it was."""
    layouts = {name: layout_of(name) for name in blobs}
    count = sum(len(chunk_starts(value, layouts[name])) for name, value in blobs.items())
    stamp = wire.delimited(_STAMP_FIELD, _STAMP.pack(VERSION, count))

    def records() -> Iterator[wire.PiecedRecord]:
        if not blobs or "" in blobs:
            raise Error("a checkpoint needs at least one blob, and each needs a name")
        once = wire.delimited(_RANDOM_FIELD, _pack_random(random_state)) if random_state else []
        for name, value in blobs.items():
            for key, pieces in blob_records(name, value, layouts[name]):
                covered, once = [*stamp, *once, *pieces], []
                yield key, [*covered, _checksum(key, *covered)]

    write_records(path, db_type, records())


def read_checkpoint(
    path: FilePath,
    db_type: str = "",
    choose: Callable[[str], str | None] = lambda name: name,
    allocate: Allocate = tensor_memory,
) -> Checkpoint:
    """Check a whole database, and return the blobs to which `choose` gives a name."""
    with about(path):
        if identify_file(path) is Format.SAFETENSORS:  # Which starts like a sound record.
            raise Error("it is a safetensors file, not a checkpoint")
        assembly: Assembly | None = None
        chosen: dict[str, str | None] = {}
        stamps: set[tuple[int, int]] = set()
        count, random_state = 0, None
        for key, value in read_records(path, db_type):
            stamp, random = _verify(key, value)
            stamps.add(stamp)
            count, random_state = count + 1, random or random_state
            name = name_in(key)
            if name not in chosen:
                chosen[name] = choose(name)
            assembly = assembly or Assembly(
                os.path.getsize(data_file(path, db_type)),
                lambda stored, shape, dtype: allocate(chosen[stored] or "", shape, dtype),
            )
            if chosen[name] is not None:
                assembly.add(name, value)
        if assembly is None:
            raise Error("it is empty: it has no records")
        (version, expected), *others = stamps
        if others:
            raise Error("it is damaged: its records come from different saves")
        if version and count != expected:
            raise Error(f"it is truncated or damaged: it has {count} of its {expected} records")
        blobs: dict[str, Any] = {}
        for name, blob in assembly.finish().items():
            if blobs.setdefault(chosen[name] or "", blob) is not blob:
                raise Error(f"two of its blobs would both be named '{chosen[name]}'")
        if "" in blobs:
            raise Error("one of its blobs would have an empty name")
        return Checkpoint(blobs, len(blobs) == len(chosen), random_state)


def _checksum(*pieces: wire.Buffer) -> bytes:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return _CHECKSUM_OPENING + crc.to_bytes(4, "little")


def _verify(key: bytes, value: bytes) -> tuple[tuple[int, int], RandomState | None]:
    """Return a record's version and count, which are zero for Caffe2's, and its random state."""
    size = len(_CHECKSUM_OPENING) + 4
    covered, ending = memoryview(value)[:-size], value[-size:]
    if not value.startswith(_STAMP_OPENING):
        # A string of Caffe2's could end like a checksum, but not where a field starts.
        if not ending.startswith(_CHECKSUM_OPENING) or _ends_in_a_blob_field(value):
            return (0, 0), None
    elif ending == _checksum(key, covered):
        fields = wire.fields(covered)
        stamp, second = next(fields, None), next(fields, None)
        version = int.from_bytes(stamp.payload[:4], "little") if stamp else 0
        if version > VERSION:
            raise Error(f"it has format version {version}, and this opreg reads up to {VERSION}")
        if version and stamp and len(stamp.payload) == _STAMP.size:
            has_random = second and second.number == _RANDOM_FIELD
            random = _unpack_random(second.payload) if second and has_random else None
            return _STAMP.unpack(stamp.payload), random
    raise Error(f"it is damaged: record {key[:80].decode(errors='replace')!r} fails its checksum")


def _ends_in_a_blob_field(value: bytes) -> bool:
    return any(f.end == len(value) and f.number != _CHECKSUM_FIELD for f in wire.fields(value))


def _pack_random(state: RandomState) -> bytes:
    names = {name.encode(): count for name, count in state.draws.items()}
    draws = (_DRAWS.pack(count, len(name)) + name for name, count in names.items())
    return b"".join([_SEED.pack(state.seed), *draws])


def _unpack_random(data: memoryview) -> RandomState:
    try:
        (seed,), start, draws = _SEED.unpack_from(data), _SEED.size, {}
        while start < len(data):
            count, length = _DRAWS.unpack_from(data, start)
            start += _DRAWS.size + length
            draws[str(data[start - length : start], "utf-8")] = count
    except (struct.error, UnicodeDecodeError):
        raise Error("its random state is damaged") from None
    return RandomState(seed, draws)
