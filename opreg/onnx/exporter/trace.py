"""Running a net on examples, one operator at a time, and applying each one's rule."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from opreg.errors import Error, warn
from opreg.graph import dataflow
from opreg.graph.dataflow import net_inputs, net_outputs
from opreg.graph.schema import Effect, is_operator, positions, schema_of
from opreg.graph.shapes import TensorType, infer_operator
from opreg.graph.tensors import Array, as_tensor_array, data_type_of, numpy_dtype
from opreg.onnx.exporter import translations  # noqa: F401
from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import RULES, Call, Unsupported
from opreg.onnx.tensors import HALVES, widened
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef
from opreg.runtime.workspace import Workspace

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow"}  # Of ONNX's operators.


def default_outputs(net: NetDef) -> list[str]:
    """Return the declared outputs, or else what nothing consumes, less such as Dropout's mask."""
    extras: set[str] = set()
    for op in () if net.external_output else net.op:
        extras.difference_update(op.output)
        ports = schema_of(op.type).outputs if is_operator(op.type) else ()
        for i, port in enumerate(ports[1:], 1):
            if port.arity == "optional":
                extras.update(op.output[j] for j in positions(ports, i, len(op.output)))
    return [name for name in dict.fromkeys(net_outputs(net)) if name not in extras]


def needed_operators(net: NetDef, outputs: Collection[str]) -> tuple[list[int], set[str]]:
    """Return the positions of the operators that the outputs depend on, and what those read."""
    steps = list(map(dataflow.access_of, net.op))
    needed = dataflow.needed(steps, outputs)
    access = dataflow.in_order(steps[position] for position in needed)
    return needed, {*access.reads, *(name for name in outputs if name not in access.writes)}


def zeros(known: TensorType) -> Array:
    dtype = numpy_dtype(known.data_type)
    try:
        return np.full(known.shape, b"", dtype) if dtype.hasobject else np.zeros(known.shape, dtype)
    except (MemoryError, ValueError):
        raise Error(f"cannot make an example of shape {list(known.shape)}") from None


def _run(op: OperatorDef, inputs: Sequence[Array | None]) -> list[Array]:
    """Return the outputs, and leave the inputs as they are even if the operator works in place."""
    workspace = Workspace()
    for name, x in zip(op.input, inputs, strict=True):
        if x is not None and (name in op.output or x.dtype.hasobject):
            workspace[name] = x
        elif x is not None:
            workspace.share(name, as_tensor_array(x))
    workspace.run(op)
    return [workspace.view(name) if name else np.zeros(0) for name in op.output]


class Trace:
    """The graph of a net's outputs. Whatever depends on no input becomes a constant."""

    def __init__(
        self,
        net: NetDef,
        weights: Mapping[str, object],
        inputs: Mapping[str, Array | TensorType],
        outputs: Sequence[str],
    ) -> None:
        self.graph = g = Graph()
        self._made_up = any(isinstance(x, TensorType) for x in inputs.values())
        self._problems: dict[str, None] = {}
        # None stands for what is no tensor, or comes from an operator that cannot be run.
        self._blobs: dict[str, Value | None] = {}
        self._lacking: dict[Value, str] = {}  # Outputs that a rule left out.
        self.inputs = {
            name: self._stand_in(name, zeros(x) if isinstance(x, TensorType) else x)
            for name, x in inputs.items()
        }
        needed, read = needed_operators(net, outputs)
        self._check_names(net, read.difference(weights), outputs)
        for name in read - inputs.keys():
            value = weights[name]
            self._blobs[name] = g.constant(value, name) if isinstance(value, np.ndarray) else None
        state = self._blobs.keys() & {y for op in net.op for y in op.output}
        self._blobs.update(self.inputs)

        for position in needed:
            op = net.op[position]
            try:
                self._add(op)
            except Error as error:
                cause = str(error).removeprefix(f"{op.type}: ")
                raise Error(f"{op.type} (operator {position} of the net): {cause}") from None
        results = [self._read(name) for name in outputs]
        if self._problems:
            raise Error(f"these operators cannot be exported: {', '.join(sorted(self._problems))}")
        self.outputs: dict[str, Value] = {}
        for name, result in zip(outputs, results, strict=True):
            if result is None:
                raise Error(f"the output '{name}' is not a tensor")
            self.outputs[name] = result
        if state:
            warn(f"the net changes {sorted(state)}, but every ONNX run starts from the same values")

    def _check_names(self, net: NetDef, needs: set[str], outputs: Sequence[str]) -> None:
        readable = dict.fromkeys(net_inputs(net))
        takes = [name for name in readable if name in needs]
        if unknown := [name for name in self.inputs if name not in readable]:
            takes = takes or list(readable)[:1]
            raise Error(f"the model has no input '{unknown[0]}'; it takes {takes}")
        if unknown := [name for name in outputs if name in needs and name not in readable]:
            raise Error(f"the net has no blob '{unknown[0]}', so it cannot be an output")
        if missing := [name for name in takes if name not in self.inputs]:
            raise Error(f"export needs an example or a shape for the inputs {missing}")

    def _stand_in(self, name: str, example: Array) -> Value:
        value = Value(self.graph, example.dtype, hint=name)
        value.example = example
        return value

    def _read(self, name: str) -> Value | None:
        value = self._blobs.get(name)
        if value in self._lacking:
            self._problems[self._lacking[value]] = None
        return value

    def _add(self, op: OperatorDef) -> None:
        inputs = [self._read(name) for name in op.input]
        self._blobs.update(dict.fromkeys(op.output))
        schema = schema_of(op.type) if is_operator(op.type) else None
        opaque = any(name and x is None for name, x in zip(op.input, inputs, strict=True))
        pure = schema is not None and schema.kernels and not schema.effects & ~Effect.RANDOM
        if schema is None or opaque or not (pure or op.type in RULES):
            if op.type not in RULES or not self._problems:
                self._problems[op.type] = None
            return
        results = self._examples(op, [x.example if x else None for x in inputs])
        if not all(isinstance(y, np.ndarray) for y in results):
            self._problems[op.type] = None
            return
        call, g = Call(op, results), self.graph
        if all(x is None or x.constant for x in inputs) and (not schema.effects or call.is_test):
            self._blobs.update(zip(op.output, map(g.constant, results, op.output), strict=True))
            self._blobs.pop("", None)
            return
        g.scope = op.output[0]
        values = self._apply(call, inputs)
        for j, (name, example) in enumerate(zip(op.output, results, strict=True)):
            if not name:
                continue
            if j < len(values):
                value = g.cast(values[j], example.dtype)
                if value not in inputs and not value.constant:
                    value.hint, value.example = name, example
            else:
                value = self._stand_in(name, example)
                if values:
                    self._lacking[value] = f"{op.type} with output {j} in use"
            self._blobs[name] = value

    def _apply(self, call: Call, inputs: list[Value | None]) -> Sequence[Value]:
        """As in opreg's kernels, halves are rounded once, and so cannot overflow on the way."""
        g, start = self.graph, len(self.graph.nodes)
        try:
            if call.type not in RULES:
                raise Unsupported
            values = RULES[call.type](g, call, *inputs)
            halves = [node.type for node in g.nodes[start:] if node.outputs[0].dtype.name in HALVES]
            if len(halves) > 1 and not _ARITHMETIC.isdisjoint(halves):
                wide = [x and g.cast(x, widened(x.dtype)) for x in inputs]
                for x, y in zip(inputs, wide, strict=True):
                    if x and y and not y.constant:
                        y.example = x.example
                values = RULES[call.type](g, call, *wide)
        except Unsupported as reason:
            self._problems[f"{call.type} {reason}".strip()] = None
            return []
        return [values] if isinstance(values, Value) else values

    def _examples(self, op: OperatorDef, inputs: list[Array | None]) -> list[Array]:
        try:
            return _run(op, inputs)
        except Error as error:
            if not self._made_up:
                raise
            # Zeros may be no valid data, as when lengths must add up to the number of ids.
            types = [x if x is None else TensorType(data_type_of(x.dtype), x.shape) for x in inputs]
            inferred = infer_operator(op, types)
            if None in inferred:
                raise Error(f"{error}. Give example values in place of the shapes") from None
            return [zeros(known) for known in inferred if known]
