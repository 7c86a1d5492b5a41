"""Reverse-mode differentiation of a list of operators.

The operators become values that are written once, rules add to that graph, and blob names are
chosen last. No gradient therefore overwrites another, or a value that it needs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from opreg.errors import Error
from opreg.graph.autodiff import table
from opreg.graph.autodiff.builder import Builder, Gradient, Pooled, Slice
from opreg.graph.autodiff.pooled import PooledGradient
from opreg.graph.autodiff.trace import THROUGH_ALIAS, Keeper, Trace
from opreg.graph.blobs import Blob, BlobReference, GradientSlice, UniqueNames, blob_name
from opreg.graph.constants import constant_fill
from opreg.graph.dataflow import drop_nested, needed
from opreg.graph.ir import Node, Value
from opreg.graph.schema import schema_of, traits_of
from opreg.proto.caffe2_pb2 import OperatorDef

Seed = Blob | GradientSlice | None


@dataclass
class Backward:
    """The operators that compute gradients, and the blobs that hold them."""

    ops: list[OperatorDef]
    gradients: dict[str, BlobReference | GradientSlice]
    pooled: dict[str, PooledGradient]  # By the blobs that `ops` would otherwise spread them into.
    forward: list[OperatorDef]  # The forward operators, changed to keep the values that `ops` read.
    saves: list[OperatorDef]  # The copies and the new tapes among those.


def differentiate(
    ops: Sequence[OperatorDef],
    seeds: Mapping[str, Seed],
    wrt: Collection[str] | None = None,
    reserved: Iterable[str] = (),
    keep_pooled: bool = False,
) -> Backward:
    """Differentiate the blobs in `seeds`, each weighted by its seed, or by ones for None.

    A blob that is written more than once gets the gradient of its first value that has one,
    unless an in-place operator stops it on the way, as `StopGradient(w, w)` does.
    `wrt` limits the work to some blobs, and `reserved` lists names that must stay free. With
    `keep_pooled`, a pooled gradient that no rule has read is returned as it is, not spread.
    """
    g, wrt = Builder(), None if wrt is None else set(wrt)
    trace = Trace(g, ops)
    start = {trace.read(name): _seed(g, trace, name, seed) for name, seed in seeds.items()}
    sources = None if wrt is None else {v for v in trace.values if v.name in wrt}
    found = pull_back(g, trace.steps, start, sources)
    results: dict[str, Gradient] = {}
    for value in reversed(trace.values):
        if value in found and (wrt is None or value.name in wrt):
            results[value.name] = found[value]
        elif value in trace.updated_in_place:
            results.pop(value.name, None)
    emitter = _Emitter(g, trace, reserved)
    for name in (name for name, seed in seeds.items() if seed is None):
        emitter.reference(f"{name}_autogen", start[trace.read(name)])
    return emitter.emit(results, keep_pooled)


def _seed(g: Builder, trace: Trace, name: str, seed: Seed) -> Value | Slice:
    if isinstance(seed, GradientSlice):
        return Slice(trace.read(blob_name(seed.indices)), trace.read(blob_name(seed.values)))
    if seed is not None:
        return trace.read(blob_name(seed))
    if name not in trace.producers:
        raise Error(f"cannot differentiate '{name}': no operator writes it")
    g.origin = trace.producers[name]
    return g.fill(trace.read(name), 1)


def _downstream(nodes: Sequence[Node], sources: set[Value]) -> set[Value]:
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(filter(None, node.outputs))
    return reached


def pull_back(
    g: Builder, nodes: Sequence[Node], seeds: Mapping[Value, Gradient], sources: set[Value] | None
) -> dict[Value, Gradient]:
    """Return the gradient of every value that has one and depends on `sources`.

    That of a value in `g.totals` is added there instead.
    """
    wanted = None if sources is None else _downstream(nodes, sources)
    parts: dict[Value, list[Gradient]] = defaultdict(list, {v: [s] for v, s in seeds.items()})
    totals: dict[Value, Gradient] = {}
    for node in reversed(nodes):
        g.origin = node.origin
        for value in node.outputs:
            if value is not None and value in parts:
                totals[value] = g.add_up(parts.pop(value), value)
        grads = [value and totals.get(value) for value in node.outputs]
        needs = [v is not None and (wanted is None or v in wanted) for v in node.inputs]
        if any(needs) and (any(grads) or "starts_gradient" in traits_of(node.origin.type)):
            if node.type == THROUGH_ALIAS:
                source, alias = (v and v.name for v in (*node.inputs, *node.outputs))
                raise Error(
                    f"cannot differentiate {alias!r} after {node.origin.type} updates {source!r} "
                    "in place, since the two share memory; use Copy instead of Alias"
                )
            found = _through(g, table.Op(g, node, grads, needs))
            for value, need, gradient in zip(node.inputs, needs, found, strict=False):
                if value is not None and need and gradient is not None:
                    add = g.totals[value].add if value in g.totals else parts[value].append
                    add(gradient)
    totals.update((value, g.add_up(each, value)) for value, each in parts.items())
    return totals


def _through(g: Builder, op: table.Op) -> table.Gradients:
    """Return the gradients of one operator's inputs."""
    arrived = sorted(op.unread)
    rule = table.rule_for(op.type)
    if rule is not None:
        found = rule(g, op)
        if not op.unread:
            return found
    if op.type in table.decompositions:
        return _through_decomposition(g, op, arrived)
    if rule is None and op.schema.gradient.kind == "zero":
        return []
    j = min(op.unread)
    blob = op.outputs[j].name
    raise Error(
        f"{op.type} has no gradient for its output {j}{f' ({blob!r})' if blob else ''}; "
        "put a StopGradient after it if none is needed"
    )


def _through_decomposition(g: Builder, op: table.Op, arrived: list[int]) -> table.Gradients:
    first = len(g.block.nodes)
    outputs = table.decompositions[op.type](g, op)
    nodes = g.block.nodes[first:]
    parts: dict[Value, list[Gradient]] = defaultdict(list)
    for j in arrived:
        if j >= len(outputs) or (output := outputs[j]) is None:
            raise Error(f"{op.type} has no gradient for its output {j}")
        parts[output].append(op.grad(j))
    seeds = {value: g.add_up(each, value) for value, each in parts.items()}
    found = pull_back(g, nodes, seeds, {v for i, v in enumerate(op.inputs) if op.needs(i)})
    # A value that is given for two inputs has its whole gradient counted once.
    return [found.pop(value, None) for value in op.inputs]


class _Emitter:
    """Names the new values, and turns the nodes that are needed into operators."""

    def __init__(self, g: Builder, trace: Trace, reserved: Iterable[str]) -> None:
        self._g, self._trace, self._own = g, trace, {*trace.values, *trace.tapes}
        self._unique = UniqueNames({*reserved, *(value.name for value in trace.values)})
        self._keeper = Keeper(trace, self._unique)
        self._names: dict[Value, str] = {}
        self._backward = Backward([], {}, {}, [], [])

    def emit(self, results: dict[str, Gradient], keep_pooled: bool) -> Backward:
        g, backward = self._g, self._backward
        unspread = list({r: 0 for r in results.values() if isinstance(r, Pooled) and not r.spread})
        first_spread = len(g.block.nodes)
        live: list[Value] = []
        for name, gradient in results.items():
            rows = g.spread(gradient)
            backward.gradients[name] = self.reference(name, rows)
            live += [rows] if isinstance(rows, Value) else [rows.indices, rows.values]
        nodes = g.block.nodes
        for position in needed([node.access for node in nodes], live):
            op = self._operator(nodes[position])
            if keep_pooled and position >= first_spread:
                pooled = unspread[position - first_spread]
                ports = dict(zip(pooled.ports, map(BlobReference, op.input), strict=True))
                backward.pooled[op.output[0]] = PooledGradient(pooled.pooling, ports, op)
            else:
                backward.ops.append(op)
        backward.forward = self._keeper.ops()
        backward.saves = [op for ops in self._keeper.before.values() for op in ops]
        return backward

    def reference(self, blob: str, gradient: Value | Slice) -> BlobReference | GradientSlice:
        if isinstance(gradient, Value):
            return BlobReference(self._name(gradient, f"{blob}_grad"))
        indices = self._name(gradient.indices, f"{blob}_grad_indices")
        values = self._name(gradient.values, f"{blob}_grad")
        return GradientSlice(BlobReference(indices), BlobReference(values))

    def _name(self, value: Value, wish: str) -> str:
        if not value.name and value.previous:
            return self._name(value.previous, wish)
        if value not in self._names:
            if value in self._own:
                self._names[value] = self._forward_name(value)
            elif value in self._g.replayed:
                self._names[value] = self._unique.take(f"{value.name or value.hint}_replayed")
            else:
                self._names[value] = value.name or self._unique.take(wish)
            if value.array is not None:
                self._backward.ops.append(constant_fill(self._names[value], value.array))
        return self._names[value]

    def _forward_name(self, value: Value) -> str:
        name = self._keeper.keep(value)
        if value in self._trace.maybe_unset and name == value.name:
            name = self._unique.take(f"{name}_saved")
            op = OperatorDef(
                type="Snapshot", input=[value.name], output=[name], is_gradient_op=True
            )
            self._backward.ops.append(op)
        return name

    def _operator(self, node: Node) -> OperatorDef:
        origin = node.origin
        wish = f"{origin.output[0] if origin.output else node.type}_grad_step"
        op = node.to_proto(lambda value: self._name(value, wish))
        op.is_gradient_op = True
        if node.blocks:
            drop_nested(op, lambda each: each.type == "Copy" and each.input == each.output)
        if origin.engine and node.type == schema_of(origin.type).gradient.type:
            op.engine = origin.engine
        return op
