"""Reading tables of tab-separated text, a batch of rows at a time."""

import codecs
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.graph.schema import Effect, Parameter, Port
from opreg.graph.tensors import DTYPE_NAMES, OBJECT, Array, DType, numpy_dtype
from opreg.io.db.operators import MAX_BATCH
from opreg.io.files import about
from opreg.proto.caffe2_pb2 import TensorProto
from opreg.runtime.procedures import Call, Run, procedure

MAX_LINE = 2**24  # In characters.

Line = tuple[int, str]  # With its number, from 1.


def _as_bytes(field: str) -> bytes:
    return field.encode(errors="surrogateescape")


def _as_integer(field: str) -> int:
    """Take "20.0" too. "1.000" may be a thousand, and "1.23E+11" an id that has lost digits."""
    return int(field.rstrip().removesuffix(".0"))


_PARSERS: dict[int, Callable[[str], object]] = {
    TensorProto.STRING: _as_bytes,
    TensorProto.FLOAT: float,
    TensorProto.DOUBLE: float,
    TensorProto.INT32: _as_integer,
    TensorProto.INT64: _as_integer,
}


def _column(fields: Sequence[str], data_type: int) -> Array:
    """Raise ValueError or ArithmeticError unless every field fits the type."""
    dtype: DType = numpy_dtype(data_type)
    if data_type != TensorProto.STRING and "_" in "".join(fields):  # Python would skip it.
        raise ValueError
    values = list(map(_PARSERS[data_type], fields))
    with np.errstate(over="raise"):
        wide = np.array(values, np.int64 if dtype.kind == "i" else dtype)
        if dtype.kind == "i" and (wide != wide.astype(dtype)).any():
            raise OverflowError
        return wide.astype(dtype, copy=False)


def _lines(path: str, skip: int) -> Iterator[Line]:
    """Yield the lines after the first `skip` that are not blank."""
    with open(path, "rb") as stream:
        is_wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Bytes that are not UTF-8 pass through, since string tensors hold bytes.
    with open(path, encoding="utf-16" if is_wide else "utf-8", errors="surrogateescape") as text:
        lines = iter(lambda: text.readline(MAX_LINE + 1), "")
        for number, line in islice(enumerate(lines, 1), skip, None):
            if len(line) > MAX_LINE:
                raise Error(f"line {number} has more than {MAX_LINE} characters")
            if "\0" in line:
                raise Error(f"line {number} has a zero byte; UTF-16 text needs a byte-order mark")
            row = line.lstrip("\ufeff").rstrip("\n")  # Joined files each bring a byte-order mark.
            if row.strip():
                yield number, row


class TextFileReader:
    """A place in a file. A batch that fails, or is interrupted, does not move it."""

    type_name = "TextFileReader"

    def __init__(self, path: str, field_types: Sequence[int], passes: int) -> None:
        self.path, self.field_types = os.path.abspath(path), field_types
        self._place = passes, 0  # The passes that are left, and the lines read in this one.
        self._open: dict[int, Iterator[Line]] = {}  # By process: a fork would share its offset.
        self._lock = new_lock()

    def __repr__(self) -> str:
        return f"<TextFileReader of {self.path!r}>"

    def read(self, count: int) -> list[Array]:
        """Return the columns of the next rows, of which there are fewer at the end."""
        with self._lock, about(self.path):
            (passes, number), rows = self._place, list[Line]()
            lines = self._open.pop(os.getpid(), None) or _lines(self.path, number)
            while passes and len(rows) < count:
                found = list(islice(lines, count - len(rows)))
                rows += found
                if len(rows) == count:
                    number = found[-1][0]
                else:
                    passes = passes - 1 if found or number else 0  # An empty file has no passes.
                    number, lines = 0, _lines(self.path, 0)
            columns = self._parse(rows)
            self._place, self._open = (passes, number), {os.getpid(): lines}
            return columns

    def _parse(self, lines: list[Line]) -> list[Array]:
        types = self.field_types
        rows = [line.split("\t") for _, line in lines]
        rows = [row if any(row[len(types) :]) else row[: len(types)] for row in rows]  # Stray tabs.
        try:
            columns = list(zip(*rows, strict=True)) or [()] * len(types)
            return [_column(*each) for each in zip(columns, types, strict=True)]
        except (ValueError, ArithmeticError):
            for (number, _), fields in zip(lines, rows, strict=True):
                self._check(number, fields)
            raise

    def _check(self, number: int, fields: list[str]) -> None:
        if len(fields) != len(self.field_types):
            raise Error(
                f"line {number} must have {len(self.field_types)} fields between tabs, "
                f"but has {len(fields)}"
            )
        for position, (field, data_type) in enumerate(
            zip(fields, self.field_types, strict=True), 1
        ):
            try:
                _column([field], data_type)
            except (ValueError, ArithmeticError):
                raise Error(
                    f"field {position} of line {number} must be a number of type "
                    f"{DTYPE_NAMES[data_type]}, got {field[:80]!r}"
                ) from None


@procedure(
    "CreateTextFileReader",
    family="io",
    outputs=[Port("reader", "For TextFileReaderRead.")],
    parameters=[
        Parameter("filename", "The path.", "string", required=True),
        Parameter(
            "field_types",
            "The DataType of each column: STRING, FLOAT, DOUBLE, INT32 or INT64.",
            "ints",
            required=True,
        ),
        Parameter("num_passes", "How many times to go through the file.", "int", 1),
    ],
    effects=Effect.EXTERNAL | Effect.STATEFUL,
    gradient="zero",
)
def create_text_file_reader(call: Call) -> Run:
    """Opens a file with a row on each line and tabs between its fields. Blank lines are skipped."""
    path, passes = call.args["filename"], call.args["num_passes"]
    types = [int(each) for each in call.args["field_types"]]
    if not types or not set(types) <= _PARSERS.keys():
        raise Error(f"field_types must list STRING, FLOAT, DOUBLE, INT32 or INT64, got {types}")
    if passes < 1:
        raise Error(f"num_passes must be at least 1, got {passes}")

    def run() -> None:
        with about(path):
            os.stat(path)
            if not os.path.isfile(path):
                raise Error("it is not a regular file")
        call.workspace.set_object(call.outputs[0], TextFileReader(path, types, passes))

    return run


@procedure(
    "TextFileReaderRead",
    family="io",
    inputs=[Port("reader", "From CreateTextFileReader.", data_types=(OBJECT,))],
    outputs=[
        Port("columns", "A vector for each field. They are empty after the last row.", "many")
    ],
    parameters=[Parameter("batch_size", "The most rows to read.", "int", 1)],
    effects=Effect.EXTERNAL | Effect.STATEFUL,
    gradient="zero",
)
def text_file_reader_read(call: Call) -> Run:
    """Reads the next rows of a text file."""
    (name,), count = call.inputs, call.args["batch_size"]
    if not 1 <= count <= MAX_BATCH:
        raise Error(f"batch_size must be from 1 to {MAX_BATCH}, got {count}")

    def run() -> None:
        reader = call.workspace.view(name)
        if not isinstance(reader, TextFileReader):
            raise Error(f"'{name}' must hold a reader that CreateTextFileReader made")
        if len(call.outputs) != len(reader.field_types):
            raise Error(
                f"the file has {len(reader.field_types)} fields, and the operator "
                f"{len(call.outputs)} outputs"
            )
        call.workspace.update(zip(call.outputs, reader.read(count), strict=True))

    return run
