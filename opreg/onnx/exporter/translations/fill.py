"""Rules for the fill and utility families. Most fills read no input, and become constants."""

import numpy as np

from opreg.graph.tensors import is_float, proto_to_array
from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, indices, refuse, rule
from opreg.proto.caffe2_pb2 import TensorProto


@rule("Copy", "Alias", "AliasWithName", "StopGradient", "EnsureDense", "NegateGradient", "NanCheck")
@rule("CopyFromCPUInput", "CopyCPUToGPU", "CopyGPUToCPU", "CopyOnDeviceLike", "EnsureCPUOutput")
def copy(g: Graph, op: Call, x: Value, *others: Value) -> Value:
    return x


@rule("Dropout")
def dropout(g: Graph, op: Call, x: Value) -> Value:
    refuse(not op.is_test, "without is_test")
    return x


@rule("ConstantFill", "Float16ConstantFill")
def constant_fill(g: Graph, op: Call, x: Value | None, v: Value | None = None) -> Value:
    shape = indices(g, None, op.results[0].shape)
    if x is not None:
        shape = indices(g, x, None) if op.input_as_shape else g.Shape(x)
        shape = g.join(shape, op.extra_shape) if op.extra_shape else shape
    if v is not None:
        return g.Expand(g.scalar(v), shape)
    dtype = op.results[0].dtype
    value = proto_to_array(op.value).flat[0] if isinstance(op.value, TensorProto) else op.value or 0
    refuse(dtype.hasobject or np.ndim(value), "with a value that is no number")
    return g.fill(shape, value, dtype)


@rule("Range")
def range_(g: Graph, op: Call, *bounds: Value) -> Value:
    halves = is_float(bounds[0].dtype) and bounds[0].dtype.itemsize == 2
    given = [g.scalar(g.cast(bound, np.float32) if halves else bound) for bound in bounds]
    return g.Range(*([0, *given, 1] if len(given) == 1 else [*given, 1][:3]))


@rule("OneHot")
def one_hot(g: Graph, op: Call, labels: Value, depth: Value) -> Value:
    classes = g.Range(0, g.scalar(g.cast(depth, np.int64)), 1)
    return g.Equal(g.Unsqueeze(g.cast(labels, np.int64), [-1]), classes)
