"""Lookups as nodes of PyTorch's autograd, whose gradients are sparse, summed and float32."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import once_differentiable

from opreg.torch._host import host


class Request(NamedTuple):
    """What to read from one table, and the first column of the result that it fills."""

    ids: Any
    offsets: Any = None  # Or one length for all the bags. With None, each id is a bag.
    weights: Any = None
    mean: bool = False
    padding: int = -1  # An id that is left out of bags. Alone it is read, and gets no gradient.
    column: int = 0


class _Uses:
    """The nodes that have read one table.

    Autograd would add their sparse gradients, which takes longer than making them. So each node
    leaves its part here, and the last that a backward pass runs sums them all.
    """

    def __init__(self) -> None:
        self.nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._passes: dict[int, tuple[set[int], list[Any]]] = {}

    def add(self, node: Any, parts: list[Any]) -> list[Any]:
        """Return all the parts of this pass if the node is its last, and otherwise none."""
        number = torch._C._current_graph_task_id()
        if number not in self._passes:
            if len(self.nodes) == 1:
                return parts
            to_come = {id(each) for each in self.nodes if torch._C._will_engine_execute_node(each)}
            self._passes[number] = to_come, []
        to_come, left = self._passes[number]
        to_come.discard(id(node))
        left += parts
        return [] if to_come else self._passes.pop(number)[1]


_uses: weakref.WeakValueDictionary[int, _Uses] = weakref.WeakValueDictionary()


def _read(tables: Sequence[Any], requests: Sequence[tuple[int, Request]], shape: Any) -> Any:
    result = torch.empty(shape, dtype=torch.float32, device="cpu")
    lookups = [
        (tables[k], each if each.padding < 0 or each.offsets is not None else Request(each.ids))
        for k, each in requests
    ]
    host.look_up(lookups, result, torch.get_num_threads())
    return result


def _sparse(ids: Any, rows: Any, shape: Any) -> Any:
    return torch.sparse_coo_tensor(ids, rows, shape, device=rows.device, check_invariants=False)


def sum_rows(tables: list[tuple[int, int, list[tuple[Request, Any]]]]) -> list[Any]:
    """Return a sparse gradient for each table's (rows, width, requests with their gradients)."""
    sums = host.sum_gradients(tables, torch.get_num_threads())
    return [
        _sparse(torch.from_numpy(ids), torch.from_numpy(rows), table[:2])
        for table, (ids, rows) in zip(tables, sums, strict=True)
    ]


def _spread(ids: Any, grad: Any, padding: int, shape: Any) -> Any:
    """Return the gradient of an unpooled lookup, by PyTorch's own operators."""
    ids, rows = ids.flatten().long(), grad.reshape(ids.numel(), shape[1])
    kept = ids != padding if padding >= 0 else slice(None)
    return _sparse(ids[kept][None], rows[kept].clone(), shape)


class _Lookup(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, requests: list[tuple[int, Request]], shape: Any, *tables: Any) -> Any:
        ctx.requests = requests
        ctx.tables = []
        for table in tables:
            uses = _uses.get(id(table))
            if uses is None:
                uses = _uses[id(table)] = _Uses()
            uses.nodes.add(ctx)
            ctx.tables.append((uses, table.shape))
        return _read(tables, requests, shape)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        if not torch.is_grad_enabled():
            return None, None, *_gradients(ctx, grad)
        if any(request.offsets is not None for _, request in ctx.requests):
            return None, None, *once_differentiable(_gradients)(ctx, grad)
        # This pass is itself being recorded. The node may still be the last of its table's.
        ((_, request),), ((_, shape),) = ctx.requests, ctx.tables
        own, (others,) = _spread(request.ids, grad, request.padding, shape), _gradients(ctx, None)
        return None, None, own if others is None else own + others


def _gradients(ctx: Any, grad: Any) -> tuple[Any, ...]:
    parts: list[list[Any]] = [[] for _ in ctx.tables]
    if grad is not None:
        if grad.ndim != 2 or grad.stride(1) != 1:
            grad = grad.contiguous()
        for k, request in ctx.requests:
            parts[k].append((request, grad))
    ready = {
        k: (*shape, found)
        for k, (uses, shape) in enumerate(ctx.tables)
        if (found := uses.add(ctx, parts[k])) and ctx.needs_input_grad[2 + k]
    }
    gradients = dict(zip(ready, sum_rows(list(ready.values())), strict=True))
    return tuple(map(gradients.get, range(len(parts))))


def _own_copy(x: Any) -> Any:
    return x.clone(memory_format=torch.contiguous_format) if isinstance(x, torch.Tensor) else x


def _contiguous(x: Any) -> Any:
    return x.contiguous() if isinstance(x, torch.Tensor) else x


def look_up(tables: Sequence[Any], requests: Sequence[tuple[int, Request]], shape: Any) -> Any:
    """Return float32 rows of `shape`. Each request comes with the number of its table.

    The tables are distinct parameters on the CPU. All are read in one parallel loop.
    """
    recording = torch.is_grad_enabled() and any(table.requires_grad for table in tables)
    # The caller may overwrite its tensors before the backward pass.
    keep = _own_copy if recording else _contiguous
    kept = [(k, Request(keep(r[0]), keep(r[1]), keep(r[2]), *r[3:])) for k, r in requests]
    return _Lookup.apply(kept, shape, *tables) if recording else _read(tables, kept, shape)


look_up_between_graphs = torch.compiler.disable(look_up)


class WidenedRows(torch.autograd.Function):  # type: ignore[misc]
    """A half table's rows as float32, on any device, with a gradient that is never narrowed."""

    @staticmethod
    def forward(ctx: Any, table: Any, ids: Any, padding: int) -> Any:
        ctx.ids, ctx.padding, ctx.shape = ids.clone(), padding, table.shape
        return torch.nn.functional.embedding(ids, table).float()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        return _spread(ctx.ids, grad, ctx.padding, ctx.shape), None, None
