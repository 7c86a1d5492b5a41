"""Tensors that grow in place, in RAM or in mapped files.

The native side finds a tensor's region by its address, so nothing here can go stale.
"""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from opreg import _native
from opreg.io.files import FilePath
from opreg.torch._host import host, on_huge_pages

_PART_BYTES = 16 << 20
_READ_AHEAD, _UNMAP, _WRITE_OUT = range(3)


def zeros(shape: Sequence[int], dtype: Any, folder: FilePath | None = None) -> Any:
    """Return zeros that can grow, and that take memory only once they are used."""
    size = math.prod(shape) * dtype.itemsize
    with torch.inference_mode(False):
        if not size:
            return torch.zeros(shape, dtype=dtype, device="cpu")
        memory = _native.reserved_bytes(size, os.fsencode(folder or ""))
        return torch.from_dlpack(memory).view(dtype).view(shape).detach()


def grown(tensor: Any, rows: int) -> Any:
    """Return `tensor` and then zeros. It is copied only if it did not come from this module."""
    with torch.inference_mode(False):
        return torch.from_dlpack(host.grown(tensor.detach().contiguous(), rows))


def folder_of(tensor: Any) -> str | None:
    """Return the folder of a tensor from this module, which is "" for RAM. Any other has None."""
    plain = tensor.is_cpu and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    folder = _native.region_folder(tensor.data_ptr()) if plain else None
    return None if folder is None else os.fsdecode(folder)


def full_beside(param: Any, shape: Sequence[int], dtype: Any, value: float = 0) -> Any:
    """Return a new tensor that is kept as `param` is."""
    if (folder := folder_of(param)) is not None:
        result = zeros(shape, dtype, folder)
        for part in parts(result, written=True) if value else ():
            result[part] = value
        return result
    with torch.inference_mode(False):
        if tuple(shape) == param.shape:
            return on_huge_pages(torch.empty_like(param, dtype=dtype)).fill_(value)
        return on_huge_pages(param.new_empty(shape, dtype=dtype)).fill_(value)


def parts(tensor: Any, written: bool = False) -> Iterator[slice]:
    """Go through the rows of a tensor such that, if it is mapped, few are in memory at once."""
    rows, row_bytes = len(tensor), math.prod(tensor.shape[1:]) * tensor.element_size()
    # PyTorch draws normal numbers 16 at a time, so such parts get the numbers that the whole would.
    count = max(_PART_BYTES // max(row_bytes, 1) // 16, 1) * 16
    mapped = tensor.is_contiguous() and folder_of(tensor)
    for first in range(0, rows, count):
        part = slice(first, min(first + count, rows))
        span = tensor.data_ptr() + first * row_bytes, (part.stop - first) * row_bytes
        if mapped and not written:
            _native.advise_region(*span, _READ_AHEAD)
        yield part
        if mapped:
            _native.advise_region(*span, _WRITE_OUT if written else _UNMAP)


def copied(source: Any, target: Any) -> Any:
    """Fill `target` from a tensor of its shape, and return it."""
    if not source.ndim:
        return target.copy_(source)
    for part in parts(target, written=True):
        target[part] = source[part].detach()
    return target


def give_away(tensor: Any) -> Any:
    """Mark a tensor that nothing else holds, so that `load_state_dict` takes it without a copy."""
    tensor._opreg_spare = True
    return tensor


def take_back(tensors: Iterable[Any]) -> None:
    """Remove the marks that are left, since whoever ignored one now holds its tensor."""
    for tensor in tensors:
        vars(tensor).pop("_opreg_spare", None)


def take(tensor: Any, dtype: Any, folder: str | None) -> bool:
    """Whether `tensor` was given away and can serve as it is. It can be taken only once."""
    fits = tensor.dtype is dtype and folder_of(tensor) == folder
    return fits and vars(tensor).pop("_opreg_spare", False)
