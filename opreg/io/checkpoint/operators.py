"""The operators that write and read checkpoints."""

import re
from collections.abc import Callable

from google.protobuf.message import DecodeError

from opreg.errors import Error
from opreg.graph.schema import Parameter, Port
from opreg.graph.tensors import OBJECT
from opreg.io.checkpoint.blobs import DEFAULT_CHUNK, MAX_CHUNK, Layout
from opreg.io.checkpoint.format import write_checkpoint
from opreg.io.checkpoint.restoring import Loading
from opreg.io.db.operators import ABSOLUTE_PATH, DB_TYPE, in_root_folder, reader_in
from opreg.io.db.records import resolve_type
from opreg.proto.caffe2_pb2 import BlobSerializationOptions, SerializationOptions, TensorProto
from opreg.runtime.procedures import Call, Run, procedure

_COUNTER_TYPES = TensorProto.INT64, TensorProto.INT32
_STRIP_PREFIX = Parameter(
    "strip_prefix", "Names lose all up to the end of its first occurrence.", "string", ""
)
_SAVING = [
    DB_TYPE,
    ABSOLUTE_PATH,
    _STRIP_PREFIX,
    Parameter("blob_name_overrides", "A name to store each input under.", "strings"),
    Parameter("chunk_size", "Elements to a record: -1 for a million, 0 for all.", "int", -1),
    Parameter(
        "options", "SerializationOptions: chunk size and float format by name.", "string", ""
    ),
]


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
        place = in_root_folder(call, path)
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
        Port("iter", "The iteration, which is saved too.", data_types=_COUNTER_TYPES),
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
        DB_TYPE,
        ABSOLUTE_PATH,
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
    traits={"fills_outputs": ""},
)
def load(call: Call) -> Run:
    """Reads blobs from checkpoints. No blob changes unless all of every file is sound. A blob whose
    memory is shared is filled in place, so a mapped table stays in its file."""
    args = call.args
    targets = dict(zip(_names(call, "source_blob_names", call.outputs), call.outputs, strict=True))
    paths = args["dbs"] or [args["db"]]
    if not call.inputs and not all(paths):
        raise Error("db or dbs must give a path")
    if sum(map(bool, [call.inputs, args["db"], args["dbs"]])) > 1:
        raise Error("only one of db, dbs and readers can be given")
    if not (targets or args["load_all"] or args["restore_random_state"]):
        raise Error("it has nothing to load: name the blobs as outputs, or set load_all")
    if args["load_all"] and args["source_blob_names"]:
        raise Error("load_all and source_blob_names cannot both be given")

    def choose(stored: str) -> str | None:
        name: str = args["add_prefix"] + _stripped(call, stored)
        return name if args["load_all"] else targets.get(name)

    def run() -> None:
        sources = [(r.path, r.db_type) for r in (reader_in(call, blob) for blob in call.inputs)]
        sources = sources or [(in_root_folder(call, path), args["db_type"]) for path in paths]
        loading = Loading(call.workspace, sources, choose)
        places = " or ".join(repr(path) for path, _ in sources)
        missing = [stored for stored, name in targets.items() if name not in loading.blobs]
        if missing and not args["allow_incomplete"]:
            raise Error(f"{places} has no blob named {', '.join(map(repr, missing))}")
        wanted = args["restore_random_state"]
        states = [
            each.random_state
            for each in loading.checkpoints
            if each.random_state and (each.is_whole if wanted is None else wanted)
        ]
        if wanted and not states:
            raise Error(f"restore_random_state is set, but {places} holds no random state")
        loading.finish()
        if states:
            call.workspace.random_state = states[-1]

    return run
