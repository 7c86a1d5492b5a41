"""A model as two NetDefs, the first of which holds the weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opreg.graph.blobs import Blob, blob_name
from opreg.graph.dataflow import blobs_needed, net_outputs
from opreg.graph.net import Net
from opreg.graph.tensors import as_tensor_array
from opreg.io.messages import load_net
from opreg.io.models import weight_fill
from opreg.proto.caffe2_pb2 import NetDef

__all__ = ["Export", "add_tensor"]


def add_tensor(net: NetDef, name: Blob, blob: Any) -> None:
    """Append an operator that fills `name` with the array `blob`."""
    net.op.append(weight_fill(blob_name(name), as_tensor_array(blob)))


def Export(workspace: Any, net: Net | NetDef, params: Iterable[Blob]) -> tuple[NetDef, NetDef]:
    """Return an init net and a predict net. `workspace` is that module, or an `opreg.Workspace`.

    Batch-norm statistics count among `params`, listed or not. Whatever else the net reads is an
    input, and gets the placeholder that Caffe2's Predictor needs.
    """
    fetch = getattr(workspace, "FetchBlob", None) or workspace.__getitem__
    init_net, predict_net = NetDef(), NetDef()
    predict_net.CopyFrom(load_net(net))
    needed = blobs_needed(predict_net.op)
    norms = (op for op in predict_net.op if op.type in ("SpatialBN", "BatchRenorm"))
    statistics = {name for op in norms for name in op.input[3:5]}
    weights = dict.fromkeys([*map(blob_name, params), *filter(statistics.__contains__, needed)])
    inputs = [name for name in needed if name not in weights]
    for name in weights:
        add_tensor(init_net, name, fetch(name))
    for name in inputs:
        add_tensor(init_net, name, np.zeros((1, 1), np.float32))
    predict_net.external_input[:] = inputs + [name for name in needed if name in weights]
    predict_net.external_output[:] = [y for y in net_outputs(predict_net) if y not in weights]
    return init_net, predict_net
