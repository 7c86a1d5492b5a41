"""Tables that take any 64-bit id, and gain a row for each new one."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from opreg.errors import Error
from opreg.io.files import FilePath
from opreg.optim import policy
from opreg.torch import _memory
from opreg.torch._gradients import gradient_lock
from opreg.torch._host import host
from opreg.torch._slots import Slots, slots_of
from opreg.torch._tables import STORED, Bags, Table, check_storage, hold


class Indexed(nn.Module):  # type: ignore[misc]
    """A table whose `weight` has a row for each slot of an index, and a `state_dict` with both."""

    weight: Any
    _slots: Slots
    _blank_row = True

    def __len__(self) -> int:
        return self._slots.index.size

    def __bool__(self) -> bool:
        return True  # As any other module, even when empty.

    def ids(self) -> Any:
        """Return the ids that have a row, in no particular order."""
        return torch.from_dlpack(self._slots.index.ids())

    def _refuse_tracing(self, ids: Any) -> None:
        if torch.jit.is_tracing() or (torch.is_tensor(ids) and type(ids) is not torch.Tensor):
            raise TypeError("a growing table takes plain tensors, and cannot be traced or exported")

    def _more_state(self) -> dict[str, Any]:
        return {}

    def _take_state(self, state: dict[str, Any]) -> None:
        """Check all of `state`, and only then take it."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        state = self._slots.state() | self._more_state()
        destination.update({prefix + key: value for key, value in state.items()})

    def _load_from_state_dict(self, *args: Any) -> None:
        # After the user's hooks. PyTorch then loads whatever else a subclass has.
        with self._register_load_state_dict_pre_hook(self._load_index):
            nn.Module._load_from_state_dict(self, *args)

    def _load_index(self, saved: Any, prefix: str, *args: Any) -> None:
        _, _, missing, _, errors = args
        keys = ["weight", *Slots.KEYS, *self._more_state()]
        given = {key: saved.pop(prefix + key) for key in keys if prefix + key in saved}
        missing += (absent := [prefix + key for key in keys if key not in given])
        try:
            if given and absent:
                raise Error(f"it is loaded whole, and '{absent[0]}' is missing")
            if given:
                shape, got = (given["row_ids"].numel(), self.weight.shape[1]), given["weight"].shape
                if got != shape:
                    raise Error(f"'weight' must have shape {shape}, got {tuple(got)}")
                self._take_state(given)
        except (Error, ValueError) as error:
            errors.append(f"cannot load the growing table '{prefix.removesuffix('.')}': {error}")
        saved[prefix + "weight"] = self.weight  # A copy onto itself does nothing.


def _check_count(name: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value < 2**63:
        raise ValueError(f"{name} must be at least {least} and below 2**63, got {value}")


def _sample_of(init: Callable[[Any], Any] | None, width: int, seed: int) -> Any:
    """Return the rows from which first values are drawn."""
    sample = torch.zeros(policy.sample_shape(width), dtype=torch.float32, device="cpu")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        result = sample.normal_(std=policy.FIRST_DEVIATION) if init is None else init(sample)
    if torch.is_tensor(result) and result.shape == sample.shape:
        sample = result.detach().float().contiguous()
    return sample[:1].clone() if (sample == sample[0]).all() else sample


class Growing(Indexed, Table):
    """What the two modules share."""

    max_norm = padding_idx = None
    folder: str | None = None
    scale_grad_by_freq = False

    def __init__(
        self,
        embedding_dim: int,
        *,
        admit_after: int = 1,
        max_rows: int | None = None,
        init: Callable[[Any], Any] | None = None,
        seed: int = 0,
        storage: Any = None,
        folder: FilePath | None = None,
    ) -> None:
        nn.Module.__init__(self)
        _check_count("embedding_dim", embedding_dim, 1)
        _check_count("admit_after", admit_after, 1)
        _check_count("max_rows", 1 if max_rows is None else max_rows, 1)
        _check_count("seed", seed, 0)
        try:
            self._slots = Slots(admit_after, max_rows)
        except Error as error:
            raise ValueError(*error.args) from None
        self.embedding_dim, self.admit_after, self.max_rows = embedding_dim, admit_after, max_rows
        self.seed, self.sparse = seed, True
        self._sample = _sample_of(init, embedding_dim, seed)
        check_storage(self._sample, dtype := storage or torch.float32)
        self.weight = nn.Parameter(_memory.zeros((1, embedding_dim), dtype))
        self._store_as(storage, folder)
        self._slots.serve(self.weight)

    def evict(self, idle_steps: int) -> int:
        """Drop the rows that none of the last `idle_steps` steps read, and return their number."""
        _check_count("idle_steps", idle_steps, 0)
        with gradient_lock:
            return self._slots.evict(idle_steps)

    def extra_repr(self) -> str:
        names = "admit_after", "max_rows", "seed", "storage", "folder"
        given = {name: getattr(self, name) for name in names}
        options = [f"{name}={x}" for name, x in given.items() if x not in (None, name == names[0])]
        return ", ".join([str(self.embedding_dim), *options])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._slots.serve(self.weight)

    def _store_as(self, storage: Any, folder: FilePath | None = None) -> None:
        super()._store_as(storage, folder)
        self.folder = _memory.folder_of(self.weight) or None

    def _more_state(self) -> dict[str, Any]:
        return {"sample": self._sample.clone(), "seed": torch.tensor(self.seed, device="cpu")}

    def _check_loadable(self, saved: Any, prefix: str) -> None:
        check_storage(saved[prefix + "weight"], self.weight.dtype)
        if self.max_rows and (held := saved[prefix + "last_used"].count_nonzero()) > self.max_rows:
            raise ValueError(f"it has {held} rows, and max_rows is {self.max_rows}")

    def _take_state(self, state: dict[str, Any]) -> None:
        rows, sample, dtype = state["weight"], state["sample"], self.weight.dtype
        if sample.shape[1:] != rows.shape[1:] or not len(sample):
            raise Error(f"'sample' has shape {tuple(sample.shape)}")
        self._check_loadable(state, "")
        if not _memory.take(rows, dtype, self.folder or ""):
            rows = _memory.copied(rows, _memory.zeros(rows.shape, dtype, self.folder))
        sample, seed = sample.to("cpu", torch.float32, copy=True).contiguous(), int(state["seed"])
        self._slots.serve(self.weight)
        self._slots.load(state)
        self._slots.replace_rows(rows)
        self._sample, self.seed = sample, seed

    def _is_plain(self, ids: Any) -> bool:
        return torch.compiler.is_compiling()  # A collection then calls `forward`.

    def _translate(self, ids: Any) -> tuple[Any, Any]:
        weight, slots = self.weight, self._slots
        if not weight.is_cpu or weight.dtype not in STORED:
            got = f"{weight.dtype} on {weight.device}"
            raise Error(f"a growing table is float32, float16 or bfloat16 on the CPU, got {got}")
        self._refuse_tracing(ids)
        host.clear_blank_row(weight)
        # Activation checkpointing repeats a lookup within the backward pass.
        adds = self.training and weight.requires_grad and torch._C._current_graph_task_id() < 0
        if not isinstance(weight, nn.Parameter):  # As under `functional_call`.
            if adds:
                raise Error("a growing table can add rows only to its own weight: call eval()")
            return slots.find(ids)[0], None
        if slots_of(weight) not in (None, slots):
            raise Error("growing tables cannot have tied weights: use one module in both places")
        slots.serve(weight)
        if not adds:
            return slots.read(ids)
        _refuse_replicas(weight, forked=slots.process != os.getpid())
        with gradient_lock:  # No other thread may find an id before its row is there.
            return slots.admit(ids, self._sample, self.seed, self.folder or "")


def _refuse_replicas(weight: Any, forked: bool) -> None:
    """Each process would give the same slot to another id."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    shared = weight.is_shared() or (forked and _memory.folder_of(weight))
    if shared or (ddp and any(p is weight for p in ddp._module_parameters)):
        raise Error("processes cannot share a growing table, except through opreg.torch.shard")


class GrowingEmbedding(Growing):
    """A row for each id, of any int64 value, with no collisions.

    In training, an id gets its row the `admit_after`th time that it comes. Until then, and in
    `eval()`, an unknown id reads zeros. At `max_rows`, the longest-unused rows make room.

    `init` fills a tensor, as `torch.nn.init.uniform_` does. It fills a sample once, and a row's
    elements are drawn from that by `seed` and the id alone. By default they are normal, with a
    standard deviation of 0.02. `storage` and `folder` are as for `Embedding`.
    """

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Any) -> Any:
        slots, lease = self._translate(input)
        return self._result(hold(self._rows(self._prepare(slots), slots), lease))


class GrowingEmbeddingBag(Growing, Bags):
    """A `GrowingEmbedding` that pools bags as `torch.nn.EmbeddingBag` does.

    An id without a row is a row of zeros in its bag, and so counts in a mean.
    """

    def __init__(
        self,
        embedding_dim: int,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")
        super().__init__(embedding_dim, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> Any:
        return self._bags(input, offsets, per_sample_weights)
