"""The end of a backward pass, at which the ranks exchange all of its gradients."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Protocol

import torch

from opreg.torch._distributed.ranks import Ranks
from opreg.torch._gradients import sparse_rows

_NONE, _SPARSE, _DENSE = range(3)  # A sum of gradients has the last of their kinds.


class Delivery(Protocol):
    """The gradient of some lookups, on its way to the owners of their rows."""

    number: int  # Among the model's exchanges of ids.

    def send(self) -> Any: ...
    def accumulate(self) -> None: ...


@contextlib.contextmanager
def hookable(param: Any) -> Iterator[None]:
    """A frozen parameter takes no hook, but it may be trained later."""
    trained = param.requires_grad
    param.requires_grad_()
    yield
    param.requires_grad_(trained)


class _Pass(list[Delivery]):
    """Only its callback holds one, so a pass that fails leaves nothing behind."""


class Gradients:
    """Keeps the replicated parameters and buffers equal, and delivers the tables' gradients."""

    def __init__(self, ranks: Ranks, replicas: list[Any], buffers: list[tuple[Any, str]]) -> None:
        self.ranks, self.lookups_made = ranks, 0
        self._replicas, self._buffers = replicas, buffers
        self._passes = weakref.WeakValueDictionary[int, _Pass]()
        # The collector cannot see through a hook, so it is the model's modules that keep this.
        hook = functools.partial(_on_gradient, weakref.ref(self))
        for param in replicas:
            with hookable(param):
                param.register_post_accumulate_grad_hook(hook)

    def current_pass(self) -> list[Delivery]:
        """Return what the running backward pass will deliver as it ends."""
        task = torch._C._current_graph_task_id()
        deliveries = self._passes.get(task)
        if deliveries is None:
            new = deliveries = self._passes[task] = _Pass()
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._finish(new))
        return deliveries

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def _finish(self, deliveries: list[Delivery]) -> None:
        ranks = self.ranks
        deliveries.sort(key=lambda each: each.number)
        intent = f"the end of a backward pass through lookups {[x.number for x in deliveries]}"
        own = [_kind(param.grad) for param in self._replicas]
        kinds = ranks.meet(intent, [own] * ranks.size).max(0).tolist()
        pairs = list(zip(self._replicas, kinds, strict=True))
        with ranks.exchanging():
            started = [each.send() for each in deliveries]
            self._average(*([p for p, k in pairs if k == kind] for kind in (_DENSE, _SPARSE)))
            ranks.wait(*started)
            # Through `data`, since a graph that is kept may have saved them.
            ranks.broadcast([getattr(module, name).data for module, name in self._buffers])
        for each in deliveries:
            each.accumulate()

    def _average(self, dense: list[Any], sparse: list[Any]) -> None:
        for param in dense:
            if param.grad is None:
                param.grad = torch.zeros_like(param, dtype=param.grad_dtype)
            elif param.grad.layout is not torch.strided:
                param.grad = param.grad.to_dense()
        ids, rows = self._joined_rows(sparse)
        buckets = defaultdict(list)
        for each in (*(param.grad for param in dense), *rows):
            buckets[each.device, torch.promote_types(each.dtype, torch.float32)].append(each)
        for (_, dtype), parts in buckets.items():
            total = torch.cat([each.flatten() for each in parts]).to(dtype).div_(self.ranks.size)
            self.ranks.wait(self.ranks.add_up(total))
            for part, mean in zip(parts, total.split([x.numel() for x in parts]), strict=True):
                part.copy_(mean.view(part.shape))
        for param, touched, values in zip(sparse, ids, rows, strict=True):
            param.grad = sparse_rows(touched[None], values, param.shape)

    def _joined_rows(self, tables: list[Any]) -> tuple[list[Any], list[Any]]:
        """Return the rows of each table that any rank touched, and this rank's gradient of them.

        They then share the dense gradients' message, and the other rows stay out of the step.
        """
        if not tables:
            return [], []
        counts = torch.zeros(sum(map(len, tables)), dtype=torch.int32, device="cpu")
        touched = counts.split([len(table) for table in tables])
        for table, marks in zip(tables, touched, strict=True):
            if table.grad is not None:
                marks[table.grad._indices()[0].cpu()] = 1
        self.ranks.wait(self.ranks.add_up(counts))
        ids, rows = [], []
        for table, marks in zip(tables, touched, strict=True):
            ids.append(marks.nonzero()[:, 0].to(table.device))
            rows.append(table.new_zeros((len(ids[-1]), *table.shape[1:]), dtype=table.grad_dtype))
            if table.grad is not None:
                places = torch.searchsorted(ids[-1], table.grad._indices()[0].contiguous())
                rows[-1].index_add_(0, places, table.grad._values())
        return ids, rows


def _on_gradient(reference: weakref.ref[Gradients], _: Any) -> None:
    if gradients := reference():
        gradients.current_pass()


def _kind(grad: Any) -> int:
    if grad is None:
        return _NONE
    return _SPARSE if grad.is_sparse and grad.sparse_dim() == 1 else _DENSE
