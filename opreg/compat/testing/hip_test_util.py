"""The one question that Caffe2's tests ask about AMD's GPUs."""

from collections.abc import Iterable

from opreg.proto.caffe2_pb2 import PROTO_HIP, DeviceOption

__all__ = ["run_in_hip"]


def run_in_hip(gc: DeviceOption, dc: Iterable[DeviceOption]) -> bool:
    return any(device.device_type == PROTO_HIP for device in (gc, *dc))
