"""Rules for convolution, pooling and resizing.

Every padding scheme becomes explicit pads, worked out for the example's spatial sizes.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg.graph.tensors import Array
from opreg.onnx.exporter.builder import END, Graph, Value
from opreg.onnx.exporter.table import Call, channels_first, fixed, in_order, refuse, rule

_LEGACY_SAME, _LEGACY_POOLING = 2, 3
_MOST_POOLED_AXES = 3  # In ONNX Runtime.


class Axis(NamedTuple):
    """`windows` windows over `size` pixels. `after` is the padding that an average may count."""

    size: int
    windows: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def reach(self) -> int:
        return (self.windows - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def end(self) -> int:
        """The padding after the image that makes room for exactly these windows."""
        return max(self.reach - self.before - self.size, self.after, 0)

    def taps(self, padding: bool) -> Array:
        """Return how many taps of each window are on the image, or else on it or its padding."""
        starts = np.arange(self.windows) * self.stride - self.before
        at = np.add.outer(starts, np.arange(self.kernel) * self.dilation)
        return ((at >= -self.before * padding) & (at < self.size + self.after * padding)).sum(1)


def _spatial(op: Call, array: Array) -> tuple[int, ...]:
    return array.shape[1:-1] if op.channels_last else array.shape[2:]


def _per_axis(op: Call, name: str, count: int, default: int, sides: str = "hw") -> list[int]:
    if listed := getattr(op, f"{name}s"):
        return listed
    if (single := getattr(op, name)) is not None:
        return [single] * count
    named = [getattr(op, f"{name}_{side}") for side in sides]
    if count != len(sides):
        return [default] * count
    return [default if each is None else each for each in named]


def _axes(op: Call, image: Array, windows: Array, w: Value | None = None) -> list[Axis]:
    """Return the geometry as the arguments state it, before any automatic padding."""
    rank = image.ndim - 2
    kernels = _spatial(op, w.example) if w else _per_axis(op, "kernel", rank, 1)
    steps = (_per_axis(op, name, rank, 1) for name in ("stride", "dilation"))
    pads = _per_axis(op, "pad", 2 * rank, 0, "tlbr")
    columns = _spatial(op, image), _spatial(op, windows), kernels, *steps, pads[:rank], pads[rank:]
    return [Axis(*each) for each in zip(*columns, strict=True)]


def _sliding(op: Call, x: Value, w: Value | None = None) -> list[Axis]:
    def padded(a: Axis) -> Axis:
        total = a.reach - a.size
        if op.legacy_pad == _LEGACY_POOLING:  # It adds a whole stride to make room for a window.
            lacking = max(total - 2 * a.before, 0)
            return a._replace(after=a.before + a.stride * (lacking > 0))
        if op.legacy_pad == _LEGACY_SAME:  # Where pixels are left over, the pads are negative.
            return a._replace(before=int(total / 2), after=total - int(total / 2))
        if op.auto_pad.startswith("SAME"):
            total = max(total, 0)
            before = total // 2 if op.auto_pad == "SAME_UPPER" else total - total // 2
            return a._replace(before=before, after=total - before)
        return a

    return [padded(a) for a in _axes(op, x.example, op.results[0], w)]


def _attributes(axes: Sequence[Axis], pads: list[int] | None) -> dict[str, Any]:
    dilations = [a.dilation for a in axes]
    return {
        "kernel_shape": [a.kernel for a in axes],
        "strides": [a.stride for a in axes],
        "dilations": dilations if max(dilations) > 1 else None,
        "pads": pads,
    }


def _cropped(g: Graph, x: Value, axes: Sequence[Axis]) -> Value:
    """Apply the negative pads, which ONNX's windows do not take."""
    starts = [max(-a.before, 0) for a in axes]
    if not any(starts):
        return x
    return g.Slice(x, starts, [END] * len(axes), list(range(2, 2 + len(axes))))


def _ranks(name: str) -> list[str]:
    return [name, *(f"{name}{rank}D" for rank in (1, 2, 3))]


@rule(*_ranks("Conv"))
def conv(g: Graph, op: Call, x: Value, w: Value, bias: Value | None = None) -> Value:
    axes = _sliding(op, x, w)
    pads = [max(a.before, 0) for a in axes] + [a.end for a in axes]
    image = _cropped(g, channels_first(g, op, x), axes)
    parameters = g.cast(channels_first(g, op, w), x.dtype), bias and g.cast(bias, x.dtype)
    return in_order(g, op, g.Conv(image, *parameters, group=op.group, **_attributes(axes, pads)))


@rule("ConvInteger")
def conv_integer(
    g: Graph, op: Call, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    axes = _sliding(op, x, w)
    pads = [max(a.before, 0) for a in axes] + [a.end for a in axes]
    image, filters = _cropped(g, channels_first(g, op, x), axes), channels_first(g, op, w)
    args = {"group": op.group, "dtype": np.int32, **_attributes(axes, pads)}
    if w_zero is None or w_zero.example.size == 1:
        return in_order(g, op, g.ConvInteger(image, filters, x_zero, w_zero, **args))
    # ONNX Runtime takes only one zero point for the filters.
    zeros = g.Expand(g.Reshape(w_zero, [-1] + [1] * (w.rank - 1)), g.Shape(filters))
    a, b = (g.ConvInteger(image, each, x_zero, **args) for each in (filters, zeros))
    return in_order(g, op, a - b)


@rule("ConvTranspose")
def conv_transpose(g: Graph, op: Call, x: Value, w: Value, bias: Value | None = None) -> Value:
    axes, rank = _axes(op, op.results[0], x.example, w), x.rank - 2
    names = "pad", "pads", "pad_t", "pad_l", "pad_b", "pad_r"
    stated = any(getattr(op, name) is not None for name in names)
    if op.auto_pad.startswith("SAME") or (op.output_shape and not stated):
        for i, adj in enumerate(_per_axis(op, "adj", rank, 0)):
            total = max(axes[i].reach + adj - axes[i].size, 0)
            before = total // 2 if op.auto_pad == "SAME_UPPER" else total - total // 2
            axes[i] = axes[i]._replace(before=before)
    cuts = [a.reach - a.before - a.size for a in axes]
    extra = [max(-cut, 0) for cut in cuts]
    attributes = _attributes(axes, [a.before for a in axes] + [max(cut, 0) for cut in cuts])
    operands = channels_first(g, op, x), g.cast(channels_first(g, op, w), x.dtype)
    bias = bias and g.cast(bias, x.dtype)
    if all(each < a.stride for each, a in zip(extra, axes, strict=True)):
        y = g.ConvTranspose(*operands, bias, group=op.group, output_padding=extra, **attributes)
        return in_order(g, op, y)
    y = g.ConvTranspose(*operands, group=op.group, **attributes | {"pads": None})
    pads = [-a.before for a in axes] + [-cut for cut in cuts]
    y = g.pad(y, x.rank, range(2, x.rank), pads)
    return in_order(g, op, y + g.unsqueeze(bias, range(1, rank + 1)) if bias else y)


def _pool_pads(axes: Sequence[Axis], ends: list[int]) -> list[int] | None:
    """Return the pads, unless one is as large as the kernel, which ONNX Runtime refuses."""
    pads = [max(a.before, 0) for a in axes] + ends
    return pads if all(pad < a.kernel for pad, a in zip(pads, [*axes] * 2, strict=True)) else None


def _least_ends(axes: Sequence[Axis]) -> list[int]:
    return [a._replace(after=0).end for a in axes]


def _padded(g: Graph, image: Value, axes: Sequence[Axis], value: float) -> Value:
    pads = [max(a.before, 0) for a in axes] + _least_ends(axes)
    return g.pad(image, 2 + len(axes), range(2, 2 + len(axes)), pads, value)


def _pool(
    g: Graph, op_type: str, image: Value, axes: Sequence[Axis], pads: list[int] | None, **how: Any
) -> Value:
    """Pool all axes at once or, if they are too many, each in turn, after moving it to the end."""
    rank = len(axes)
    if rank <= _MOST_POOLED_AXES:
        return g.call(op_type, image, **how, **_attributes(axes, pads))
    for i, a in enumerate(axes):
        image = g.transpose(image, [0, 1, *range(3, rank + 2), 2])
        rows = g.unsqueeze(g.Flatten(image, axis=-1), [1])
        rows = _pool(g, op_type, rows, [a], pads and pads[i::rank], **how)
        image = g.reshape(rows, g.Shape(image, end=-1), g.size(rows, 2))
    return image


def _global_pool(g: Graph, op: Call, x: Value, op_type: str, reduction: str) -> Value:
    if x.rank - 2 <= _MOST_POOLED_AXES:
        return in_order(g, op, g.call(op_type, channels_first(g, op, x)))
    spatial = range(1, x.rank - 1) if op.channels_last else range(2, x.rank)
    return g.reduce(reduction, x, spatial, keepdims=1)


@rule(*_ranks("MaxPool"))
def max_pool(g: Graph, op: Call, x: Value) -> Value:
    if op.global_pooling:
        return _global_pool(g, op, x, "GlobalMaxPool", "ReduceMax")
    image, axes = channels_first(g, op, x), _sliding(op, x)
    refuse(not all(a.taps(False).all() for a in axes), "with a window that misses the image")
    # The stated pads, if they will do, also hold for other image sizes.
    pads = _pool_pads(axes, [a.end for a in axes]) if op.legacy_pad != _LEGACY_POOLING else None
    pads, image = pads or _pool_pads(axes, _least_ends(axes)), _cropped(g, image, axes)
    if pads is None:
        lowest = np.iinfo(x.dtype.name).min if x.dtype.kind in "iu" else -np.inf
        image = _padded(g, image, axes, lowest)
    return in_order(g, op, _pool(g, "MaxPool", image, axes, pads))


@rule(*_ranks("AveragePool"))
def average_pool(g: Graph, op: Call, x: Value) -> Value:
    if op.global_pooling:
        return _global_pool(g, op, x, "GlobalAveragePool", "ReduceMean")
    image, axes, padding = channels_first(g, op, x), _sliding(op, x), bool(op.count_include_pad)
    pads, image = _pool_pads(axes, _least_ends(axes)), _cropped(g, image, axes)
    taps = [a.taps(padding) for a in axes]
    whole = all((each == a.kernel).all() for each, a in zip(taps, axes, strict=True))
    if pads and (whole or (not padding and all(each.all() for each in taps))):
        y = _pool(g, "AveragePool", image, axes, pads, count_include_pad=int(padding))
        return in_order(g, op, y)
    # Count every tap, and then correct the divisor of each window.
    image = image if pads else _padded(g, image, axes, 0)
    y = _pool(g, "AveragePool", image, axes, pads, count_include_pad=1)
    counts = np.maximum(math.prod(np.ix_(*taps)), 1)
    return in_order(g, op, y * (math.prod(a.kernel for a in axes) / counts).astype(x.dtype))


@rule("LRN")
def lrn(g: Graph, op: Call, x: Value) -> Value:
    if x.rank == 4 and op.size % 2 and min(op.alpha, op.beta) > 0:  # All that runtimes take.
        settings = {"size": op.size, "alpha": op.alpha, "beta": op.beta, "bias": op.bias}
        return in_order(g, op, g.LRN(channels_first(g, op, x), **settings))
    axis = x.rank - 1 if op.channels_last else 1
    channels = x.example.shape[axis]
    squares = g.pad(x * x, x.rank, [axis], [(op.size - 1) // 2, op.size // 2])
    total = g.Sum(*(g.Slice(squares, [i], [i + channels], [axis]) for i in range(op.size)))
    return x * g.Pow(total * (op.alpha / op.size) + op.bias, -op.beta)


@rule("ResizeNearest", "UpsampleBilinear")
def upsample(g: Graph, op: Call, x: Value, scales: Value | None = None) -> Value:
    image = channels_first(g, op, x)
    factors = np.array([1, 1, *fixed(scales, [op.height_scale, op.width_scale], "scales")], "f")
    sizes = _spatial(op, op.results[0])
    refuse(0 in sizes, "to an empty image")
    if op.type == "UpsampleBilinear":
        how = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
        y = g.Resize(image, None, None, g.join(g.Shape(image, end=2), sizes), **how)
    elif (factors % 1 == 0).all():
        how = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
        y = g.Resize(image, None, factors, **how)
    else:  # ONNX's runtimes differ in how they round, and in what they do if the size stays.
        y = image
        for axis, size, limit in zip((2, 3), sizes, _spatial(op, x.example), strict=True):
            sources = (np.arange(size, dtype="f") / factors[axis]).astype(np.int64)
            y = g.Gather(y, np.minimum(sources, limit - 1), axis=axis)
    return in_order(g, op, y)
