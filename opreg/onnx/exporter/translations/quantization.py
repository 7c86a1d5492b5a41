"""Rules for the operators on codes, which are ONNX's own."""

import numpy as np

from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, rule


def _per_tensor(g: Graph, x: Value) -> Value:
    return g.Reshape(x, np.zeros(0, np.int64)) if x.rank and x.example.size == 1 else x


@rule("QuantizeLinear", "DequantizeLinear")
def linear(g: Graph, op: Call, x: Value, scale: Value, zero: Value) -> Value:
    dtype = zero.dtype if op.type == "QuantizeLinear" else np.float32
    parameters = g.cast(_per_tensor(g, scale), np.float32), _per_tensor(g, zero)
    return g.call(op.type, x, *parameters, axis=op.axis, dtype=dtype)


@rule("DynamicQuantizeLinear")
def dynamic(g: Graph, op: Call, x: Value) -> list[Value]:
    y, scale, zero = g.DynamicQuantizeLinear(x, outputs=3, dtype=np.uint8)
    scale.dtype = x.dtype
    return [y, scale, zero]


@rule("MatMulInteger")
def matmul(g: Graph, op: Call, *inputs: Value) -> Value:
    return g.MatMulInteger(*inputs, dtype=np.int32)
