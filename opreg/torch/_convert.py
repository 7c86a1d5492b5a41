"""Putting opreg's tables in place of PyTorch's."""

import functools
from typing import Any

from torch import nn

from opreg.errors import warn
from opreg.torch._tables import Embedding, EmbeddingBag, Table, check_storage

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


def convert(model: Any, storage: Any = None) -> Any:
    """Make each Embedding and EmbeddingBag in `model` one of opreg's, in place, and return it.

    The modules and their parameters stay the same objects. `storage` is the type to keep rows in,
    such as `torch.float16`. A subclass with its own `forward` is left alone, and so is a table
    whose weight is computed. A table that is tied to another kind of layer keeps its type.
    """
    tables, others = [], set()
    for name, module in model.named_modules():
        kind = _converted_class(module.__class__)
        if kind and "weight" in module._parameters and "forward" not in vars(module):
            tables.append((name, module, kind))
        else:
            others.update(module.parameters(recurse=False))
    for _, module, _ in tables if storage is not None else ():
        if module.weight not in others:
            check_storage(module.weight, storage)
    for name, module, kind in tables:
        tied = module.weight in others
        module.__class__ = kind
        module.sparse = not tied  # The other layer makes its gradient dense.
        if not tied:
            Table._store_as(module, storage)
        elif storage not in (None, module.weight.dtype):
            warn(f"'{name}' stays {module.weight.dtype}, since another layer shares its weight")
    return model
