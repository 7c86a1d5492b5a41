"""Print and Summarize, which write to standard error or to a file in the workspace's folder."""

import itertools
import os
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from opreg.errors import Error
from opreg.graph import shapes
from opreg.graph.schema import Effect, Parameter, Port
from opreg.graph.tensors import DTYPE_NAMES, OBJECT, Array, is_float
from opreg.io.files import about
from opreg.runtime.procedures import Call, Run, procedure

_TRAITS = {"external_with": "to_file"}
_FLOATS = tuple(each for each, name in DTYPE_NAMES.items() if "float" in name)

# What Caffe2's files call the types, where that is not NumPy's name.
_C_TYPES = {
    "float32": "float",
    "float64": "double",
    "int32": "int",
    "int64": "long int",
    "uint8": "unsigned char",
    "object": "std::basic_string<char>",
}


def _to_file(suffix: str) -> Parameter:
    doc = f"Whether to write to the blob's name plus `{suffix}`, in the workspace's folder."
    return Parameter("to_file", doc, "int", 0)


def _encoded(line: str) -> bytes:
    return line.encode(errors="surrogateescape") + b"\n"


def _report(line: str) -> None:
    with open(2, "wb", closefd=False) as stream:
        stream.write(_encoded(line))


class _Log:
    """A file that operators add to. It is emptied only when none of them is using it."""

    def __init__(self, path: str) -> None:
        open(path, "wb").close()


_logs = WeakValueDictionary[str, _Log]()


def _file_writer(call: Call, suffix: str) -> Callable[[str], None]:
    """Return a function that adds a line to the operator's file."""
    name, log = call.inputs[0] + suffix, None

    def write(line: str) -> None:
        nonlocal log
        root = call.workspace.root_folder
        with about(given := f"{root}/{name}", "write"):
            path, folder = os.path.realpath(given), os.path.realpath(root)
            if os.path.commonpath([path, folder]) != folder:
                raise Error("it is outside the workspace's folder")
            os.makedirs(os.path.dirname(path), exist_ok=True)  # For the blob's name scope.
            log = _logs[path] = _logs.get(path) or _Log(path)
            with open(path, "ab") as stream:
                stream.write(_encoded(line))

    return write


def _words(values: Array, quote: str = "") -> list[str]:
    if values.dtype == object:
        return [quote + each.decode(errors="surrogateescape") + quote for each in values]
    if is_float(values.dtype):
        return [f"{float(each):.7g}" for each in values]
    return [str(int(each)) for each in values]


@procedure(
    "Print",
    family="utility",
    inputs=[Port("X", "Any blob.")],
    parameters=[
        Parameter("limit", "The most elements to write. 0 means 1000.", "int", 0),
        Parameter("every_n", "Write on the first run, and then once in this many.", "int", 1),
        _to_file(".log"),
    ],
    effects=Effect.STATEFUL,
    gradient="zero",
    traits=_TRAITS,
)
def print_(call: Call) -> Run:
    """Writes the name, type, shape and elements of X to standard error."""
    for key, least in ("limit", 0), ("every_n", 1):
        if call.args[key] < least:
            raise Error(f"{key} must be at least {least}, got {call.args[key]}")
    (name,), limit, runs = call.inputs, call.args["limit"] or 1000, itertools.count()
    write = _file_writer(call, ".log") if call.args["to_file"] else _report

    def describe() -> str:
        tensor = call.workspace.tensor(name)
        if tensor.data_type == OBJECT:
            return f"{name}: {tensor.type_name}"
        x = tensor.view()
        shown = x.ravel()[:limit]
        if not call.args["to_file"]:
            more = ["..."] * (x.size > limit)
            return " ".join([f"{name} {tensor.type_name}:", *_words(shown, "'"), *more])
        # Scripts parse this line, so it is laid out as Caffe2's.
        kind, dims = _C_TYPES.get(x.dtype.name, x.dtype.name), "".join(f"{n}," for n in x.shape)
        return f"Tensor {name} of type {kind}. Dims: ({dims}): {','.join(_words(shown))}"

    def run() -> None:
        if next(runs) % call.args["every_n"] == 0:
            write(describe())

    return run


@procedure(
    "Summarize",
    family="utility",
    inputs=[Port("X", "Not empty.", data_types=_FLOATS)],
    outputs=[
        Port(
            "summary",
            "The four numbers. Without it or a file, they go to standard error.",
            "optional",
            0,
        )
    ],
    parameters=[_to_file(".summary")],
    effects=Effect.STATEFUL,
    traits=_TRAITS,
)
def summarize(call: Call) -> Run:
    """The minimum, maximum, mean and sample standard deviation of X."""
    (name,), write = call.inputs, _file_writer(call, ".summary")

    def run() -> None:
        given = call.workspace.view(name)
        if given.size == 0:
            raise Error(f"X ('{name}') is empty")
        x = given.astype(np.float64)
        with np.errstate(all="ignore"):
            summary = np.array([x.min(), x.max(), x.mean(), x.std(ddof=1) if x.size > 1 else 0])
            rounded = summary.astype(given.dtype)
        if call.args["to_file"]:
            write(" ".join(_words(summary)))
        if any(call.outputs):
            call.workspace[call.outputs[0]] = rounded
        elif not call.args["to_file"]:
            _report("{}: min {}, max {}, mean {}, std {}".format(name, *_words(summary)))

    return run


def _infer_summary(inputs: Any, args: dict[str, Any]) -> list[shapes.TensorType]:
    return [shapes.TensorType(inputs[0].data_type, (4,))]


shapes.python_inference["Summarize"] = _infer_summary
