"""Rules for the normalizations."""

import numpy as np

from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, channels_first, in_order, refuse, rule


def _affine(g: Graph, x: Value, scale: Value, bias: Value | None) -> Value:
    y = x * g.cast(scale, x.dtype)
    return y + g.cast(bias, x.dtype) if bias else y


def _per_channel(g: Graph, op: Call, x: Value, parameter: Value) -> Value:
    if op.axes:
        return g.unsqueeze(parameter, sorted(axis % x.rank for axis in op.axes))
    return parameter if op.channels_last else g.unsqueeze(parameter, range(1, x.rank - 1))


def _per_column(g: Graph, x: Value, axis: int, parameter: Value) -> Value:
    if parameter.example.shape == x.example.shape[axis:]:
        return parameter
    return g.reshape(parameter, g.Shape(x, start=axis))


@rule("AffineChannel")
def affine_channel(g: Graph, op: Call, x: Value, scale: Value, bias: Value | None = None) -> Value:
    return _affine(g, x, _per_channel(g, op, x, scale), bias and _per_channel(g, op, x, bias))


@rule("ElementwiseLinear")
def linear(g: Graph, op: Call, x: Value, scale: Value, bias: Value | None = None) -> Value:
    bias = bias and _per_column(g, x, op.axis, bias)
    return _affine(g, x, _per_column(g, x, op.axis, scale), bias)


@rule("SpatialBN")
def batch_norm(g: Graph, op: Call, x: Value, *parameters: Value) -> Value:
    refuse(not op.is_test, "without is_test")
    if op.axes:
        scale, bias, mean, var = (g.cast(_per_channel(g, op, x, p), x.dtype) for p in parameters)
        return (x - mean) / g.Sqrt(var + op.epsilon) * scale + bias
    statistics = (g.cast(each, x.dtype) for each in parameters[:4])
    y = g.BatchNormalization(channels_first(g, op, x), *statistics, epsilon=op.epsilon)
    return in_order(g, op, y)


@rule("InstanceNorm", "GroupNorm")
def group_norm(g: Graph, op: Call, x: Value, scale: Value, bias: Value) -> Value:
    first = channels_first(g, op, x)
    if op.type == "InstanceNorm" and x.rank > 2:
        parameters = g.cast(scale, x.dtype), g.cast(bias, x.dtype)
        return in_order(g, op, g.InstanceNormalization(first, *parameters, epsilon=op.epsilon))
    # GroupNormalization has one scale for each group until opset 21.
    groups = op.group or scale.example.size
    grouped = g.reshape(first, g.size(x, 0), [groups, int(np.prod(x.example.shape[1:])) // groups])
    ones = np.ones(groups, x.dtype)
    unit = g.InstanceNormalization(grouped, ones, 0 * ones, epsilon=op.epsilon)
    unit = in_order(g, op, g.reshape(unit, g.Shape(first)))
    return _affine(g, unit, _per_channel(g, op, x, scale), _per_channel(g, op, x, bias))


@rule("LayerNorm")
def layer_norm(g: Graph, op: Call, x: Value, *parameters: Value | None) -> list[Value]:
    given = [p and g.cast(_per_column(g, x, op.axis, p), x.dtype) for p in parameters]
    if not (op.elementwise_affine and given):
        given = [g.fill(g.Shape(x, start=op.axis), 1, x.dtype)]
    y = g.LayerNormalization(x, *given, axis=op.axis, epsilon=op.epsilon)
    axis = op.axis % x.rank
    rows = g.reshape(x, g.Shape(x, end=axis), [-1])
    mean = g.reduce("ReduceMean", rows, [axis], keepdims=1)
    variance = g.reduce("ReduceMean", g.Pow(rows - mean, 2), [axis], keepdims=1)
    return [y, mean, g.Sqrt(variance + op.epsilon)]


@rule("RMSNorm")
def rms_norm(g: Graph, op: Call, x: Value, scale: Value, bias: Value | None = None) -> Value:
    wide = g.cast(x, np.promote_types(x.dtype, np.float32))
    squares = g.reduce("ReduceMean", wide * wide, range(op.axis % x.rank, x.rank), keepdims=1)
    bias = bias and _per_column(g, x, op.axis, bias)
    return _affine(g, wide / g.Sqrt(squares + op.eps), _per_column(g, x, op.axis, scale), bias)


@rule("Normalize", "NormalizeL1")
def normalize(g: Graph, op: Call, x: Value) -> Value:
    axes = [axis % x.rank for axis in op.axes or [op.axis]]
    wide = g.cast(x, np.promote_types(x.dtype, np.float32))
    norm = g.reduce("ReduceL2" if op.type == "Normalize" else "ReduceL1", wide, axes, keepdims=1)
    return wide / g.Max(norm, 1e-12)
