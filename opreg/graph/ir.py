"""The one form in which nets are rewritten: values that are written once, nodes, and blocks.

Autodiff, the inference passes, the ONNX importer and sharding all work on it:

    block = Reader(g).block(net.op)     # From OperatorDefs; or add nodes with the Builder `g`.
    ops = block.to_ops(namer(taken))    # Back again. New values get their names only now.

A blob that is written three times becomes three values with one `name`. As long as nodes stay in
order, giving each value its name again is right. Code that moves a node, or reads a value after its
blob is overwritten, must first give one of the two another name.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from opreg.graph.arguments import argument_values, fill_argument
from opreg.graph.blobs import UniqueNames
from opreg.graph.dataflow import Access, access_of, in_order, operator_access, shared_nets
from opreg.graph.schema import Effect, Schema, schema_of, traits_of
from opreg.graph.tensors import Array, DType
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef

if TYPE_CHECKING:
    from opreg.graph.builder import Builder

SMALL = 64  # The most elements in a constant that is computed with while building.

Shape = tuple[int | None, ...]
T = TypeVar("T")
V = TypeVar("V", bound="Value")


def _arithmetic(op_type: str, swap: bool = False) -> Callable[[V, Any], V]:
    def method(self: V, other: Any) -> Any:
        return self.g.arithmetic(op_type, *((other, self) if swap else (self, other)))

    return method


@dataclass(eq=False, repr=False)
class Value:
    """One version of a blob, and what is known of it.

    Arithmetic and comparisons add nodes to `g`, with NumPy's broadcasting.
    """

    g: Builder
    dtype: DType | None = None
    shape: Shape | None = None  # With None for a size that is not known.
    array: Array | None = None  # Of a constant, which no node writes.
    is_weight: bool = False  # Training or the caller may replace the array.
    name: str = ""  # Of its blob. A new value has none, and is named last, after `hint`.
    hint: str = ""
    previous: Value | None = None  # The value whose blob it overwrites.
    # Its blob may be written again at any time, as a loop's state is. Nodes on it stay in place.
    is_variable: bool = False

    __add__, __radd__ = _arithmetic("Add"), _arithmetic("Add", swap=True)
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", swap=True)
    __mul__, __rmul__ = _arithmetic("Mul"), _arithmetic("Mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", swap=True)
    __lt__, __le__, __gt__, __ge__ = map(_arithmetic, ("LT", "LE", "GT", "GE"))

    def __neg__(self) -> Value:
        return self.g.Negative(self)

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def known(self) -> Array | None:
        """Its values, if they are few and fixed, and so may be built into an argument."""
        if self.array is None or self.is_weight or self.array.size > SMALL:
            return None
        return self.array

    def hold(self, array: Array) -> Value:
        """Make it a constant."""
        self.array, self.dtype, self.shape = array, array.dtype, array.shape
        return self


Namer = Callable[[Value], str]


def namer(taken: Iterable[str]) -> Namer:
    """Return a function that gives a value's name, choosing one outside `taken` if it has none."""
    unique = UniqueNames(set(taken))

    def name_of(value: Value) -> str:
        if not value.name:
            previous = value.previous
            value.name = name_of(previous) if previous else unique.take(value.hint or "value")
        return value.name

    return name_of


def trimmed(values: Iterable[T | None]) -> list[T | None]:
    """Drop the Nones at the end, since an operator's forms are told apart by the count."""
    listed = list(values)
    while listed and listed[-1] is None:
        listed.pop()
    return listed


class Node:
    """One use of an operator. None stands for an optional input or output that is left out.

    `origin` is the operator that it was read from, or made for. That gives its name, which errors
    show, its device and its seed; and its engine, as long as the type is the same.
    """

    def __init__(
        self,
        op_type: str,
        inputs: Iterable[Value | None],
        outputs: Iterable[Value | None],
        args: dict[str, Any] | None,
        origin: OperatorDef,
    ) -> None:
        self.type, self.origin = op_type, origin
        self.inputs: list[Any] = trimmed(inputs)
        self.outputs: list[Any] = list(outputs)
        self.blocks: dict[str, Block] = {}  # The arguments that are nets, which `args` leaves out.
        self.unlisted: list[Value] = []  # Outputs that its blocks write, and `outputs` lacks.
        if args is not None:
            self.blocks = {key: arg for key, arg in args.items() if isinstance(arg, Block)}
            self.args = {k: v for k, v in args.items() if v is not None and k not in self.blocks}

    @functools.cached_property
    def args(self) -> dict[str, Any]:
        """The arguments that were given. They are read late, as a fill's may be a whole weight."""
        return argument_values(each for each in self.origin.arg if each.name not in self.blocks)

    @property
    def schema(self) -> Schema:
        return schema_of(self.type)

    @property
    def effects(self) -> Effect:
        effects = self.schema.effects
        return effects & ~Effect.RANDOM if self.arg("is_test") else effects

    @property
    def access(self) -> Access[Value]:
        """All the values that it reads and writes, those of its blocks too."""
        blocks = {key: block.access for key, block in self.blocks.items()}
        return operator_access(self.type, self.inputs, [*self.outputs, *self.unlisted], blocks)

    @property
    def is_channels_last(self) -> bool:
        return str(self.arg("order")).upper() == "NHWC"

    def has(self, trait: str) -> bool:
        return trait in self.schema.traits

    def input(self, i: int) -> Any:
        return self.inputs[i] if i < len(self.inputs) else None

    def ports(self) -> dict[str, Value]:
        """Return the given inputs by the names of their ports, none of which may be variadic."""
        return {port.name: x for port, x in zip(self.schema.inputs, self.inputs, strict=False) if x}

    def arg(self, name: str) -> Any:
        """Return a declared argument's value, or its default, or None."""
        declared = self.schema.parameters.get(name)
        return declared and self.args.get(name, declared.default)

    def set_args(self, **args: Any) -> None:
        """Set arguments, and remove those that are None."""
        self.args = {key: arg for key, arg in (self.args | args).items() if arg is not None}

    def become(self, op_type: str, **args: Any) -> None:
        """Change the type, keep the arguments that the new one declares, and set `args`."""
        self.type = op_type
        self.set_args(**dict.fromkeys(self.args.keys() - self.schema.parameters.keys()) | args)

    def to_proto(self, name_of: Namer) -> OperatorDef:
        inputs, outputs = (
            [name_of(value) if value else "" for value in trimmed(values)]
            for values in (self.inputs, self.outputs)
        )
        is_same = self.origin.type == self.type
        inherited = {
            described.name: value
            for described, value in self.origin.ListFields()
            if described.name in _INHERITED or (is_same and described.name not in _OWN)
        }
        op = OperatorDef(type=self.type, input=inputs, output=outputs, **inherited)
        for key, arg in self.args.items():
            fill_argument(op.arg.add(), key, arg)
        for key, block in self.blocks.items():
            net = NetDef(name=block.origin.name or key, op=block.to_ops(name_of))
            if block.origin.HasField("device_option"):
                net.device_option.CopyFrom(block.origin.device_option)
            fill_argument(op.arg.add(), key, net)
        return op


_OWN = {"type", "input", "output", "arg"}
_INHERITED = {"name", "device_option", "debug_info", "is_gradient_op"}


@dataclass(eq=False)
class Block:
    """The nodes of one net. A nested one reads the values around it directly.

    What it writes reaches the outside as outputs of its node, which are the next values of those
    blobs. In a loop, a value from outside stands for its blob as each pass finds it.
    """

    nodes: list[Node] = field(default_factory=list)
    origin: NetDef = field(default_factory=NetDef)  # Gives a nested net its name and device.

    @property
    def access(self) -> Access[Value]:
        """Its `reads` are the inputs and constants, which nothing in it has written by then."""
        return in_order(node.access for node in self.nodes)

    def to_ops(self, name_of: Namer) -> list[OperatorDef]:
        return [node.to_proto(name_of) for node in self.nodes]


class Reader:
    """Turns OperatorDefs into nodes, whose values belong to `g` but which are not added to it."""

    def __init__(self, g: Builder) -> None:
        self.values: list[Value] = []  # All of them, in order.
        self.current: dict[str, Value] = {}  # What each blob holds after the operators so far.
        self._g = g

    def read(self, name: str) -> Value:
        return self.current.get(name) or self.write(name)

    def write(self, name: str) -> Value:
        self.current[name] = Value(self._g, name=name, previous=self.current.get(name))
        self.values.append(self.current[name])
        return self.current[name]

    def block(self, ops: Sequence[OperatorDef]) -> Block:
        return Block(list(map(self.node, ops)))

    def node(self, op: OperatorDef) -> Node:
        node = Node(op.type, [self.read(x) if x else None for x in op.input], [], None, op)
        unlisted = self._read_blocks(node, nets) if (nets := shared_nets(op)) else []
        node.outputs = [self.write(y) if y else None for y in op.output]
        node.unlisted = list(map(self.write, unlisted))
        return node

    def _read_blocks(self, node: Node, nets: dict[str, NetDef]) -> list[str]:
        """Return the blobs that the nets write, and that the operator does not list."""
        access, first = access_of(node.origin), traits_of(node.type).get("loop")
        for name in access.reads:
            self.read(name)
        before = {name: self.current.get(name) for name in access.writes}
        # A loop's body sees what its first net wrote. A branch sees nothing of another's.
        for key in sorted(nets, key=lambda key: key != first):
            node.blocks[key] = Block(list(map(self.node, nets[key].op)), nets[key])
            if key != first or len(nets) == 1:
                self._restore(before)
        listed = set(node.origin.output)
        return [name for name in access.writes if name not in listed]

    def _restore(self, before: dict[str, Value | None]) -> None:
        for name, value in before.items():
            if value:
                self.current[name] = value
            else:
                self.current.pop(name, None)
