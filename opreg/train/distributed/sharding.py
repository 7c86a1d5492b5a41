"""Rewriting the lookups and updates of tables that are sharded by row.

A lookup sends each owner its part of every bag, and gets back one
partial sum for each part. An update sends the bag's gradient to each part, and the owner runs the
same fused operator as one process would, on the ranks' samples in order.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from opreg.errors import Error
from opreg.graph.arguments import argument_values
from opreg.graph.blobs import BlobReference, UniqueNames
from opreg.graph.operators import CreateOperator
from opreg.graph.schema import schema_of
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.train.distributed.tables import Table
from opreg.train.distributed.world import world

_LOOKUPS = ("Gather", "SparseLengthsSum", "SparseLengthsMean", "SparseLengthsWeightedSum")


def ports_of(op: OperatorDef) -> dict[str, str]:
    """Return an operator's inputs by the names of its ports, in lower case."""
    return {
        port.name.lower(): x for port, x in zip(schema_of(op.type).inputs, op.input, strict=False)
    }


def is_sparse_update(op: OperatorDef) -> bool:
    return {"param", "indices", "grad"} <= ports_of(op).keys()


def make_operator(
    op_type: str, inputs: Iterable[str], outputs: Iterable[str], **args: Any
) -> OperatorDef:
    return CreateOperator(op_type, map(BlobReference, inputs), map(BlobReference, outputs), **args)


class _Request(NamedTuple):
    """The ids of a lookup or an update."""

    ids: str
    lengths: str
    weights: str
    mean: bool
    table: Table


class _Route(NamedTuple):
    """The blobs of a request: the first three on the rank that made it, the rest on the owners."""

    sent_parts: str
    part_bags: str
    positions: str
    ids: str
    lengths: str
    weights: str
    received_parts: str


class _Exchange:
    """Collects tensors for one Alltoall."""

    def __init__(self, sharder: "Sharder") -> None:
        self._sharder = sharder
        self._inputs: list[str] = []
        self._outputs: list[str] = []

    def send(self, rows: str, counts: str) -> list[str]:
        """Return the blobs for the rows that arrive, and for how many came from each rank."""
        self._inputs += [rows, counts]
        self._outputs += self._sharder.blobs(rows, "received", "received_counts")
        return self._outputs[-2:]

    def finish(self) -> None:
        if self._inputs:
            packed, arrived = (
                self._sharder.blobs(self._inputs[0], f"{way}_bytes", f"{way}_sizes")
                for way in ("out", "in")
            )
            self._sharder.add("PackByRank", self._inputs, packed, rank=world().rank)
            self._sharder.add("Alltoall", packed, arrived)
            self._sharder.add(
                "UnpackByRank", [*arrived, *self._inputs], self._outputs, rank=world().rank
            )


class Sharder:
    """Rewrites one net. `tables` has each table, and each of its states."""

    def __init__(self, tables: Mapping[str, Table], used_names: set[str]) -> None:
        self._tables = tables
        self._names = UniqueNames(used_names)
        self._routes: dict[_Request, _Route] = {}
        self._ops: list[OperatorDef] = []

    def blobs(self, base: str, *roles: str) -> list[str]:
        return [self._names.take(f"{base}/{role}") for role in roles]

    def add(self, op_type: str, inputs: Iterable[str], outputs: Iterable[str], **args: Any) -> None:
        self._ops.append(make_operator(op_type, inputs, outputs, **args))

    def rewrite(self, ops: Sequence[OperatorDef]) -> list[OperatorDef]:
        done: set[int] = set()
        for position, op in enumerate(ops):
            if position in done:
                continue
            group = [position]
            if self._is_lookup(op):
                group = _movable(ops, position, self._is_lookup)
                self._look_up([ops[i] for i in group])
            elif is_sparse_update(op):
                group = _movable(ops, position, is_sparse_update)
                self._update([ops[i] for i in group])
            else:
                self._refuse_other_uses(op)
                self._ops.append(op)
            done.update(group)
            written = {y for i in group for y in ops[i].output}
            self._routes = {
                key: route for key, route in self._routes.items() if written.isdisjoint(key)
            }
        return self._ops

    def _is_lookup(self, op: OperatorDef) -> bool:
        by_row = not argument_values(op.arg).get("axis") if op.type in _LOOKUPS else False
        return by_row and op.input[0] in self._tables

    def _refuse_other_uses(self, op: OperatorDef) -> None:
        for name in self._tables.keys() & {*op.input, *op.output}:
            raise Error(
                f"cannot shard '{name}', because {op.type} uses it; "
                f"only {', '.join(_LOOKUPS)} and sparse updates can"
            )

    def _route(self, op: OperatorDef, table: str, exchange: _Exchange) -> _Route:
        ports = ports_of(op)
        weights = ports.get("weights") or ports.get("scalars", "")
        key = _Request(
            ports["indices"],
            ports.get("lengths", ""),
            weights,
            "Mean" in op.type,
            self._tables[table],
        )
        if key not in self._routes:
            ids, id_counts, lengths, parts, bags, positions, scales = self.blobs(
                key.ids, "local", "id_counts", "lengths", "parts", "bags", "positions", "weights"
            )
            positions, scales = (
                "" if key.lengths else positions,
                scales if key.mean or weights else "",
            )
            outputs = [ids, id_counts, lengths, parts, bags, positions, scales]
            self.add(
                "RouteIds",
                key[:3],
                outputs,
                ranks=world().size,
                rows=key.table.rows,
                first=key.table.first % world().size,
                mean=key.mean,
            )
            ids, received = exchange.send(ids, id_counts)
            lengths, received = exchange.send(lengths, parts) if key.lengths else ["", received]
            scales = scales and exchange.send(scales, id_counts)[0]
            self._routes[key] = _Route(parts, bags, positions, ids, lengths, scales, received)
        return self._routes[key]

    def _look_up(self, ops: Sequence[OperatorDef]) -> None:
        requests, replies = _Exchange(self), _Exchange(self)
        routes = [self._route(op, op.input[0], requests) for op in ops]
        requests.finish()
        arrived = []
        for op, route in zip(ops, routes, strict=True):
            table, partial = op.input[0], self.blobs(op.output[0], "partial")
            if not route.lengths:
                self.add("Gather", [table, route.ids], partial)
            elif route.weights:
                self.add(
                    "SparseLengthsWeightedSum",
                    [table, route.weights, route.ids, route.lengths],
                    partial,
                )
            else:
                self.add("SparseLengthsSum", [table, route.ids, route.lengths], partial)
            arrived.append(replies.send(partial[0], route.received_parts)[0])
        replies.finish()
        for op, route, parts in zip(ops, routes, arrived, strict=True):
            if route.lengths:
                self.add(
                    "SparseToDense", [route.part_bags, parts, ports_of(op)["lengths"]], op.output
                )
            else:
                self.add("Gather", [parts, route.positions], op.output)

    def _update(self, ops: Sequence[OperatorDef]) -> None:
        exchange, updates = _Exchange(self), []
        for op in ops:
            ports = ports_of(op)
            route, grad = self._route(op, ports["param"], exchange), ports["grad"]
            (for_parts,) = self.blobs(grad, "for_parts")
            if route.lengths:
                self.add("Gather", [grad, route.part_bags], [for_parts])
            else:  # A permutation, of ids that may have any shape.
                self.add("SparseToDense", [route.positions, grad, route.part_bags], [for_parts])
            local = {"indices": route.ids, "lengths": route.lengths, "weights": route.weights}
            ports |= {"grad": exchange.send(for_parts, route.sent_parts)[0], **local}
            op_type = op.type.replace("LengthsMean", "LengthsWeightedSum")
            inputs = [ports.get(port.name.lower(), "") for port in schema_of(op_type).inputs]
            updates.append(
                OperatorDef(type=op_type, input=filter(None, inputs), output=op.output, arg=op.arg)
            )
        exchange.finish()
        self._ops += updates


def _movable(
    ops: Sequence[OperatorDef], first: int, wanted: Callable[[OperatorDef], bool]
) -> list[int]:
    """Return the wanted operators that may move up to `first`, and share its messages."""
    group, read, written = [first], set(ops[first].input), set(ops[first].output)
    for position in range(first + 1, len(ops)):
        op = ops[position]
        if (
            wanted(op)
            and written.isdisjoint(op.input)
            and all(y not in read and y not in written for y in op.output)
        ):
            group.append(position)
        read.update(op.input)
        written.update(op.output)
    return group
