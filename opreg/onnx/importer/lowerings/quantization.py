"""Quantized operators.

Their usual forms stay whole, so that the passes can make integer layers of them. A QLinear operator
becomes the float one, between DequantizeLinear and QuantizeLinear. Other forms become arithmetic.
"""

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.graph.tensors import DType
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.lowerings.windows import window
from opreg.onnx.importer.table import Node, Results, lowering
from opreg.onnx.tensors import dtype_of, widened

_BYTES = np.uint8, np.int8


def _is_single(x: Value) -> bool:
    return x.shape in ((), (1,))


def _along(g: Builder, x: Value, trailing: int) -> Value:
    """Shape a value for each channel to broadcast along an axis, or a single one along all."""
    return g.Reshape(x, shape=[] if _is_single(x) else [-1] + [1] * trailing)


def _spread(g: Builder, n: Node, parameter: Value) -> Value:
    """Shape a scale or a zero point, for the tensor, each channel or each block, to broadcast."""
    x, axis = n.inputs[0], n["axis"]
    if n["block_size"]:
        blocks = g.arange(g.dim(x, axis)) / n["block_size"]
        return g.Gather(parameter, blocks, axis=axis, wrap_indices=1)
    return _along(g, parameter, 0 if axis is None or _is_single(parameter) else n.axes_after(axis))


def _rounded(g: Builder, x: Value, zero: Value | None, dtype: DType) -> Value:
    if dtype.kind not in "iu":
        raise Error(f"the result must be of an integer type, got {dtype}")
    wide = np.float32 if dtype.itemsize <= 2 else np.float64
    y = g.Round(g.cast(x, wide) if x.dtype != np.float64 else x)
    y = y + g.cast_like(zero, y) if zero else y
    limits = np.iinfo(dtype)
    return g.cast(g.Min(g.Max(y, g.scalar(limits.min, y)), g.scalar(limits.max, y)), dtype)


def _centred(g: Builder, x: Value, zero: Value | None, dtype: type = np.float64) -> Value:
    """Subtract the zero point, by default in float64, where sums of products of bytes are exact."""
    x = g.cast(x, dtype)
    return x - g.cast(zero, dtype) if zero else x


def _zero_point(g: Builder, zero: Value | None, scale: Value, dtype: DType) -> Value:
    if zero:
        return zero
    if scale.shape is None or None in scale.shape:
        return g.cast(g.fill(scale, 0.0), dtype)
    return g.constant(np.zeros([size or 0 for size in scale.shape], dtype))


def quantized(
    g: Builder, x: Value, scale: Value, zero: Value | None, dtype: DType, axis: int | None = None
) -> Value:
    """Return bytes, given a scale for the whole tensor or for each position on an axis."""
    y: Value = g.QuantizeLinear(x, scale, _zero_point(g, zero, scale, dtype), axis=axis)
    y.dtype, y.shape = dtype, x.shape
    return y


def dequantized(
    g: Builder, x: Value, scale: Value, zero: Value | None, *, axis: int | None = None
) -> Value:
    """Return float32, given a scale as for `quantized`, or one of higher rank that broadcasts."""
    y: Value
    if x.dtype is not None and scale.rank in (0, 1):
        if zero and zero.shape != scale.shape and _is_single(zero) and not _is_single(scale):
            zero = g.BroadcastLike(zero, scale)
        y = g.DequantizeLinear(x, scale, _zero_point(g, zero, scale, x.dtype), axis=axis)
    else:
        y = _centred(g, x, zero, np.float32) * scale
    y.dtype, y.shape = np.dtype(np.float32), x.shape
    return y


def _is_usual(n: Node) -> bool:
    scale = n.inputs[1]
    return not n["block_size"] and scale.rank in (0, 1) and scale.dtype == np.float32


@lowering("QuantizeLinear")
def quantize_linear(g: Builder, n: Node) -> Value:
    x, scale, zero = n.inputs
    dtype = n.dtype(2) if zero else dtype_of(n["output_dtype"] or 2)
    precision = dtype_of(n["precision"]) if n["precision"] else n.dtype(1)
    precision = precision if precision.kind != "i" else np.dtype(np.float64)
    if _is_usual(n) and dtype in _BYTES and precision == np.float32:
        return quantized(g, g.cast(x, precision), scale, zero, dtype, n["axis"])
    scaled = g.cast(x, precision) / g.cast(_spread(g, n, scale), precision)
    return _rounded(g, scaled, zero and _spread(g, n, zero), dtype)


@lowering("DequantizeLinear")
def dequantize_linear(g: Builder, n: Node) -> Value:
    x, scale, zero = n.inputs
    if _is_usual(n) and x.dtype in (*_BYTES, np.int32):
        y = dequantized(g, x, scale, zero, axis=n["axis"])
    else:
        y = _centred(g, x, zero and _spread(g, n, zero), np.float32)
        y = g.StopGradient(y) * g.cast(_spread(g, n, scale), np.float32)
    return g.cast(y, widened(dtype_of(n["output_dtype"])) if n["output_dtype"] else n.dtype(1))


@lowering("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: Builder, n: Node) -> Results:
    return g.DynamicQuantizeLinear(*n.inputs, outputs=3)


def _has_kernel(x: Value, x_zero: Value | None, w_zero: Value | None) -> bool:
    """The integer kernels take one zero point for X, and one for each output channel at most."""
    has_one = _is_single(x_zero) if x_zero else x.dtype is not None
    return has_one and (not w_zero or w_zero.rank in (0, 1))


@lowering("MatMulInteger")
def matmul_integer(g: Builder, n: Node) -> Value:
    a, b, a_zero, b_zero = n.inputs
    if b.rank == 2 and _has_kernel(a, a_zero, b_zero):
        return g.MatMulInteger(a, b, a_zero or g.scalar(0, a), b_zero)
    a_zero = _along(g, a_zero, 1) if a_zero and a_zero.rank == 1 else a_zero  # For each row.
    y = g.BatchMatMul(_centred(g, a, a_zero), _centred(g, b, b_zero), broadcast=1, scalar_dot=1)
    return g.cast(y, np.int32)


@lowering("ConvInteger")
def conv_integer(g: Builder, n: Node) -> Value:
    (x, w, x_zero, w_zero), args = n.inputs, window(n, "group")
    if w.rank in (3, 4, 5) and _has_kernel(x, x_zero, w_zero):
        return g.ConvInteger(x, w, x_zero or g.scalar(0, x), w_zero, **args)
    w_zero = w_zero and _along(g, w_zero, n.rank() - 1)
    return g.cast(g.Conv(_centred(g, x, x_zero), _centred(g, w, w_zero), **args), np.int32)


@lowering("QLinearMatMul")
def qlinear_matmul(g: Builder, n: Node) -> Value:
    a, b = dequantized(g, *n.inputs[:3], axis=-2), dequantized(g, *n.inputs[3:6], axis=-1)
    y, (scale, zero) = g.BatchMatMul(a, b, broadcast=1, scalar_dot=1), n.inputs[6:]
    if _is_single(scale):
        return quantized(g, y, scale, zero, n.dtype(7))
    return _rounded(g, y / scale, zero, n.dtype(7))


def dequantized_bias(g: Builder, bias: Value, x_scale: Value, w_scale: Value) -> Value:
    """A QLinear operator's bias is in the units of its sums."""
    scale = x_scale * w_scale
    scale.shape = x_scale.shape if w_scale.rank == 0 else w_scale.shape
    return dequantized(g, bias, scale, None, axis=-1)


@lowering("QLinearConv")
def qlinear_conv(g: Builder, n: Node) -> Value:
    x, w = dequantized(g, *n.inputs[:3]), dequantized(g, *n.inputs[3:6], axis=0)
    y_scale, y_zero, bias = n.inputs[6:]
    bias = bias and dequantized_bias(g, bias, n.inputs[1], n.inputs[4])
    return quantized(g, g.Conv(x, w, bias, **window(n, "group")), y_scale, y_zero, n.dtype(7))
