"""Gathers, scatters and selections."""

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.graph.tensors import is_float
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, Results, as_stored, lowering, rename, same

rename("Gather", args=same("axis"), wrap_indices=1)
rename("GatherElements", args=same("axis"))

as_stored("Gather", "GatherElements", "GatherND")  # So that a table stays half the size.


def _scatter(
    g: Builder, n: Node, data: Value, indices: Value, updates: Value, axis: int = 0
) -> Value:
    if n["reduction"] != "mean":
        return g.ScatterElements(data, indices, updates, axis=axis, reduction=n["reduction"])
    dtype = n.dtype()
    wide = np.float64 if is_float(dtype) else np.int64
    data, updates = g.cast(data, wide), g.cast(updates, wide)
    total, count = (
        g.ScatterElements(first, indices, others, axis=axis, reduction="add")
        for first, others in ((data, updates), (g.fill(data, 1), g.fill(updates, 1)))
    )
    if not is_float(dtype):  # Round down, not toward zero.
        total = total - g.Mod(total, count, sign_follow_divisor=1)
    return g.cast(total / count, dtype)


@lowering("Scatter", "ScatterElements")
def scatter_elements(g: Builder, n: Node) -> Value:
    data, indices, updates = n.inputs
    return _scatter(g, n, data, indices, updates, n["axis"])


def _as_rows(g: Builder, n: Node, batch: int) -> tuple[Value, Value]:
    """Merge the axes of the data that index tuples address, and turn each tuple into a position."""
    data, indices = n.inputs[0], g.cast(n.inputs[1], np.int64)
    end = g.dim(indices, -1) + batch
    sizes = g.dims(data, batch, end)
    g.require(end <= g.Size(g.Shape(data)), f"{n.type}: too many indices")
    indices = g.Where(indices < 0, indices + sizes, indices)
    inside = g.And(indices >= 0, indices < sizes)
    g.require(inside, f"{n.type}: an index is out of range")
    rows = g.reshape(data, g.dims(data, 0, batch), g.ReduceProd(sizes), g.dims(data, end))
    return rows, g.ReduceSum(indices * g.strides(sizes), axes=[-1], keepdims=0)


@lowering("GatherND")
def gather_nd(g: Builder, n: Node) -> Value:
    batch = n["batch_dims"] or 0
    return g.Gather(*_as_rows(g, n, batch), axis=batch, match_outer=batch > 0, wrap_indices=1)


@lowering("ScatterND")
def scatter_nd(g: Builder, n: Node) -> Value:
    data, _, updates = n.inputs
    rows, positions = _as_rows(g, n, 0)
    rows, positions = g.Flatten(rows), g.ExpandDims(g.FlattenToVec(positions), dims=[1])
    updates = g.reshape(updates, g.dim(positions, 0), g.dim(rows, 1))
    positions = g.BroadcastLike(positions, updates)
    return g.ResizeLike(_scatter(g, n, rows, positions, updates), data)


@lowering("TensorScatter")
def tensor_scatter(g: Builder, n: Node) -> Value:
    (cache, update, starts), axis = n.inputs, n["axis"]
    positions = g.arange(g.dim(update, axis), trailing=n.axes_after(axis))
    if starts:
        positions = positions + g.ExpandDims(starts, dims=range(1, n.rank()))
    if n["mode"] == "circular":
        positions = g.Mod(positions, g.dim(cache, axis), sign_follow_divisor=1)
    return g.ScatterElements(cache, g.BroadcastLike(positions, update), update, axis=axis)


@lowering("Trilu")
def trilu(g: Builder, n: Node) -> Value:
    x, k = n.inputs
    diagonal = g.arange(g.dim(x, -1)) - g.arange(g.dim(x, -2), trailing=1)
    kept = diagonal >= (k or 0) if n["upper"] else diagonal <= (k or 0)
    return g.Where(kept, x, g.scalar(0, x))


@lowering("ReverseSequence")
def reverse_sequence(g: Builder, n: Node) -> Value:
    (x, lengths), time = n.inputs, n["time_axis"]
    if {time, n["batch_axis"]} != {0, 1}:
        raise Error("time_axis and batch_axis must be 0 and 1, in either order")
    steps = g.arange(g.dim(x, time), trailing=1 - time)
    lengths = g.ExpandDims(lengths, dims=[time])
    source = g.ExpandDims(g.Where(steps < lengths, lengths - 1 - steps, steps), dims=[2])
    rows = g.reshape(x, g.dims(x, 0, 2), g.ReduceProd(g.dims(x, 2)))
    return g.ResizeLike(g.GatherElements(rows, g.BroadcastLike(source, rows), axis=time), x)


def _true_positions(g: Builder, flags: Value) -> Value:
    flags = g.FlattenToVec(flags)
    return g.BooleanMask(flags, flags, outputs=2)[1]


@lowering("Compress")
def compress(g: Builder, n: Node) -> Value:
    x, condition = n.inputs
    x = g.FlattenToVec(x) if n["axis"] is None else x
    return g.Gather(x, _true_positions(g, condition), axis=n["axis"], wrap_indices=1)


@lowering("NonZero")
def non_zero(g: Builder, n: Node) -> Value:
    (x,) = n.inputs
    dims = g.dims(x)
    sizes, strides = (g.ExpandDims(each, dims=[1]) for each in (dims, g.strides(dims)))
    return g.Mod(_true_positions(g, g.cast(x, np.bool_)) / strides, sizes)


@lowering("Unique")
def unique(g: Builder, n: Node) -> Results:
    (x,), axis = n.inputs, n["axis"]
    x = g.FlattenToVec(x) if axis is None else x
    first, inverse, counts = g.UniqueSlices(x, axis=axis, sorted=n["sorted"], outputs=3)
    return g.Gather(x, first, axis=axis, wrap_indices=1), first, inverse, counts
