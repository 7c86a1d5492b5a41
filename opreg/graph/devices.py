"""Which CUDA devices there are. The CUDA library, if it was built, loads when first asked."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from opreg import _native
from opreg.errors import Error
from opreg.graph import schema
from opreg.proto.caffe2_pb2 import PROTO_CUDA, DeviceOption

# The core knows a CUDA device by its number, and the CPU as this.
CPU = -1

_default = CPU


class Cuda(NamedTuple):
    device_count: int = 0
    version: int = 0
    problem: str = ""  # Why there is no device.


def library_path() -> str | None:
    built = os.path.join(os.path.dirname(_native.__file__), "libopreg_cuda.so")
    return os.environ.get("OPREG_CUDA_LIBRARY") or (built if os.path.exists(built) else None)


@functools.cache
def cuda() -> Cuda:
    if (path := library_path()) is None:
        return Cuda(problem="opreg was built without CUDA")
    version = 0
    try:
        schema.load_library(path)
        version = _native.cuda_version()
        return Cuda(_native.cuda_device_count(), version)
    except Error as error:
        return Cuda(0, version, str(error))


def why_no_device(number: int = 0) -> str | None:
    """Return why that CUDA device cannot be used, as a clause, or None if it can."""
    count, _, problem = cuda()
    return None if 0 <= number < count else problem or f"there are {count} CUDA devices"


def number_of(option: DeviceOption | None) -> int:
    """Return the device that an option asks for, or the CPU if that device is not here."""
    if option is None or not option.HasField("device_type"):
        return _default
    is_here = option.device_type == PROTO_CUDA and not why_no_device(option.device_id)
    return option.device_id if is_here else CPU


def describe_absent(option: DeviceOption) -> str:
    if option.device_type != PROTO_CUDA:
        return f"the device type {option.device_type} is not available"
    return f"{why_no_device(option.device_id)}, so cuda:{option.device_id} is not available"


def default_number() -> int:
    return _default


@contextmanager
def default_device(number: int) -> Iterator[None]:
    """For the checking kit: send operators and fed arrays that name no device to this one."""
    global _default
    before, _default = _default, number
    try:
        yield
    finally:
        _default = before
