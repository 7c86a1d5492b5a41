"""A net in the form that passes work on, in which nearly every name is written once."""

from __future__ import annotations

import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from opreg import _native
from opreg.graph.arguments import decode, make_argument, raw_value
from opreg.graph.dataflow import all_operators
from opreg.graph.schema import Effect, Schema, is_operator, schema_of
from opreg.graph.tensors import Array
from opreg.proto.caffe2_pb2 import Argument, NetDef, OperatorDef


@dataclass(eq=False)
class Node:
    type: str
    inputs: list[str]
    outputs: list[str]
    args: dict[str, Argument]
    source: OperatorDef  # Gives the name, the device and the engine.

    @classmethod
    def of(cls, op: OperatorDef) -> Node:
        return cls(op.type, op.input[:], op.output[:], {each.name: each for each in op.arg}, op)

    @property
    def schema(self) -> Schema:
        return schema_of(self.type)

    @property
    def effects(self) -> Effect:
        effects = self.schema.effects
        return effects & ~Effect.RANDOM if self.arg("is_test") else effects

    @property
    def channels_last(self) -> bool:
        return str(self.arg("order")).upper() == "NHWC"

    def input(self, i: int) -> str:
        """Return the name of an input, which is empty if it was left out."""
        return self.inputs[i] if i < len(self.inputs) else ""

    def arg(self, name: str) -> Any:
        """Return a declared argument's value, or its default, or None."""
        if name not in self.schema.parameters:
            return None
        if name in self.args:
            return decode(raw_value(self.args[name]))
        return self.schema.parameters[name].default

    def become(self, op_type: str, **args: Any) -> None:
        """Change the type, keep the arguments that the new one declares, and set `args`."""
        self.type = op_type
        self.args = {name: arg for name, arg in self.args.items() if name in self.schema.parameters}
        self.set_args(**args)

    def set_args(self, **args: Any) -> None:
        """Set arguments, and remove those that are None."""
        for name, value in args.items():
            self.args.pop(name, None)
            if value is not None:
                self.args[name] = make_argument(name, value)

    def to_proto(self) -> OperatorDef:
        op = OperatorDef(type=self.type, input=self.inputs, output=self.outputs)
        op.arg.extend(self.args.values())
        if self.source.name:
            op.name = self.source.name
        if self.source.HasField("device_option"):
            op.device_option.CopyFrom(self.source.device_option)
        if self.source.engine and self.source.type == self.type:
            op.engine = self.source.engine
        return op


def aligned_copy(value: Array) -> Array:
    """Return a copy in a tensor's own memory, which is aligned for the widest vectors."""
    copy: Array = _native.Workspace().allocate("copy", np.empty(0, value.dtype), value.shape)
    copy[...] = value
    return copy


def is_transparent(net: NetDef) -> bool:
    """Whether the net names every blob that it touches. Load and Python operators need not."""
    return all(
        is_operator(op.type) and (op.type in ("If", "While") or schema_of(op.type).kernels)
        for op in all_operators(net.op)
    )


def _pinned_names(node: Node) -> Iterable[str]:
    """Return the blobs whose names, or whose memory, are part of what the operator does."""
    if not node.schema.kernels or node.type == "Alias" or node.effects & ~Effect.RANDOM:
        return [name for op in all_operators([node.source]) for name in (*op.input, *op.output)]
    if node.effects:
        return node.outputs  # The name of the output selects the random numbers.
    pairs = node.schema.in_place_pairs(len(node.inputs), len(node.outputs))
    return [node.outputs[pair.output] for pair in pairs if pair.required]


class Graph:
    """The operators of a transparent net, and the weights that they read.

    A name in `variables` may be written many times, or hold state from one run to the next: passes
    leave alone every operator that touches one. Any other name is written at most once, so its
    reader may move later without seeing another value.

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
        self._net = net
        self.winograd = winograd
        self.nodes = [Node.of(op) for op in net.op]
        self.keep = set(keep)
        self.baked: set[str] = set()  # The constants that others were computed from.
        self.added: set[str] = set()  # By `add_constant`.
        self._derived: dict[tuple[str, str], str] = {}
        self._suffix, self._names = f"@{os.urandom(4).hex()}.", itertools.count()

        written: set[str] = set()
        read_first: set[str] = set()
        for node in self.nodes:
            read_first.update(name for name in node.inputs if name not in written)
            written.update(node.outputs)
        state = (read_first & written) - (set(fed) - self.keep)
        self.variables = state.union(*map(_pinned_names, self.nodes)) - {""}
        self.constants = weights
        for name in {*fed, *written, *self.variables}:
            weights.pop(name, None)
        self._write_names_once(read_first)
        self.set_nodes(self.nodes)

    def _write_names_once(self, read_first: set[str]) -> None:
        """Give a new name to every version of a blob but the last."""
        writes_left = Counter(name for node in self.nodes for name in node.outputs)
        current: dict[str, str] = {}
        for node in self.nodes:
            node.inputs = [current.get(name, name) for name in node.inputs]
            for j, name in enumerate(node.outputs):
                if name and name not in self.variables:
                    writes_left[name] -= 1
                    renamed = writes_left[name] or name in read_first
                    node.outputs[j] = current[name] = self.new_name(name) if renamed else name

    def set_nodes(self, nodes: Iterable[Node]) -> None:
        """Replace the operators. Every pass ends with this, which counts the readers again."""
        self.nodes = list(nodes)
        self.uses = Counter(name for node in self.nodes for name in node.inputs if name)
        self.uses.update(self.keep)
        for name in self.constants.keys() - self.uses.keys():
            del self.constants[name]

    def new_name(self, hint: str) -> str:
        """Return a name that no other net has, even one that another process optimized."""
        return f"{hint.partition('@')[0]}{self._suffix}{next(self._names)}"

    def is_free(self, node: Node) -> bool:
        """Whether the operator is a function of values that never change, on the usual kernels."""
        if node.effects or not self.variables.isdisjoint((*node.inputs, *node.outputs)):
            return False
        own = node.source.device_option
        device = (own if own.HasField("device_type") else self._net.device_option).device_type
        asked = {(device, engine) for engine in ("", *node.source.engine.split(","))}
        return bool(node.schema.kernels) and node.schema.kernels & asked <= {(0, "")}

    def bake(self, name: str) -> Array:
        """Return a constant in order to compute from it, in place of one reader."""
        self.baked.add(name)
        self.uses[name] -= 1
        return self.constants[name] if self.uses[name] else self.constants.pop(name)

    def add_constant(self, hint: str, value: Array) -> str:
        """Return the name of a new constant that has one reader."""
        name = self.new_name(hint)
        self.constants[name], self.uses[name] = aligned_copy(value), 1
        self.added.add(name)
        return name

    def derive(self, name: str, how: str, compute: Callable[[Array], Array]) -> str:
        """Bake a constant into a new one, which all who ask with the same `how` share."""
        value, known = self.bake(name), self._derived.get((name, how), "")
        if known in self.constants:
            self.uses[known] += 1
        else:
            known = self._derived[name, how] = self.add_constant(name, compute(value))
        return known

    def to_proto(self) -> NetDef:
        net = NetDef(name=self._net.name, op=[node.to_proto() for node in self.nodes])
        if self._net.HasField("device_option"):
            net.device_option.CopyFrom(self._net.device_option)
        return net
