"""Caffe2's functions that compare devices and add copies between them.

The executor moves an input to wherever its operator runs, so no net needs a copy added.
"""

from collections.abc import Iterable
from typing import Any

from opreg.graph.net import Net
from opreg.proto.caffe2_pb2 import PROTO_CPU, DeviceOption

Placement = dict[str, DeviceOption]


def device_option_equal(
    opt1: DeviceOption,
    opt2: DeviceOption,
    ignore_node_name: bool = True,
    ignore_random_seed: bool = True,
) -> bool:
    """Whether two options name one device. The CPU is one device, whatever its `device_id`."""

    def key(option: DeviceOption) -> tuple[object, ...]:
        return (
            option.device_type,
            option.device_type == PROTO_CPU or option.device_id,
            ignore_node_name or option.node_name,
            ignore_random_seed or option.random_seed,
        )

    return key(opt1) == key(opt2)


def InjectCrossDeviceCopies(
    net: Net,
    blob_to_device: Placement | None = None,
    blob_remap: Any = None,
    placeHolderOps: Any = None,
) -> tuple[Net, Placement]:
    """Return a copy of the net, and the device of the operator that last writes each blob."""
    copy, placement = net.Clone(f"{net}_cross_device"), dict(blob_to_device or {})
    proto = copy.Proto()
    for op in proto.op:
        device = op.device_option if op.HasField("device_option") else proto.device_option
        placement.update(dict.fromkeys(op.output, device))
    return copy, placement


def InjectDeviceCopiesAmongNets(
    nets: Iterable[Net], blob_to_device_init: Placement | None = None
) -> tuple[list[Net], Placement]:
    """Apply `InjectCrossDeviceCopies` to `nets` in turn. Return them, and each blob's device."""
    copies, placement = [], dict(blob_to_device_init or {})
    for net in nets:
        copy, placement = InjectCrossDeviceCopies(net, placement)
        copies.append(copy)
    return copies, placement


def InjectDeviceCopiesAmongNetsWithoutB2D(
    nets: Iterable[Net], blob_to_device_init: Placement | None = None
) -> list[Net]:
    """`InjectDeviceCopiesAmongNets`, returning the nets alone."""
    return InjectDeviceCopiesAmongNets(nets, blob_to_device_init)[0]
