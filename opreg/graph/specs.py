"""NetDefs and OperatorDefs as the plain tuples that the C++ core takes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from opreg import _native
from opreg.errors import Error
from opreg.graph import devices
from opreg.graph.arguments import raw_value
from opreg.graph.schema import is_operator, schema_of
from opreg.graph.tensors import proto_to_array
from opreg.proto.caffe2_pb2 import Argument, DeviceOption, NetDef, OperatorDef, TensorProto

MAX_NESTING = 24


class OperatorSpec(NamedTuple):
    type: str
    inputs: list[str]
    outputs: list[str]
    args: dict[str, Any]
    engine: str
    seed: int | None
    device: int


class NetSpec(NamedTuple):
    name: str
    ops: list[OperatorSpec]


def _keep_sources_open(specs: list[OperatorSpec]) -> None:
    """A net that opened its own source anew on each run would read the first batch for ever."""
    read: set[str] = set()
    for spec in reversed(specs):
        is_source = not spec.inputs and not read.isdisjoint(spec.outputs) and is_operator(spec.type)
        if is_source and "keep_open" in schema_of(spec.type).parameters:
            spec.args.setdefault("keep_open", 1)
        read.update(spec.inputs)


class Lowering:
    """Lowers one net, and notes a device or an engine that it asks for and that is not here.

    `prepare` may replace operators of the net, and of each nested one.
    """

    def __init__(
        self, prepare: Callable[[list[OperatorDef]], Sequence[OperatorDef]] = list
    ) -> None:
        self.fallback = ""
        self._prepare = prepare
        self._depth = 0

    def net(self, net: NetDef) -> NetSpec:
        return self.ops(net.name, net.op, net.device_option)

    def ops(
        self, name: str, ops: Iterable[OperatorDef], device: DeviceOption | None = None
    ) -> NetSpec:
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise Error(f"nets are nested more than {MAX_NESTING} deep, which is the limit")
        ops = self._prepare(list(ops))
        specs = [self.operator(op, device, position) for position, op in enumerate(ops)]
        self._depth -= 1
        _keep_sources_open(specs)
        return NetSpec(name, specs)

    def operator(
        self, op: OperatorDef, net_device: DeviceOption | None = None, position: int = 0
    ) -> OperatorSpec:
        own = op.device_option
        device = own if net_device is None or own.HasField("device_type") else net_device
        number = devices.number_of(device)
        if number == devices.CPU and device.device_type != 0:
            self.fallback = devices.describe_absent(device)
        if is_operator(op.type) and op.engine not in ("", "DEFAULT"):
            engines = {engine for _, engine in schema_of(op.type).kernels}
            if engines.isdisjoint(op.engine.split(",")) and not self.fallback:
                self.fallback = f"the engine '{op.engine}' is not available"
        seed = None
        if own.HasField("random_seed"):
            seed = own.random_seed
        elif net_device is not None and net_device.HasField("random_seed"):
            # Under one seed for the net, two fills of the same shape should still differ.
            seed = net_device.random_seed + (position << 32)
        args = {argument.name: self._value(op, argument) for argument in op.arg}
        return OperatorSpec(op.type, op.input[:], op.output[:], args, op.engine, seed, number)

    def _value(self, op: OperatorDef, argument: Argument) -> Any:
        if argument.nets or argument.tensors:
            raise Error(
                f"{op.type}: argument '{argument.name}' cannot be a list of nets or tensors"
            )
        value = raw_value(argument)
        if isinstance(value, NetDef):
            return self.net(value)
        if isinstance(value, TensorProto):
            return _native.Tensor.from_array(proto_to_array(value))
        return value
