"""Which row of a growing table each id has, and keeping optimizers' state in step with that."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizer

from opreg import _native
from opreg.errors import Error
from opreg.torch import _memory
from opreg.torch._gradients import PendingGradient, gradient_lock, no_rows, sparse_rows
from opreg.torch._host import host

_NEVER = 2**64 - 1
_EVICTED = "this lookup's rows were evicted before its backward pass: raise max_rows"
_by_weight: weakref.WeakValueDictionary[int, Slots] = weakref.WeakValueDictionary()


def slots_of(param: Any) -> Slots | None:
    """Return the slots of a growing table's weight, or None for any other parameter."""
    slots = _by_weight.get(id(param))
    return slots if slots is not None and slots.weight is param else None


class _Lease:
    """A hook on a lookup's result, which keeps its rows from eviction while its graph lives."""

    def __init__(self, slots: Slots, stamp: int, outgrew_earlier: bool = False) -> None:
        self._slots, self._stamp, self._outgrew_earlier = slots, stamp, outgrew_earlier
        slots.leases.add(self)

    def __call__(self, _: Any) -> None:
        slots = self._slots
        if slots.index.newest_evicted >= self._stamp:
            raise Error(_EVICTED)
        if self._outgrew_earlier and not torch.autograd._is_checkpoint_valid():
            raise Error("a table that grew between two lookups needs a plain backward()")
        slots.awaited = min(slots.awaited if slots.has_gradient() else _NEVER, self._stamp)

    def __del__(self) -> None:
        self._slots.released = max(self._slots.released, self._stamp)


class _LateLease(_Lease):
    """For a lookup that left the index as it was. Its rows count as used once a gradient comes."""

    def __init__(self, slots: Slots, ids: Any, found: Any) -> None:
        super().__init__(slots, 0)
        self._ids, self._found = ids.clone(), found

    def __call__(self, grad: Any) -> None:
        slots, known = self._slots, self._found != 0
        ids = self._ids[known]
        with gradient_lock:
            if not torch.equal(slots.find(ids)[0], self._found[known]):
                raise Error(_EVICTED)
            slots.find(ids, needed=0)
            self._stamp = slots.index.clock
        super().__call__(grad)


class _UnlessNone(functools.partial[Any]):
    """A weight's hook. A lookup that the table outgrew calls it itself, and gives autograd None."""

    __name__ = "hook"  # Autograd reads it.

    def __call__(self, /, *grad: Any, **_: Any) -> Any:
        return None if grad[0] is None else self.func(*grad)


class Slots:
    """The index of one growing table. Slot 0 is the row of zeros that unknown ids read.

    A step is one of an optimizer's. Until an optimizer has stepped the table, each lookup is one.
    """

    KEYS = "row_ids", "last_used", "counts", "reused", "clock"

    def __init__(self, admit_after: int = 1, max_rows: int | None = None) -> None:
        self._limits = admit_after, max_rows
        self.index = _native.GrowingIndex(admit_after, max_rows or _native.GrowingIndex.most_rows)
        self.weight: Any = None
        self.process = os.getpid()  # The one whose rows these are.
        self.released = 0  # The stamp of the latest lookup that no backward pass can follow.
        self.awaited = _NEVER  # That of the first one whose gradient waits for a step.
        self.leases: weakref.WeakSet[_Lease] = weakref.WeakSet()  # Since the last step.
        self._rows = 1  # Of the weight. After a failure to grow, the index has free slots beyond.
        self._has_stepped = False
        self._reused: list[Any] = []  # Slots for which optimizers still have another id's state.
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()

    def serve(self, weight: Any) -> None:
        if weight is not self.weight:
            _watch_optimizers()
            self.weight, _by_weight[id(weight)] = weight, self

    # Lookups

    def find(self, ids: Any, needed: int | None = None) -> tuple[Any, Any]:
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(
                f"ids must be an int32 or int64 tensor, got {getattr(ids, 'dtype', ids)}"
            )
        if not ids.is_cpu:
            raise Error(f"a growing table takes ids on the CPU, got them on {ids.device}")
        slots = torch.empty(ids.shape, dtype=torch.int32, device="cpu")
        threads = torch.get_num_threads()
        return slots, host.find_slots(self.index, ids.contiguous(), slots, needed, threads)

    def read(self, ids: Any) -> tuple[Any, _Lease | None]:
        """As `admit`, but no id is counted or added."""
        slots, trains = self.find(ids)[0], torch.is_grad_enabled() and self.weight.requires_grad
        return slots, _LateLease(self, ids, slots) if trains else None

    def admit(self, ids: Any, sample: Any, seed: int, folder: str) -> tuple[Any, _Lease]:
        """Return the slots of `ids` in training, and the hook for the lookup's result."""
        index, weight, had = self.index, self.weight, self._rows
        if len(weight) != had:
            raise Error("a growing table's weight cannot be resized: use load_state_dict")
        follows_another = self.released < index.clock and index.in_step
        if not self._has_stepped and index.in_step:
            index.end_step()
        try:
            slots, fresh = self.find(ids, self._needed())
        except Error:
            self.released = self.released if follows_another else index.clock
            raise
        if fresh is not None:
            fresh = torch.from_dlpack(fresh)
            try:
                if (rows := int(fresh[-1, 0]) + 1) > had:
                    self._grow(rows, folder)
                host.start_rows(weight, fresh, sample, seed, torch.get_num_threads())
            except BaseException:
                index.forget(_native.Tensor.from_array(fresh.numpy()))
                raise
            if fresh[0, 0] < had:  # Free slots are given first.
                self._reused.append(fresh[:, 0][fresh[:, 0] < had])
                self._reused = self._reused if len(self._reused) < 64 else [self._all_reused()]
        outgrew_earlier = len(weight) > had and bool(self.leases)
        if outgrew_earlier and (hooks := weight._backward_hooks):
            hooks.update(
                {k: _UnlessNone(f) for k, f in hooks.items() if type(f) is not _UnlessNone}
            )
        return slots, _Lease(self, index.clock, outgrew_earlier)

    def evict(self, idle_steps: int) -> int:
        return self.index.evict(idle_steps, self._needed())

    def has_gradient(self) -> bool:
        grad = self.weight.grad
        return grad is not None and (type(grad) is not PendingGradient or grad.uses != [])

    def _needed(self) -> int:
        """Return the stamp from which on rows are needed by the step under way."""
        return min(self.released + 1, self.awaited if self.has_gradient() else _NEVER)

    def _grow(self, rows: int, folder: str) -> None:
        data = self.weight.detach()
        if folder and not _memory.folder_of(data):  # It was copied or cast.
            data = _memory.copied(data, _memory.zeros(data.shape, data.dtype, folder))
        self.replace_rows(_memory.grown(data, rows), self.weight.grad)

    def replace_rows(self, rows: Any, grad: Any = None) -> None:
        weight, count = self.weight, len(rows)
        weight.grad = None
        no_rows.cache_clear()  # An entry for each past size would keep malloc from reusing batches.
        with torch.inference_mode(False):
            # Only a change of type makes autograd forget the shape that it expects. While both
            # tensors are held, nothing in between lets another thread run.
            _held = weight.data, torch.empty(0, dtype=torch.float64, device="cpu")
            try:
                weight.data = _held[1]
            finally:
                weight.data, self._rows = rows, count
            if type(grad) is PendingGradient and grad.uses is not None:
                PendingGradient.add_to(weight, grad.uses)
            elif grad is not None:
                weight.grad = _resized(grad, count)

    # Optimizers

    def _all_reused(self) -> Any:
        return torch.cat([torch.zeros(0, dtype=torch.int64, device="cpu"), *self._reused]).unique()

    def before_step(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        reused = self._all_reused() if self._reused else None
        for each in [optimizer] if reused is None else list(self._optimizers):
            _fit_state(each, self.weight, reused)
        self._reused = []

    def after_step(self) -> None:
        self.released, self.awaited, self._has_stepped = self.index.clock, _NEVER, True
        self.leases.clear()
        self.index.end_step()

    # Saving

    def state(self) -> dict[str, Any]:
        *saved, stamp = self.index.save()
        ids, stamps, counts = map(torch.from_dlpack, saved)
        clock = torch.tensor([stamp, self._has_stepped], dtype=torch.int64, device="cpu")
        values = ids[: self._rows], stamps[: self._rows], counts, self._all_reused(), clock
        return dict(zip(self.KEYS, values, strict=True))

    def load(self, state: Mapping[str, Any]) -> None:
        """Take what `state()` gave, or fail and change nothing."""
        for key in self.KEYS:
            if state[key].dtype is not torch.int64:
                raise Error(f"'{key}' must be int64, got {state[key].dtype}")
        *tensors, reused, clock = (state[key].cpu().contiguous() for key in self.KEYS)
        in_range = (reused > 0) & (reused < tensors[0].numel())
        if clock.shape != (2,) or clock[0] < 0 or reused.ndim != 1 or not in_range.all():
            raise Error("the index is damaged")
        ids, stamps, counts = (_native.Tensor.from_array(x.numpy()) for x in tensors)
        self.index.load(ids, stamps, counts, int(clock[0]))
        self.released, self.awaited, self._rows = self.index.clock, _NEVER, self.index.end
        self.process = os.getpid()
        self._has_stepped, self._reused = bool(clock[1]), [reused.clone()] * (len(reused) > 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, self._limits, self.state()

    __setstate__ = load


def _resized(x: Any, rows: int, reused: Any = None, start: float = 0) -> Any:
    """Return a gradient or a state with so many rows, of which the new and the reused are fresh."""
    if x.is_sparse:
        kept = x._indices()[0] < rows
        kept &= True if reused is None else ~torch.isin(x._indices()[0], reused)
        return sparse_rows(x._indices()[:, kept], x._values()[kept], (rows, *x.shape[1:]))
    if (had := len(x)) != rows:
        x = _memory.grown(x[:rows], rows)
        if start:
            x[had:] = start
    if reused is not None:
        x[reused] = start
    return x


def _fit_state(optimizer: Any, weight: Any, reused: Any) -> None:
    state, rows = optimizer.state.get(weight, {}), len(weight)
    tensors = {key: x for key, x in state.items() if torch.is_tensor(x) and x.ndim}
    if reused is None and all(len(x) == rows for x in tensors.values()):
        return
    group = next(g for g in optimizer.param_groups if any(p is weight for p in g["params"]))
    if hasattr(optimizer, "_row_states"):
        starts = optimizer._row_states(group, weight)
    else:
        start = group.get("initial_accumulator_value", 0)
        starts = {key: start for key, x in tensors.items() if x.shape[1:] == weight.shape[1:]}
    with torch.no_grad():
        for key in starts.keys() & tensors.keys():
            state[key] = _resized(state[key], rows, reused, starts[key])


def _growing_in(optimizer: Any) -> Iterator[Slots]:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return filter(None, map(slots_of, params)) if _by_weight else iter(())


@functools.cache
def _watch_optimizers() -> None:
    """Hook the step of every optimizer, since a table is not told which ones train it."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before(optimizer: Any, args: Any, kwargs: Any) -> Any:
        tables = list(_growing_in(optimizer))
        closure = args[1] if len(args) == 2 else kwargs.get("closure")

        def prepare() -> Any:
            loss = closure() if callable(closure) else None
            for slots in tables:
                slots.before_step(optimizer)
            return loss

        if tables and callable(closure):
            return args[:1], kwargs | {"closure": prepare}
        return prepare() if tables else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def after(optimizer: Any, *_: Any) -> None:
        for slots in _growing_in(optimizer):
            slots.after_step()

    torch_optimizer.register_optimizer_step_pre_hook(before)
    torch_optimizer.register_optimizer_step_post_hook(after)
