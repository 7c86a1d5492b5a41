"""Convert between binary nets, text nets and the weight formats.

  opreg convert net.pb -o net.pbtxt             a net or a plan, to text or to binary
  opreg convert init_net.pb -o weights.npz      what an init net makes, as weights
  opreg convert weights.safetensors -o init.pb  weights, as an init net
  opreg convert checkpoint.db -o weights.npz    one weight format to another
  opreg convert exported.db -o init.pb predict.pb

The source is told by its content. The target is told by its suffix, or by --to: .pbtxt, .prototxt
or .txt is text; .npz, .safetensors, .minidb (or .db) and .lmdb are weights; all else is binary.
"""

import argparse

import numpy as np

from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.io.exported import Keys
from opreg.io.messages import load_net_or_plan, save_net
from opreg.io.models import Model, blobs_needed, holds_weights, load_model, weights_to_net
from opreg.io.weights import WRITABLE_FORMATS, format_for, load_weights, save_weights
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="one file, or the two of a model")
    parser.add_argument(
        "-o",
        dest="targets",
        action="extend",
        nargs="+",
        required=True,
        metavar="OUT",
        help="one file; or two, for a model's init net or weights and then its predict net",
    )
    parser.add_argument(
        "--to", choices=["binary", "text", *WRITABLE_FORMATS], help="the first target's format"
    )
    parser.add_argument(
        "--allow-external", action="store_true", help="let an init net read or write files"
    )


def run(args: argparse.Namespace) -> None:
    target, *others = args.targets
    if len(others) > 1 or (others and format_for(others[0])):
        raise Error("-o takes one file, or an init net or weights and then a predict net")
    form = args.to or format_for(target)
    text = None if form is None else form == "text"
    if others or len(args.files) > 1:
        if not others and form not in WRITABLE_FORMATS:
            raise Error("a model is two nets, so -o needs two files, or one of a weight format")
        model = load_model(*args.files)
        if form in WRITABLE_FORMATS:
            save_weights(_weights_of(model.init_net, args.allow_external), target, form)
        else:
            save_net(model.init_net, target, text)
        for path in others:
            save_net(model.predict_net, path)
    elif holds_weights(args.files[0]):
        weights = load_weights(args.files[0])
        if form not in WRITABLE_FORMATS:
            save_net(weights_to_net(weights), target, text)
            return
        if form not in ("minidb", "lmdb"):
            weights.pop(Keys.META_NET_DEF, None)
        save_weights(weights, target, form)
    else:
        message = load_net_or_plan(args.files[0])
        if form not in WRITABLE_FORMATS:
            save_net(message, target, text)
        elif isinstance(message, NetDef) and not blobs_needed(message.op):
            save_weights(_weights_of(message, args.allow_external), target, form)
        else:
            raise Error(f"{args.files[0]!r} is not an init net, so it holds no weights")


def _weights_of(init_net: NetDef, allow_external: bool) -> dict[str, Array]:
    """Run the init net, and return the arrays that it makes."""
    Model(init_net, NetDef()).check(allow_external)
    workspace = Workspace()
    workspace.run(init_net)
    blobs = {name: workspace.view(name) for name in workspace}
    return {name: value for name, value in blobs.items() if isinstance(value, np.ndarray)}
