"""Choosing the optimizer of the parameters that are created in a block."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType

__all__ = ["DEFAULT_OPTIM", "UseOptimizer"]

DEFAULT_OPTIM = "DEFAULT"

Update = Callable[..., None]

_by_tag: ContextVar[Mapping[str, Update]] = ContextVar("optimizers", default=MappingProxyType({}))


@contextlib.contextmanager
def UseOptimizer(optimizers: Update | Mapping[str, Update]) -> Iterator[None]:
    """Give new parameters this optimizer, or one for each tag, such as "WEIGHT" or "BIAS".

    It is used in place of the one that is built for the model.
    """
    given = optimizers if isinstance(optimizers, Mapping) else {DEFAULT_OPTIM: optimizers}
    token = _by_tag.set({**_by_tag.get(), **given})
    try:
        yield
    finally:
        _by_tag.reset(token)


def optimizer_for(tags: Iterable[str]) -> Update | None:
    chosen = _by_tag.get()
    return next((chosen[tag] for tag in (*tags, DEFAULT_OPTIM) if tag in chosen), None)
