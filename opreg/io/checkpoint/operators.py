"""The `io` family of operators."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from opreg.errors import Error
from opreg.graph.schema import Effect, Parameter, Port
from opreg.graph.tensors import OBJECT, Array, proto_to_array
from opreg.io.checkpoint.blobs import DEFAULT_CHUNK, MAX_CHUNK, Layout, install
from opreg.io.checkpoint.format import read_checkpoint, write_checkpoint
from opreg.io.db.databases import exists, resolve_type
from opreg.io.db.readers import DBReader
from opreg.proto.caffe2_pb2 import (
    BlobSerializationOptions,
    SerializationOptions,
    TensorProto,
    TensorProtos,
)
from opreg.runtime.procedures import Call, procedure

Run = Callable[[], None]

MAX_BATCH = 2**24

_DB_TYPE = Parameter(
    "db_type", "minidb or lmdb. By default, lmdb for a folder and minidb otherwise.", "string", ""
)
_ABSOLUTE_PATH = Parameter(
    "absolute_path", "Whether the path is used as it is, outside the root folder.", "int", 0
)
_STRIP_PREFIX = Parameter(
    "strip_prefix", "Names lose all up to the end of its first occurrence.", "string", ""
)
_SAVING = [
    _DB_TYPE,
    _ABSOLUTE_PATH,
    _STRIP_PREFIX,
    Parameter("blob_name_overrides", "A name to store each input under.", "strings"),
    Parameter("chunk_size", "Elements to a record: -1 for a million, 0 for all.", "int", -1),
    Parameter(
        "options", "SerializationOptions: chunk size and float format by name.", "string", ""
    ),
]


def _in_root_folder(call: Call, path: str) -> str:
    root = call.workspace.root_folder
    return path if call.args["absolute_path"] or root == "." else f"{root}/{path}"


def _stripped(call: Call, name: str) -> str:
    prefix = call.args["strip_prefix"]
    return name.split(prefix, 1)[-1] if prefix else name


def _names(call: Call, argument: str, defaults: list[str]) -> list[str]:
    """Return the stored name of each blob: the argument's, or else the default."""
    names: list[str] = list(call.args[argument] or defaults)
    if call.args[argument] and call.args["strip_prefix"]:
        raise Error(f"{argument} and strip_prefix cannot both be given")
    if len(names) != len(defaults):
        raise Error(f"{argument} must have {len(defaults)} names, got {len(names)}")
    seen = set()
    for name in names:
        if name in seen:
            raise Error(f"two blobs have the stored name {name!r}")
        if not name or re.search("[\ud800-\udfff]", name):
            raise Error(f"a stored name must be UTF-8 and not empty, got {name!r}")
        seen.add(name)
    return names


def _reader(call: Call, blob: str) -> DBReader:
    reader = call.workspace.view(blob)
    if not isinstance(reader, DBReader):
        raise Error(f"'{blob}' must hold a database reader, which CreateDB makes")
    return reader


# Checkpoints


def _layouts(call: Call, names: list[str]) -> dict[str, Layout]:
    """The argument and the options mean opposite things by chunk sizes of 0 and -1."""
    size = call.args["chunk_size"]
    if size < -1:
        raise Error(f"chunk_size must be at least -1, got {size}")
    default = Layout({-1: DEFAULT_CHUNK, 0: MAX_CHUNK}.get(size, min(size, MAX_CHUNK)))
    try:
        data = call.args["options"].encode(errors="surrogateescape")
        rules = [
            (re.compile(str(rule.blob_name_regex) or "(?s).*"), rule)
            for rule in SerializationOptions.FromString(data).options
        ]
    except (DecodeError, re.error) as error:
        raise Error(f"options must be SerializationOptions with valid patterns: {error}") from None

    def layout(name: str) -> Layout:
        for pattern, rule in rules:
            if pattern.fullmatch(name):
                size = MAX_CHUNK if rule.chunk_size < 0 else rule.chunk_size or default.chunk_size
                narrow = rule.float_format == BlobSerializationOptions.FLOAT_BFLOAT16
                return Layout(min(size, MAX_CHUNK), narrow)
        return default

    return {name: layout(name) for name in names}


def _saver(call: Call) -> Callable[[str], None]:
    names = _names(call, "blob_name_overrides", [_stripped(call, name) for name in call.inputs])
    layouts, workspace, db_type = _layouts(call, names), call.workspace, call.args["db_type"]
    resolve_type(db_type, "")

    def save_to(path: str) -> None:
        blobs = dict(zip(names, map(workspace.view, call.inputs), strict=True))
        place = _in_root_folder(call, path)
        write_checkpoint(place, db_type, blobs, workspace.random_state, layouts.__getitem__)

    return save_to


@procedure(
    "Save",
    family="io",
    inputs=[Port("blobs", "Tensors, strings, readers, indexes or mutexes.", "many")],
    parameters=[Parameter("db", "The path.", "string", required=True), *_SAVING],
    ignored_args=["db_options"],
)
def save(call: Call) -> Run:
    """Writes blobs and the workspace's random state to a checkpoint. If it fails or is killed,
    the previous checkpoint stays whole."""
    save_to = _saver(call)
    return lambda: save_to(call.args["db"])


@procedure(
    "Checkpoint",
    family="io",
    inputs=[
        Port(
            "iter",
            "The iteration, which is saved too.",
            data_types=(TensorProto.INT64, TensorProto.INT32),
        ),
        Port("blobs", "As for Save.", "many", least=0),
    ],
    parameters=[
        Parameter("db", "The path, with %d or such as %05d for `iter`.", "string", required=True),
        Parameter("every", "How many iterations pass between checkpoints.", "int", 1),
        *_SAVING,
    ],
    ignored_args=["db_options"],
)
def checkpoint(call: Call) -> Run:
    """Saves its inputs whenever `iter` is a multiple of `every`."""
    save_to, every = _saver(call), call.args["every"]
    if every < 1:
        raise Error(f"every must be at least 1, got {every}")

    def run() -> None:
        counter = call.workspace.view(call.inputs[0])
        if counter.size != 1:
            raise Error(f"iter must have one element, got {counter.size}")
        if (step := counter.item()) % every == 0:
            save_to(_with_iteration(call.args["db"], step))

    return run


def _with_iteration(template: str, step: int) -> str:
    return re.sub(
        r"%%|%(\d{0,3})l{0,2}[diu]",
        lambda match: "%" if match[0] == "%%" else format(step, f"{match[1]}d"),
        template,
    )


@procedure(
    "Load",
    family="io",
    inputs=[Port("readers", "Databases to read in place of `db`.", "many", 0, (OBJECT,))],
    outputs=[Port("blobs", "The blobs to load.", "many", least=0)],
    parameters=[
        Parameter("db", "The path.", "string", ""),
        Parameter("dbs", "Several paths, in place of `db`.", "strings"),
        _DB_TYPE,
        _ABSOLUTE_PATH,
        Parameter("load_all", "Whether to load every blob, not only the outputs.", "int", 0),
        Parameter("allow_incomplete", "Whether outputs may be missing from it.", "int", 0),
        Parameter("source_blob_names", "The stored name of each output.", "strings"),
        _STRIP_PREFIX,
        Parameter("add_prefix", "Put before stored names, after `strip_prefix`.", "string", ""),
        Parameter(
            "restore_random_state",
            "Whether to restore the random state. By default, only if every blob is loaded.",
            "int",
        ),
    ],
    ignored_args=["db_options", "keep_device"],
)
def load(call: Call) -> Run:
    """Reads blobs from checkpoints. No blob changes unless all of every file is sound."""
    args = call.args
    targets = dict(zip(_names(call, "source_blob_names", call.outputs), call.outputs, strict=True))
    paths = args["dbs"] or [args["db"]]
    if not call.inputs and not all(paths):
        raise Error("db or dbs must give a path")
    if args["load_all"] and args["source_blob_names"]:
        raise Error("load_all and source_blob_names cannot both be given")

    def choose(stored: str) -> str | None:
        name: str = args["add_prefix"] + _stripped(call, stored)
        return name if args["load_all"] else targets.get(name)

    def run() -> None:
        sources = [(r.path, r.db_type) for r in (_reader(call, blob) for blob in call.inputs)]
        sources = sources or [(_in_root_folder(call, path), args["db_type"]) for path in paths]
        checkpoints = [read_checkpoint(*source, choose) for source in sources]
        blobs: dict[str, Any] = {}
        for each in checkpoints:
            if repeated := blobs.keys() & each.blobs.keys():
                raise Error(f"blob '{min(repeated)}' is in more than one of the databases")
            blobs |= each.blobs
        missing = [stored for stored, name in targets.items() if name not in blobs]
        if missing and not args["allow_incomplete"]:
            places = " or ".join(repr(path) for path, _ in sources)
            raise Error(f"{places} has no blob named {', '.join(map(repr, missing))}")
        install(call.workspace, blobs)
        for each in checkpoints:
            wanted = args["restore_random_state"]
            whole = len(each.blobs) == len(each.stored_names)
            if each.random_state and (whole if wanted is None else wanted):
                call.workspace.random_state = each.random_state

    return run


@procedure(
    "DBExists",
    family="io",
    outputs=[Port("exists", "A bool scalar.")],
    parameters=[
        Parameter("db_name", "The path.", "string", required=True),
        _DB_TYPE,
        _ABSOLUTE_PATH,
    ],
)
def db_exists(call: Call) -> Run:
    """Whether there is a database at a path."""

    def run() -> None:
        path = _in_root_folder(call, call.args["db_name"])
        call.workspace[call.outputs[0]] = np.array(exists(path, call.args["db_type"]))

    return run


# Data sets


@procedure(
    "CreateDB",
    family="io",
    outputs=[Port("reader", "For TensorProtosDBInput or Load.")],
    parameters=[
        Parameter("db", "The path.", "string", required=True),
        _DB_TYPE,
        Parameter("num_shards", "How many readers share the records.", "int", 1),
        Parameter("shard_id", "Which of them this is.", "int", 0),
    ],
    effects=Effect.EXTERNAL | Effect.STATEFUL,
    gradient="zero",
)
def create_db(call: Call) -> Run:
    """Opens a database for reading, from its first record."""

    def run() -> None:
        reader = DBReader(*(call.args[key] for key in ("db", "db_type", "num_shards", "shard_id")))
        reader.check()
        call.workspace.set_object(call.outputs[0], reader)

    return run


def _read_example(reader: DBReader, count: int, like: list[Array] | None = None) -> list[Array]:
    key, value = reader.read()
    try:
        protos = TensorProtos.FromString(value).protos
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
    except (DecodeError, Error) as error:
        cause = error if isinstance(error, Error) else "it is damaged, or not a TensorProtos"
        raise Error(f"record {key[:80]!r} of {reader.source!r}: {cause}") from None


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
        batch = read_batch(_reader(call, call.inputs[0]))
        install(call.workspace, dict(zip(call.outputs, batch, strict=True)))

    return run
