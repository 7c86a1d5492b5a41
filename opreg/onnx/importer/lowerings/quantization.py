"""Quantized operators. They give ONNX's results exactly, and are no faster than floats."""

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.graph.tensors import DType
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.lowerings.windows import window
from opreg.onnx.importer.table import Node, lowering
from opreg.onnx.tensors import dtype_of, widened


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


@lowering("QuantizeLinear")
def quantize_linear(g: Builder, n: Node) -> Value:
    x, scale, zero = n.inputs
    dtype = n.dtype(2) if zero else dtype_of(n["output_dtype"] or 2)
    precision = dtype_of(n["precision"]) if n["precision"] else n.dtype(1)
    precision = precision if precision.kind != "i" else np.dtype(np.float64)
    scaled = g.cast(x, precision) / g.cast(_spread(g, n, scale), precision)
    return _rounded(g, scaled, zero and _spread(g, n, zero), dtype)


@lowering("DequantizeLinear")
def dequantize_linear(g: Builder, n: Node) -> Value:
    x, scale, zero = n.inputs
    y = g.cast(x, np.float32)
    y = y - g.cast(_spread(g, n, zero), np.float32) if zero else y
    y = g.StopGradient(y) * g.cast(_spread(g, n, scale), np.float32)
    return g.cast(y, widened(dtype_of(n["output_dtype"])) if n["output_dtype"] else n.dtype(1))


def _for_rows(g: Builder, x: Value | None) -> Value | None:
    """A vector that goes with a left factor has a value for each row."""
    return _along(g, x, 1) if x and x.rank == 1 else x


def _float32_is_exact(b: Value, zero: Value | None) -> bool:
    """Whether the right factor is a fixed matrix that keeps any sum with bytes under 2**24."""
    matrix, offset = (None if x.is_weight else x.array for x in (b, zero or b.g.constant(0)))
    if matrix is None or offset is None or matrix.ndim != 2:
        return False
    if offset.shape not in ((), (1,), matrix.shape[1:]):
        return False
    return bool(255 * np.abs(matrix.astype(np.int32) - offset).sum(0).max(initial=0) < 2**24)


def _product(g: Builder, a: Value, b: Value, a_zero: Value | None, b_zero: Value | None) -> Value:
    dtype = np.float32 if _float32_is_exact(b, b_zero) else np.float64
    a, b = _centred(g, a, _for_rows(g, a_zero), dtype), _centred(g, b, b_zero, dtype)
    return g.BatchMatMul(a, b, broadcast=1, scalar_dot=1)


def _convolution(
    g: Builder, n: Node, x: Value, w: Value, x_zero: Value | None, w_zero: Value | None
) -> Value:
    w_zero = w_zero and _along(g, w_zero, n.rank() - 1)
    return g.Conv(_centred(g, x, x_zero), _centred(g, w, w_zero), **window(n, "group"))


@lowering("MatMulInteger")
def matmul_integer(g: Builder, n: Node) -> Value:
    return g.cast(_product(g, *n.inputs), np.int32)


@lowering("ConvInteger")
def conv_integer(g: Builder, n: Node) -> Value:
    return g.cast(_convolution(g, n, *n.inputs), np.int32)


@lowering("QLinearMatMul")
def qlinear_matmul(g: Builder, n: Node) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = n.inputs
    scale = g.cast(g.Mul(_for_rows(g, a_scale), b_scale) / y_scale, np.float64)
    return _rounded(
        g, g.cast(_product(g, a, b, a_zero, b_zero), np.float64) * scale, y_zero, n.dtype(7)
    )


@lowering("QLinearConv")
def qlinear_conv(g: Builder, n: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = n.inputs
    y, spatial = _convolution(g, n, x, w, x_zero, w_zero), n.rank() - 2
    y = y + _along(g, g.cast(bias, np.float64), spatial) if bias else y
    scale = g.cast(x_scale * _along(g, w_scale, spatial) / y_scale, np.float64)
    return _rounded(g, y * scale, y_zero, n.dtype(7))
