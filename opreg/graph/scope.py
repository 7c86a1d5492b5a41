"""Name and device scopes. Each thread has its own."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from opreg.proto.caffe2_pb2 import DeviceOption


class ScopeError(TypeError, AssertionError):
    """Caffe2 asserted on a scope of the wrong type, and its callers catch that."""


class _Scopes(threading.local):
    name = ""
    device: DeviceOption | None = None


_scopes = _Scopes()


@contextmanager
def _entered(field: str, value: Any) -> Iterator[None]:
    outer = getattr(_scopes, field)
    setattr(_scopes, field, value)
    try:
        yield
    finally:
        setattr(_scopes, field, outer)


def CurrentNameScope() -> str:
    """Return the prefix that new blobs get, which is empty or ends in a slash."""
    return _scopes.name


def CurrentDeviceScope() -> DeviceOption | None:
    """Return the device that new operators get, or None."""
    return _scopes.device


@contextmanager
def NameScope(prefix: str, reset: bool = False) -> Iterator[None]:
    """Put `prefix/` before blob names given as strings; with `reset`, in place of outer ones."""
    if not isinstance(prefix, str):
        raise ScopeError(f"a name scope is a string, got {type(prefix).__name__}")
    with _entered("name", ("" if reset else _scopes.name) + (prefix and prefix + "/")):
        yield


@contextmanager
def DeviceScope(scope: DeviceOption | None, node_name: str | None = None) -> Iterator[None]:
    """Give new operators this device. The outer scope's node name and extra info carry over."""
    if not isinstance(scope, DeviceOption) and (scope or not node_name):
        raise ScopeError(f"a device scope is a DeviceOption, got {type(scope).__name__}")
    device, outer = DeviceOption(), _scopes.device
    if scope:
        device.CopyFrom(scope)
    if node_name:
        device.node_name = node_name
    if outer is not None:
        if outer.HasField("node_name") and not device.HasField("node_name"):
            device.node_name = outer.node_name
        device.extra_info.extend(outer.extra_info)
    device.extra_info.sort()
    with _entered("device", device):
        yield


def EmptyNameScope() -> AbstractContextManager[None]:
    """Within this block, new blobs get no prefix."""
    return _entered("name", "")


def EmptyDeviceScope() -> AbstractContextManager[None]:
    """Within this block, new operators get no device."""
    return _entered("device", None)
