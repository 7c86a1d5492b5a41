"""Reading the tree in an LMDB's data.mdb, with every offset checked.

liblmdb maps the file and trusts it, so a damaged page can end the process: py-lmdb 3.0 dies on 77
of 900 files damaged as in test_reader_fuzzing.py. This reads the files of LMDB 0.9 and 1.0, as
64-bit little-endian machines write them.
"""

import os
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, NamedTuple

from opreg.errors import Error
from opreg.io.files import read_at

_MAGIC = 0xBEEFC0DE
_HEADER_BYTES = {1: 16, 3: 24}  # Of a page, by the format's version.
_PAGE_SIZES = [2**n for n in range(9, 17)]
_META = struct.Struct("<II16xI44x4xHH24xQQQQ")
_TRANSACTION_BYTES = 8  # The last field of the meta.
_PAGE_TAIL = struct.Struct("<HH2x")  # How a header ends: its kind, and where node offsets stop.
_NODE = struct.Struct("<IHH")  # A size or a child's low half; flags or its high half; key size.
_NUMBER = struct.Struct("<Q")
_BRANCH, _LEAF, _OVERFLOW = 1, 2, 4
_IN_PAGE, _IN_OVERFLOW_PAGES, _SUB_DATABASE = 0, 1, 2
_MAX_DEPTH = 32


class _Meta(NamedTuple):
    magic: int
    version: int
    page_size: int
    flags: int
    depth: int
    entries: int
    root: int
    last_page: int
    transaction: int


class Node(NamedTuple):
    key: bytes
    number: int  # The size of a value, or the low half of a child's page number.
    flags: int
    page: bytes
    value_start: int


class Outdated(Exception):
    """A writer has committed, so the next may reuse this tree's pages."""


class Tree:
    """The main database, as it was last committed."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        head = os.pread(stream.fileno(), 2 * max(_PAGE_SIZES), 0)
        try:
            first = next(filter(None, (_meta_at(head, 0, n) for n in _HEADER_BYTES.values())))
        except StopIteration:
            raise Error("it is damaged, or data.mdb is not from a 64-bit LMDB 0.9 or 1.0") from None
        self._header, self._page_size = _HEADER_BYTES[first.version], first.page_size
        second = _meta_at(head, first.page_size, self._header)
        if second is None or second.page_size != first.page_size:
            raise Error("it is truncated or damaged: data.mdb lacks its second header")
        older, self._meta = sorted([first, second], key=lambda meta: meta.transaction)
        # The next commit overwrites the older header.
        end = (older is second) * self._page_size + self._header + _META.size
        self._watched = end - _TRANSACTION_BYTES, head[end - _TRANSACTION_BYTES : end]
        if self._meta.flags or self._meta.depth > _MAX_DEPTH:
            raise Error("it is damaged, or has duplicate or specially ordered keys")
        self._size = os.fstat(stream.fileno()).st_size
        if self._size < (self._meta.last_page + 1) * self._page_size:
            for node in self.nodes():  # Free pages are never written, so it may still be whole.
                self.value(node)

    def nodes(self, after: bytes = b"") -> Iterator[Node]:
        """Yield the records whose keys come after one, in order."""
        meta, previous, count = self._meta, b"", 0
        for node in self._leaves(meta.root, meta.depth, after) if meta.depth else ():
            if node.key <= previous:  # Which also ends a walk that comes to a page twice.
                raise Error(f"it is damaged: the key {node.key[:40]!r} is out of order")
            previous, count = node.key, count + 1
            if node.key > after:
                yield node
        if not after and count != meta.entries:
            raise Error(f"it is damaged: it has {count} of its {meta.entries} records")

    def value(self, node: Node) -> bytes:
        size, start = node.number, node.value_start
        # As for liblmdb, a sub-database is a record whose value describes it.
        stored = {_IN_PAGE: size, _SUB_DATABASE: size, _IN_OVERFLOW_PAGES: _NUMBER.size}
        if node.flags not in stored or start + stored[node.flags] > self._page_size:
            raise Error(f"it is damaged at the key {node.key[:40]!r}")
        if node.flags != _IN_OVERFLOW_PAGES:
            return node.page[start : start + size]
        (number,) = _NUMBER.unpack_from(node.page, start)
        self._page(number, _OVERFLOW, self._header)
        return self._read(number, self._header, size)

    def _leaves(self, number: int, depth: int, after: bytes) -> Iterator[Node]:
        nodes = self._nodes_of(number, _LEAF if depth == 1 else _BRANCH)
        if depth == 1:
            yield from nodes
            return
        for node, following in pairwise([*nodes, None]):
            if node and not (following and following.key <= after):
                yield from self._leaves(node.flags << 32 | node.number, depth - 1, after)

    def _nodes_of(self, number: int, kind: int) -> list[Node]:
        page, header = self._page(number, kind, self._page_size), self._header
        # Version 3 counts offsets from the end of the header, and starts values at even ones.
        base, padding = (header, 1) if self._meta.version == 3 else (0, 0)
        stop = base + _PAGE_TAIL.unpack_from(page, header - _PAGE_TAIL.size)[1]
        if not header < stop <= len(page) or stop % 2:
            raise _damaged(number)
        nodes = []
        for (offset,) in struct.iter_unpack("<H", page[header:stop]):
            start = base + offset + _NODE.size
            if not stop + _NODE.size <= start <= len(page):
                raise _damaged(number)
            low, flags, key_size = _NODE.unpack_from(page, base + offset)
            end = start + key_size
            nodes.append(Node(page[start:end], low, flags, page, end + (key_size & padding)))
        return nodes

    def _page(self, number: int, kind: int, size: int) -> bytes:
        page = self._read(number, 0, size)
        found = _PAGE_TAIL.unpack_from(page, self._header - _PAGE_TAIL.size)[0]
        if _NUMBER.unpack_from(page)[0] != number or not found & kind:
            raise _damaged(number)
        return page

    def _read(self, number: int, offset: int, size: int) -> bytes:
        start = number * self._page_size + offset
        if start + size > self._size:
            raise Error(f"it is truncated or damaged: data.mdb is too short for page {number}")
        data = read_at(self._stream, start, size)
        place, expected = self._watched
        if read_at(self._stream, place, len(expected)) != expected:
            raise Outdated
        return data


def _meta_at(head: bytes, start: int, header: int) -> _Meta | None:
    if start + header + _META.size > len(head):
        return None
    meta = _Meta(*_META.unpack_from(head, start + header))
    is_known = meta.magic == _MAGIC and _HEADER_BYTES.get(meta.version) == header
    return meta if is_known and meta.page_size in _PAGE_SIZES else None


def _damaged(number: int) -> Error:
    return Error(f"it is damaged at page {number}")
