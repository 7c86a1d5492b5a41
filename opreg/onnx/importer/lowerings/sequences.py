"""Sequences of tensors. Reading one tensor, or appending one in a loop, touches no other."""

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.onnx.importer.builder import END, Builder, TensorList
from opreg.onnx.importer.table import Node, lowering
from opreg.onnx.tensors import Unsupported, dtype_of, widened

# Tensors one after another: their elements, their shapes, and the size and the rank of each.
Run = list[Value]


def _sequence(n: Node) -> TensorList:
    x = n.inputs[0]
    if isinstance(x, TensorList):
        return x
    if x.dtype is None:
        raise Unsupported("an input of unknown type")
    raise Error("expected a sequence, got a tensor")


def _count(g: Builder, vector: Value) -> Value:
    return g.dim(vector, 0)


def _single(g: Builder, x: Value) -> Run:
    data, dims = g.FlattenToVec(x), g.dims(x)
    data.dtype = x.dtype
    return [data, dims, _count(g, data), _count(g, dims)]


def _span(g: Builder, items: TensorList, start: Value | int = 0, end: Value | None = None) -> Run:
    """Return the tensors from `start` to `end`, which are vectors of one."""
    after = g.Add(end or g.FlattenToVec(items.count), 1)
    parts, lengths = [], []
    for buffer, offsets in zip(items.buffers[:2], items.buffers[2:], strict=True):
        bounds = g.slice(offsets, start, after)
        parts.append(g.slice(buffer, g.slice(bounds, 0, 1), g.slice(bounds, -1)))
        parts[-1].dtype = buffer.dtype
        lengths.append(g.slice(bounds, 1) - g.slice(bounds, 0, -1))
    return parts + lengths


def _joined(g: Builder, runs: list[Run], ranks: set[int | None]) -> TensorList:
    data, dims, *lengths = (g.Concat(*same, axis=0) for same in zip(*runs, strict=True))
    offsets, count = [g.CumSum(g.vector(0, each)) for each in lengths], g.Size(lengths[0])
    data.dtype, count.dtype, count.shape = runs[0][0].dtype, np.dtype(np.int64), ()
    rank = ranks.pop() if len(ranks) == 1 else None
    return TensorList(g, buffers=[data, dims, *offsets], count=count, item_rank=rank)


def _appended(g: Builder, items: TensorList, x: Value) -> TensorList:
    """Write into the room after `items`, which stays as it was for whoever else reads it."""
    at, count = g.FlattenToVec(items.count), items.count + 1
    for buffer, offsets, new in zip(items.buffers, items.buffers[2:], _single(g, x), strict=False):
        g.append(offsets, g.Add(at, 1), g.append(buffer, g.Gather(offsets, at), new))
    g.tails[items.buffers[0]] = count
    return TensorList(g, buffers=items.buffers, count=count)


def of_rows(g: Builder, x: Value) -> TensorList:
    """Return the rows of a matrix, each as a matrix."""
    data, count, width = g.FlattenToVec(x), g.dim(x, 0), g.dim(x, 1)
    data.dtype = x.dtype
    shapes = g.FlattenToVec(g.Expand(g.vector(1, width), g.vector(count, 1)))
    rows = _joined(g, [[data, shapes, g.Expand(width, count), g.Expand([2], count)]], {2})
    rows.joined = x
    return rows


def _position(g: Builder, n: Node, given: Value, spare: int = 0) -> Value:
    """Count from the front. A position may be up to `spare` beyond the last."""
    count, at = _sequence(n).count, g.reshape(g.cast(given, np.int64), 1)
    at = g.Where(at < 0, at + count, at)
    inside = g.And(g.GE(at, 0), at < count + spare)
    g.require(inside, f"{n.type}: the position is out of range")
    return at


@lowering("SequenceEmpty")
def sequence_empty(g: Builder, n: Node) -> Value:
    data = g.constant([], widened(dtype_of(n["dtype"])) if n["dtype"] else np.float32)
    return _joined(g, [[data, *[g.constant([])] * 3]], set())


@lowering("SequenceConstruct")
def sequence_construct(g: Builder, n: Node) -> Value:
    return _joined(g, [_single(g, x) for x in n.inputs], {x.rank for x in n.inputs})


@lowering("SequenceLength")
def sequence_length(g: Builder, n: Node) -> Value:
    return _sequence(n).count


@lowering("SequenceAt")
def sequence_at(g: Builder, n: Node) -> Value:
    items, at = _sequence(n), _position(g, n, n.inputs[1])
    y = g.reshape(*_span(g, items, at, at + 1)[:2])
    if y.shape is None and items.item_rank is not None:
        y.shape = (None,) * items.item_rank
    return y


@lowering("SequenceInsert")
def sequence_insert(g: Builder, n: Node) -> Value:
    items, (_, x, position) = _sequence(n), n.inputs
    ranks = {items.item_rank, x.rank}
    if position not in (None, items.count):
        at = _position(g, n, position, spare=1)
        return _joined(g, [_span(g, items, 0, at), _single(g, x), _span(g, items, at)], ranks)
    if g.is_tail(items):
        return _appended(g, items, x)
    return _joined(g, [_span(g, items), _single(g, x)], ranks)


@lowering("SequenceErase")
def sequence_erase(g: Builder, n: Node) -> Value:
    items, at = _sequence(n), _position(g, n, n.inputs[1] or g.constant(-1))
    return _joined(g, [_span(g, items, 0, at), _span(g, items, at + 1)], {items.item_rank})


def _around(g: Builder, shapes: Value, axis: int) -> tuple[Value, Value]:
    """Return the sizes before an axis and after it, of a shape or of each row of them."""
    return g.slice(shapes, 0, axis, axis=-1), g.slice(shapes, axis + 1 or END, axis=-1)


def _sources(g: Builder, outer: Value, widths: Value) -> Value:
    """Number the rows of blocks [outer, width] one block after another, then join the blocks."""
    blocks = g.LengthsToSegmentIds(widths)
    starts, width = g.Gather(g.CumSum(widths, exclusive=1), blocks), g.Gather(widths, blocks)
    first_row = starts * (outer - 1) + g.arange(_count(g, blocks))
    return g.FlattenToVec(first_row + g.arange(outer, trailing=1) * width)


@lowering("ConcatFromSequence")
def concat_from_sequence(g: Builder, n: Node) -> Value:
    items, axis = _sequence(n), n["axis"]
    if items.joined and axis == 0 and not n["new_axis"]:
        return items.joined
    data, dims, _, ranks = _span(g, items)
    g.require(_count(g, ranks) > 0, f"{n.type}: the sequence is empty")
    g.require(g.EQ(ranks, g.slice(ranks, 0, 1)), f"{n.type}: its tensors differ in rank")
    shapes = g.reshape(dims, _count(g, ranks), g.slice(ranks, 0, 1))
    if n["new_axis"]:
        at, ones = axis if axis >= 0 else axis + 1 or END, g.ExpandDims(g.fill(ranks, 1), dims=[1])
        shapes = g.Concat(g.slice(shapes, 0, at, axis=1), ones, g.slice(shapes, at, axis=1), axis=1)
    widths = g.Gather(shapes, axis, axis=1, wrap_indices=1)
    before, after = _around(g, g.Gather(shapes, 0), axis)
    for every, first in zip(_around(g, shapes, axis), (before, after), strict=True):
        g.require(g.EQ(every, first), f"{n.type}: its tensors differ in shape")
    y, total = data, g.ReduceSum(widths)
    if axis:
        outer = g.ReduceProd(before)
        y = g.Gather(g.reshape(y, outer * total, g.ReduceProd(after)), _sources(g, outer, widths))
    y = g.reshape(y, before, total, after)
    y.dtype = data.dtype
    if y.shape is None and items.item_rank is not None:
        y.shape = (None,) * (items.item_rank + n["new_axis"])
    return y


def _widths(g: Builder, n: Node, total: Value) -> Value:
    split = g.cast(n.inputs[1] or g.constant(1), np.int64)
    g.require(split >= 0, f"{n.type}: a size is negative")
    if n.inputs[1] is None or n.rank(1) == 0:
        return g.Min(total - g.Range(0, total, split), split)
    adds_up = g.EQ(g.ReduceSum(split), total)
    g.require(adds_up, f"{n.type}: the sizes do not add up to the axis's")
    return split


@lowering("SplitToSequence")
def split_to_sequence(g: Builder, n: Node) -> Value:
    (x, split), axis = n.inputs, n["axis"]
    total = g.Gather(g.dims(x), [axis], wrap_indices=1)
    widths, (before, after) = _widths(g, n, total), _around(g, g.dims(x), axis)
    count, outer, inner = _count(g, widths), g.ReduceProd(before), g.ReduceProd(after)
    rows = g.reshape(x, outer * total, inner)
    if axis:
        places = _sources(g, outer, widths)
        rows = g.Gather(rows, g.ScatterElements(places, places, g.arange(outer * total)))
    data = g.FlattenToVec(rows)
    data.dtype = x.dtype
    dropped = split is None and not n["keepdims"]
    columns = [before, after] if dropped else [before, g.ExpandDims(widths, dims=[1]), after]
    shapes = g.Concat(*(g.Expand(each, g.vector(count, 1)) for each in columns), axis=1)
    run = [data, g.FlattenToVec(shapes), widths * outer * inner, g.Expand(g.dim(shapes, 1), count)]
    return _joined(g, [run], {x.rank and x.rank - dropped})
