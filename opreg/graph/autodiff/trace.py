"""The forward operators as nodes, and the changes that make them keep what a gradient reads."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opreg.graph.autodiff.builder import Builder
from opreg.graph.blobs import UniqueNames
from opreg.graph.dataflow import access_of
from opreg.graph.ir import Block, Node, Reader, Value
from opreg.graph.schema import is_operator, traits_of
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef

THROUGH_ALIAS = "through an alias"  # The type of a node that stands for such a change.


class Taping(NamedTuple):
    """What the nets of one node record on its tape: a frame of these values in each pass."""

    node: Node
    frames: dict[str, list[Value]]


@dataclass(eq=False, kw_only=True)
class TracedNet(Block):
    """A nested net, with values of its own for every blob that its operator may write."""

    trace: Trace
    outer: Trace
    entries: dict[str, Value]  # As a pass finds them. `trace.current` has them as it leaves them.
    hazards: set[str] = field(default_factory=set)  # Updated in place, and perhaps aliased.
    states: set[str] = field(default_factory=set)  # Known to carry a gradient from pass to pass.


class Trace(Reader):
    """A net's nodes. A nested net reads the `given` values around it, and may write `written`."""

    def __init__(
        self,
        g: Builder,
        ops: Sequence[OperatorDef],
        given: Mapping[str, Value] = {},
        written: Iterable[str] = (),
    ) -> None:
        super().__init__(g)
        self.g, self.ops = g, ops
        self.current.update(given)
        self.entries = {name: self.write(name) for name in written}
        self.steps: list[Node] = []  # One for each operator, and for each change through an alias.
        self.positions: dict[Node, int] = {}
        self.producers: dict[str, OperatorDef] = {}
        self.overwritten_at: dict[Value, int] = {}  # The position of the operator that does it.
        self.updated_in_place: set[Value] = set()
        self.maybe_unset = set(self.entries.values())  # No branch or pass may have written them.
        self.tapes: dict[Value, Taping] = {}
        self._aliases: dict[str, list[str]] = {}  # All the blobs in each one's memory.
        self._aliased: list[tuple[str, str]] = []  # Every source and alias, of nested nets too.
        self._changed: set[str] = set()  # In place, likewise.
        for position, op in enumerate(ops):
            self._add(position, op)

    def _add(self, position: int, op: OperatorDef) -> None:
        node = self.node(op)
        read = set(node.inputs)
        if node.blocks:
            self._list_blobs(node)
        else:
            self.maybe_unset -= read
        steps = [node, *self._follow_aliases(node)]
        for value in (y for step in steps for y in step.outputs if y):
            self.producers[value.name] = op
            if value.previous:
                self.overwritten_at[value.previous] = position
                if value.previous in read:
                    self.updated_in_place.add(value.previous)
        self.positions[node] = position
        self.steps += steps

    def _read_blocks(self, node: Node, nets: dict[str, NetDef]) -> list[str]:
        access = access_of(node.origin)
        reads = {name: self.read(name) for name in access.reads}
        node.inputs += [x for name, x in reads.items() if name not in node.origin.input]
        given = {name: x for name, x in reads.items() if name not in access.writes}
        for key, net in nets.items():
            inner = Trace(self.g, net.op, given, access.writes)
            node.blocks[key] = TracedNet(
                inner.steps, net, trace=inner, outer=self, entries=inner.entries
            )
        listed = set(node.origin.output)
        return [name for name in access.writes if name not in listed]

    def _list_blobs(self, node: Node) -> None:
        """A net that does not run leaves the old values, so those are inputs too."""
        node.outputs += node.unlisted
        listed, overwrites = set(node.inputs), access_of(node.origin).overwrites
        for y in node.outputs:
            if y.previous and y.previous not in listed:
                node.inputs.append(y.previous)
            if y.name not in overwrites and (not y.previous or y.previous in self.maybe_unset):
                self.maybe_unset.add(y)

    def _follow_aliases(self, node: Node) -> Iterator[Node]:
        """An operator that works in place also overwrites the blobs that share that memory."""
        op, traits = node.origin, traits_of(node.type)
        nets = [net for net in node.blocks.values() if isinstance(net, TracedNet)]
        for net in nets:
            self._join(net.trace._aliased)
        changed = set().union(*(net.trace._changed for net in nets))
        for net in nets:
            net.hazards = changed & self._aliases.keys()
        for name in () if nets else dict.fromkeys(op.output):
            if not self._is_in_place(node, name):
                if name in self._aliases:
                    self._aliases.pop(name).remove(name)
            elif "keeps_values" not in traits:
                changed.add(name)
        self._changed |= changed
        outputs = {y.name for y in node.outputs if y}
        for name in sorted(changed & self._aliases.keys()):
            for other in self._aliases[name]:
                if other not in outputs:
                    yield Node(THROUGH_ALIAS, [self.read(name)], [self.write(other)], {}, op)
        if "aliases" in traits and op.input != op.output:
            self._join(list(zip(op.input, op.output, strict=False)))

    @staticmethod
    def _is_in_place(node: Node, name: str) -> bool:
        op = node.origin
        if name not in op.input or not is_operator(op.type):
            return False
        pairs = node.schema.in_place_pairs(len(op.input), len(op.output))
        return any(op.input[i] == op.output[j] == name for i, j, _ in pairs)

    def _join(self, pairs: Collection[tuple[str, str]]) -> None:
        self._aliased += pairs
        for pair in pairs:
            group = list({each: 0 for name in pair for each in self._aliases.get(name, [name])})
            self._aliases.update(dict.fromkeys(group, group))


class Keeper:
    """Changes a net so that some of its values are still there when it ends."""

    def __init__(self, trace: Trace, unique: UniqueNames) -> None:
        self._trace, self._unique = trace, unique
        self.before: dict[int, list[OperatorDef]] = {}  # By the operator that they must precede.
        self.replaced: dict[int, OperatorDef] = {}

    def keep(self, value: Value) -> str:
        """Return the blob that will hold it."""
        trace = self._trace
        if value in trace.tapes:
            node, frames = trace.tapes[value]
            position, kept = trace.positions[node], self._unique.take(value.hint)
            self.replaced[position] = self._taping(node, frames, kept)
            op = OperatorDef(type="CreateTape", output=[kept])
        elif value in trace.overwritten_at:
            position, kept = trace.overwritten_at[value], self._unique.take(f"{value.name}_saved")
            copy = "Snapshot" if value in trace.maybe_unset else "Copy"
            op = OperatorDef(type=copy, input=[value.name], output=[kept])
            if trace.ops[position].HasField("device_option"):
                op.device_option.CopyFrom(trace.ops[position].device_option)
        else:
            return value.name
        self.before.setdefault(position, []).append(op)
        return kept

    def ops(self) -> list[OperatorDef]:
        return [
            each
            for i, op in enumerate(self._trace.ops)
            for each in (*self.before.get(i, ()), self.replaced.get(i, op))
        ]

    def _taping(self, node: Node, frames: dict[str, list[Value]], tape: str) -> OperatorDef:
        """What is added to the nets is marked as the gradient's, so that it can be taken out."""
        op = OperatorDef()
        op.CopyFrom(node.origin)
        for argument in (each for each in op.arg if each.name in frames):
            net = node.blocks[argument.name]
            assert isinstance(net, TracedNet)
            inner, values = Keeper(net.trace, self._unique), frames[argument.name]
            kept = list(map(inner.keep, values))
            record = OperatorDef(type="TapeRecord", input=[tape, *kept], output=[tape])
            for added in (record, *(each for ops in inner.before.values() for each in ops)):
                added.is_gradient_op = True
            del argument.n.op[:]
            argument.n.op.extend([*inner.ops(), record])
            # Listing a blob makes it exist, with a value or not, before the net first reads it.
            unset = [x.name for x in values if x in net.trace.maybe_unset]
            op.output.extend(name for name in dict.fromkeys(unset) if name not in op.output)
        return op
