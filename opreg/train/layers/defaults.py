"""Default arguments for layers: the model's, then those of each `arg_scope`, innermost last."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, TypeVar, cast

Layer = Callable[..., Any]
L = TypeVar("L", bound=Layer)

_scopes: ContextVar[Mapping[str, Mapping[str, Any]]] = ContextVar(
    "arg_scope", default=MappingProxyType({})
)


@contextlib.contextmanager
def arg_scope(single_helper_or_list: Layer | Iterable[Layer], **kwargs: Any) -> Iterator[None]:
    """Give some layers default arguments, in this thread: `with arg_scope([conv], pad=1):`."""
    given = single_helper_or_list
    scopes = dict(_scopes.get())
    for layer in [given] if callable(given) else given:
        scopes[layer.__name__] = {**scopes.get(layer.__name__, {}), **kwargs}
    token = _scopes.set(scopes)
    try:
        yield
    finally:
        _scopes.reset(token)


def get_current_scope() -> dict[str, dict[str, Any]]:
    """Return a copy of the defaults that `arg_scope` has given, by the layer's name."""
    return {layer: dict(defaults) for layer, defaults in _scopes.get().items()}


def with_defaults(layer: L) -> L:
    """Wrap a function whose first argument is a model, so that it receives the defaults."""
    parameters = inspect.signature(layer).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    names = list(parameters)

    @functools.wraps(layer)
    def call(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("model")
        general = getattr(model, "arg_scope", {})
        defaults = {name: general[name] for name in general if takes_any or name in parameters}
        defaults.update(_scopes.get().get(layer.__name__, {}))
        for name in names[: len(args)]:
            defaults.pop(name, None)
        return layer(*args, **defaults | kwargs)

    return cast(L, call)
