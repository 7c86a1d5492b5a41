"""A model as two NetDefs, the first of which holds the weights."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from opreg.graph.blobs import Blob, blob_name
from opreg.graph.dataflow import all_operators, blobs_needed, net_outputs
from opreg.graph.net import Net
from opreg.graph.schema import schema_of, traits_of
from opreg.graph.tensors import as_tensor_array
from opreg.io.messages import load_net
from opreg.io.models import weight_fill
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef

__all__ = ["Export", "add_tensor"]


def add_tensor(net: NetDef, name: Blob, blob: Any) -> None:
    """Append an operator that fills `name` with the array `blob`."""
    net.op.append(weight_fill(blob_name(name), as_tensor_array(blob)))


def _statistics(op: OperatorDef) -> list[str]:
    """Return the inputs, but for the first, that a normalization updates in place as it trains."""
    if traits_of(op.type).get("along") != "batch":
        return []
    updated = {rule.input for rule in schema_of(op.type).in_place}
    return [name for i, name in enumerate(op.input) if i and i in updated]


def Export(workspace: Any, net: Net | NetDef, params: Iterable[Blob]) -> tuple[NetDef, NetDef]:
    """Return an init net and a predict net. `workspace` is that module, or an `opreg.Workspace`.

    Batch-norm statistics count among `params`, listed or not. Whatever else the net reads is an
    input, and gets the placeholder that Caffe2's Predictor needs.
    """
    fetch = getattr(workspace, "FetchBlob", None) or workspace.__getitem__
    init_net, predict_net = NetDef(), NetDef()
    predict_net.CopyFrom(load_net(net))
    needed = blobs_needed(predict_net.op)
    statistics = {name for op in all_operators(predict_net.op) for name in _statistics(op)}
    weights = dict.fromkeys([*map(blob_name, params), *filter(statistics.__contains__, needed)])
    inputs = [name for name in needed if name not in weights]
    for name in weights:
        add_tensor(init_net, name, fetch(name))
    for name in inputs:
        add_tensor(init_net, name, np.zeros((1, 1), np.float32))
    predict_net.external_input[:] = inputs + [name for name in needed if name in weights]
    predict_net.external_output[:] = [y for y in net_outputs(predict_net) if y not in weights]
    return init_net, predict_net
