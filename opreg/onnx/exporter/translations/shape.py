"""Rules for the shape family."""

import numpy as np

from opreg.onnx.exporter.builder import END, Graph, Value
from opreg.onnx.exporter.table import Call, fixed, indices, refuse, rename, rule

rename("Flatten", axis="axis")
rename("Size")

rule("FlattenToVec")(lambda g, op, x: g.Reshape(x, [-1]))
rule("ResizeLike")(lambda g, op, x, like: g.reshape(x, g.Shape(like)))
rule("Shape")(lambda g, op, x: g.Gather(g.Shape(x), op.axes) if op.axes else g.Shape(x))
rule("NCHW2NHWC")(lambda g, op, x: g.transpose(x, [0, *range(2, x.rank), 1]))
rule("NHWC2NCHW")(lambda g, op, x: g.transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]))
rule("NumpyTile")(lambda g, op, x, repeats=None: g.Tile(x, indices(g, repeats, op.repeats or [])))


@rule("Reshape")
def reshape(g: Graph, op: Call, x: Value, shape: Value | None = None) -> list[Value]:
    return [g.Reshape(x, indices(g, shape, op.shape or []), allowzero=op.allow_zero), g.Shape(x)]


@rule("Squeeze")
def squeeze(g: Graph, op: Call, x: Value, axes: Value | None = None) -> Value:
    dims = fixed(axes, op.dims, "axes")
    return x if dims == [] else g.Squeeze(x, dims and sorted({axis % x.rank for axis in dims}))


@rule("ExpandDims")
def expand_dims(g: Graph, op: Call, x: Value, axes: Value | None = None) -> Value:
    rank = op.results[0].ndim
    return g.unsqueeze(x, sorted({axis % rank for axis in fixed(axes, op.dims or [], "axes")}))


@rule("PrependDim")
def prepend_dim(g: Graph, op: Call, x: Value) -> Value:
    return g.reshape(x, [op.dim_size], g.size(x, 0) / op.dim_size, g.Shape(x, start=1))


@rule("MergeDim")
def merge_dim(g: Graph, op: Call, x: Value) -> Value:
    return g.reshape(x, g.size(x, 0) * g.size(x, 1), g.Shape(x, start=2))


@rule("Transpose")
def transpose(g: Graph, op: Call, x: Value) -> Value:
    return g.transpose(x, [axis % x.rank for axis in op.axes or reversed(range(x.rank))])


def _joined_axis(op: Call) -> int:
    return (3 if op.channels_last else 1) if op.axis is None else op.axis


@rule("Concat", "DepthConcat")
def concat(g: Graph, op: Call, *parts: Value) -> list[Value]:
    axis = _joined_axis(op)
    each = [g.unsqueeze(x, [axis] if op.add_axis else []) for x in parts]
    return [g.Concat(*each, axis=axis), g.join(*(g.size(x, axis) for x in each))]


@rule("Split", "DepthSplit")
def split(g: Graph, op: Call, x: Value, sizes: Value | None = None) -> list[Value]:
    axis, count = _joined_axis(op), len(op.results)
    given = None if op.add_axis else indices(g, sizes, op.split or None)
    parts = g.Split(x, given, axis=axis, num_outputs=None if given else count, outputs=count)
    return [g.Squeeze(part, [axis]) if op.add_axis else part for part in parts]


def _slice_bounds(g: Graph, bounds: Value) -> Value:
    """Caffe2's -1 is past the last element, and ONNX's is on it."""
    if bounds.constant:
        at = bounds.example
        return g.constant(np.where(at == -1, END, at + (at < 0)))
    shifted = bounds + g.cast(g.Less(bounds, 0), np.int64)
    return g.Where(g.Equal(bounds, -1), END, shifted)


@rule("Slice")
def slice_(g: Graph, op: Call, x: Value, *given: Value) -> Value:
    bounds = [indices(g, each, None) for each in given]
    starts, ends = bounds or [indices(g, None, each or []) for each in (op.starts, op.ends)]
    if not (given[0] if given else starts).example.size:
        return x
    return g.Slice(x, _slice_bounds(g, starts), _slice_bounds(g, ends))


@rule("StridedSlice")
def strided_slice(g: Graph, op: Call, x: Value, *given: Value | None) -> Value:
    pairs = zip((*given, *[None] * 4), (op.starts, op.ends, op.axes, op.steps), strict=False)
    lists = [(indices(g, v, argument or None), v) for v, argument in pairs]
    starts, _, axes, steps = ((v or index).example if index else None for index, v in lists)
    if starts is not None and steps is not None:  # From there NumPy takes nothing, and ONNX one.
        sizes = np.take(x.example.shape, range(len(starts)) if axes is None else axes)
        refuse(((steps < 0) & (starts < -sizes)).any(), "backward from before the first element")
    return g.Slice(x, *(index for index, _ in lists))


@rule("BooleanMask")
def boolean_mask(g: Graph, op: Call, x: Value, mask: Value) -> list[Value]:
    rows = g.Squeeze(g.NonZero(mask, dtype=np.int64), [0])
    return [g.Gather(x, rows), rows]


@rule("ChannelShuffle")
def channel_shuffle(g: Graph, op: Call, x: Value) -> Value:
    axis = x.rank - 1 if op.channels_last else 1
    return g.Gather(x, np.arange(x.example.shape[axis]).reshape(op.group, -1).T.ravel(), axis=axis)


@rule("Tile")
def tile(
    g: Graph, op: Call, x: Value, tiles: Value | None = None, at: Value | None = None
) -> Value:
    (axis,) = fixed(at, [op.axis or 0], "axis")
    axis, count = axis % x.rank, indices(g, tiles, [1 if op.tiles is None else op.tiles])
    return g.Tile(x, g.join([1] * axis, count, [1] * (x.rank - axis - 1)))


def _pad(g: Graph, op: Call, x: Value, pads: list[int], axes: list[int], value: Value) -> Value:
    """Negative pads crop afterwards, which matters to what is reflected. ONNX crops first."""
    count, constant = len(axes), value if op.mode == "constant" else None
    y = g.pad(x, x.rank, axes, [max(pad, 0) for pad in pads], constant, mode=op.mode)
    if op.mode == "reflect":
        sizes = [x.example.shape[axis] for axis in axes] * 2
        refuse(np.greater_equal(pads, sizes).any(), "that reflects more than once")
    if min(pads, default=0) >= 0:
        return y
    starts = [max(-pad, 0) for pad in pads[:count]]
    return g.Slice(y, starts, [pad if pad < 0 else END for pad in pads[count:]], axes)


@rule("Pad")
def pad(g: Graph, op: Call, x: Value, *given: Value | None) -> Value:
    pads, axes, constant = (*given, None, None, None)[:3]
    value = g.scalar(constant) if constant else g.constant(np.array(op.value).astype(x.dtype))
    along = fixed(axes, op.axes, "axes") or list(range(x.rank))
    return _pad(g, op, x, fixed(pads, op.pads, "pads"), along, value)


@rule("PadImage")
def pad_image(g: Graph, op: Call, x: Value) -> Value:
    sides = [getattr(op, f"pad_{side}") for side in "tlbr"]
    pads = op.pads or [op.pad if side is None else side for side in sides]
    value = g.constant(np.array(op.value).astype(x.dtype))
    return _pad(g, op, x, pads, [1, 2] if op.channels_last else [2, 3], value)
