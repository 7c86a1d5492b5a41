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
from typing import Any

from opreg.cli import _models, _onnx
from opreg.errors import Error
from opreg.graph.shapes import TensorType
from opreg.io.checkpoint.format import write_checkpoint
from opreg.io.exported import Keys
from opreg.io.messages import load_net_or_plan, save_net, saving_net
from opreg.io.models import Model, blobs_needed, holds_weights, weights_to_net
from opreg.io.summary import summarize
from opreg.io.weights import WRITABLE_FORMATS, format_for, load_blobs, only_arrays, save_weights
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.workspace import RandomState, Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="one file, or the two of a model")
    parser.add_argument(
        "-o",
        dest="targets",
        action="extend",
        nargs="+",
        default=[],
        metavar="OUT",
        help="one file; or two, for a model's init net or weights and then its predict net",
    )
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
    if not args.targets and not _onnx.is_onnx(args.files):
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
    model = _models.open_model(args)
    arrays, types = _models.input_arrays(model, args), _models.input_types(model, args)
    if not arrays and not types:
        types = _placeholders(model)
    _onnx.export(model, arrays, types, target, args.allow_external)


def _placeholders(model: Model) -> dict[str, TensorType]:
    inputs = summarize(model, {}).inputs
    if missing := [blob.name for blob in inputs if blob.type is None]:
        raise Error(f"export needs {' '.join(f'--input {name}=FILE.npy' for name in missing)}")
    return {blob.name: blob.type for blob in inputs if blob.type}


def _convert(args: argparse.Namespace, target: str, *others: str) -> None:
    if len(others) > 1 or (others and format_for(others[0])):
        raise Error("-o takes one file, or an init net or weights and then a predict net")
    if others and os.path.realpath(others[0]) == os.path.realpath(target):
        raise Error(f"the two targets are the same file, {target!r}")
    form = args.to or format_for(target)
    text = None if form is None else form == "text"
    if others or len(args.files) > 1 or _onnx.is_onnx(args.files):
        if not others and form not in WRITABLE_FORMATS:
            raise Error("a model is two nets, so -o needs two files, or one of a weight format")
        model = _models.read_model(args.files)
        # Neither file is replaced unless both can be written.
        with saving_net(model.predict_net, others[0]) if others else nullcontext():
            if form in WRITABLE_FORMATS:
                _save_blobs(_blobs_of(model.init_net, args.allow_external), target, form)
            else:
                save_net(model.init_net, target, text)
    elif holds_weights(args.files[0]):
        stored = load_blobs(args.files[0])
        _save_blobs(stored.blobs, target, form, stored.random_state)
    else:
        message = load_net_or_plan(args.files[0])
        if form not in WRITABLE_FORMATS:
            save_net(message, target, text)
        elif isinstance(message, NetDef) and not blobs_needed(message.op):
            _save_blobs(_blobs_of(message, args.allow_external), target, form)
        else:
            raise Error(f"{args.files[0]!r} is not an init net, so it holds no weights")


def _save_blobs(
    blobs: dict[str, Any], target: str, form: str | None, random_state: RandomState | None = None
) -> None:
    if form in ("minidb", "lmdb"):
        write_checkpoint(target, form, blobs, random_state)
        return
    blobs.pop(Keys.META_NET_DEF, None)
    if form in WRITABLE_FORMATS:
        save_weights(only_arrays(blobs), target, form)
    else:
        save_net(
            weights_to_net(only_arrays(blobs)), target, None if form is None else form == "text"
        )


def _blobs_of(init_net: NetDef, allow_external: bool) -> dict[str, Any]:
    """Run the init net, and return what it makes."""
    Model(init_net, NetDef()).check(allow_external)
    workspace = Workspace()
    workspace.run(init_net)
    return {name: workspace.view(name) for name in workspace}
