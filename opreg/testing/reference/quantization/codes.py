"""References for the operators on plain tensors of codes.

They round in float32 where the kernels do, since a code is either right or wrong.
"""

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.graph.tensors import Array, data_type_of, numpy_dtype
from opreg.runtime.eager import apply
from opreg.testing.cases import Case, Draw, Shape
from opreg.testing.records import record, typed
from opreg.testing.reference import _windows as windows
from opreg.testing.reference.convolution import conv

BYTES = np.uint8, np.int8
f32 = np.float32


def draw_codes(d: Draw, shape: Shape, dtype: npt.DTypeLike | None = None) -> Array:
    limits = np.iinfo(np.dtype(dtype or d.dtype).name)
    return d.tensor(shape, limits.min, limits.max, limits.dtype)


def to_codes(units: Array, zero: Any, dtype: npt.DTypeLike) -> Array:
    limits = np.iinfo(np.dtype(dtype).name)
    return np.asarray(np.clip(np.rint(units) + zero, limits.min, limits.max)).astype(dtype)


def _parameters(d: Draw, shape: Shape, codes: Any, scales: Any) -> tuple[Array, Array, int | None]:
    axis = d.maybe(d.axis(len(shape))) if shape else None
    sizes = () if axis is None else (shape[axis],)
    return d.tensor(sizes, 0.01, 0.1, scales), d.tensor(sizes, 0, 99, codes), axis


def _along(parameter: Array, x: Array, axis: int) -> Array:
    trailing = x.ndim - 1 - axis % max(x.ndim, 1)
    return parameter.reshape(-1, *[1] * trailing) if parameter.ndim else parameter


def _quantization(d: Draw) -> Case:
    x = d.tensor(None, -9, 9)
    scale, zero, axis = _parameters(d, x.shape, d.choice(*BYTES), f32)
    return Case(x, scale, zero, axis=axis)


@record("QuantizeLinear", _quantization, widen=False, wrt=())
def quantize_linear(x: Array, scale: Array, zero: Array, axis: int = 1) -> Array:
    return to_codes(x / _along(scale, x, axis), _along(zero, x, axis), zero.dtype)


def _dequantization(d: Draw) -> Case:
    x = d.tensor(None, -128, 127, d.choice(*BYTES, np.int32))
    scale, zero, axis = _parameters(d, x.shape, x.dtype, d.dtype)
    return Case(x, scale, zero, axis=axis)


@record("DequantizeLinear", _dequantization, dtypes=["float16", "float32", "float64"])
def dequantize_linear(x: Array, scale: Array, zero: Array, axis: int = 1) -> Array:
    return (x.astype(float) - _along(zero, x, axis)) * _along(scale, x, axis)


@record(
    "DynamicQuantizeLinear", lambda d: Case(d.tensor(None, d.choice(-2, 1))), widen=False, wrt=()
)
def dynamic_quantize_linear(x: Array) -> tuple[Array, ...]:
    low = x.min(initial=0)
    scale = (x.max(initial=0) - low) / f32(255) or f32(1)
    zero = to_codes(-low / scale, 0, np.uint8)
    return to_codes(x / scale, zero, np.uint8), np.asarray(scale), zero


@record("Recode", lambda d: Case(draw_codes(d, d.shape()), table=draw_codes(d, (256,)).tolist()))
def recode(x: Array, table: list[int]) -> Array:
    return np.asarray(np.array(table, x.dtype)[x.astype(int) - np.iinfo(x.dtype.name).min])


def _weights(d: Draw, shape: Shape, outputs: int) -> tuple[Array, Array | None]:
    """Narrow weights have kernels of their own."""
    w = draw_codes(d, shape, d.choice(*BYTES)) if d.flag() else d.tensor(shape, -64, 64, np.int8)
    return w, d.maybe(draw_codes(d, d.choice((), (outputs,)), w.dtype))


def _centred(w: Array, zero: Array | None, trailing: int = 0) -> Array:
    if zero is None:
        return w.astype(float)
    return w.astype(float) - (zero.reshape(-1, *[1] * trailing) if zero.ndim else zero)


def _product(d: Draw) -> Case:
    x, outputs = draw_codes(d, (*d.shape(0, 2, high=7), d.width(1))), d.width(1)
    w, w_zero = _weights(d, (x.shape[-1], outputs), outputs)
    return Case(x, w, d.maybe(draw_codes(d, ())), w_zero)


@record("MatMulInteger", _product)
def matmul_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None
) -> Array:
    return np.asarray(_centred(x, x_zero) @ _centred(w, w_zero)).astype(np.int32)


def _window(d: Draw) -> tuple[Array, Shape, dict[str, Any]]:
    """Return an image, the shape of a channels-last filter, and arguments."""
    sizes, kernels, args = windows.draw_window(d, d.choice(2, 1, 2, 3), {"legacy_pad": 2})
    groups, inputs, outputs = d.choice(
        (1, d.width(1), d.width(1)), (d.width(1), 1, 1), (d.size(1, 3), d.size(1), d.width(1))
    )
    x = windows.in_order(draw_codes(d, (d.size(0, 2), groups * inputs, *sizes)), args)
    return x, (groups * outputs, *kernels, inputs), args | {"group": groups}


def _in_order(w: Array, args: dict[str, Any]) -> Array:
    return windows.in_order(np.moveaxis(w, -1, 1), args)


def _convolution(d: Draw) -> Case:
    x, shape, args = _window(d)
    w, w_zero = _weights(d, shape, shape[0])
    return Case(x, _in_order(w, args), d.maybe(draw_codes(d, ())), w_zero, **args)


@record("ConvInteger", _convolution)
def conv_integer(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **args: Any
) -> Array:
    return conv(_centred(x, x_zero), _centred(w, w_zero, w.ndim - 1), **args).astype(np.int32)


def _filter(d: Draw) -> Case:
    _, shape, args = _window(d)
    w = draw_codes(d, shape)
    return Case(w, d.maybe(draw_codes(d, d.choice((), shape[:1]))), group=args["group"])


def _blocked(rows: Array, groups: int) -> Array:
    """Return [group, padded output, ...]."""
    rows = rows.reshape(groups, -1, *rows.shape[1:])
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % 16), *[(0, 0)] * (rows.ndim - 2)])


@record("PackIntegerFilter", _filter)
def pack_integer_filter(w: Array, zero: Array | None = None, group: int = 1) -> Array:
    offset = 128 * (w.dtype == np.uint8)
    rows = w.reshape(len(w), -1).astype(int) - offset
    zeros = np.zeros(len(w), int) + (0 if zero is None else zero) - offset
    centred, flags = rows - zeros[:, None], np.zeros(16, int)
    flags[0] = zeros.any()
    if group > 1 and (len(w), w.shape[-1]) == (group, 1):
        group, weights = 1, _blocked(centred, 1)[0].T
    else:
        rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4)])
        flags[1] = np.abs(rows[:, ::2] + rows[:, 1::2]).max() > 128
        quads = _blocked(rows.astype(np.int8).view(np.int32), group)
        weights = quads.reshape(-1, 16, quads.shape[-1]).swapaxes(1, 2)
    parts = flags, _blocked(centred.sum(1), group), _blocked(zeros, group), weights
    return np.concatenate([part.ravel() for part in parts]).astype(np.int32)


def _unpacked(packed: Array, shape: Shape, group: int) -> Array:
    """Return the weights less their zero points."""
    is_depthwise, depth = group > 1 and (shape[0], shape[-1]) == (group, 1), math.prod(shape[1:])
    group = 1 if is_depthwise else group
    width = shape[0] // group
    count = group * (width + -width % 16)
    _, zeros, weights = np.split(packed[16:], [count, 2 * count])
    if is_depthwise:
        rows = weights.reshape(depth, count).T
    else:
        quads = weights.reshape(count // 16, -1, 16).swapaxes(1, 2).reshape(count, -1)
        rows = np.ascontiguousarray(quads).view(np.int8)[:, :depth] - zeros[:, None]
    return rows.reshape(group, -1, depth)[:, :width].reshape(shape).astype(float)


def _fused(d: Draw, x: Array, shape: Shape, result: Shape, **args: Any) -> Case:
    packed = apply("PackIntegerFilter", *_weights(d, shape, shape[0]), group=args.get("group"))
    dtype = np.dtype(d.choice(np.uint8, f32, np.int8, np.int32))
    scale = d.tensor(d.choice((), shape[:1]), 0.5, 1, f32) / f32(100 * math.prod(shape[1:]) ** 0.5)
    bias_type = np.int32 if dtype == np.int32 else d.choice(np.int32, f32)
    inputs = [x, f32(0.04), draw_codes(d, ()), packed, scale]
    inputs.append(d.maybe(d.tensor(shape[0], -2, 2, bias_type)))
    other = d.choice(result, None, tuple(d.choice(size, 1) for size in result), (2, *result))
    if other is not None and dtype != np.int32:
        inputs.append(d.tensor(other, 0, 99, dtype))
    for name in "Y", "residual", "sum":
        args |= {f"{name}_scale": d.real(0.02, 0.1), f"{name}_zero_point": d.integer(0, 127)}
    args |= {name: d.maybe(0.0) for name in ("min", "sum_min")}
    args |= {name: d.maybe(1.5) for name in ("max", "sum_max")}
    return Case(*inputs, filter_shape=shape, dtype=data_type_of(dtype), **args)


def _finish(sums: Array, trailing: int, operands: tuple[Any, ...], args: dict[str, Any]) -> Any:
    def bounded(x: Array, prefix: str, unit: Any) -> Array:
        low, high = args.get(f"{prefix}min", -np.inf), args.get(f"{prefix}max", np.inf)
        return np.clip(x, f32(low) / unit, f32(high) / unit)

    def along(x: Any) -> Array:
        return x.reshape(-1, *[1] * trailing)

    x_scale, _, _, scale, *optional = operands
    bias, residual = (*optional, None, None)[:2]
    dtype, is_whole = numpy_dtype(args["dtype"]), bias is not None and bias.dtype == np.int32
    sums = sums + along(bias) if is_whole else sums
    if dtype == np.int32:
        return sums.astype(dtype)
    unit = f32(args["Y_scale"] if dtype in BYTES else 1)
    y = sums.astype(f32) * along(scale * x_scale / unit)
    y = y if bias is None or is_whole else y + along(bias / unit)
    if dtype == f32:
        return typed(bounded(y if residual is None else y + residual, "", unit), f32)
    codes = to_codes(bounded(y, "", unit), args["Y_zero_point"], dtype)
    if residual is None:
        return codes
    unit = f32(args["sum_scale"])
    a, b = (
        (x.astype(f32) - args[f"{name}_zero_point"]) * (f32(args[f"{name}_scale"]) / unit)
        for name, x in (("Y", codes), ("residual", residual))
    )
    return to_codes(bounded(a + b, "sum_", unit), args["sum_zero_point"], dtype)


def _fused_convolution(d: Draw) -> Case:
    x, shape, args = _window(d)
    result = conv(x.astype(float), _in_order(np.zeros(shape), args), **args).shape
    return _fused(d, x, shape, result, **args)


@record("FusedIntegerConv", _fused_convolution, widen=False, wrt=())
def fused_integer_conv(x: Array, *operands: Any, **args: Any) -> Any:
    w = _unpacked(operands[2], tuple(args["filter_shape"]), args["group"])
    sums = conv(_centred(x, operands[1]), _in_order(w, args), **args)
    return _finish(sums, 0 if args["order"] == "NHWC" else x.ndim - 2, operands, args)


def _fused_product(d: Draw) -> Case:
    x, outputs = draw_codes(d, (d.size(0, 9), *d.choice((), (7,)), d.width(1))), d.width(1)
    return _fused(d, x, (outputs, x.shape[-1]), (*x.shape[:-1], outputs), axis=-1)


@record("FusedIntegerFC", _fused_product, widen=False, wrt=())
def fused_integer_fc(x: Array, *operands: Any, **args: Any) -> Any:
    w = _unpacked(operands[2], tuple(args["filter_shape"]), 1)
    return _finish(_centred(x, operands[1]) @ w.T, 0, operands, args)
