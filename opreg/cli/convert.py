"""Convert between binary nets, text nets, ONNX and the weight formats.

  opreg convert net.pb -o net.pbtxt             a net or a plan, to text or to binary
  opreg convert init_net.pb -o weights.npz      what an init net makes, as weights
  opreg convert weights.safetensors -o init.pb  weights, as an init net
  opreg convert checkpoint.db -o weights.npz    one weight format to another
  opreg convert exported.db -o init.pb predict.pb
  opreg convert init.pb predict.pb --input data=x.npy -o model.onnx
  opreg convert model.onnx                      to model_init_net.pb and model_predict_net.pb

The source is told by its content. The target is told by its suffix, or by --to: .pbtxt, .prototxt
or .txt is text; .npz, .safetensors, .minidb (or .db) and .lmdb are weights; .onnx is ONNX; all else
is binary.
"""

import argparse
import os
from contextlib import nullcontext
from importlib.util import find_spec

from opreg.cli import _models
from opreg.errors import Error, warn
from opreg.graph.dataflow import blobs_needed
from opreg.io.checkpoint.format import write_checkpoint
from opreg.io.db.records import BACKENDS
from opreg.io.exported import Keys
from opreg.io.files import is_stream, printable, require
from opreg.io.formats import Format
from opreg.io.messages import load_net_or_plan, save_net, saving_net
from opreg.io.models import Parts, format_of, holds_weights, load_parts
from opreg.io.weights import WRITABLE_FORMATS, format_for, load_blobs, only_arrays, save_weights
from opreg.proto.caffe2_pb2 import NetDef

_ROUNDING = 1e-2  # Even in float16, rounding explains no larger share of an output's magnitude.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="one file, or the two of a model")
    meaning = "one file; or two, for a model's init net or weights and then its predict net"
    _models.add_list(parser, "-o", "OUT", meaning, dest="targets")
    parser.add_argument(
        "--to",
        choices=["binary", "text", "onnx", *WRITABLE_FORMATS],
        help="the first target's format",
    )
    _models.add_inputs(parser)
    _models.add_outputs(parser)
    parser.set_defaults(misuse=parser.error)
    parser.add_argument(
        "--allow-external", action="store_true", help="let an init net read or write files"
    )


def run(args: argparse.Namespace) -> None:
    if not args.targets and list(map(format_of, args.files)) != [Format.ONNX]:
        args.misuse("-o is required, unless the source is an ONNX model")
    stem = os.path.splitext(args.files[0])[0]
    targets = args.targets or [f"{stem}_init_net.pb", f"{stem}_predict_net.pb"]
    if args.to == "onnx" or any(path.lower().endswith(".onnx") for path in targets):
        if len(targets) > 1 or args.to not in (None, "onnx"):
            raise Error("an ONNX model is one file, so -o takes only its name")
        _export(args, targets[0])
    elif args.input or args.shape or args.output:
        raise Error("--input, --shape and --output are for converting to ONNX")
    else:
        _convert(args, *targets)
        if not args.targets:
            print(f"Wrote {' and '.join(targets)}")


def _export(args: argparse.Namespace, target: str) -> None:
    """Write the model, and say how near ONNX Runtime comes to opreg on the arrays."""
    require("onnx", "an ONNX model", extra="onnx")
    from opreg.onnx.exporter.comparison import compare
    from opreg.onnx.exporter.model import export_model, weights_of

    model = _models.open_model(args)
    arrays, types = _models.input_arrays(model, args), _models.input_types(model, args)
    if not arrays and not types:
        types = _models.complete_types(model, {}, (), "--input {}=FILE.npy")
    # Once, since fills may be random. The predict net may have operators that are not exported.
    weights = weights_of(
        Parts(model.init_net, weights=model.weights).initialize(args.allow_external)
    )
    graph = export_model(weights, model.predict_net, {**types, **arrays}, target).graph
    if is_stream(target):  # It cannot be read back, and may be where we would print.
        return
    is_split = any(tensor.external_data for tensor in graph.initializer)
    print(f"Wrote {target}" + f" and {target}.data" * is_split)
    if types or find_spec("onnxruntime") is None:
        lacking = "--input for every input" if types else "the onnxruntime package"
        print(f"Not compared with ONNX Runtime, which needs {lacking}")
        return
    try:
        differences = compare(target, model.predict_net, weights, arrays)
    except Error as error:
        warn(str(error))
        return
    for output, largest, scale in differences:
        name, size = printable(output), f"{largest:.3g}, in values up to {scale:.3g}"
        print(f"{name}: largest difference from ONNX Runtime {size}")
        if largest > _ROUNDING * scale:
            warn(f"'{name}' differs from ONNX Runtime's by over {_ROUNDING:.0%} of its magnitude")


def _convert(args: argparse.Namespace, target: str, *others: str) -> None:
    if len(others) > 1 or (others and format_for(others[0])):
        raise Error("-o takes one file, or an init net or weights and then a predict net")
    if others and os.path.realpath(others[0]) == os.path.realpath(target):
        raise Error(f"the two targets are the same file, {target!r}")
    form, source, random_state = args.to or format_for(target), args.files[0], None
    text = None if form is None else form == "text"
    if others or len(args.files) > 1 or format_of(source) is Format.ONNX:
        if not others and form not in WRITABLE_FORMATS:
            raise Error("a model is two nets, so -o needs two files, or one of a weight format")
        model = load_parts(*args.files)
    elif holds_weights(source):
        blobs, _, random_state = load_blobs(source)
        model = Parts(weights=blobs)
    else:
        message = load_net_or_plan(source)
        if form not in WRITABLE_FORMATS:
            return save_net(message, target, text)
        if not isinstance(message, NetDef) or blobs_needed(message.op):
            raise Error(f"{source!r} is not an init net, so it holds no weights")
        model = Parts(message)

    if form not in BACKENDS:
        model.weights.pop(Keys.META_NET_DEF, None)
    # Neither file is replaced unless both can be written.
    with saving_net(model.predict_net, others[0]) if others else nullcontext():
        if form not in WRITABLE_FORMATS:
            return save_net(model.to_model().init_net, target, text)
        made = Parts(model.init_net, weights=model.weights).initialize(args.allow_external)
        blobs = {name: made.view(name) for name in made}
        if form in BACKENDS:
            write_checkpoint(target, form, blobs, random_state)
        else:
            save_weights(only_arrays(blobs), target, form)
