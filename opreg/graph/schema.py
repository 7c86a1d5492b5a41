"""The registry as Python sees it: each operator's declaration, and the plug-ins that add some."""

import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from opreg import _native
from opreg._threads import imports_once
from opreg.errors import Error, warn
from opreg.graph.arguments import decode
from opreg.graph.tensors import DTYPE_NAMES, OBJECT

ANY_TYPE = (*DTYPE_NAMES, OBJECT)


class Effect(enum.Flag):
    """What stops graph passes from folding, moving or dropping an operator."""

    NONE = 0
    RANDOM = 1
    STATEFUL = 2
    COLLECTIVE = 4
    EXTERNAL = 8  # Touches files or runs the caller's code.


class Port(NamedTuple):
    """An input or an output."""

    name: str
    doc: str = ""
    arity: Literal["one", "optional", "many"] = "one"
    least: int = 1
    data_types: tuple[int, ...] = ANY_TYPE
    like: int = -1  # The port whose type this one must have.


class Parameter(NamedTuple):
    """An argument. `type` is int, float, string, ints, floats, strings, tensor, net or any."""

    name: str
    doc: str = ""
    type: str = "any"
    default: Any = None
    required: bool = False


class InPlace(NamedTuple):
    input: int
    output: int
    required: bool


class Gradient(NamedTuple):
    kind: Literal["rule", "recipe", "zero", "none"]
    type: str
    inputs: list[str]
    outputs: list[str]


@dataclass(frozen=True)
class Schema:
    name: str
    family: str
    doc: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    parameters: dict[str, Parameter]
    in_place: tuple[InPlace, ...]
    effects: Effect
    kernels: frozenset[tuple[int, str]]  # Device types and engines; none for a procedure.
    gradient: Gradient
    traits: Mapping[str, str]  # csrc/core/traits.h says what each means.

    @property
    def min_inputs(self) -> int:
        return sum(port.least for port in self.inputs)

    @property
    def min_outputs(self) -> int:
        return sum(port.least for port in self.outputs)

    def in_place_pairs(self, inputs: int, outputs: int) -> list[InPlace]:
        """Return the in-place rules by blob position, for a use with that many blobs."""
        return [
            InPlace(i, j, rule.required)
            for rule in self.in_place
            for i, j in zip(
                positions(self.inputs, rule.input, inputs),
                positions(self.outputs, rule.output, outputs),
                strict=False,
            )
        ]


def positions(ports: Sequence[Port], port: int, count: int) -> range:
    """Return the positions, among `count` blobs, that belong to one port."""
    many = next((i for i, each in enumerate(ports) if each.arity == "many"), len(ports))
    extra = count - len(ports)
    return range(port + extra * (port > many), min(port + 1 + extra * (port >= many), count))


_schemas: dict[str, Schema] = {}


def load_library(path: str | os.PathLike[str]) -> None:
    """Register the operators of a shared library: all of them, or on an error none."""
    if not os.path.isfile(path):
        raise Error(f"cannot load '{os.fspath(path)}': there is no such file")
    _native.load_library(os.path.abspath(path))
    _schemas.clear()  # It may have added kernels.


def forget_schema(name: str) -> None:
    """Have a declaration read again, since it has been replaced."""
    _schemas.pop(name, None)


def import_entry_points(group: str) -> None:
    """Import what installed packages list in a group. One that is broken spoils no other."""
    from importlib import metadata

    for entry in metadata.entry_points(group=group):
        try:
            loaded = entry.load()
            if isinstance(loaded, (str, os.PathLike)):
                load_library(loaded)
        except Exception as error:
            warn(f"the plug-in '{entry.name}' did not load: {error}")


@imports_once
def _load_plug_ins() -> None:
    """Finding them is slow, so it waits until a name is missing or all are listed."""
    import_entry_points("opreg.plugins")


def is_operator(name: str) -> bool:
    """Whether an operator of that name is registered, by opreg or by a plug-in."""
    if name in _schemas or _native.has_operator(name):
        return True
    _load_plug_ins()
    return _native.has_operator(name)


def operator_names() -> list[str]:
    """Return the name of every registered operator."""
    _load_plug_ins()
    return _native.operator_names()


def _ports(described: list[tuple[Any, ...]]) -> tuple[Port, ...]:
    return tuple(
        Port(name, doc, arity, least, tuple(t for t in ANY_TYPE if bits >> t & 1), like)
        for name, doc, arity, least, bits, like in described
    )


def schema_of(name: str) -> Schema:
    """Return an operator's declaration, or raise with the nearest name."""
    if (schema := _schemas.get(name)) is None:
        is_operator(name)
        family, doc, inputs, outputs, args, in_place, effects, kernels, gradient, traits = (
            _native.describe(name)
        )
        schema = _schemas[name] = Schema(
            name,
            family,
            doc,
            _ports(inputs),
            _ports(outputs),
            {fields[0]: Parameter(*map(decode, fields)) for fields in args},
            tuple(InPlace(*fields) for fields in in_place),
            Effect(effects),
            frozenset(kernels),
            Gradient(*gradient),
            dict(traits),
        )
    return schema


def traits_of(name: str) -> Mapping[str, str]:
    """Return an operator's traits. A net may name an unknown operator, which has none."""
    return schema_of(name).traits if is_operator(name) else {}
