"""Clipping sparse and dense gradients together."""

from collections import defaultdict
from typing import Any

import torch

from opreg.torch._gradients import PendingGradient, summed, uses_of


def _is_of_a_table(grad: Any) -> bool:
    if type(grad) is PendingGradient and grad.uses:
        return True
    return grad.is_cpu and grad.ndim == 2 and grad.sparse_dim() == 1 and grad.element_size() <= 4


def _summed(grads: list[Any]) -> list[Any]:
    """Return sparse gradients with each row once, so that their values have the dense norm."""
    ours = [k for k, grad in enumerate(grads) if _is_of_a_table(grad)]
    tables = [(grads[k].shape, uses_of(grads[k])) for k in ours]
    sums = dict(zip(ours, summed(tables), strict=True))
    return [sums[k] if k in sums else _wide(grad).coalesce() for k, grad in enumerate(grads)]


def _wide(x: Any) -> Any:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _across_ranks(params: list[Any], rows: list[Any], order: float) -> list[Any]:
    """Put the whole table's norm in place of each shard's rows."""
    whole, parts = list[Any](), defaultdict[Any, list[Any]](list)
    for param, each in zip(params, rows, strict=True):
        (parts[param._shard.ranks] if hasattr(param, "_shard") else whole).append(each)
    return whole + [norm for ranks, own in parts.items() for norm in ranks.join_norms(own, order)]


@torch.no_grad()  # type: ignore[untyped-decorator]
def clip_grad_norm_(
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    """As `torch.nn.utils.clip_grad_norm_`, with sparse gradients counted as dense ones would be.

    Scales the gradients in place so that their joint norm is at most `max_norm`, and returns the
    norm that they had.
    """
    params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    params = [param for param in params if param.grad is not None]
    sparse = [param for param in params if param.grad.is_sparse]
    values = [param.grad for param in params if not param.grad.is_sparse]
    sums = _summed([param.grad for param in sparse])
    rows = _across_ranks(sparse, [each._values() for each in sums], float(norm_type))
    measured = [_wide(x) for x in (*values, *rows) if x.numel()]
    norm = torch.nn.utils.get_total_norm(measured, norm_type, error_if_nonfinite, foreach)
    factor = torch.clamp(float(max_norm) / (norm + 1e-6), max=1.0)
    for grad in values:
        grad.mul_(factor.to(grad.device))
    for param, total in zip(sparse, sums, strict=True):
        total._values().mul_(factor.to(total.device))
        param.grad.data = total.to(param.grad.dtype)
    return norm
