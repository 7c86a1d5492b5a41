"""Turning a model for one process into one for many."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.arguments import argument_values, make_argument
from opreg.graph.blobs import Blob, blob_name
from opreg.graph.net import Net
from opreg.graph.schema import Effect, schema_of
from opreg.graph.tensors import array_to_proto, proto_to_array
from opreg.io.files import FilePath
from opreg.proto.caffe2_pb2 import OperatorDef, TensorProto
from opreg.runtime.workspace import Workspace
from opreg.train.distributed import checkpoints
from opreg.train.distributed.sharding import Sharder, is_sparse_update, make_operator, ports_of
from opreg.train.distributed.tables import Table
from opreg.train.distributed.world import world
from opreg.train.model_helper import ModelHelper

# These take norms over the whole gradient, which no one rank has.
_WHOLE_TENSOR_RULES = ("SparseWngrad", "SparseStorm", "SparseLars")
_LINEAR_IN_THE_LOSS = ("Scale", "Add", "Sub", "Sum", "Copy")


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
        _replace_ops(net, self._sharded(net, net.Proto().op[:]))
        return net

    def _sharded(self, net: Net, ops: Sequence[OperatorDef]) -> list[OperatorDef]:
        return Sharder(self._tables, net.UsedBlobNames()).rewrite(ops)

    def save(self, workspace: Workspace, folder: FilePath) -> None:
        """Write what the init net made, in a folder that all ranks see. All ranks call it."""
        checkpoints.save(workspace, folder, self._weights, self._tables)

    def load(self, workspace: Workspace, path: FilePath) -> None:
        """Read what any number of ranks saved, or an ordinary checkpoint. All ranks call it."""
        checkpoints.load(workspace, path, self._tables)


def parallelize(
    model: ModelHelper | tuple[Net, Net],
    *,
    batch: Blob | None = None,
    bucket_bytes: int = 1 << 18,
) -> Job:
    """Rewrite a model that has its optimizer, or an init net and a training net, in place.

    Parameters with sparse updates are sharded by row, and the others replicated. A step then does
    what one process would on the ranks' batches joined. A mean loss is weighted by the rows of the
    blob `batch`, by default the input of the operator that takes the mean.
    """
    init, net = (model.param_init_net, model.net) if isinstance(model, ModelHelper) else model
    ops, fills = net.Proto().op[:], init.Proto().op[:]
    if not any(op.is_gradient_op for op in ops) or any(
        op.type in ("AllreduceInBuckets", "RouteIds") for op in ops
    ):
        raise Error(f"net '{net}' must have its gradients and updates, and not be distributed yet")
    job = Job(_find_tables(ops, fills), list(dict.fromkeys(y for op in fills for y in op.output)))
    steps = job._sharded(net, _sum_gradients(_weigh_losses(ops, batch), bucket_bytes))
    starts = [each for op in fills for each in _initialize(op, job._tables)]
    _replace_ops(net, steps)
    _replace_ops(init, starts)
    return job


def _replace_ops(net: Net, ops: Sequence[OperatorDef]) -> None:
    copies = type(net.Proto())(op=ops)
    del net.Proto().op[:]
    net.Proto().op.extend(copies.op)


def _find_tables(ops: Sequence[OperatorDef], fills: Sequence[OperatorDef]) -> dict[str, Table]:
    first_writers = {y: op for op in reversed(fills) for y in op.output}
    touching = defaultdict(list)
    for op in ops:
        if not op.is_gradient_op and not is_sparse_update(op):
            for name in (*op.input, *op.output):
                touching[name].append(op.type)
    tables: dict[str, Table] = {}
    firsts: dict[str, int] = {}  # Tables with the same ids start alike, and share their messages.
    for op in filter(is_sparse_update, ops):
        ports = ports_of(op)
        table = ports["param"]
        shape = (
            argument_values(first_writers[table].arg).get("shape")
            if table in first_writers
            else None
        )
        if not shape:
            raise Error(f"cannot shard '{table}': the init net must fill it, with a `shape`")
        if op.type.startswith(_WHOLE_TENSOR_RULES):
            raise Error(f"cannot shard '{table}': {op.type} needs the norm of its whole gradient")
        for other in touching[ports["grad"]]:
            raise Error(
                f"cannot shard '{table}': {other} would see only one rank's part of its gradient; "
                "sparse gradients cannot be clipped or deduplicated"
            )
        layout = tables.get(table) or Table(
            shape[0], firsts.setdefault(ports["indices"], len(firsts))
        )
        tables |= {y: layout for y in op.output if y in op.input and y != ports["grad"]}
    return tables


def _initialize(op: OperatorDef, tables: dict[str, Table]) -> list[OperatorDef]:
    """Fill only this rank's rows of a table, and give all ranks the same random weights."""
    here, name = world(), op.output[0] if op.output else ""
    is_random = Effect.RANDOM in schema_of(op.type).effects
    if name not in tables:
        return [op, make_operator("Broadcast", [name], [name])] if is_random else [op]
    args: dict[str, Any] = argument_values(op.arg)
    if op.input or not args.get("shape"):
        return [op]  # It takes its shape from a shard.
    shape, values = args["shape"], args.get("values")
    args["shape"] = [len(tables[name].share(here.rank, here.size)), *shape[1:]]
    mine = tables[name].as_slice(here.rank, here.size)
    if isinstance(values, TensorProto):
        args["values"] = array_to_proto(proto_to_array(values).reshape(shape)[mine])
    elif values is not None:
        args["values"] = np.reshape(values, shape)[mine]
    shard = OperatorDef(
        type=op.type, output=[name], arg=[make_argument(*each) for each in args.items()]
    )
    if not is_random:
        return [shard]
    # Random numbers follow the seed or else the blob's name, and each rank needs its own.
    if op.device_option.HasField("random_seed"):
        shard.device_option.random_seed = (
            op.device_option.random_seed + here.rank * 0x9E3779B9
        ) % 2**32
    shard.output[0] = own = f"{name}/rank{here.rank}"
    return [shard, make_operator("Alias", [own], [name]), make_operator("Free", [own], [own])]


def _weigh_losses(ops: Sequence[OperatorDef], batch: Blob | None) -> list[OperatorDef]:
    """Scale each loss's own gradient, after which all gradients are simply summed."""
    result, writers = [], dict[str, OperatorDef]()
    for op in ops:
        result.append(op)
        if op.is_gradient_op and op.type == "ConstantFill" and "_autogen_grad" in op.output[0]:
            samples = blob_name(batch) if batch else _averaged_input(op.input[0], writers)
            if samples:
                result.append(
                    make_operator("ScaleByBatchShare", [op.output[0], samples], op.output)
                )
                result[-1].is_gradient_op = True
        writers.update((y, op) for y in op.output if y not in op.input)
    return result


def _averaged_input(loss: str, writers: dict[str, OperatorDef]) -> str | None:
    """Return the blob whose rows a loss is the mean over, or None if it is their sum."""
    op = writers[loss]
    while op.type in _LINEAR_IN_THE_LOSS and op.input[0] in writers:
        op = writers[op.input[0]]
    averages = op.type.endswith(("Loss", "Mean")) or argument_values(op.arg).get("average")
    return op.input[0] if averages else None


def _sum_gradients(ops: list[OperatorDef], bucket_bytes: int) -> list[OperatorDef]:
    """Sum what the backward pass hands on to the dense updates."""
    end = max(i for i, op in enumerate(ops) if op.is_gradient_op) + 1
    gradients = {y for op in ops if op.is_gradient_op for y in op.output}
    dense: dict[str, None] = {}
    for op in ops[end:]:
        read = [] if is_sparse_update(op) else [x for x in op.input if x in gradients]
        if read and op.type.startswith(("Scatter", "Sparse")):
            raise Error(
                f"cannot distribute {op.type}: update '{op.input[0]}' with a sparse optimizer"
            )
        dense |= dict.fromkeys(read)
    total = [make_operator("AllreduceInBuckets", dense, dense, bucket_bytes=bucket_bytes)]
    return [*ops[:end], *(total if dense else []), *ops[end:]]
