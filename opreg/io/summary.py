"""What can be said of a model without running it: shapes, parameter counts and FLOPs."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.graph.builder import Builder
from opreg.graph.dataflow import blobs_needed, net_outputs
from opreg.graph.folding import fold, infer
from opreg.graph.ir import SMALL, Node, Reader, Value
from opreg.graph.schema import is_operator, traits_of
from opreg.graph.shapes import Known, TensorType, infer_operator
from opreg.graph.tensors import Array, numpy_dtype
from opreg.io.models import Parts
from opreg.proto.caffe2_pb2 import OperatorDef


class BlobSummary(NamedTuple):
    name: str
    dtype: str | None = None
    shape: tuple[int, ...] | None = None

    @classmethod
    def of(cls, name: str, known: Value | Array | None) -> "BlobSummary":
        if known is None or known.dtype is None or known.shape is None:
            return cls(name)
        dtype = "string" if known.dtype.hasobject else known.dtype.name
        return cls(name, dtype, tuple(size or 0 for size in known.shape))

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)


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


def summarize(model: Parts, given: Mapping[str, TensorType | Array]) -> Summary:
    """Describe a model whose inputs have the `given` types, or else those of their placeholders."""
    reader, problems = Reader(Builder()), []

    def declare(known: Mapping[str, object]) -> None:
        for name, each in known.items():
            value = reader.write(name)
            if isinstance(each, np.ndarray):
                value.hold(each)
            elif isinstance(each, TensorType):
                value.dtype, value.shape = numpy_dtype(each.data_type), each.shape

    def apply(op: OperatorDef) -> Node:
        node = reader.node(op)
        try:
            if is_operator(op.type):
                infer(node)
                # Small constants are computed, since shapes can depend on their values.
                if all(blob.size <= SMALL for blob in blobs(op.output)):
                    fold(node, SMALL)
        except Error as error:
            problems.append(str(error))
        return node

    def blobs(names: Sequence[str]) -> list[BlobSummary]:
        return [BlobSummary.of(name, reader.current.get(name)) for name in names]

    declare(model.weights)
    for op in model.init_net.op:
        apply(op)
    declare(given)
    input_names = model.inputs(given)
    inputs, fed = blobs(input_names), set(input_names)
    weights = blobs([name for name in blobs_needed(model.predict_net.op) if name not in fed])
    uncounted = {weight.name: weight.size for weight in weights}
    operators = []
    for op in model.predict_net.op:
        xs, node, ys = blobs(op.input), apply(op), blobs(op.output)
        parameters = sum(uncounted.pop(name, 0) for name in op.input)
        operators.append(OperatorSummary(op, xs, ys, parameters, _flops(node, xs[:2] + ys[:1])))
    outputs = blobs(net_outputs(model.predict_net))
    return Summary(inputs, outputs, weights, operators, next(iter(problems), None))


class Cost(NamedTuple):
    flops: int
    bytes_written: int
    bytes_read: int


def operator_cost(op: OperatorDef, inputs: Sequence[Known]) -> Cost:
    """Count FLOPs as a summary does, and each input and output as passing through memory once."""
    if len(inputs) != len(op.input):
        raise Error(f"{op.type} has {len(op.input)} inputs, but {len(inputs)} blobs were given")
    outputs = [y for y in infer_operator(op, inputs) if y]
    if len(outputs) < len(op.output):
        raise Error(f"the cost of {op.type} is not known, since only running it gives its shapes")
    operands = [BlobSummary("", shape=each.shape) for each in (*inputs[:2], *outputs[:1])]
    written, read = (
        sum(math.prod(each.shape) * numpy_dtype(each.data_type).itemsize for each in side)
        for side in (outputs, inputs)
    )
    return Cost(_flops(Reader(Builder()).node(op), operands) or 0, written, read)


def _flops(node: Node, operands: list[BlobSummary]) -> int | None:
    """Count two for each multiply-add of a matrix product or a convolution, and nothing else."""
    traits = traits_of(node.type)
    if traits.keys().isdisjoint(["weights", "convolution", "transposed_convolution"]):
        return 0
    shapes = [blob.shape for blob in operands if blob.shape is not None]
    if len(shapes) < 3:
        return None
    x, w, y = shapes
    if "weights" not in traits:
        return 2 * math.prod(y if "convolution" in traits else x) * math.prod(w[1:])
    if traits.get("along") == "matrix":
        return 2 * math.prod(y) * x[-2 if node.arg("trans_a") and len(x) > 1 else -1]
    # However the operands are flattened and transposed, their sizes are mk, kn and mn.
    return 2 * math.isqrt(math.prod(x) * math.prod(w) * math.prod(y))
