"""The operators that open databases and read data sets."""

import os

import numpy as np

from opreg.errors import Error
from opreg.graph.schema import Effect, Parameter, Port
from opreg.graph.tensors import OBJECT, Array, proto_to_array
from opreg.io.db.readers import DBReader
from opreg.io.db.records import data_file, read_records
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import TensorProtos
from opreg.runtime.procedures import Call, Run, procedure

MAX_BATCH = 2**24

DB_TYPE = Parameter(
    "db_type", "minidb, lmdb or leveldb. By default, what is there, or else minidb.", "string", ""
)
ABSOLUTE_PATH = Parameter(
    "absolute_path", "Whether the path is used as it is, outside the root folder.", "int", 0
)


def in_root_folder(call: Call, path: str) -> str:
    root = call.workspace.root_folder
    return path if call.args["absolute_path"] or root == "." else f"{root}/{path}"


def reader_in(call: Call, blob: str) -> DBReader:
    reader = call.workspace.view(blob)
    if not isinstance(reader, DBReader):
        raise Error(f"'{blob}' must hold a database reader, which CreateDB makes")
    return reader


@procedure(
    "DBExists",
    family="io",
    outputs=[Port("exists", "A bool scalar.")],
    parameters=[Parameter("db_name", "The path.", "string", required=True), DB_TYPE, ABSOLUTE_PATH],
)
def db_exists(call: Call) -> Run:
    """Whether there is a database at a path."""

    def run() -> None:
        path = in_root_folder(call, call.args["db_name"])
        call.workspace[call.outputs[0]] = os.path.isfile(data_file(path, call.args["db_type"]))

    return run


@procedure(
    "CreateDB",
    family="io",
    outputs=[Port("reader", "For TensorProtosDBInput or Load.")],
    parameters=[
        Parameter("db", "The path.", "string", required=True),
        DB_TYPE,
        Parameter("num_shards", "How many readers share the records.", "int", 1),
        Parameter("shard_id", "Which of them this is.", "int", 0),
        Parameter(
            "keep_open",
            "Whether later runs leave the reader where it is. By default, if the net reads it.",
            "int",
        ),
    ],
    effects=Effect.EXTERNAL | Effect.STATEFUL,
    gradient="zero",
)
def create_db(call: Call) -> Run:
    """Opens a database for reading, from its first record."""
    workspace, (blob,), has_run = call.workspace, call.outputs, False

    def is_open() -> bool:
        present = workspace.view(blob) if blob in workspace else None
        return isinstance(present, DBReader) and present.source == call.args["db"]

    def run() -> None:
        nonlocal has_run
        if has_run and call.args["keep_open"] and is_open():
            return
        reader = DBReader(*(call.args[key] for key in ("db", "db_type", "num_shards", "shard_id")))
        next(read_records(reader.source, reader.db_type), None)
        workspace.set_object(blob, reader)
        has_run = True

    return run


def _read_example(reader: DBReader, count: int, like: list[Array] | None = None) -> list[Array]:
    key, value = reader.read()
    try:
        if (example := wire.decode(TensorProtos, value)) is None:
            raise Error("it is damaged, or not a TensorProtos")
        protos = example.protos
        if len(protos) != count:
            raise Error(f"it holds {len(protos)} tensors, and the operator has {count} outputs")
        arrays = [proto_to_array(proto) for proto in protos]
        for position, (array, first) in enumerate(zip(arrays, like or (), strict=False)):
            if array.shape != first.shape or array.dtype != first.dtype:
                raise Error(
                    f"tensor {position} is {array.dtype}{list(array.shape)}, but the batch "
                    f"began with {first.dtype}{list(first.shape)}"
                )
        return arrays
    except Error as error:
        raise Error(f"record {key[:80]!r} of {reader.source!r}: {error}") from None


@procedure(
    "TensorProtosDBInput",
    family="io",
    inputs=[Port("reader", "From CreateDB.", data_types=(OBJECT,))],
    outputs=[Port("tensors", "One for each tensor of a record.", "many")],
    parameters=[
        Parameter("batch_size", "Records to stack; 0 for one, with no batch dimension.", "int", 0)
    ],
    ignored_args=["no_prefetch"],
    effects=Effect.EXTERNAL | Effect.STATEFUL,
    gradient="zero",
)
def tensor_protos_db_input(call: Call) -> Run:
    """Reads the next batch from a database of TensorProtos, starting again after the end."""
    batch_size, count = call.args["batch_size"], len(call.outputs)
    if not 0 <= batch_size <= MAX_BATCH:
        raise Error(f"batch_size must be from 0 to {MAX_BATCH}, got {batch_size}")

    def read_batch(reader: DBReader) -> list[Array]:
        first = _read_example(reader, count)
        if batch_size == 0:
            return first
        try:
            batch = [np.empty((batch_size, *array.shape), array.dtype) for array in first]
        except (MemoryError, ValueError):
            raise Error(f"a batch of {batch_size} such records is too large to allocate") from None
        for row in range(batch_size):
            example = _read_example(reader, count, first) if row else first
            for stacked, array in zip(batch, example, strict=True):
                stacked[row, ...] = array
        return batch

    def run() -> None:
        reader = reader_in(call, call.inputs[0])
        with reader.batch():
            call.workspace.update(zip(call.outputs, read_batch(reader), strict=True))

    return run
