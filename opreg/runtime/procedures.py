"""Operators written in Python that work on the workspace itself, as Save and Load do."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from opreg import _native
from opreg.graph.arguments import decode
from opreg.graph.schema import Effect, Parameter, Port, forget_schema
from opreg.runtime.workspace import Workspace


class Call(NamedTuple):
    """One use of an operator."""

    workspace: Workspace
    inputs: list[str]
    outputs: list[str]
    args: dict[str, Any]  # Every declared argument is there, as its default if not given.


Run = Callable[[], None]
Factory = Callable[[Call], Callable[..., None]]
F = TypeVar("F", bound=Factory)


def _port_fields(port: Port) -> tuple[Any, ...]:
    bits = sum(1 << data_type for data_type in port.data_types)
    return port.name, port.doc, port.arity, port.least, bits


def procedure(
    name: str,
    *,
    family: str,
    inputs: Sequence[Port] = (),
    outputs: Sequence[Port] = (),
    parameters: Sequence[Parameter] = (),
    ignored_args: Sequence[str] = (),
    effects: Effect = Effect.EXTERNAL,
    gradient: Literal["rule", "zero", "none"] = "none",
    traits: Mapping[str, str] | None = None,
    doc: str | None = None,
    replace: bool = False,
) -> Callable[[F], F]:
    """Register `factory(call)` as an operator, documented by its docstring.

    The factory runs when the operator is created, and returns the function to call on each run.
    With `Effect.RANDOM`, that is passed a 64-bit key to seed its numbers with.
    An `opreg.Error` from either gains the operator's name and place.
    """
    defaults = {parameter.name: parameter.default for parameter in parameters}

    def register(factory: F) -> F:
        def create(
            native: _native.Workspace, xs: list[str], ys: list[str], given: dict[str, Any]
        ) -> Callable[..., None]:
            args = defaults | {key: decode(value) for key, value in given.items()}
            return factory(Call(Workspace.for_operator(native), xs, ys, args))

        declare = _native.replace_procedure if replace else _native.register_procedure
        declare(
            name,
            family,
            " ".join((factory.__doc__ or "").split()) if doc is None else doc,
            [_port_fields(port) for port in inputs],
            [_port_fields(port) for port in outputs],
            parameters,
            ignored_args,
            effects.value,
            gradient,
            list((traits or {}).items()),
            create,
        )
        forget_schema(name)
        return factory

    return register
