"""Every operator as a function of arrays: `opreg.ops.LeakyRelu(x, alpha=0.1)`.

Inputs are never changed. `outputs=n` asks for optional outputs, and `opreg.vjp` differentiates.
"""

import inspect as _inspect
import keyword as _keyword
from collections.abc import Callable as _Callable
from typing import Any as _Any

from opreg.errors import Error as _Error
from opreg.graph import catalogue as _catalogue
from opreg.graph import schema as _schema
from opreg.runtime import eager as _eager


def _signature(schema: _schema.Schema) -> _inspect.Signature:
    parameter = _inspect.Parameter
    parameters = [parameter("inputs", parameter.VAR_POSITIONAL)]
    for each in schema.parameters.values():
        if not _keyword.iskeyword(each.name) and each.name not in ("inputs", "outputs"):
            default = parameter.empty if each.required else each.default
            parameters.append(parameter(each.name, parameter.KEYWORD_ONLY, default=default))
    return _inspect.Signature(
        [*parameters, parameter("outputs", parameter.KEYWORD_ONLY, default=None)]
    )


_made: dict[str, tuple[_schema.Schema, _Callable[..., _Any]]] = {}


def __getattr__(name: str) -> _Callable[..., _Any]:
    if name.startswith("_"):
        raise AttributeError(f"module 'opreg.ops' has no attribute '{name}'")
    try:
        schema = _schema.schema_of(name)
    except _Error as error:
        raise AttributeError(str(error)) from None
    if name in _made and _made[name][0] is schema:  # Or else the operator has been replaced.
        return _made[name][1]

    def function(*inputs: _Any, **args: _Any) -> _Any:
        return _eager.apply(name, *inputs, **args)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = _catalogue.help_text(schema)
    vars(function)["__signature__"] = _signature(schema)
    _made[name] = schema, function
    return function


def __dir__() -> list[str]:
    return _schema.operator_names()
