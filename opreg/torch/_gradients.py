"""A table's gradient, which stays as the ids and the pooled rows until someone reads it."""

import functools
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from opreg import _threads
from opreg.torch._host import host


class Request(NamedTuple):
    """What to read from one table, and the first column of the result that it fills."""

    ids: Any
    offsets: Any = None  # Or one length for all the bags. With None, each id is a bag.
    weights: Any = None
    mean: bool = False
    padding: int = -1  # An id that is left out of bags. Alone it is read, and gets no gradient.
    column: int = 0


Use = tuple[Request, Any]  # With the float32 gradient of the result.

_lock = _threads.new_lock()


def sparse_rows(ids: Any, rows: Any, shape: Any) -> Any:
    return torch.sparse_coo_tensor(ids, rows, shape, device=rows.device, check_invariants=False)


def summed(tables: list[tuple[Any, list[Use]]]) -> list[Any]:
    """Return a sparse gradient, with each row once, for each table's (shape, uses)."""
    sums = host.sum_gradients(tables, torch.get_num_threads())
    return [
        sparse_rows(torch.from_dlpack(ids), torch.from_dlpack(rows), shape)
        for (shape, _), (ids, rows) in zip(tables, sums, strict=True)
    ]


def uses_of(grad: Any) -> list[Use]:
    """Return a sparse gradient of a matrix as lookups."""
    if type(grad) is PendingGradient and grad.uses:
        return grad.uses
    return [(Request(grad._indices()[0].contiguous()), grad._values().float().contiguous())]


@functools.lru_cache(1024)
def _no_rows(shape: tuple[int, int]) -> Any:
    with torch.inference_mode(False):
        rows = torch.empty(0, shape[1], dtype=torch.float32, device="cpu")
        return sparse_rows(rows.new_empty(1, 0, dtype=torch.int64), rows, shape)


class PendingGradient(torch.Tensor):  # type: ignore[misc]
    """A sparse tensor that fills itself in before the first operator that touches it.

    opreg's optimizers read `uses` in its place, and sum each row just before they update it.
    Writing the sums out and reading them back would add half to a step.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl
    uses: list[Use] | None  # None once it is an ordinary sparse tensor.

    @staticmethod
    def add_to(table: Any, uses: list[Use]) -> bool:
        """Accumulate into `table.grad`, unless that holds a gradient of another kind."""
        with _lock:
            grad = table.grad
            if grad is None:
                grad = torch.Tensor._make_subclass(PendingGradient, _no_rows(table.shape))
                grad.uses = uses
                table.grad = grad
            elif type(grad) is PendingGradient and grad.uses is not None:
                grad.uses = grad.uses + uses
            else:
                return False
        return True

    def _fill(self) -> None:
        with _lock, torch.inference_mode(False):
            if self.uses:
                self.data = summed([(self.shape, self.uses)])[0]
            self.uses = None

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        pending = [x for x in tree_leaves((args, kwargs)) if type(x) is cls]
        with torch._C._DisableTorchDispatch():
            if operator is torch.ops.aten.zero_.default:
                pending[0].data, pending[0].uses = _no_rows(pending[0].shape), []
                return pending[0]
            for each in pending:
                each._fill()
            return operator(*args, **kwargs or {})

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
