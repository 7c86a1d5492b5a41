"""Putting opreg's tables in place of PyTorch's."""

import functools
from typing import Any

from torch import nn

from opreg.errors import warn
from opreg.io.files import FilePath
from opreg.torch._distributed.modules import ShardedTable
from opreg.torch._growing import Growing
from opreg.torch._tables import Embedding, EmbeddingBag, check_storage

_OURS: dict[Any, Any] = {nn.Embedding: Embedding, nn.EmbeddingBag: EmbeddingBag}


@functools.cache
def _converted_class(kind: Any) -> Any:
    """Return the class that a module of this one becomes, or None if it stays as it is."""
    for theirs, ours in _OURS.items():
        if kind is theirs:
            return ours
        if issubclass(kind, ours):
            return kind if kind.forward is ours.forward else None
        if issubclass(kind, theirs) and kind.forward is theirs.forward:
            # No module has the new class, so pickle must be told how to make it again.
            def reduce(self: Any, _: int) -> tuple[Any, ...]:
                return _new_converted, (kind,), self.__getstate__()

            return type(kind.__name__, (kind, ours), {"__reduce_ex__": reduce})
    return None


def _new_converted(kind: type) -> Any:
    """Pickles name this function."""
    return object.__new__(_converted_class(kind) or kind)


def _is_convertible(module: Any) -> bool:
    known = _converted_class(module.__class__) is not None
    return known and "weight" in module._parameters and "forward" not in vars(module)


def tables_in(model: Any) -> list[tuple[str, Any]]:
    """Return, with their names, the tables whose lookups are known to be plain ones."""
    modules, own = model.named_modules(), (Growing, ShardedTable)
    return [(name, x) for name, x in modules if _is_convertible(x) or isinstance(x, own)]


def convert(model: Any, storage: Any = None, folder: FilePath | None = None) -> Any:
    """Make each Embedding and EmbeddingBag in `model` one of opreg's, in place, and return it.

    The modules and their parameters stay the same objects. `storage` is the type to keep rows in,
    such as `torch.float16`, and `folder` moves them to mapped files. A subclass with its own
    `forward` is left alone, and so is a table whose weight is computed. A table that is tied to
    another kind of layer keeps its type.
    """
    tables = tables_in(model)
    layers = set(model.modules()) - {module for _, module in tables}
    others = {param for layer in layers for param in layer.parameters(recurse=False)}
    for _, module in tables if storage is not None else ():
        if module.weight not in others:
            check_storage(module.weight, storage)
    for name, module in tables:
        tied = module.weight in others
        module.__class__ = _converted_class(module.__class__) or module.__class__
        module.sparse = not tied  # The other layer makes its gradient dense.
        if not tied:
            module._store_as(storage, folder)
        elif storage not in (None, module.weight.dtype):
            warn(f"'{name}' stays {module.weight.dtype}, since another layer shares its weight")
    return model
