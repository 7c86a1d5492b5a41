"""References to blobs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from opreg.errors import Error
from opreg.graph.scope import CurrentNameScope

if TYPE_CHECKING:
    from opreg.graph.net import Net


class BlobReference:
    """A blob's full name, which name scopes leave alone. It equals and hashes as that string.

    One that came from a net can add operators to it: `x.Relu([], "y")` is `net.Relu([x], "y")`.
    """

    def __init__(self, name: Blob, net: Net | None = None) -> None:
        self._name = name.decode() if isinstance(name, bytes) else str(name)
        self._net = net
        self.meta: Any = None

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f'BlobReference("{self._name}")'

    def __hash__(self) -> int:
        return hash(self._name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (str, bytes, BlobReference)) and self._name == blob_name(other)

    def __lt__(self, other: Blob) -> bool:
        return self._name < blob_name(other)

    def __add__(self, suffix: str) -> BlobReference:
        return BlobReference(self._name + suffix, self._net)

    def __radd__(self, prefix: str) -> BlobReference:
        return BlobReference(prefix + self._name, self._net)

    def Net(self) -> Net | None:
        return self._net

    def GetNameScope(self) -> str:
        return self._name[: self._name.rfind("/") + 1]

    def GetUnscopedName(self) -> str:
        return self._name[self._name.rfind("/") + 1 :]

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if not op_type[:1].isupper():
            raise AttributeError(f"a BlobReference has no attribute '{op_type}'")
        if self._net is None:
            raise AttributeError(f"blob '{self}' belongs to no net, so it cannot add {op_type}")
        add = getattr(self._net, op_type)
        return lambda inputs=None, *rest, **args: add([self, *as_list(inputs)], *rest, **args)


Blob = str | bytes | BlobReference
Blobs = Blob | Iterable[Blob] | None


class GradientSlice(NamedTuple):
    """A sparse gradient: `values[i]` belongs to row `indices[i]`."""

    indices: BlobReference
    values: BlobReference


def blob_name(blob: Blob) -> str:
    """Return a blob's name as it stands, outside any name scope."""
    if isinstance(blob, (str, BlobReference)):
        return str(blob)
    if isinstance(blob, bytes):
        return blob.decode()
    raise Error(f"a blob is named by a string or a BlobReference, got {type(blob).__name__}")


def as_list(blobs: Blobs) -> list[Blob]:
    if isinstance(blobs, (str, bytes)) or not isinstance(blobs, Iterable):
        return [] if blobs is None else [blobs]
    return list(blobs)


def blob_names(blobs: Blobs) -> list[str]:
    return list(map(blob_name, as_list(blobs)))


def ScopedName(name: Blob) -> str:
    """Return `name` with the current name scope before it."""
    return CurrentNameScope() + blob_name(name)


def ScopedBlobReference(name: Blob, net: Net | None = None) -> BlobReference:
    """Return a reference to `name` in the current name scope."""
    return BlobReference(ScopedName(name), net)


def scoped_names(blobs: Blobs) -> list[str]:
    """Put strings in the current name scope. An empty one stands for a blob that is left out."""
    return [
        str(blob) if isinstance(blob, BlobReference) else blob_name(blob) and ScopedName(blob)
        for blob in as_list(blobs)
    ]


class UniqueNames:
    """Hands out names that are not in `taken`, and adds them to it."""

    def __init__(self, taken: set[str]) -> None:
        self.taken = taken
        self._next: dict[str, int] = {}

    def take(self, base: str, first_suffix: int = 2) -> str:
        name = base
        while name in self.taken:
            suffix = self._next.get(base, first_suffix)
            name, self._next[base] = f"{base}_{suffix}", suffix + 1
        self.taken.add(name)
        return name
