"""Saving and restoring a model and its optimizer, a few rows at a time."""

from __future__ import annotations

import fcntl
import operator
import os
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opreg.errors import Error
from opreg.io.files import FilePath, about, locked, make_folders
from opreg.torch import _memory
from opreg.torch._distributed.checkpoints import Parts, Reading
from opreg.torch._distributed.modules import own_rows
from opreg.torch._distributed.ranks import Alone, Ranks, ranks_of
from opreg.torch._growing import Indexed
from opreg.torch._host import dtype_name
from opreg.torch._saves import Manifest, Saves, dtype_named, stored_name
from opreg.torch._tables import Table

_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "dict": dict}


class _Flattener:
    """Parts state into tensors and JSON, in which each container is `{KIND: CONTENTS}`."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self._names: dict[tuple[Any, ...], str] = {}  # Tied weights are stored once.

    def __call__(self, value: Any, name: str) -> Any:
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        if isinstance(value, (np.bool_, np.integer, np.floating)):
            return value.item()
        if isinstance(value, torch.dtype):
            return {"dtype": dtype_name(value)}
        if torch.is_tensor(value) and value.is_sparse:
            fields = value._indices(), value._values(), tuple(value.shape)
            return {"sparse": self(fields, name)}
        if type(value) in (torch.Tensor, torch.nn.Parameter) and _is_plain(value):
            place = value.device, value.data_ptr() or name, value.dtype, value.shape, value.stride()
            if place not in self._names:
                self._names[place] = name = name + "'" * (name in self.tensors)
                self.tensors[name] = value
            return {"tensor": self._names[place]}
        if isinstance(value, dict):
            pairs = [[self(k, name), self(x, f"{name}/{k}")] for k, x in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        for kind, container in _CONTAINERS.items():
            if isinstance(value, container):
                return {kind: [self(x, f"{name}/{k}") for k, x in enumerate(value)]}
        raise Error(f"cannot save '{name}', which is a {type(value).__name__}")


def _is_plain(tensor: Any) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout is torch.strided and not special


def _rebuilt(value: Any, tensor: Callable[[str], Any]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, contents),) = value.items()
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](_rebuilt(x, tensor) for x in contents)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_rebuilt(k, tensor): _rebuilt(x, tensor) for k, x in contents})
    if kind == "sparse":
        return torch.sparse_coo_tensor(*_rebuilt(contents, tensor), check_invariants=True)
    return dtype_named(contents) if kind == "dtype" else tensor(contents)


class Checkpoints:
    """A folder of checkpoints of `model`, in which each save holds only the rows that changed.

    `optimizer` and `others`, such as a scheduler, are anything with a `state_dict`. The last `keep`
    saves stay loadable. Files that none of them needs are removed. With a sharded model, every rank
    makes the same calls.
    """

    def __init__(
        self, folder: FilePath, model: Any, optimizer: Any = None, *others: Any, keep: int = 2
    ) -> None:
        if keep < 1:
            raise ValueError(f"keep must be at least 1, got {keep}")
        self._others = [each for each in (optimizer, *others) if each is not None]
        for each in model, *self._others:
            if not hasattr(each, "state_dict"):
                raise TypeError(f"a {type(each).__name__} has no state_dict to save")
        self._saves, self._model, self._keep = Saves(Path(os.path.abspath(folder))), model, keep
        self._parts = Parts(self._saves, model, self._others)

    def steps(self) -> list[int]:
        """Return the steps that the folder has, in the order in which they were saved."""
        return [save.step for save in self._saves.listed()]

    def save(self, step: int) -> None:
        """Add a checkpoint. If that fails or is killed, the earlier ones stay whole."""
        ranks, folder = ranks_of(self._model), self._saves.folder
        with ranks.sharing_errors(), own_rows():
            if (step := operator.index(step)) < 0:
                raise ValueError(f"step must not be negative, got {step}")
            state, tensors = self._flattened()
            with about(folder, "save in"):
                make_folders(folder)
                with locked(folder) if ranks.rank == 0 else nullcontext():
                    self._parts.write(ranks, step, state, tensors)
                    self._parts.prune(ranks, self._keep)

    def _flattened(self) -> tuple[dict[str, Any], dict[str, Any]]:
        flatten, weights = _Flattener(), self._model.state_dict()
        state = {
            "model": flatten(weights, "model"),
            "versions": flatten(getattr(weights, "_metadata", {}), "versions"),
            "others": [
                {"class": type(each).__name__, "state": flatten(each.state_dict(), f"other{k}")}
                for k, each in enumerate(self._others)
            ],
        }
        return state, flatten.tensors

    def load(self, step: int | None = None) -> int | None:
        """Restore the last save, or the last of that `step`, and return its step.

        Returns None if the folder has no saves. One that is damaged, or that does not fit, raises
        an Error that names the cause. Without an optimizer, only the model is loaded.
        """
        ranks = ranks_of(self._model)
        with ranks.sharing_errors(), own_rows(), locked(self._saves.folder, fcntl.LOCK_SH):
            saves = [save for save in self._saves.listed() if step in (None, save.step)]
            ranks.meet(f"loading {saves[-1].path.name if saves else 'from an empty folder'}")
            if not saves and step is None:
                return None
            if not saves:
                raise Error(f"'{self._saves.folder}' has no step {step}, only {self.steps()}")
            reading = Reading(self._parts, ranks, saves[-1])
            with about(saves[-1].path, "load"), torch.inference_mode(False):
                self._restore(reading, ranks)
            ranks.meet("the end of loading")
        return reading.step

    def _restore(self, reading: Reading, ranks: Ranks | Alone) -> None:
        state, entries = reading.state, reading.entries
        saved, ours = [each["class"] for each in state["others"]], self._others
        if saved[: len(ours)] != (given := [type(each).__name__ for each in ours]):
            raise Error(f"it has the state of {saved}, which is not that of {given}")
        reading.place()
        in_place, folders = self._places_for(dict(state["model"]["dict"]), entries)
        for each, other in zip(ours, state["others"], strict=False):
            folders |= _folders_of_state(each, other["state"])

        def allocate(name: str) -> Any:
            shape, dtype = entries[name]["shape"], dtype_named(entries[name]["dtype"])
            if folders.get(name) is None:
                return _memory.give_away(torch.empty(shape, dtype=dtype, device="cpu"))
            return _memory.give_away(_memory.zeros(shape, dtype, folders[name]))

        # Whatever may be refused goes first. Then the large tensors are filled where they are.
        names = _names_in(
            [state["model"], *(each["state"] for each in state["others"][: len(ours)])]
        )
        tensors = {name: allocate(name) for name in names - in_place.keys()}
        reading.read(tensors)
        tensors |= in_place
        weights = OrderedDict(_rebuilt(state["model"], tensors.__getitem__))
        vars(weights)["_metadata"] = _rebuilt(state["versions"], tensors.__getitem__)
        before = [each.state_dict() for each in ours]
        try:
            for name, table in self._model.named_modules():
                if isinstance(table, Table):
                    table._check_loadable(weights, name + "." * bool(name))
            for each, other in zip(ours, state["others"], strict=False):
                each.load_state_dict(_rebuilt(other["state"], tensors.__getitem__))
            ranks.meet("the start of filling the model")
        except (Error, ValueError) as error:
            for each, old in zip(ours, before, strict=True):
                each.load_state_dict(old)
            raise Error(str(error)) from None
        reading.read(in_place)
        self._model.load_state_dict(weights)
        _memory.take_back(tensors.values())

    def _places_for(
        self, saved: Mapping[str, Any], entries: Manifest
    ) -> tuple[dict[str, Any], dict[str, str | None]]:
        """Check that the model fits. Return its tensors to fill, and where to make the others."""
        live = self._model.state_dict()
        for key in sorted(live.keys() ^ saved.keys()):
            raise Error(f"'{key}' is only in the {'model' if key in live else 'checkpoint'}")
        modules = self._model.named_modules(remove_duplicate=False)
        growing = {name: each for name, each in modules if isinstance(each, Indexed)}
        in_place, folders = {}, {}
        for key, tensor in live.items():
            if (name := stored_name(saved[key])) is None or not torch.is_tensor(tensor):
                continue
            shape, dtype = tuple(entries[name]["shape"]), dtype_named(entries[name]["dtype"])
            first = int(key.rpartition(".")[0] in growing)
            if shape[first:] != tensor.shape[first:] and not key.endswith("_extra_state"):
                raise Error(f"'{key}' has shape {shape} there, and {tuple(tensor.shape)} here")
            fills = not first and shape == tensor.shape and tensor.dtype is dtype
            if fills and tensor.is_cpu and tensor.is_contiguous():
                in_place[name] = tensor
            else:
                folders[name] = _memory.folder_of(tensor)
        return in_place, folders


def _names_in(value: Any) -> set[str]:
    if name := stored_name(value):
        return {name}
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return set().union(*map(_names_in, inside))


def _folders_of_state(optimizer: Any, saved: Any) -> dict[str, str | None]:
    """Return the folder of each state tensor, which is that of its parameter."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        return {}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    states = dict(dict(saved["dict"])["state"]["dict"])
    return {
        name: _memory.folder_of(param)
        for number, param in enumerate(params)
        for name in _names_in(states.get(number))
    }
