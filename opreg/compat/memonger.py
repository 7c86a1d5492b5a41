"""Caffe2's `memonger`, on the pass with which a Predictor reuses memory.

Each function returns a new NetDef. The blobs that it shares can no longer be fetched. A net's
inputs, outputs and state keep their names, and so does a blob that nothing reads.
"""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opreg.graph.blobs import Blob, Blobs, GradientSlice, UniqueNames, blob_name, blob_names
from opreg.graph.dataflow import access_of, in_order, net_inputs, net_outputs
from opreg.graph.ir import Value
from opreg.graph.net import Net
from opreg.graph.tensors import numpy_dtype
from opreg.inference.passes.buffers import reuse_buffers
from opreg.inference.passes.graph import Graph
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef
from opreg.runtime.current import current_workspace

__all__ = [
    "AssignmentAlgorithm",
    "Optimization",
    "blob_nbytes",
    "collect_blob_sizes",
    "estimate_memory_usage",
    "optimize_inference_fast",
    "optimize_inference_for_dag",
    "optimize_interference",
    "release_blobs_when_used",
    "share_grad_blobs",
]


class AssignmentAlgorithm(enum.Enum):
    GREEDY = 0
    DYNAMIC_PROGRAMMING = 1


class Optimization(NamedTuple):
    net: NetDef
    blob_assignments: dict[str, str]  # From each shared blob to the one that holds its last value.
    assignments: list[list[str]]  # The blobs that take turns in each.


class _Sharing(Graph):
    """A net in which only some blobs may be renamed, and whose operators stay in order."""

    def __init__(self, net: NetDef, shared: set[str], prefix: str) -> None:
        super().__init__(net, {}, (), ())
        self._unique, self._prefix = UniqueNames(Net(net).UsedBlobNames()), prefix
        for value in (y for node in self.nodes for y in node.outputs if y):
            value.is_variable |= value.name not in shared

    def rename(self, value: Value) -> None:
        """Nothing moves, so the values of a blob can keep its name."""

    def new_name(self, hint: str) -> str:
        return self._unique.take(f"{self._prefix}__{hint}")


def _copy(net: Net | NetDef) -> NetDef:
    copy = NetDef()
    copy.CopyFrom(net.Proto() if isinstance(net, Net) else net)
    return copy


def _temporaries(net: NetDef, kept: Iterable[Blob]) -> set[str]:
    results = {*net.external_output, *net_outputs(NetDef(op=net.op))}
    written = in_order(map(access_of, net.op)).writes.keys()
    return written - {*net_inputs(net), *results, *map(blob_name, kept)}


def _share(net: NetDef, shared: set[str], prefix: str = "") -> Optimization:
    graph, places = _Sharing(net, shared, prefix), {}
    reuse_buffers(graph)
    for op, node in zip(net.op, graph.nodes, strict=True):
        for names, values in ((op.input, node.inputs), (op.output, node.outputs)):
            for i, value in enumerate(values):
                if value and value.name != names[i]:
                    places[names[i]] = value.name
                    names[i] = value.name
    groups: dict[str, list[str]] = {}
    for name, place in places.items():
        groups.setdefault(place, []).append(name)
    return Optimization(net, places, list(groups.values()))


def _share_in_scope(net: NetDef, shared: Iterable[str], namescope: str) -> NetDef:
    prefix = namescope and namescope.removesuffix("/") + "/"
    return _share(net, {name for name in shared if name.startswith(prefix)}, prefix).net


def optimize_interference(
    net: Net | NetDef,
    static_blobs: Blobs,
    ordering_function: Any = None,
    blob_sizes: Any = None,
    algo: AssignmentAlgorithm = AssignmentAlgorithm.GREEDY,
) -> Optimization:
    """Share all blobs but `static_blobs`. The other arguments are hints, and are not needed."""
    proto = _copy(net)
    return _share(proto, _temporaries(proto, blob_names(static_blobs)))


def optimize_inference_fast(net: Net | NetDef, static_blobs: Blobs) -> NetDef:
    """Share all blobs but `static_blobs`."""
    return optimize_interference(net, static_blobs).net


def optimize_inference_for_dag(
    net: Net | NetDef, input_blobs: Blobs, namescope: str = ""
) -> NetDef:
    """Share the blobs of a name scope."""
    proto = _copy(net)
    return _share_in_scope(proto, _temporaries(proto, blob_names(input_blobs)), namescope)


def share_grad_blobs(
    net: Net | NetDef,
    losses: Blobs,
    param_grads: Iterable[Blob | GradientSlice],
    namescope: str,
    dont_share_blobs: Blobs = None,
    share_activations: bool = False,
    blob_shapes: Any = None,
) -> NetDef:
    """Share the gradients of a name scope, other than those of its parameters.

    `share_activations` adds the outputs of layers that have weights, but for the last two.
    """
    proto = _copy(net)
    kept = [name for grad in param_grads for name in blob_names(grad)]
    kept += blob_names(losses) + blob_names(dont_share_blobs)
    shared = {y for op in proto.op if op.is_gradient_op for y in op.output}
    if share_activations:
        layers = [y for op in proto.op for y in op.output if f"{y}_w" in op.input]
        shared.update([y for y in layers if y.startswith(namescope)][:-2])
    return _share_in_scope(proto, shared & _temporaries(proto, kept), namescope)


def release_blobs_when_used(
    netproto: Net | NetDef,
    dont_free_blobs: Blobs,
    selector_fun: Callable[[str], bool] | None = None,
) -> NetDef:
    """Free each blob after the last operator that touches it, if `selector_fun` agrees."""
    proto = _copy(netproto)
    pending = set(filter(selector_fun, _temporaries(proto, blob_names(dont_free_blobs))))
    nodes = _Sharing(proto, pending, "").nodes
    pending -= {y.name for node in nodes for y in node.access.writes if y.is_variable}
    backwards = []
    for op in reversed(proto.op):
        access = access_of(op)
        for name in filter(pending.__contains__, access.reads | access.writes):
            pending.remove(name)
            backwards.append(OperatorDef(type="Free", input=[name], output=[name]))
        backwards.append(op)
    released = NetDef(op=reversed(backwards))
    proto.ClearField("op")
    proto.op.extend(released.op)
    return proto


def estimate_memory_usage(
    protos: Iterable[NetDef],
    shapes: Mapping[str, Sequence[int]],
    types: Mapping[str, int],
    devicescope: Any,
) -> tuple[int, int, dict[str, int]]:
    """Return the bytes held at the end and at the peak, and those allocated by each operator type.

    It counts the operators on one device, and the blobs whose shapes are given.
    """
    held: dict[str, int] = {}
    now, peak, by_type = 0, 0, dict[str, int]()
    for op in (op for proto in protos for op in proto.op):
        for name in filter(shapes.__contains__, op.output):
            if op.type == "Free":
                now -= held.pop(name, 0)
            elif name not in held and op.device_option == devicescope:
                held[name] = math.prod(shapes[name]) * numpy_dtype(types[name]).itemsize
                by_type[op.type] = by_type.get(op.type, 0) + held[name]
                now += held[name]
                peak = max(peak, now)
    return now, peak, by_type


def blob_nbytes(blob: Blob) -> int:
    """Return the size of a tensor in the current workspace, or 0 for anything else."""
    workspace = current_workspace()
    return getattr(workspace.view(blob), "nbytes", 0) if blob in workspace else 0


def collect_blob_sizes(net: NetDef) -> dict[str, int]:
    return {name: blob_nbytes(name) for op in net.op for name in (*op.input, *op.output)}
