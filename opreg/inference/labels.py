"""The operators of an optimized net, in the terms of the net as it was written."""

import re
from typing import NamedTuple

from opreg.graph.dataflow import nested_nets
from opreg.graph.shapes import name_note
from opreg.proto.caffe2_pb2 import OperatorDef

_PLACE = re.compile(r"\w+ \(operator (\d+)(?: of net '(.*?)')?\): ")


class Label(NamedTuple):
    """One operator: its name, which is that of its ONNX node, and what its blobs stand for."""

    type: str
    name: str
    inputs: list[str]
    outputs: list[str]

    @classmethod
    def of(cls, op: OperatorDef) -> "Label":
        return cls(op.type, op.name, list(op.input), list(op.output))


def position_of(message: str) -> int | None:
    """Return which operator of a net an error is about."""
    place = _PLACE.match(message)
    return int(place[1]) if place else None


def relabelled(message: str, op: OperatorDef, label: Label) -> str:
    """Rewrite the error of `op` with the names that its author gave."""
    for blob, written in zip(op.input, label.inputs, strict=True):
        message = message.replace(f"'{blob}'", f"'{written}'")
    innermost = op
    for place in list(_PLACE.finditer(message))[1:]:
        nets = [net for net in nested_nets(innermost).values() if net.name == place[2]]
        if len(nets) != 1 or int(place[1]) >= len(nets[0].op):
            break
        innermost = nets[0].op[int(place[1])]
    if note := name_note(innermost) or name_note(op):
        return message + note
    return message + "".join(f"\n  computing: '{name}'" for name in label.outputs[:1])
