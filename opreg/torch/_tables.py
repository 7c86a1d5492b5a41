"""Embedding and EmbeddingBag on opreg's kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from opreg.io.files import FilePath
from opreg.torch import _lookups, _memory
from opreg.torch._gradients import Request
from opreg.torch._host import on_huge_pages

STORED = (torch.float32, torch.float16, torch.bfloat16)


def look_up(lookups: list[_lookups.Lookup], shape: Any) -> Any:
    compiling = torch.compiler.is_compiling()
    run = _lookups.look_up_between_graphs if compiling else _lookups.look_up
    return run(lookups, shape)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _in_dispatch_mode() -> bool:
    """Whether something, such as `make_fx` or FakeTensorMode, must see each operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def check_storage(weight: Any, storage: Any) -> None:
    """Refuse a type that tables are not stored in, or that cannot hold these rows."""
    if storage not in STORED:
        raise ValueError(f"storage must be None or one of {STORED}, got {storage!r}")
    if (
        weight.dtype == storage
        or weight.is_meta
        or not weight.is_floating_point()
        or not weight.numel()
    ):
        return
    least, most = torch.aminmax(weight.detach())
    largest = torch.maximum(-least, most)
    if largest.isfinite() and not largest.to(storage).isfinite():
        raise ValueError(f"{storage} cannot hold a table with values up to {largest.item():g}")


class Table(nn.Module):  # type: ignore[misc]
    """What all tables share. A fixed one derives from this and then from PyTorch's module."""

    weight: Any
    storage: Any = None
    _blank_row = False  # Whether row 0 is zeros, for ids that have no row of their own.

    def __init__(
        self, *args: Any, storage: Any = None, folder: FilePath | None = None, **kwargs: Any
    ) -> None:
        unmade = folder is not None and str(kwargs.get("device") or "cpu") == "cpu"
        super().__init__(*args, **kwargs | {"device": "meta"} if unmade else kwargs)
        self.sparse = True  # DistributedDataParallel goes by this.
        if unmade and self.weight.is_meta:
            self._start_in(folder, storage)
        self._store_as(storage, folder)

    @classmethod
    def from_pretrained(
        cls, *args: Any, storage: Any = None, folder: FilePath | None = None, **kwargs: Any
    ) -> Any:
        """As PyTorch's, with `storage` and `folder`."""
        table = super().from_pretrained(*args, **kwargs)
        table._store_as(storage, folder)
        return table

    def _start_in(self, folder: FilePath | None, storage: Any) -> None:
        """Give the table PyTorch's first values, without ever holding them all in memory."""
        like = self.weight
        check_storage(like, storage or like.dtype)
        rows = _memory.zeros(like.shape, storage or like.dtype, folder)
        for part in _memory.parts(rows, written=True):
            rows[part] = torch.randn(rows[part].shape, dtype=like.dtype, device="cpu")
        self.weight = nn.Parameter(rows, like.requires_grad)
        self._fill_padding_idx_with_zero()

    def _store_as(self, storage: Any, folder: FilePath | None = None) -> None:
        weight = self.weight
        if storage is not None:
            check_storage(weight, storage)
        storage = storage if weight.is_floating_point() else None  # It may be a table of ids.
        dtype, mapped = storage or weight.dtype, _memory.folder_of(weight)
        if (mapped is not None and dtype != weight.dtype) or (folder is not None and not mapped):
            if not weight.is_cpu:
                raise ValueError(f"a table in a folder must be on the CPU, got {weight.device}")
            weight.data = _memory.copied(
                weight, _memory.zeros(weight.shape, dtype, folder or mapped)
            )
        if storage is not None:
            self.storage, weight.data = storage, weight.data.to(storage)
            _widen_gradient(weight)
        on_huge_pages(weight)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self.storage is None:
            return super()._apply(*args, **kwargs)
        grad, self.weight.grad = self.weight.grad, None  # PyTorch would give it the rows' type.
        weight = super()._apply(*args, **kwargs).weight
        if weight.dtype != self.storage:
            self.storage = None  # It was cast, as by `double()`, and its results follow.
        weight.grad_dtype = weight.dtype if self.storage is None else torch.float32
        weight.grad = None if grad is None else grad.to(weight.device, weight.grad_dtype)
        return self

    def _check_loadable(self, saved: Any, prefix: str) -> None:
        """Refuse a state whose shapes are right, but that this table cannot hold."""
        if self.storage is not None and torch.is_tensor(rows := saved.get(prefix + "weight")):
            check_storage(rows, self.storage)

    def _load_from_state_dict(self, saved: Any, prefix: str, metadata: Any, *args: Any) -> None:
        self._check_loadable(saved, prefix)
        rows = saved.get(prefix + "weight")
        if self.storage and torch.is_tensor(rows) and metadata.get("assign_to_params_buffers"):
            saved = saved | {prefix + "weight": rows.to(self.storage)}
        super()._load_from_state_dict(saved, prefix, metadata, *args)

    def __prepare_scriptable__(self) -> None:
        raise TypeError("opreg's tables cannot be scripted: use torch.export or torch.jit.trace")

    def extra_repr(self) -> str:
        return super().extra_repr() + f", storage={self.storage}" * (self.storage is not None)

    def _is_plain(self, ids: Any) -> bool:
        """Whether the lookup must be PyTorch's, with a dense gradient: a graph is being taken."""
        weight = self.weight
        dense = not self.sparse and self.storage is None  # It would be as narrow as the rows.
        if torch.compiler.is_compiling():
            trains = torch.is_grad_enabled() and weight.requires_grad
            # In PyTorch 2.10, `is_exporting()` is also true under `torch.compile`.
            return torch.compiler._is_exporting_flag or not trains or dense
        return (
            dense
            or not isinstance(ids, torch.Tensor)
            or torch.jit.is_tracing()
            or torch._C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or not weight.is_leaf
        )

    def _has_kernels(self, ids: Any) -> bool:
        weight = self.weight
        return (
            weight.is_cpu
            and ids.is_cpu
            and weight.dtype in STORED
            and type(weight) in (nn.Parameter, torch.Tensor)
            and type(ids) is torch.Tensor
            and not ids.is_nested
            and weight.is_contiguous()
            and not _in_dispatch_mode()
        )

    def _width(self) -> int:
        return self.weight.shape[1]

    def _gives_float32(self) -> bool:
        return self.storage is not None or self.weight.dtype is torch.float32

    def _translate(self, ids: Any) -> tuple[Any, Any]:
        """Return the row of each id, and what to `hold` the lookup's result with."""
        return ids, None

    def _padding(self) -> int:
        """Return the row that gets no gradient, or -1."""
        if self.padding_idx is None:
            return 0 if self._blank_row else -1
        return self.padding_idx % self.weight.shape[0]

    def _prepare(self, ids: Any) -> Any:
        """Return the weight, ready for a lookup of `ids`."""
        weight = self.weight
        # Copying, pickling and `to` all forget the type of a parameter's gradient.
        if self.storage is not None:
            _widen_gradient(weight)
        if self.max_norm is not None:
            _limit_norms(weight, ids, self.max_norm, self.norm_type)
        return weight

    def _result(self, rows: Any) -> Any:
        dtype = self.weight.dtype if self.storage is None else torch.float32
        return rows if rows.dtype is dtype else rows.to(dtype)

    def _rows(self, weight: Any, ids: Any) -> Any:
        """Return a row for each id, with a sparse gradient."""
        padding = self._padding()
        if self._has_kernels(ids):
            request = Request(ids, padding=padding)
            rows = look_up([(weight, request)], (*ids.shape, weight.shape[1]))
        elif self.storage is not None:
            rows = _lookups.WidenedRows.apply(weight, ids, padding)
        else:
            skipped = None if padding < 0 else padding
            rows = functional.embedding(ids.clone(), weight, skipped, sparse=True)
        if self.scale_grad_by_freq and rows.requires_grad:
            _, which, counts = ids.unique(return_inverse=True, return_counts=True)
            rows.register_hook(lambda grad: grad / counts[which].unsqueeze(-1))
        return rows


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _widen_gradient(weight: Any) -> None:
    if weight.grad_dtype is not torch.float32:
        grad, weight.grad = weight.grad, None
        weight.grad_dtype = torch.float32
        weight.grad = None if grad is None else grad.float()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _limit_norms(weight: Any, ids: Any, max_norm: float, norm_type: float) -> None:
    with torch.no_grad():
        rows, size = ids.flatten().unique().long(), len(weight)
        if not rows.is_meta and len(bad := rows[(rows < 0) | (rows >= size)]):
            raise IndexError(f"id {bad[0]} is not in a table of {size} rows")
        values = weight[rows].to(torch.promote_types(weight.dtype, torch.float32))
        torch.embedding_renorm_(values, torch.arange(len(rows)).to(rows), max_norm, norm_type)
        weight[rows] = values.to(weight.dtype)


def hold(result: Any, lease: Any) -> Any:
    """Keep a growing table's rows until their gradient has been applied or can no longer come."""
    if lease is not None and result.grad_fn is not None:
        result.grad_fn.register_prehook(lease)
    return result


class Bags(Table):
    """What the tables that pool share."""

    def _bags(self, ids: Any, offsets: Any, weights: Any) -> Any:
        if ids.is_nested:
            if offsets is not None:
                raise ValueError("a nested input has its own offsets")
            ends, weights = ids.offsets(), None if weights is None else weights.values()
            return self._bags(
                ids.values(), ends if self.include_last_offset else ends[:-1], weights
            )
        bags, request = self._request(ids, offsets, weights)
        slots, lease = self._translate(ids)
        request = request if slots is ids else request._replace(ids=slots)
        weight = self._prepare(slots)
        if self._is_one_call(request):
            return self._result(hold(self._pooled(weight, request, bags), lease))
        rows = hold(self._rows(weight, slots.flatten()), lease)
        return self._result(self._pool(rows, slots, offsets, weights))

    def _pooled(self, weight: Any, request: Request, bags: int) -> Any:
        return look_up([(weight, request)], (bags, self._width()))

    def _request(
        self, ids: Any, offsets: Any, weights: Any, column: int = 0
    ) -> tuple[int, Request]:
        """Check the arguments as PyTorch does, and return the number of bags and the request."""
        if weights is not None and weights.shape != ids.shape:
            shapes = f"{tuple(ids.shape)}, got {tuple(weights.shape)}"
            raise ValueError(f"per_sample_weights must have the shape of the ids, {shapes}")
        if weights is not None and self.mode != "sum":
            raise NotImplementedError(f"per_sample_weights need mode='sum', got '{self.mode}'")
        if self.mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {self.mode!r}")
        if ids.ndim == 2 and offsets is None:
            bags, offsets = ids.shape
        elif ids.ndim == 1 and offsets is not None and offsets.ndim == 1:
            bags = len(offsets) - self.include_last_offset
            if bags < 0:
                raise ValueError("with include_last_offset, offsets cannot be empty")
        else:
            raise ValueError("give 2-D ids without offsets, or 1-D ids with 1-D offsets")
        weights = None if weights is None else weights.float()
        options = self.mode == "mean", self._padding(), column, self._blank_row
        return bags, Request(ids, offsets, weights, *options)

    def _is_one_call(self, request: Request) -> bool:
        """Whether the pooled kernel gives both the result and all of its gradients."""
        return (
            self._has_kernels(request.ids)
            and self.mode != "max"
            and not self.scale_grad_by_freq
            and (request.weights is None or not request.weights.requires_grad)
        )

    def _pool(self, rows: Any, ids: Any, offsets: Any, weights: Any) -> Any:
        """Pool a row for each id with PyTorch's own operator."""
        places = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
        padding = None
        if self.padding_idx is not None:
            padding, rows = rows.shape[0], functional.pad(rows, (0, 0, 0, 1))
            places = places.masked_fill(ids == self._padding(), padding)
        return functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(torch.int64, copy=True),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.to(rows.dtype),
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )


class Embedding(Table, nn.Embedding):  # type: ignore[misc]
    """`torch.nn.Embedding`, with all its arguments. Its gradient is sparse whatever `sparse` says.

    With `storage`, the rows are kept in that type, and results and gradients are float32. With
    `folder`, they and their optimizer's state are kept in mapped files there.
    """

    def forward(self, input: Any) -> Any:
        if self._is_plain(input):
            options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
            rows = functional.embedding(input, self.weight, *options)
            return rows if self.storage is None else rows.float()
        return self._result(self._rows(self._prepare(input), input))


class EmbeddingBag(Bags, nn.EmbeddingBag):  # type: ignore[misc]
    """`torch.nn.EmbeddingBag`, with all its arguments. Its gradient is sparse in every mode.

    With `storage`, the rows are kept in that type, and results and gradients are float32. With
    `folder`, they and their optimizer's state are kept in mapped files there.
    """

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        run = self._plain if self._is_plain(input) else self._bags
        return run(input, offsets, per_sample_weights)

    def _plain(self, ids: Any, offsets: Any, weights: Any) -> Any:
        if self.storage is not None:
            options = self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq
            rows = functional.embedding(ids.flatten(), self.weight, *options)
            return self._pool(rows.float(), ids, offsets, weights)
        return functional.embedding_bag(
            ids,
            self.weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            per_sample_weights=weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )
