"""Lookups as nodes of PyTorch's autograd, whose gradients are sparse, summed and float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import compiled_autograd
from torch.autograd.function import once_differentiable

from opreg.torch._gradients import PendingGradient, Request, Use, sparse_rows, summed
from opreg.torch._host import host

Lookup = tuple[Any, Request]  # With its table: a parameter on the CPU, or Codes.


class Codes(NamedTuple):
    """A quantized table."""

    rows: Any
    bits: int

    @property
    def requires_grad(self) -> bool:
        return False


def _read(lookups: list[Lookup], shape: Any) -> Any:
    result = torch.empty(shape, dtype=torch.float32, device="cpu")
    host.look_up(lookups, result, torch.get_num_threads())
    return result


def _spread(ids: Any, grad: Any, padding: int, shape: Any) -> Any:
    """Return the gradient of an unpooled lookup, by PyTorch's own operators."""
    ids, rows = ids.flatten().long(), grad.reshape(ids.numel(), shape[1])
    kept = ids != padding if padding >= 0 else slice(None)
    return sparse_rows(ids[kept][None], rows[kept].clone(), shape)


def _own_copy(x: Any) -> Any:
    return x.clone(memory_format=torch.contiguous_format)


def _only_accumulates(table: Any, node: Any) -> bool:
    """Whether all that this backward pass would do with a gradient is add it to `table.grad`."""
    if compiled_autograd.in_compiled_autograd_region:  # It overwrites `grad` with what it is given.
        return False
    hooked = table._backward_hooks or table._post_accumulate_grad_hooks
    if hooked or not table.requires_grad or table.grad_dtype is not torch.float32:
        return False
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is `torch.autograd.grad` that asks.
        return False


class _Lookup(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, lookups: list[Lookup], shape: Any, *tables: Any) -> Any:
        ctx.lookups, ctx.rows = lookups, [table.shape[0] for table in tables]
        return _read(lookups, shape)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():  # This pass is itself being recorded.
            table, request = ctx.lookups[0]
            if request.offsets is None:
                return None, None, _spread(request.ids, grad, request.padding, table.shape)
            return None, None, *once_differentiable(_sum_now)(ctx, grad)
        # Autograd's own accumulation would read the gradient, so it goes straight to the table.
        grad = _own_copy(grad)
        results = [None, None]
        for (table, request), rows, (node, _) in zip(
            ctx.lookups, ctx.rows, ctx.next_functions, strict=True
        ):
            uses: list[Use] = [(request, grad)]
            done = node is None or (
                _only_accumulates(table, node) and PendingGradient.add_to(table, uses)
            )
            total = None if done else summed([(table.shape, uses)])[0]
            if not done and rows != table.shape[0]:  # It has grown, and `node` expects fewer rows.
                total = table.backward(total)
            results.append(total)
        return tuple(results)


def _sum_now(ctx: Any, grad: Any) -> tuple[Any, ...]:
    rows = grad.contiguous()
    return tuple(summed([(table.shape, [(request, rows)]) for table, request in ctx.lookups]))


def _kept(request: Request, keep: Any) -> Request:
    ids, offsets, weights, mean, padding, column, blank = request
    if offsets is not None and type(offsets) is not int:
        offsets = keep(offsets)
    weights = None if weights is None else keep(weights)
    return Request(keep(ids), offsets, weights, mean, padding, column, blank)


def look_up(lookups: Sequence[Lookup], shape: Any) -> Any:
    """Return float32 rows of `shape`, from one parallel loop over all the tables."""
    if torch.is_grad_enabled():
        tables = [table for table, _ in lookups]
        if any(table.requires_grad for table in tables):
            # The caller may overwrite its tensors before the step.
            kept = [(table, _kept(request, _own_copy)) for table, request in lookups]
            return _Lookup.apply(kept, shape, *tables)
    return _read([(table, _kept(each, torch.Tensor.contiguous)) for table, each in lookups], shape)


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
