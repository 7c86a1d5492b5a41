"""Caffe2's check that devices agree. Here each device also runs on several threads."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.net import Net
from opreg.graph.tensors import as_tensor_array
from opreg.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef
from opreg.runtime.workspace import Workspace
from opreg.testing.backends import ONE_THREAD, SEVERAL_THREADS, quiet_fallback
from opreg.testing.tolerances import CheckFailure, assert_allclose

__all__ = ["DeviceChecker"]


def on_device(op: OperatorDef, device: DeviceOption | None) -> OperatorDef:
    """Return a copy of `op` for that device, with its own seed."""
    placed = OperatorDef()
    placed.CopyFrom(op)
    if device is not None:
        placed.device_option.MergeFrom(device)
        placed.device_option.device_type = device.device_type
    return placed


def named_inputs(op: OperatorDef, inputs: Sequence[Any]) -> dict[str, Any]:
    """Pair values with the operator's inputs. Any beyond those are not the operator's."""
    if len(inputs) < len(op.input):
        raise Error(f"{op.type} has {len(op.input)} inputs, but {len(inputs)} values were given")
    return {name: as_tensor_array(x) for name, x in zip(op.input, inputs, strict=False) if name}


class DeviceChecker:
    def __init__(self, threshold: float, device_options: Sequence[DeviceOption]) -> None:
        self._threshold, self._devices = threshold, device_options

    def assert_agree(
        self,
        ops: Sequence[OperatorDef],
        feeds: Mapping[str, Any],
        blobs: Collection[str] | None,
        ignore: Collection[str] = (),
    ) -> None:
        first = None
        for device in self._devices:
            for backend in (ONE_THREAD, SEVERAL_THREADS):
                workspace = Workspace(seed=0)
                for name, value in feeds.items():
                    workspace.feed(name, value, device)
                with backend.active(), quiet_fallback():
                    workspace.run([on_device(op, device) for op in ops])
                first = workspace if first is None else first
                for name in set(workspace if blobs is None else blobs) - set(ignore):
                    if isinstance(actual := workspace[name], np.ndarray):
                        where = (
                            f"{name} on device type {device.device_type}, {backend.threads} threads"
                        )
                        assert_allclose(
                            actual, first[name], self._threshold, self._threshold, what=where
                        )

    def _agree(self, *args: Any) -> bool:
        try:
            self.assert_agree(*args)
        except CheckFailure as failure:
            print(failure)
            return False
        return True

    def CheckSimple(
        self,
        op: OperatorDef,
        inputs: Sequence[Any],
        outputs_to_check: Sequence[int],
        input_device_options: Any = None,
    ) -> bool:
        return self._agree([op], named_inputs(op, inputs), [op.output[j] for j in outputs_to_check])

    def CheckNet(
        self,
        net: Net | NetDef,
        inputs: Mapping[str, Any] | None = None,
        blobs_to_check: Collection[str] | None = None,
        ignore: Collection[str] | None = None,
    ) -> bool:
        ops = (net.Proto() if isinstance(net, Net) else net).op
        return self._agree(ops, inputs or {}, blobs_to_check, ignore or ())
