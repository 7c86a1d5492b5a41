"""What can be said of a model without running it: shapes, parameter counts and FLOPs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opreg import _native
from opreg.errors import Error
from opreg.graph.arguments import argument_values
from opreg.graph.dataflow import blobs_needed, net_outputs
from opreg.graph.schema import Effect, is_operator, schema_of
from opreg.graph.shapes import Known, TensorType, infer_operator
from opreg.graph.tensors import DTYPE_NAMES
from opreg.io.checkpoint.restoring import as_handle
from opreg.io.models import Parts
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.runtime.workspace import Workspace

_SMALL = 64  # Constants up to this size are computed, since shapes can depend on their values.


class BlobSummary(NamedTuple):
    name: str
    type: TensorType | None

    @property
    def size(self) -> int:
        return math.prod(self.type.shape) if self.type else 0

    @property
    def dtype(self) -> str | None:
        if self.type is None:
            return None
        return DTYPE_NAMES.get(self.type.data_type, "?").replace("object", "string")


class OperatorSummary(NamedTuple):
    op: OperatorDef
    inputs: list[BlobSummary]
    outputs: list[BlobSummary]
    parameters: int  # Elements of the weights that it is the first to read.
    flops: int | None  # None if a shape is unknown.


class Summary(NamedTuple):
    inputs: list[BlobSummary]
    outputs: list[BlobSummary]
    weights: list[BlobSummary]
    operators: list[OperatorSummary]
    problem: str | None  # Why the first operator that refused its inputs did so.

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def flops(self) -> int | None:
        counts = [each.flops for each in self.operators]
        return None if None in counts else sum(filter(None, counts))


def summarize(model: Parts, given: Mapping[str, Known]) -> Summary:
    """Describe a model whose inputs have the `given` types, or else those of their placeholders."""
    inference = _Inference()
    inference.known.update((name, as_handle(value)) for name, value in model.weights.items())
    for op in model.init_net.op:
        inference.apply(op)
    inference.known.update(given)
    input_names = model.inputs(given)
    inputs = inference.blobs(input_names)
    needed, fed = blobs_needed(model.predict_net.op), set(input_names)
    weights = inference.blobs([name for name in needed if name not in fed])
    uncounted = {weight.name: weight.size for weight in weights}
    operators = []
    for op in model.predict_net.op:
        xs = inference.blobs(op.input)
        inference.apply(op)
        ys = inference.blobs(op.output)
        parameters = sum(uncounted.pop(name, 0) for name in op.input)
        operators.append(OperatorSummary(op, xs, ys, parameters, _flops(op, xs, ys)))
    outputs = inference.blobs(net_outputs(model.predict_net))
    return Summary(inputs, outputs, weights, operators, inference.problem)


class _Inference:
    def __init__(self) -> None:
        self.known: dict[str, Known] = {}
        self.problem: str | None = None

    def blobs(self, names: Sequence[str]) -> list[BlobSummary]:
        found = [self.known.get(name) for name in names]
        types = [None if x is None else TensorType(x.data_type, x.shape) for x in found]
        return list(map(BlobSummary, names, types))

    def apply(self, op: OperatorDef) -> None:
        try:
            results = self._results(op)
        except Error as error:
            results, self.problem = [], self.problem or str(error)
        for name in op.output:
            self.known.pop(name, None)
        self.known.update((y, each) for y, each in zip(op.output, results, strict=False) if each)

    def _results(self, op: OperatorDef) -> Sequence[Known | None]:
        if not is_operator(op.type):
            return []
        inputs, schema = [self.known.get(name) for name in op.input], schema_of(op.type)
        types = infer_operator(op, inputs)
        is_constant = all(isinstance(each, _native.Tensor) for each in inputs)
        is_small = all(each and math.prod(each.shape) <= _SMALL for each in types)
        is_pure = schema.kernels and schema.effects is Effect.NONE
        if not (types and is_constant and is_small and is_pure):
            return types
        scratch = Workspace(dict(zip(op.input, inputs, strict=True)))
        scratch.run(OperatorDef(type=op.type, input=op.input, output=op.output, arg=op.arg))
        return [scratch.tensor(name) for name in op.output]


def _flops(op: OperatorDef, xs: list[BlobSummary], ys: list[BlobSummary]) -> int | None:
    """Count two for each multiply-add of a matrix product or a convolution, and nothing else."""
    is_convolution = op.type in ("Conv", "Conv1D", "Conv2D", "Conv3D", "ConvTranspose")
    if not is_convolution and op.type not in ("FC", "FCTransposed", "MatMul", "BatchMatMul"):
        return 0
    if len(xs) < 2 or not ys or not (xs[0].type and xs[1].type and ys[0].type):
        return None
    x, w, y = xs[0].type.shape, xs[1].type.shape, ys[0].type.shape
    if is_convolution:
        return 2 * math.prod(x if op.type == "ConvTranspose" else y) * math.prod(w[1:])
    if op.type == "BatchMatMul":
        transposed = argument_values(op.arg).get("trans_a") and len(x) > 1
        return 2 * math.prod(y) * x[-2 if transposed else -1]
    # However the operands are flattened and transposed, their sizes are mk, kn and mn.
    return 2 * math.isqrt(math.prod(x) * math.prod(w) * math.prod(y))
