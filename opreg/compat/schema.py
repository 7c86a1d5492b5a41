"""As much of Caffe2's `schema` as describes the columns of a table: Scalar and Struct."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.errors import Error
from opreg.graph.tensors import DType
from opreg.runtime.current import current_workspace

__all__ = ["FetchRecord", "Scalar", "Struct", "from_blob_list"]


def __getattr__(name: str) -> Any:
    raise AttributeError(
        f"schema.{name} is not supported yet; use Scalar and Struct, or give each field a blob"
    )


class Scalar:
    """One column. In a record it holds a blob, or a fetched array."""

    def __init__(self, dtype: npt.DTypeLike | None = None, blob: Any = None) -> None:
        self.dtype, self._blob = np.dtype(np.void if dtype is None else dtype), blob

    def get(self) -> Any:
        if self._blob is None:
            raise Error("this Scalar describes a column, and holds no blob")
        return self._blob

    __call__ = get

    def all_scalars(self) -> list["Scalar"]:
        return [self]

    def field_names(self) -> list[str]:
        return [""]

    def field_types(self) -> list[DType]:
        return [self.dtype]

    def field_blobs(self) -> list[Any]:
        return [self.get()]


class Struct:
    """Named fields, each a Scalar, a Struct or a dtype: `Struct(("label", np.float32), ...)`."""

    def __init__(self, *fields: tuple[str, Any]) -> None:
        self.fields: dict[str, Scalar | Struct] = {
            name: each if isinstance(each, (Scalar, Struct)) else Scalar(each)
            for name, each in fields
        }
        if len(self.fields) < len(fields):
            raise Error(f"two fields have the same name: {[name for name, _ in fields]}")

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, key: str | int) -> "Scalar | Struct":
        return self.fields[key if isinstance(key, str) else list(self.fields)[key]]

    def __getattr__(self, name: str) -> "Scalar | Struct":
        if name not in vars(self).get("fields", ()):
            raise AttributeError(f"the Struct has no field '{name}'")
        return self.fields[name]

    def get_children(self) -> list[tuple[str, "Scalar | Struct"]]:
        return list(self.fields.items())

    def all_scalars(self) -> list[Scalar]:
        return [scalar for each in self.fields.values() for scalar in each.all_scalars()]

    def field_names(self) -> list[str]:
        return [
            f"{name}:{inner}" if inner else name
            for name, each in self.fields.items()
            for inner in each.field_names()
        ]

    def field_types(self) -> list[DType]:
        return [scalar.dtype for scalar in self.all_scalars()]

    def field_blobs(self) -> list[Any]:
        return [scalar.get() for scalar in self.all_scalars()]


def _filled(field: Scalar | Struct, values: Iterator[Any]) -> Scalar | Struct:
    if isinstance(field, Scalar):
        return Scalar(field.dtype, next(values))
    return Struct(*((name, _filled(each, values)) for name, each in field.get_children()))


def from_blob_list(schema: Scalar | Struct, values: Iterable[Any]) -> Scalar | Struct:
    """Return a record: a copy of the schema with one of the values in each Scalar."""
    given = list(values)
    if len(given) != len(schema.all_scalars()):
        raise Error(f"the schema has {len(schema.all_scalars())} columns, got {len(given)} values")
    return _filled(schema, iter(given))


def _fetched(scalar: Scalar) -> Any:
    value = current_workspace()[scalar.get()]
    if scalar.dtype.kind != "U":
        return value
    texts = [each.decode(errors="surrogateescape") for each in value.flat]
    return np.array(texts, str).reshape(value.shape)


def FetchRecord(blob_record: Scalar | Struct) -> Scalar | Struct:
    """Return the record with each blob's value in its place. A column of `str` is decoded."""
    return from_blob_list(blob_record, map(_fetched, blob_record.all_scalars()))
