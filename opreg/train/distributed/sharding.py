"""Rewriting the lookups and updates of tables that are sharded by row.

A lookup sends each owner its part of every bag, and gets back one
partial sum for each part. An update sends the bag's gradient to each part, and the owner runs the
same fused operator as one process would, on the ranks' samples in order.
"""

import functools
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
    bags: str  # It has an element for each bag.
    ids: str
    lengths: str
    weights: str
    received_parts: str


class Sharder:
    """Rewrites one net. `tables` has each table, and each of its states."""

    def __init__(self, tables: Mapping[str, Table], used_names: set[str]) -> None:
        self._tables = tables
        self._names = UniqueNames(used_names)
        self._routes: dict[_Request, _Route] = {}
        self._ops: list[OperatorDef] = []
        # Every exchange goes through the same few blobs, so that they stay in the cache.
        self._buffer = functools.cache(lambda role: self._names.take(f"sharded/{role}"))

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

    def _send(self, groups: Sequence[str], **args: Any) -> list[str]:
        """Return the blobs for the messages that arrive, and for their sizes."""
        packed, arrived = (
            [self._buffer(f"{way}/bytes"), self._buffer(f"{way}/sizes")]
            for way in ("outgoing", "incoming")
        )
        self.add("PackByRank", groups, packed, rank=world().rank, **args)
        self.add("Alltoall", packed, arrived)
        return arrived

    def _exchange(self, groups: Sequence[str], results: Sequence[str], **args: Any) -> None:
        arrived = self._send(groups, **args)
        self.add("UnpackByRank", [*arrived, *groups], results, rank=world().rank, **args)

    def _route(self, ops: Sequence[OperatorDef]) -> list[_Route]:
        """Send the owners those of the operators' ids that they do not have yet."""
        sent: list[str] = []
        received: list[str] = []

        def send(rows: str, counts: str) -> list[str]:
            sent.extend([rows, counts])
            received.extend(self.blobs(rows, "received", "received_counts"))
            return received[-2:]

        requests = list(map(self._request, ops))
        for key in requests:
            if key in self._routes:
                continue
            ids, id_counts, lengths, parts, part_bags, scales = self.blobs(
                key.ids, "local", "id_counts", "lengths", "parts", "bags", "weights"
            )
            scales = scales if key.mean or key.weights else ""
            self.add(
                "RouteIds",
                key[:3],
                [ids, id_counts, lengths, parts, part_bags, scales],
                ranks=world().size,
                rows=key.table.rows,
                first=key.table.first % world().size,
                mean=key.mean,
            )
            ids, came = send(ids, id_counts)
            lengths, came = send(lengths, parts) if key.lengths else ["", came]
            scales = scales and send(scales, id_counts)[0]
            bags = key.lengths or key.ids
            self._routes[key] = _Route(parts, part_bags, bags, ids, lengths, scales, came)
        if sent:
            self._exchange(sent, received)
        return [self._routes[key] for key in requests]

    def _request(self, op: OperatorDef) -> _Request:
        ports = ports_of(op)
        return _Request(
            ports["indices"],
            ports.get("lengths", ""),
            ports.get("weights") or ports.get("scalars", ""),
            "Mean" in op.type,
            self._tables[ports.get("param", op.input[0])],
        )

    def _look_up(self, ops: Sequence[OperatorDef]) -> None:
        replies, groups = [], []
        for k, (op, route) in enumerate(zip(ops, self._route(ops), strict=True)):
            table, partial = op.input[0], self._buffer(f"parts{k}")
            if not route.lengths:
                self.add("Gather", [table, route.ids], [partial])
            elif route.weights:
                self.add(
                    "SparseLengthsWeightedSum",
                    [table, route.weights, route.ids, route.lengths],
                    [partial],
                )
            else:
                self.add("SparseLengthsSum", [table, route.ids, route.lengths], [partial])
            replies += [partial, route.received_parts]
            groups += [partial, route.received_parts, route.part_bags, route.bags]
        arrived = self._send(replies)
        self.add("PoolByRank", [*arrived, *groups], [op.output[0] for op in ops], rank=world().rank)

    def _update(self, ops: Sequence[OperatorDef]) -> None:
        groups, results, updates = [], [], []
        for k, (op, route) in enumerate(zip(ops, self._route(ops), strict=True)):
            ports, grad = ports_of(op), self._buffer(f"parts{k}")
            groups += [ports["grad"], route.sent_parts, route.part_bags, route.bags]
            results += [grad, self._buffer(f"parts{k}/counts")]
            ports.update(grad=grad, indices=route.ids, lengths=route.lengths, weights=route.weights)
            op_type = op.type.replace("LengthsMean", "LengthsWeightedSum")
            inputs = [ports.get(port.name.lower(), "") for port in schema_of(op_type).inputs]
            updates.append(OperatorDef(type=op_type, input=inputs, output=op.output, arg=op.arg))
        self._exchange(groups, results, by_bag=True)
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
