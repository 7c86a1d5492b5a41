"""Rewriting the lookups and updates of tables that are sharded by row.

A lookup sends each owner its part of every bag, and gets back one
partial sum for each part. An update sends the bag's gradient to each part, and the owner runs the
same fused operator as one process would, on the ranks' samples in order.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opreg.errors import Error
from opreg.graph.builder import Builder
from opreg.graph.ir import Node, Value
from opreg.train.distributed.tables import Table
from opreg.train.distributed.world import world


def ports_of(node: Node) -> dict[str, Value]:
    """Lookups spell their ports in capitals, and updates do not."""
    return {port.lower(): x for port, x in node.ports().items()}


def is_sparse_update(node: Node) -> bool:
    return {"param", "indices", "grad"} <= node.ports().keys()


class _Request(NamedTuple):
    """The ids of a lookup or an update."""

    ids: Value
    lengths: Value | None
    weights: Value | None
    mean: bool
    table: Table


class _Route(NamedTuple):
    """The blobs of a request: the first three on the rank that made it, the rest on the owners."""

    sent_parts: Value
    part_bags: Value
    bags: Value  # It has an element for each bag.
    ids: Value
    lengths: Value | None
    weights: Value | None
    received_parts: Value


class Sharder:
    """Adds the nodes of one net to `g`. `tables` has each table, and each of its states."""

    def __init__(self, g: Builder, tables: Mapping[str, Table]) -> None:
        self._g, self._tables = g, tables
        self._routes: dict[_Request, _Route] = {}
        # Every exchange goes through the same few blobs, so that they stay in the cache.
        self._buffer = functools.cache(g.variable)

    def add(self, nodes: Sequence[Node]) -> None:
        for kind, group in self._groups(nodes):
            if kind == "lookup":
                self._look_up(group)
            elif kind == "update":
                self._update(group)
            else:
                self._g.block.nodes += group

    def _kind(self, node: Node) -> str:
        if is_sparse_update(node) and node.ports()["param"].name in self._tables:
            return "update"
        access = node.access
        used = [x for x in access.reads | access.writes if x.name in self._tables]
        is_lookup = "pooling" in node.schema.traits and "INDICES" in node.ports()
        if is_lookup and not node.arg("axis") and used == node.inputs[:1]:
            return "lookup"
        if used:
            raise Error(
                f"cannot shard '{used[0].name}', because {node.type} uses it; "
                "only lookups of its rows and sparse updates can"
            )
        return ""

    def _groups(self, nodes: Sequence[Node]) -> list[tuple[str, list[Node]]]:
        """Move each lookup or update up to the last of its kind if it can, to share messages."""
        groups: list[tuple[str, list[Node]]] = []
        last, last_kind = list[Node](), ""
        read, written = set[str](), set[str]()  # The blobs, from that group on.
        for node in nodes:
            kind, access = self._kind(node), node.access
            reads, writes = (
                {x.name for x in each} - {""} for each in (access.reads, access.writes)
            )
            is_free = written.isdisjoint(reads | writes) and read.isdisjoint(writes)
            if kind and kind == last_kind and is_free:
                last.append(node)
            else:
                groups.append((kind, [node]))
                if kind:
                    (last_kind, last), read, written = groups[-1], set(), set()
            read |= reads
            written |= writes
        return groups

    def _send(self, groups: Sequence[Value], **args: Any) -> list[Value]:
        """Return the blobs for the messages that arrive, and for their sizes."""
        packed, arrived = (
            [self._buffer(f"{way}_bytes"), self._buffer(f"{way}_sizes")]
            for way in ("outgoing", "incoming")
        )
        self._g.PackByRank(*groups, outputs=packed, rank=world().rank, **args)
        return self._g.Alltoall(*packed, outputs=arrived)

    def _exchange(self, groups: Sequence[Value], results: Sequence[Value], **args: Any) -> None:
        arrived = self._send(groups, **args)
        self._g.UnpackByRank(*arrived, *groups, outputs=results, rank=world().rank, **args)

    def _route(self, nodes: Sequence[Node]) -> list[_Route]:
        """Send the owners those of the nodes' ids that they do not have yet."""
        sent: list[Value] = []
        received: list[Value] = []

        def send(rows: Value, counts: Value) -> list[Value]:
            sent.extend([rows, counts])
            received.extend(map(self._g.value, ("received", "received_counts")))
            return received[-2:]

        requests = list(map(self._request, nodes))
        for key in requests:
            if key in self._routes:
                continue
            ids, id_counts, lengths, parts, part_bags, scales = self._g.RouteIds(
                *key[:3],
                outputs=[*[True] * 5, key.mean or bool(key.weights)],
                ranks=world().size,
                rows=key.table.rows,
                first=key.table.first % world().size,
                mean=key.mean,
            )
            ids, came = send(ids, id_counts)
            lengths, came = send(lengths, parts) if key.lengths else (None, came)
            scales = scales and send(scales, id_counts)[0]
            bags = key.lengths or key.ids
            self._routes[key] = _Route(parts, part_bags, bags, ids, lengths, scales, came)
        if sent:
            self._exchange(sent, received)
        return [self._routes[key] for key in requests]

    def _request(self, node: Node) -> _Request:
        ports, mean = ports_of(node), node.schema.traits.get("pooling") == "mean"
        table = self._tables[ports.get("param", node.inputs[0]).name]
        return _Request(ports["indices"], ports.get("lengths"), ports.get("weights"), mean, table)

    def _look_up(self, nodes: Sequence[Node]) -> None:
        g, replies, groups = self._g, [], []
        for k, (node, route) in enumerate(zip(nodes, self._route(nodes), strict=True)):
            table, partial = node.inputs[0], [self._buffer(f"parts{k}")]
            if not route.lengths:
                g.Gather(table, route.ids, outputs=partial)
            elif route.weights:
                g.SparseLengthsWeightedSum(
                    table, route.weights, route.ids, route.lengths, outputs=partial
                )
            else:
                g.SparseLengthsSum(table, route.ids, route.lengths, outputs=partial)
            replies += [*partial, route.received_parts]
            groups += [*partial, route.received_parts, route.part_bags, route.bags]
        results = [node.outputs[0] for node in nodes]
        g.PoolByRank(*self._send(replies), *groups, outputs=results, rank=world().rank)

    def _update(self, nodes: Sequence[Node]) -> None:
        groups, results = [], []
        for k, (node, route) in enumerate(zip(nodes, self._route(nodes), strict=True)):
            grad = self._buffer(f"parts{k}")
            groups += [node.ports()["grad"], route.sent_parts, route.part_bags, route.bags]
            results += [grad, self._buffer(f"parts{k}_counts")]
            owned = {"indices": route.ids, "lengths": route.lengths, "weights": route.weights}
            ports = node.ports() | owned | {"grad": grad}
            if route.weights:  # A part of a bag is too short to take the mean of.
                node.become(node.schema.traits["weighted_form"])
            node.inputs = [ports.get(port.name) for port in node.schema.inputs]
        self._exchange(groups, results, by_bag=True)
        self._g.block.nodes += nodes
