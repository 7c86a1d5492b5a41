"""Rewriting a training net so that the replicated parameters take one process's step."""

from collections.abc import Collection, Mapping, Sequence

from opreg.errors import Error
from opreg.graph.blobs import GradientSlice
from opreg.graph.builder import Builder
from opreg.graph.dataflow import Access, in_order, needed
from opreg.graph.ir import Node, Value
from opreg.graph.net import Net
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.train.distributed.losses import BatchJoiner, is_update
from opreg.train.distributed.sharding import is_sparse_update, ports_of


def _is_backward(node: Node) -> bool:
    return node.origin.is_gradient_op or is_update(node)


def _with_seeds(
    g: Builder, nodes: Sequence[Node], given: dict[str, str]
) -> tuple[list[Node], dict[Node, Value]]:
    """Return the nodes, and the loss of each that writes the first gradient of a backward pass.

    Autodiff opens a pass with a fill of ones for each loss. `given` has the losses whose gradients
    are blobs of the caller's, by those blobs, and they get a copy that may be changed.
    """
    result, seeds, is_opening = list[Node](), dict[Node, Value](), True
    current: dict[str, Value] = {}
    copies: dict[Value, Value] = {}
    for node in nodes:
        current |= {x.name: x for x in node.access.reads}
        is_fill = node.schema.gradient.kind == "zero" and node.arg("value") == 1
        if node.origin.is_gradient_op and is_opening and is_fill:
            seeds[node] = node.inputs[0]
        is_opening = node in seeds or not node.origin.is_gradient_op
        for x in node.access.reads if _is_backward(node) else ():
            if loss := current.get(given.pop(x.name, "")):
                copies[x] = g.value("seed")
                result.append(Node("Copy", [x], [copies[x]], {}, OperatorDef(is_gradient_op=True)))
                seeds[result[-1]] = loss
        node.inputs = [copies.get(x, x) for x in node.inputs]
        current |= {y.name: y for y in node.access.writes}
        result.append(node)
    return result, seeds


def _trained_blobs(nodes: Sequence[Node], inputs: Collection[Value]) -> set[str]:
    """Return the inputs that the net overwrites with something that comes from a gradient."""
    reached: set[Value] = set()
    for node in nodes:
        if _is_backward(node) or not reached.isdisjoint(node.access.reads):
            reached.update(node.access.writes)
    return {x.name for x in inputs} & {y.name for y in reached}


def _read_by_dense_updates(nodes: Sequence[Node], trained: Collection[str]) -> set[Value]:
    wanted: set[Value] = set()
    for node in reversed(nodes):
        is_dense = not node.origin.is_gradient_op and not is_sparse_update(node)
        if is_dense and any(y in wanted or y.name in trained for y in node.access.writes):
            wanted.update(node.access.reads)
    return wanted


def _refuse_scatter(node: Node, shared: Collection[str]) -> None:
    if not is_sparse_update(node) and "indices" in ports_of(node):
        for name in [y.name for y in node.access.writes if y.name in shared]:
            raise Error(
                f"cannot distribute {node.type}, since each rank would change other rows of "
                f"'{name}': update it with a sparse optimizer"
            )


def replicate(
    g: Builder,
    nodes: Sequence[Node],
    net: Net,
    batch_axes: Mapping[str, int | None],
    local_ids: Collection[str],
    bucket_bytes: int,
) -> None:
    """Add the nodes of `net` to `g`, with the losses joined and the dense gradients summed."""
    passes = net.get_attributes("backward_passes")
    given = {
        str(seed.values if isinstance(seed, GradientSlice) else seed): loss
        for seeds, _ in passes
        for loss, seed in seeds.items()
        if seed is not None
    }
    nodes, seeds = _with_seeds(g, nodes, given)
    if not seeds:
        raise Error(
            f"net '{net}' must have its gradients and updates, from a call of its own "
            "AddGradientOperators"
        )
    steps: list[Access[Value]] = [node.access for node in nodes]
    access = in_order(steps)
    trained = {x for x in _trained_blobs(nodes, access.reads) if batch_axes.get(x) is None}
    shared = trained | {name for name, axis in batch_axes.items() if axis is None}
    partial = {str(grad) for _, grads in passes for x, grad in grads.items() if str(x) in shared}
    wanted = _read_by_dense_updates(nodes, trained)
    roots = {i for i, node in enumerate(nodes) if _is_backward(node)}
    results = [*seeds.values(), *(y for y in access.writes if y.name in trained)]
    matters = set(needed(steps, results, roots))

    joiner = BatchJoiner(g, access, batch_axes, trained, partial, local_ids)
    unsummed: list[Value] = []
    for position, node in enumerate(nodes):
        _refuse_scatter(node, shared)
        if node.origin.is_gradient_op:
            unsummed += [y for y in node.access.writes if y in wanted]
        elif unsummed:
            joiner.add_up(unsummed, bucket_bytes)
            unsummed = []
        joiner.add(node, position in matters)
        if node in seeds:
            joiner.seed(seeds[node], node.outputs[0])
    joiner.drop_unread_shifts()
