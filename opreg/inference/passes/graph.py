"""A net as the passes see it: the IR, with its weights as constants and a count of readers."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from opreg import _native
from opreg.graph.builder import Builder
from opreg.graph.dataflow import all_operators
from opreg.graph.ir import Block, Node, Reader, Value, trimmed
from opreg.graph.schema import Effect, is_operator, schema_of
from opreg.graph.tensors import Array
from opreg.inference.labels import Label
from opreg.proto.caffe2_pb2 import NetDef

_HOLD_NETS = {"branches", "loop", "scoped"}


def aligned_copy(value: Array) -> Array:
    """Return a copy in a tensor's own memory, which is aligned for the widest vectors."""
    copy: Array = _native.Workspace().allocate("copy", np.empty(0, value.dtype), value.shape)
    copy[...] = value
    return copy


def is_transparent(net: NetDef) -> bool:
    """Whether the net names every blob that it touches. Load and Python operators need not."""
    schemas = (is_operator(op.type) and schema_of(op.type) for op in all_operators(net.op))
    return all(s and (s.kernels or s.traits.keys() & _HOLD_NETS) for s in schemas)


def _pinned(node: Node) -> Iterable[Value | None]:
    """Return the values whose names, or whose memory, are part of what the operator does."""
    if node.blocks or node.has("aliases") or node.effects & ~Effect.RANDOM:
        access = node.access
        return access.reads | access.writes
    if node.effects:
        return node.outputs  # The name of the output selects the random numbers.
    pairs = node.schema.in_place_pairs(len(node.inputs), len(node.outputs))
    return [node.outputs[pair.output] for pair in pairs if pair.required]


class Graph:
    """The nodes of a transparent net, and the weights that they read.

    A blob that holds state from one run to the next, or is pinned, is a variable: passes leave
    alone every node that touches one. Any other value gets a blob to itself, so its reader may move
    later without seeing another value.

    `fed` names the blobs that are set anew before each run. The graph takes `weights` over, and
    lets go of each as soon as nothing reads it.
    """

    def __init__(
        self,
        net: NetDef,
        weights: dict[str, Array],
        fed: Collection[str],
        keep: Collection[str],
        winograd: bool = True,
    ) -> None:
        self._net, self._g, self.winograd = net, Builder(), winograd
        self.baked: set[str] = set()  # The weights that other constants were computed from.
        self.added: set[Value] = set()  # By `add_constant`.
        self.constants: dict[Any, None] = {}  # Values, in order.
        self._derived: dict[tuple[Value, str], Value] = {}
        self._suffix, self._numbers = f"@{os.urandom(4).hex()}.", itertools.count()

        reader = Reader(self._g)
        block = reader.block(net.op)
        self.keep = set(map(reader.read, keep))
        access = block.access
        read_first, written = ({v.name for v in each} for each in (access.reads, access.writes))
        variables = (read_first & written) - (set(fed) - set(keep))
        variables.update(v.name for node in block.nodes for v in _pinned(node) if v)
        self.weights = weights.keys() - {*fed, *written, *variables}
        for name in filter(self.weights.__contains__, weights):
            self.constants[reader.read(name).hold(weights[name])] = None
        weights.clear()
        for value in reader.values:
            value.hint = value.name  # What errors and profiles call it, whatever blob it ends in.
            value.is_variable = value.name in variables
            is_last = reader.current.get(value.name) is value and value.name not in read_first
            if value in access.writes and not (value.is_variable or is_last):
                self.rename(value)
        self.set_nodes(block.nodes)

    def set_nodes(self, nodes: Iterable[Node]) -> None:
        """Replace the nodes. Every pass ends with this, which counts the readers again."""
        self.nodes = list(nodes)
        self.uses = Counter(x for node in self.nodes for x in node.inputs if x)
        self.uses.update(self.keep)
        for constant in self.constants:
            constant.array = constant.array if self.uses[constant] else None
        self.constants = {each: None for each in self.constants if each.array is not None}

    def new_name(self, hint: str) -> str:
        """Return a name that no other net has, even one that another process optimized."""
        return f"{hint.partition('@')[0]}{self._suffix}{next(self._numbers)}"

    def rename(self, value: Value) -> None:
        value.name = self.new_name(value.name)

    def new_value(self, hint: str) -> Value:
        return Value(self._g, name=self.new_name(hint), hint=hint.partition("@")[0])

    def is_free(self, node: Node) -> bool:
        """Whether the node is a function of values that never change, on the usual kernels."""
        if node.effects or any(v and v.is_variable for v in (*node.inputs, *node.outputs)):
            return False
        own = node.origin.device_option
        device = (own if own.HasField("device_type") else self._net.device_option).device_type
        asked = {(device, engine) for engine in ("", *node.origin.engine.split(","))}
        return bool(node.schema.kernels) and node.schema.kernels & asked <= {(0, "")}

    def makers(self) -> dict[Value, Node]:
        """Return the free nodes that have one output, by that output."""
        nodes = (node for node in self.nodes if len(node.outputs) == 1 and self.is_free(node))
        return {node.outputs[0]: node for node in nodes}

    def rely_on(self, *constants: Value) -> None:
        """Note that the new net is right only as long as these keep their values."""
        self.baked.update(self.weights.intersection(each.name for each in constants))

    def bake(self, constant: Value) -> Array:
        """Return a constant's array in order to compute from it, in place of one reader."""
        array = constant.array
        assert array is not None
        self.rely_on(constant)
        self.uses[constant] -= 1
        constant.array = array if self.uses[constant] else None
        return array

    def add_constant(self, hint: str, array: Array) -> Value:
        """Return a new constant that has one reader."""
        constant = self.new_value(hint).hold(aligned_copy(array))
        self.constants[constant], self.uses[constant] = None, 1
        self.added.add(constant)
        return constant

    def derive(self, constant: Value, how: str, compute: Callable[[Array], Array]) -> Value:
        """Bake a constant into a new one, which all who ask with the same `how` share."""
        array, known = self.bake(constant), self._derived.get((constant, how))
        if known and known.array is not None:
            self.uses[known] += 1
        else:
            known = self._derived[constant, how] = self.add_constant(constant.name, compute(array))
        return known

    def labels(self) -> list[Label]:
        def names(values: list[Any]) -> list[str]:
            return [value.hint if value else "" for value in trimmed(values)]

        return [Label(n.type, n.origin.name, names(n.inputs), names(n.outputs)) for n in self.nodes]

    def to_proto(self) -> NetDef:
        net = NetDef(name=self._net.name, op=Block(self.nodes).to_ops(lambda value: value.name))
        if self._net.HasField("device_option"):
            net.device_option.CopyFrom(self._net.device_option)
        return net
