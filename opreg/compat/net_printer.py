"""Nets, steps and plans as text that reads like a program."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.arguments import raw_value
from opreg.graph.dataflow import nested_nets
from opreg.graph.net import Net
from opreg.graph.plans import ExecutionStep, Plan
from opreg.proto.caffe2_pb2 import Argument, NetDef, OperatorDef, TensorProto

__all__ = ["to_string"]

_MOST_VALUES = 16  # A fill's argument may be a whole weight.
_NOT_OPTIONS = {"name", "substep", "network"}

Printable = Net | NetDef | OperatorDef | ExecutionStep | Plan | list["Printable"]


def to_string(obj: Printable) -> str:
    """Return a line for each operator, with nested nets and steps indented."""
    return "\n".join(_lines(obj))


def _lines(obj: Printable) -> Iterator[str]:
    if isinstance(obj, OperatorDef):
        nets = nested_nets(obj)
        args = [f"{each.name}={_value(each)}" for each in obj.arg if each.name not in nets]
        call = f"{obj.type}({', '.join([f'[{_listed(obj.input)}]', *args])})"
        yield f"{_listed(obj.output)} = {call}" if obj.output else call
        for name, net in nets.items():
            yield from _indented(f"with {name}:", list(net.op))
    elif isinstance(obj, (Net, NetDef)):
        proto = obj.Proto() if isinstance(obj, Net) else obj
        yield f"# net: {proto.name}"
        yield from _lines(list(proto.op))
    elif isinstance(obj, ExecutionStep):
        step = obj.Proto()
        options = [f"{f.name}={v!r}" for f, v in step.ListFields() if f.name not in _NOT_OPTIONS]
        parts = [*map(obj.get_net, step.network), *obj.Substeps()]
        yield from _indented(f"with step({', '.join([repr(step.name), *options])}):", parts)
    elif isinstance(obj, (Plan, list)):
        for part in obj.Steps() if isinstance(obj, Plan) else obj:
            yield from _lines(part)
    else:
        raise Error(f"expected a net, an operator, a step or a plan, got {type(obj).__name__}")


def _indented(head: str, parts: list[Any]) -> Iterator[str]:
    yield head
    yield from (f"  {line}" for line in _lines(parts))


def _listed(names: Any) -> str:
    return ", ".join(names)


def _value(argument: Argument) -> str:
    value = raw_value(argument)
    if isinstance(value, TensorProto):
        return f"<tensor {list(value.dims)}>"
    if isinstance(value, (list, np.ndarray)):
        shown = [_scalar(each) for each in value[:_MOST_VALUES]]
        return f"[{', '.join(shown + ['...'] * (len(value) > _MOST_VALUES))}]"
    return _scalar(value)


def _scalar(value: Any) -> str:
    if isinstance(value, bytes):
        return repr(value.decode(errors="backslashreplace"))
    return str(np.float32(value) if isinstance(value, float) else value)
