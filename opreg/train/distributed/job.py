"""Turning a model for one process into one for many."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from opreg.errors import Error
from opreg.graph.blobs import Blob, Blobs, as_list, blob_name
from opreg.graph.builder import Builder
from opreg.graph.ir import Block, Node, Reader, namer
from opreg.graph.net import Net
from opreg.graph.schema import Effect
from opreg.graph.tensors import array_to_proto, proto_to_array
from opreg.io.files import FilePath
from opreg.proto.caffe2_pb2 import NetDef, TensorProto
from opreg.runtime.workspace import Workspace
from opreg.train.distributed import checkpoints
from opreg.train.distributed.losses import draw_apart
from opreg.train.distributed.replicas import replicate
from opreg.train.distributed.sharding import Sharder, is_sparse_update
from opreg.train.distributed.tables import Table
from opreg.train.distributed.world import world
from opreg.train.model_helper import ModelHelper


class Job:
    """This rank's view of a distributed model."""

    def __init__(self, tables: dict[str, Table], weights: list[str]) -> None:
        self._tables = tables
        self._weights = weights

    @property
    def shards(self) -> dict[str, range]:
        """For each sharded blob, the rows of the whole table that this rank holds."""
        return {name: t.share(world().rank, world().size) for name, t in self._tables.items()}

    def convert(self, net: Net) -> Net:
        """Rewrite another net, such as one for testing, to read the sharded tables."""
        with _rewriting(net) as (g, nodes):
            Sharder(g, self._tables).add(nodes)
        return net

    def save(self, workspace: Workspace, folder: FilePath) -> None:
        """Write what the init net made, in a folder that all ranks see. All ranks call it."""
        checkpoints.save(workspace, folder, self._weights, self._tables)

    def load(self, workspace: Workspace, path: FilePath) -> None:
        """Read what any number of ranks saved, or an ordinary checkpoint. All ranks call it."""
        checkpoints.load(workspace, path, self._tables)


def parallelize(
    model: ModelHelper | tuple[Net, Net],
    *,
    batch_axes: Mapping[Blob, int | None] | None = None,
    local_ids: Blobs = None,
    bucket_bytes: int = 1 << 18,
) -> Job:
    """Rewrite a model that has its optimizer, or an init net and a training net, in place.

    Parameters with sparse updates are sharded by row, and the others replicated. A step then does
    what one process would on the ranks' batches joined. Each blob that is fed is joined along its
    first axis, or that in `batch_axes`. None there means that all ranks feed the same values.
    `local_ids` names the segment ids that number each rank's own segments, which no other shares.
    """
    init, net = (model.param_init_net, model.net) if isinstance(model, ModelHelper) else model
    with _rewriting(init) as (start, fills), _rewriting(net) as (g, nodes):
        if any(node.type == "WeighBatch" for node in nodes):
            raise Error(f"net '{net}' is distributed already")
        if growing := [node.type for node in nodes if "assigns_rows" in node.schema.traits]:
            raise Error(f"{growing[0]} would give an id another row on each rank")
        given = {blob_name(blob): axis for blob, axis in (batch_axes or {}).items()}
        local = set(map(blob_name, as_list(local_ids)))
        for option, names in ("batch_axes", set(given)), ("local_ids", local):
            if unknown := names - net.UsedBlobNames():
                raise Error(f"{option} names '{min(unknown)}', which net '{net}' does not use")
        tables, weights = _find_tables(nodes, fills), [y.name for y in Block(fills).access.writes]
        params = map(str, model.params) if isinstance(model, ModelHelper) else ()
        with g.nested() as joined:
            axes = dict.fromkeys([*weights, *params]) | given
            replicate(g, nodes, net, axes, local, bucket_bytes)
        Sharder(g, tables).add(joined.nodes)
        for fill in fills:
            _initialize(start, fill, tables)
    return Job(tables, list(dict.fromkeys(weights)))


@contextmanager
def _rewriting(net: Net) -> Iterator[tuple[Builder, list[Node]]]:
    """Give a net's nodes, and unless the block raises, replace them with those it has added."""
    g, proto = Builder(), net.Proto()
    g.hint = "distributed"
    yield g, Reader(g).block(NetDef(op=proto.op).op).nodes
    ops = g.block.to_ops(namer(net.UsedBlobNames()))
    del net.Proto().op[:]
    net.extend(ops)


def _find_tables(nodes: Sequence[Node], fills: Sequence[Node]) -> dict[str, Table]:
    first_writers = {y.name: fill for fill in reversed(fills) for y in fill.access.writes}
    plain = [
        node for node in nodes if not node.origin.is_gradient_op and not is_sparse_update(node)
    ]
    touching = {x: node.type for node in plain for x in node.access.reads | node.access.writes}
    tables: dict[str, Table] = {}
    firsts: dict[str, int] = {}  # Tables with the same ids start alike, and share their messages.
    for node in filter(is_sparse_update, nodes):
        ports = node.ports()
        table, grad = ports["param"].name, ports["grad"]
        if table not in first_writers or not (shape := first_writers[table].args.get("shape")):
            raise Error(f"cannot shard '{table}': the init net must fill it, with a `shape`")
        if "takes_norms" in node.schema.traits:
            raise Error(f"cannot shard '{table}': {node.type} needs the norm of its whole gradient")
        if grad in touching:
            raise Error(
                f"cannot shard '{table}': {touching[grad]} would see only one rank's part of its "
                "gradient; sparse gradients cannot be clipped, or averaged over repeated ids"
            )
        first = firsts.setdefault(ports["indices"].name, len(firsts))
        updated = [y.previous for y in node.access.writes if y.previous in node.access.reads]
        layout = tables.get(table) or Table(shape[0], first)
        tables |= {x.name: layout for x in updated if x and x is not grad}
    return tables


def _initialize(g: Builder, fill: Node, tables: Mapping[str, Table]) -> None:
    """Fill only this rank's rows of a table, and give all ranks the same random weights."""
    here, is_random = world(), Effect.RANDOM in fill.effects
    table = tables.get(fill.outputs[0].name) if fill.outputs else None
    # A fill that has an input takes its shape from a shard.
    if table and not fill.inputs and (shape := fill.args.get("shape")):
        mine, values = table.as_slice(here.rank, here.size), fill.args.get("values")
        if isinstance(values, TensorProto):
            values = array_to_proto(proto_to_array(values).reshape(shape)[mine])
        elif values is not None:
            values = np.reshape(values, shape)[mine]
        fill.set_args(shape=[len(table.share(here.rank, here.size)), *shape[1:]], values=values)
    if table and is_random:
        return draw_apart(g, fill)
    g.block.nodes.append(fill)
    if is_random:
        g.Broadcast(fill.outputs[0], outputs=fill.outputs[:1])
