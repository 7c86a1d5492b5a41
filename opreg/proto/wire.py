"""Decoding a message, and the little of its wire format that protobuf does not expose."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError, Message

M = TypeVar("M", bound=Message)
Buffer = bytes | memoryview
Record = tuple[bytes, bytes]  # A database's key and value.
PiecedRecord = tuple[bytes, Sequence[Buffer]]  # The value in pieces, to spare joining them.

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5


class Field(NamedTuple):
    number: int
    wire_type: int
    payload: memoryview
    end: int  # Where the next field starts.


def decode(kind: type[M], data: bytes) -> M | None:
    """Return the message, or None if the bytes are not one."""
    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def tag(number: int, wire_type: int) -> bytes:
    return varint(number << 3 | wire_type)


def delimited(number: int, *parts: Buffer) -> list[Buffer]:
    """Return the pieces of a field that holds `parts`, which are not copied."""
    return [tag(number, DELIMITED) + varint(sum(map(len, parts))), *parts]


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Return the value and where it ends, which is past the data if it is malformed."""
    value = 0
    for i, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, start + i + 1
    return 0, len(data) + 1


def int32(payload: memoryview) -> int:
    """Return the value of a varint field."""
    return (_read_varint(payload, 0)[0] + 2**31) % 2**32 - 2**31


def fields(message: Buffer) -> Iterator[Field]:
    """Yield a message's fields, up to the first that is malformed or cut short."""
    data, end = memoryview(message), 0
    while end < len(data):
        key, start = _read_varint(data, end)
        number, wire_type = key >> 3, key & 7
        if wire_type == VARINT:
            end = _read_varint(data, start)[1]
        elif wire_type == DELIMITED:
            size, start = _read_varint(data, start)
            end = start + size
        elif wire_type in (FIXED32, FIXED64):
            end = start + (4 if wire_type == FIXED32 else 8)
        else:
            return
        if number == 0 or end > len(data):
            return
        yield Field(number, wire_type, data[start:end], end)
