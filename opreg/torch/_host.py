"""Running opreg's kernels on PyTorch's tensors, and on its threads."""

import ctypes
import os
from typing import Any

from torch import _C, Tensor, nn
from torch.utils.dlpack import to_dlpack

from opreg import _native


def _openmp_team() -> int:
    """Return the address of the function that starts PyTorch's threads, or 0 without OpenMP.

    Those threads spin after each of PyTorch's operators, on the cores that a second pool needs.
    """
    start = getattr(ctypes.CDLL(_C.__file__), "GOMP_parallel", 0)
    return ctypes.cast(start, ctypes.c_void_p).value or 0


host = _native.Host(to_dlpack, _openmp_team())
# OpenMP's threads do not survive a fork, and opreg's pool starts anew.
os.register_at_fork(after_in_child=host.use_own_threads)


def on_huge_pages(tensor: Any) -> Any:
    """Ask for huge pages under a large tensor in this process's own memory, and return it."""
    plain = tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_shared()
    if plain and not _native.region_folder(tensor.data_ptr()):
        host.prefer_huge_pages(tensor)
    return tensor


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")
