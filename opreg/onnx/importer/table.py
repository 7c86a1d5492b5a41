"""The table that says how each ONNX operator is lowered, by name and opset.

    rename("Neg", to="Negative")

    @lowering("Softmax", since=13)
    def softmax(g: Builder, n: Node) -> Value:
        return g.Softmax(n.inputs[0], axis=n["axis"], single_axis=1)

An entry serves from its opset until the next entry's. An operator without one is expanded into
ONNX's own function body, as is a node whose lowering returns None.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import onnx
from onnx.defs import OpSchema

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.graph.tensors import DType
from opreg.onnx.importer.builder import MAX_RANK, Builder
from opreg.onnx.tensors import Unsupported

# The entries have been checked against the opsets up to this one. A later version of an operator
# may mean something else, so only its function body is trusted.
NEWEST_OPSET = 29


@dataclass
class Node:
    """An ONNX node, as a lowering sees it. `n["axis"]` is an attribute, its default, or None."""

    schema: OpSchema
    inputs: list[Any]  # Values, with None for each optional input that is left out.
    outputs: list[str]
    attributes: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.attributes.get(name)

    @property
    def type(self) -> str:
        return self.schema.name

    def wants(self, j: int) -> bool:
        return j < len(self.outputs) and bool(self.outputs[j])

    def operand(self, name: str) -> Any:
        """Return what is an attribute in early opsets and an input in later ones, or None."""
        names = [formal.name for formal in self.schema.inputs]
        return self.inputs[names.index(name)] if name in names else self[name]

    def ints(self, name: str, count: int, default: int = 0) -> list[int]:
        values = self[name] or [default] * count
        if len(values) != count:
            raise Error(f"{name} must have {count} values, got {len(values)}")
        return values

    def rank(self, i: int = 0) -> int:
        if self.inputs[i].rank is None:
            raise Unsupported("an input of unknown rank")
        return self.inputs[i].rank

    def dtype(self, i: int = 0) -> DType:
        if self.inputs[i].dtype is None:
            raise Unsupported("an input of unknown type")
        return self.inputs[i].dtype

    def axes_after(self, axis: int, i: int = 0) -> int:
        """Return how many axes of an input follow `axis`."""
        count = -axis - 1 if axis < 0 else self.rank(i) - axis - 1
        if not -1 <= count < MAX_RANK:
            raise Error(f"axis {axis} is out of range")
        return count


Results = Value | Sequence[Value | None] | None
Lowering = Callable[[Builder, Node], Results]
L = TypeVar("L", bound=Lowering)


class Entry(NamedTuple):
    lower: Lowering
    renamed_to: str = ""


_table: dict[str, dict[int, Entry]] = {}
_as_stored: set[str] = set()
_extensions: dict[str, Callable[[], OpSchema]] = {}
_KINDS = {
    int: "INT",
    float: "FLOAT",
    list[int]: "INTS",
    list[float]: "FLOATS",
    list[str]: "STRINGS",
}


def _qualified(domain: str, op_type: str) -> str:
    return f"{domain}.{op_type}" if domain else op_type


def lowering(*op_types: str, since: int = 1) -> Callable[[L], L]:
    def register(function: L) -> L:
        for op_type in op_types:
            _table.setdefault(op_type, {})[since] = Entry(function)
        return function

    return register


def rename(
    *op_types: str, to: str = "", since: int = 1, args: dict[str, str] | None = None, **fixed: Any
) -> None:
    """Lower to one operator with the same inputs.

    `args` maps the attributes that matter to its arguments, and `fixed` sets other arguments.
    """

    def lower(g: Builder, n: Node) -> Results:
        given = {argument: n[attribute] for attribute, argument in (args or {}).items()}
        return g.call(to or n.type, *n.inputs, outputs=len(n.outputs), **given, **fixed)

    for op_type in op_types:
        _table.setdefault(op_type, {})[since] = Entry(lower, to or op_type)


def extension(name: str, inputs: str, outputs: str = "Y", /, **attributes: Any) -> Callable[[L], L]:
    """Declare and lower an operator that ONNX does not define, such as "com.microsoft.Gelu".

    Ports are listed between spaces, with "?" after optional ones and "..." after a variadic one. An
    attribute is given by its default, or else by its type, such as `list[int]`.
    """
    _extensions[name] = functools.cache(lambda: _declared(name, inputs, outputs, attributes))
    return lowering(name)


def _declared(name: str, inputs: str, outputs: str, attributes: dict[str, Any]) -> OpSchema:
    def ports(listed: str) -> list[OpSchema.FormalParameter]:
        options = OpSchema.FormalParameterOption
        by_mark = {"?": options.Optional, ".": options.Variadic}
        return [
            OpSchema.FormalParameter(
                port.rstrip("?."),
                "tensor(float)",
                param_option=by_mark.get(port[-1], options.Single),
            )
            for port in listed.split()
        ]

    declared = [
        OpSchema.Attribute(key, getattr(OpSchema.AttrType, _KINDS[given]), required=False)
        if given in _KINDS
        else OpSchema.Attribute(key, onnx.helper.make_attribute(key, given))
        for key, given in attributes.items()
    ]
    domain, _, op_type = name.rpartition(".")
    return OpSchema(
        op_type, domain, 1, inputs=ports(inputs), outputs=ports(outputs), attributes=declared
    )


def extension_schema(domain: str, op_type: str) -> OpSchema | None:
    declare = _extensions.get(_qualified(domain, op_type))
    return declare() if declare else None


def lower_as(
    g: Builder,
    op_type: str,
    inputs: list[Any],
    attributes: dict[str, Any],
    outputs: Sequence[str] = "Y",
) -> Any:
    """Lower as one of ONNX's own operators, as opset 17 has it."""
    schema = onnx.defs.get_schema(op_type, 17)
    defaults = {
        key: onnx.helper.get_attribute_value(each.default_value)
        for key, each in schema.attributes.items()
        if each.default_value.type
    }
    entry = entry_for(schema)
    assert entry is not None
    results = entry.lower(g, Node(schema, inputs, list(outputs), defaults | attributes))
    return results[0] if isinstance(results, list) and len(results) == 1 else results


def as_stored(*op_types: str) -> None:
    """Give these their halves as they are. Other operators get them widened to float32."""
    _as_stored.update(op_types)


def takes_halves(schema: OpSchema) -> bool:
    return entry_for(schema) is not None and _qualified(schema.domain, schema.name) in _as_stored


def same(*names: str) -> dict[str, str]:
    """Return the `args` of attributes that keep their names."""
    return {name: name for name in names}


def entry_for(schema: OpSchema) -> Entry | None:
    if schema.since_version > NEWEST_OPSET:
        return None
    entries = _table.get(_qualified(schema.domain, schema.name), {})
    return entries.get(max((v for v in entries if v <= schema.since_version), default=0))
