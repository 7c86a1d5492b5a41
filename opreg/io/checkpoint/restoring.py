"""Putting loaded values in a workspace, without parting a blob from memory that others can see."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opreg import _native
from opreg.errors import Error
from opreg.graph import devices
from opreg.graph.tensors import Array, DType, as_tensor_array, data_type_of, numpy_dtype
from opreg.io.checkpoint.blobs import tensor_memory
from opreg.io.checkpoint.format import read_checkpoint
from opreg.io.db.records import data_file
from opreg.io.files import about
from opreg.runtime.workspace import Workspace


class Loading:
    """Checkpoints that have been read and found sound. The workspace changes only in `finish`.

    A mapped table may be larger than memory, so its values are not kept: they are read again,
    straight into it.
    """

    def __init__(
        self,
        workspace: Workspace,
        sources: Sequence[tuple[str, str]],
        choose: Callable[[str], str | None],
    ) -> None:
        self._workspace, self._sources, self._choose = workspace, sources, choose
        shared = {name: x for name in workspace if (x := workspace.shared_array(name)) is not None}
        tangled = _overlapping(shared)
        self._mapped = {
            name: array
            for name, array in shared.items()
            if isinstance(array, np.memmap) and array.flags.writeable and name not in tangled
        }
        self._versions = list(map(_version, sources))
        self.checkpoints = [read_checkpoint(*each, choose, self._allocate) for each in sources]
        self.blobs: dict[str, Any] = {}
        for each in self.checkpoints:
            if repeated := self.blobs.keys() & each.blobs.keys():
                raise Error(f"blob '{min(repeated)}' is in more than one of the databases")
            self.blobs |= each.blobs

    def _allocate(self, name: str, shape: tuple[int, ...], dtype: DType) -> Array:
        if name in self._mapped:
            return np.broadcast_to(np.zeros((), dtype), shape)  # Read-only, so it keeps nothing.
        if (folder := _folder_of(self._workspace, name)) and not dtype.hasobject:
            size = math.prod(shape) * dtype.itemsize
            return _native.reserved_bytes(size, folder).view().view(dtype).reshape(shape)
        return tensor_memory(name, shape, dtype)

    def finish(self) -> None:
        mapped = {name: self._mapped[name] for name in self._mapped.keys() & self.blobs.keys()}
        for name, array in mapped.items():
            _check_fit(name, array, self.blobs.pop(name))
        if mapped and self._versions != list(map(_version, self._sources)):
            raise Error("the checkpoint was replaced while it was being read")

        def choose(stored: str) -> str | None:
            return name if (name := self._choose(stored)) in mapped else None

        install(self._workspace, self.blobs)
        for source in self._sources if mapped else ():
            read_checkpoint(*source, choose, lambda name, shape, dtype: mapped[name])


def _folder_of(workspace: Workspace, name: str) -> bytes | None:
    """Return where MappedZeros keeps a blob, if it does."""
    if name not in workspace or not workspace.is_exposed(name):
        return None
    values = workspace.view(name) if workspace.tensor(name).device == devices.CPU else None
    return _native.region_folder(values.ctypes.data) if isinstance(values, np.ndarray) else None


def _version(source: tuple[str, str]) -> tuple[int, int]:
    with about(source[0]):
        status = os.stat(data_file(*source))
    return status.st_ino, status.st_mtime_ns


def _check_fit(name: str, shared: Array, value: Any) -> None:
    stored = "object"
    if isinstance(value, np.ndarray):
        stored = f"{value.dtype}{list(value.shape)}"
        widens = np.can_cast(value.dtype, shared.dtype) and value.itemsize < shared.itemsize
        if value.shape == shared.shape and (value.dtype == shared.dtype or widens):
            return
    raise Error(
        f"'{name}' is shared memory of {shared.dtype}{list(shared.shape)}, which cannot hold the "
        f"stored {stored}; delete the blob first to replace it"
    )


def _is_filled(workspace: Workspace, name: str, value: Any) -> bool:
    """Whether the value is to be written into the blob's memory, and not to replace it."""
    if name not in workspace or not workspace.is_exposed(name):
        return False
    if (shared := workspace.shared_array(name)) is not None:
        _check_fit(name, shared, value)
        return True
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return False
    old = workspace.tensor(name)
    return (old.shape, old.data_type) == (value.shape, data_type_of(value.dtype))


def _overlapping(arrays: Mapping[str, Array]) -> set[str]:
    """Return the names of the arrays that have memory in common with another."""
    found: set[str] = set()
    reach, reacher = 0, ""
    for start, name in sorted((array.ctypes.data, name) for name, array in arrays.items()):
        if start < reach:
            found.update([name, reacher])
        reach, reacher = max((reach, reacher), (start + arrays[name].nbytes, name))
    return found


def install(workspace: Workspace, values: Mapping[str, Any]) -> None:
    """Give a workspace loaded values: all of them, or none if one is refused.

    A blob whose memory others can see is filled if it can be. The rest take theirs without a copy.
    """
    filled = {
        name: workspace.tensor(name) for name in values if _is_filled(workspace, name, values[name])
    }
    new = {
        name: as_tensor_array(values[name].astype(numpy_dtype(old.data_type), copy=False))
        for name, old in filled.items()
    }
    _replace(workspace, {name: value for name, value in values.items() if name not in filled})
    left = list(filled)
    try:
        while left:
            filled[left[-1]].copy_from(as_handle(new[left[-1]]))
            left.pop()
    finally:  # Old values are gone, so Ctrl-C must wait for the new ones.
        for name in left:
            filled[name].copy_from(as_handle(new[name]))
    # Aliases stay so only if their values allow it. On a device, only the values can tell.
    on_host = {name: old.view() for name, old in filled.items() if old.device == devices.CPU}
    for name in _overlapping(on_host) | (filled.keys() - on_host.keys()):
        if filled[name].view().tobytes() != new[name].tobytes():
            _replace(workspace, {name: filled[name].clone()})
            workspace.tensor(name).copy_from(as_handle(new[name]))


def _replace(workspace: Workspace, values: Mapping[str, Any]) -> None:
    replaced: dict[str, _native.Tensor | None] = {}
    try:
        for name, value in values.items():
            old = workspace.tensor(name) if name in workspace else None
            workspace.share(name, as_handle(value))
            replaced[name] = old
    except BaseException:
        for name, old in replaced.items():
            if old is None:
                del workspace[name]
            else:
                workspace.share(name, old)
        raise


def as_handle(value: Any) -> _native.Tensor:
    """Return a tensor over the value. A workspace takes that as its own, and not as on loan."""
    if isinstance(value, np.ndarray) and isinstance(value.base, _native.Tensor):
        return value.base
    if isinstance(value, np.ndarray):
        return _native.Tensor.from_array(as_tensor_array(value))
    return value if isinstance(value, _native.Tensor) else _native.Tensor.from_object(value)
