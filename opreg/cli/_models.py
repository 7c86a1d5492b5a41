"""The options of the commands that take a model."""

import argparse
import re
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from opreg.errors import Error, warn
from opreg.graph.shapes import TensorType
from opreg.graph.signature import declared_inputs
from opreg.graph.tensors import DTYPE_NAMES, Array, data_type_of
from opreg.inference.predictor import Predictor
from opreg.io.models import Parts, load_parts
from opreg.io.summary import Summary, summarize
from opreg.io.weights import load_array
from opreg.runtime.settings import set_num_threads

T = TypeVar("T")


def add_list(parser: argparse.ArgumentParser, flag: str, arg: str, help: str, **how: Any) -> None:
    """Add an option that takes several values, and that may be repeated."""
    parser.add_argument(flag, action="extend", nargs="+", default=[], metavar=arg, help=help, **how)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="a predict net and its init net or weights, in either order; "
        "or an exported predictor or an ONNX model",
    )
    add_outputs(parser)


def add_outputs(parser: argparse.ArgumentParser) -> None:
    add_list(parser, "--output", "NAME", "a blob to take as an output, in place of the net's own")


def add_inputs(parser: argparse.ArgumentParser, shapes: bool = True) -> None:
    add_list(parser, "--input", "NAME=FILE.npy", "the value of an input", type=_input)
    if shapes:
        meaning = "the shape of an input, as in data=1,3,224,224 or ids=32:int64"
        add_list(parser, "--shape", "NAME=DIMS[:DTYPE]", meaning, type=_shape)


def add_running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="how many threads to use")
    parser.add_argument("--no-optimize", action="store_true", help="run the net as it is written")
    parser.add_argument(
        "--free-axes", action="store_true", help="let inputs have other sizes than ONNX declares"
    )
    parser.add_argument(
        "--allow-external",
        action="store_true",
        help="let the model use operators that read or write files",
    )


def _input(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"expected NAME=FILE.npy, got {text!r}")
    return name, path


def _shape(text: str) -> tuple[str, tuple[tuple[int, ...], str | None]]:
    match = re.fullmatch(r"(.+)=(\d{1,18}(?:[,x]\d{1,18})*)?(?::(\w+))?", text, re.ASCII)
    if not match or (match[3] or "float32") not in DTYPE_NAMES.values():
        raise argparse.ArgumentTypeError(
            f"expected such as data=1,3,8,8 or i=4:int64, got {text!r}"
        )
    dims = tuple(map(int, re.findall(r"\d+", match[2] or "")))
    return match[1], (dims, match[3])


def _by_name(model: Parts, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    named: dict[str, T] = {}
    for name, value in pairs:
        if name in named:
            raise Error(f"the input '{name}' is given twice")
        named[name] = value
    model.inputs(named)
    return named


def open_model(args: argparse.Namespace) -> Parts:
    model = load_parts(*args.files)
    net = model.predict_net
    if not net.op:
        raise Error("the predict net is empty: it has no operators")
    if args.output:
        blobs = {name for op in net.op for name in (*op.input, *op.output)}
        if unknown := [name for name in args.output if name not in blobs]:
            raise Error(f"the net has no blob '{unknown[0]}'; `opreg inspect` lists its blobs")
        net.external_output[:] = list(dict.fromkeys(args.output))
    return model


def input_arrays(model: Parts, args: argparse.Namespace) -> dict[str, Array]:
    return {name: load_array(path) for name, path in _by_name(model, args.input).items()}


def input_types(model: Parts, args: argparse.Namespace) -> dict[str, TensorType]:
    """Return the types of the inputs that have no value: from --shape, or as ONNX declares them."""
    given = _by_name(model, [*args.input, *args.shape])
    declared = declared_inputs(model.predict_net)
    types = {
        name: TensorType(data_type_of(dtype), tuple(1 if n is None else n for n in shape or ()))
        for name, (dtype, shape, has_default) in declared.items()
        if not has_default and name not in given
    }
    for name, (dims, dtype) in args.shape:
        usual = declared[name].dtype if name in declared else "float32"
        types[name] = TensorType(data_type_of(dtype or usual), dims)
    return types


def complete_types(
    model: Parts, types: dict[str, TensorType], arrays: Collection[str], option: str
) -> dict[str, TensorType]:
    """Add the placeholders' types for the inputs that have neither a type nor a value."""
    if set(model.inputs([*arrays, *types])) <= {*arrays, *types}:
        return types
    blobs = [blob for blob in summarize(model, types).inputs if blob.name not in arrays]
    if missing := [blob.name for blob in blobs if blob.shape is None]:
        raise Error(f"the model needs {' '.join(map(option.format, missing))}")
    return {
        name: TensorType(data_type_of("object" if dtype == "string" else dtype), shape)
        for name, dtype, shape in blobs
        if dtype and shape is not None
    }


def open_summary(model: Parts, args: argparse.Namespace) -> Summary:
    given: dict[str, TensorType | Array] = {**input_types(model, args), **input_arrays(model, args)}
    summary = summarize(model, given)
    if summary.problem:
        hint = "" if given else " (--shape gives the shape of an input)"
        warn(f"some shapes are unknown{hint}: {summary.problem}")
    return summary


def open_predictor(model: Parts, args: argparse.Namespace, fed: Collection[str]) -> Predictor:
    if args.threads is not None:
        if not 0 < args.threads < 2**31:
            raise Error(f"--threads must be positive, got {args.threads}")
        set_num_threads(args.threads)
    return Predictor(
        model,
        inputs=list(fed),
        optimize=not args.no_optimize,
        free_axes=args.free_axes,
        allow_external=args.allow_external,
    )
