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
    blank: bool = False  # Whether the padding is a row of zeros, which counts in a mean.


Use = tuple[Request, Any]  # With the float32 gradient of the result.

gradient_lock = _threads.new_lock()
_MOST_USES = 64  # More are summed, so that a gradient that nobody clears stays bounded.
_aten = torch.ops.aten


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
def no_rows(shape: tuple[int, int]) -> Any:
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
    ranks: Any = None  # Over which its table is sharded.

    @staticmethod
    def add_to(table: Any, uses: list[Use]) -> bool:
        """Accumulate into `table.grad`, unless that holds a gradient of another kind."""
        with gradient_lock:
            grad = table.grad
            if grad is None:
                grad = torch.Tensor._make_subclass(PendingGradient, no_rows(table.shape))
                grad.uses = uses
                grad.ranks = table._shard.ranks if hasattr(table, "_shard") else None
                table.grad = grad
                return True
            if type(grad) is not PendingGradient or grad.requires_grad:
                return False
            if grad.uses is None or len(grad.uses) >= _MOST_USES:
                grad._fill()
                if grad.sparse_dim() != 1:
                    return False
                grad.uses = uses_of(grad)
            grad.uses = grad.uses + uses
        return True

    def _become(self, rows: Any, uses: list[Use] | None = None) -> None:
        torch.Tensor.data.__set__(self, rows)
        self.uses = uses

    def _fill(self) -> None:
        with gradient_lock, torch.inference_mode(False):
            if self.uses:
                self._become(summed([(self.shape, self.uses)])[0])
            elif self.uses is not None:
                self._become(no_rows(self.shape).clone())

    def _distinct_rows(self) -> Any:
        if not self.uses:
            self._become(self.coalesce())
        return self._values()

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is _aten.zero_.default and args[0].dtype is torch.float32 and args[0].is_cpu:
            args[0]._become(no_rows(args[0].shape), [])
            return args[0]
        # Sparse tensors lack the two operators of PyTorch's clipping. Rows of zeros change neither.
        is_norm = operator is _aten.linalg_vector_norm.default and len(args) <= 2 and not kwargs
        if is_norm and all(order >= 0 for order in args[1:]):
            rows = args[0]._distinct_rows()
            if args[0].ranks:
                return args[0].ranks.join_norms([rows], *args[1:])[0]
            return operator(rows if rows.numel() else rows.new_zeros(1), *args[1:])
        if operator is _aten.clamp_.default and not operator(torch.zeros(()), *args[1:]):
            operator(args[0]._distinct_rows(), *args[1:])
            return args[0]
        with torch._C._DisableTorchDispatch():
            for each in tree_leaves((args, kwargs)):
                if type(each) is cls:
                    each._fill()
            return operator(*args, **kwargs or {})

    def detach(self) -> Any:
        """Return no alias, since a change in place to one would not reach a sparse tensor."""
        return super().detach() if self.requires_grad else self

    def _set_data(self, rows: Any) -> None:
        if rows is not self:
            self._become(rows.clone() if type(rows) is PendingGradient else rows)

    data = property(detach, _set_data)

    def share_memory_(self) -> Any:
        """Stay in this process. Under Hogwild, each has gradients of its own."""
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)
