"""The Loops that PyTorch writes for EmbeddingBag, as pooled lookups.

The TorchScript exporter's Loop looks up one bag at each step, and stacks the results. The newer
exporter looks up all rows first, then pools a slice of them at each step into a sequence.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from opreg.graph.ir import Value
from opreg.graph.tensors import is_float
from opreg.onnx.importer.builder import Builder, TensorList
from opreg.onnx.importer.lowerings.sequences import of_rows
from opreg.onnx.importer.table import Node
from opreg.onnx.importer.terms import ZEROS, Step, Term, term_of, terms_of
from opreg.onnx.tensors import widened


@dataclass
class _Bags:
    """Entry k is row `ids[k]` of the table, or without ids row k, times `weights[k]`."""

    reduction: str
    table: Value
    ids: Value | None = None
    weights: Value | None = None


def _is_table(x: Term) -> bool:
    return isinstance(x, Value) and x.rank == 2 and x.dtype is not None and is_float(x.dtype)


def _is_vector(x: Term) -> bool:
    return isinstance(x, Value) and x.rank == 1


def _vector(g: Builder, x: Value | int) -> Value:
    """Return one whole number as a vector."""
    return g.FlattenToVec(g.cast(x, np.int64)) if isinstance(x, Value) else g.constant([x])


def _unweighted(g: Builder, bags: _Bags) -> _Bags:
    """Take out of the table a factor for each row. The exporter multiplies by ones if need be."""
    if not (product := g.maker(bags.table, "Mul")) or not _is_table(rows := product.inputs[0]):
        return bags
    column = product.inputs[1]
    raised = g.maker(column, "ExpandDims")
    is_column = raised and raised.arg("dims") == [1] and _is_vector(raised.inputs[0])
    if not (is_column or (column.array is not None and column.array.shape[1:] == (1,))):
        return bags
    spread = g.maker(raised.inputs[0], "Expand") if raised else None
    factors = spread.inputs[0] if spread else column
    if factors.array is not None and (factors.array == 1).all():
        g.built_in(factors)
        return replace(bags, table=rows)
    if bags.reduction != "ReduceSum":
        return bags
    return replace(bags, table=rows, weights=g.FlattenToVec(column))


def _ungathered(g: Builder, bags: _Bags) -> _Bags:
    """Go back to the table that the rows were picked from, and perhaps widened from."""
    while True:
        cast = g.maker(bags.table, "Cast")
        lookup = g.maker(cast.inputs[0] if cast else bags.table, "Gather")
        if not lookup or lookup.arg("axis") or lookup.arg("match_outer"):
            return bags
        table, ids = lookup.inputs
        if not (_is_table(table) and _is_vector(ids)):
            return bags
        if cast and widened(table.dtype) != bags.table.dtype:
            return bags
        ids = g.Gather(ids, bags.ids, wrap_indices=1) if bags.ids else ids
        bags = replace(bags, table=table, ids=ids)


def _wrapped(g: Builder, ids: Value, rows: Value) -> Value:
    ids = g.cast(ids, np.int64)
    return g.Where(ids < 0, g.Add(ids, rows), ids)


def _pooled(g: Builder, bags: _Bags, bounds: Value, kept: Value | None = None) -> Value:
    """Bag b is the entries from `bounds[b]` to `bounds[b + 1]`, or those that are `kept`."""
    bags = _ungathered(g, bags)
    table, ids = bags.table, bags.ids or g.arange(g.dim(bags.table, 0))
    entries = [ids, *([g.BroadcastLike(bags.weights, ids)] if bags.weights else [])]
    if kept:
        entries = [g.BooleanMask(x, kept) for x in entries]
        bounds = g.Gather(g.CumSum(g.vector(0, g.cast(kept, np.int64))), bounds, wrap_indices=0)
    first, last = g.slice(bounds, 0, 1), g.slice(bounds, -1)
    ids, *weights = (g.slice(x, first, last) for x in entries)
    lengths = g.Sub(g.slice(bounds, 1), g.slice(bounds, 0, -1))
    assert table.dtype is not None and table.shape is not None
    dtype = widened(table.dtype)
    if bags.reduction == "ReduceMax":
        y = g.LengthsMax(g.cast(g.Gather(table, ids, wrap_indices=1), dtype), lengths)
    else:
        rows = g.dim(table, 0) if table.array is None else g.constant([len(table.array)])
        ids = _wrapped(g, ids, rows)
        if weights:
            y = g.SparseLengthsWeightedSum(table, *weights, ids, lengths, grad_on_weights=1)
        else:
            y = g.call(bags.reduction.replace("Reduce", "SparseLengths"), table, ids, lengths)
    y.dtype, y.shape = dtype, (None, table.shape[1])
    return y


def _bounds(g: Builder, offsets: Value, count: Value | int) -> Value:
    wanted = g.Add(g.Max(_vector(g, count), 0), 1)
    g.require(g.LE(wanted, g.dim(offsets, 0)), "EmbeddingBag: there are more bags than offsets")
    return g.slice(g.cast(offsets, np.int64), 0, wanted)


def _tail_of(g: Builder, x: Value) -> tuple[Value, int]:
    """Return the vector that `x` is the end of, and how much it leaves out."""
    if (node := g.maker(x, "StridedSlice")) and len(node.inputs) == 1:
        (start,), (end,) = node.arg("starts"), node.arg("ends")
        if end >= 2**31 - 1 and node.arg("steps") in (None, [1]):
            return node.inputs[0], start
    return x, 0


def _offsets(g: Builder, starts: Value, ends: Value) -> Value | None:
    """Return the one vector that both come from, if each bag starts where the last one ends."""
    if starts.array is not None and ends.array is not None:
        joined = np.concatenate([starts.array[:1], ends.array])
        return (
            g.constant(joined)
            if np.array_equal(joined[: starts.array.size], starts.array)
            else None
        )
    offsets, skipped = _tail_of(g, starts)
    return offsets if not skipped and _tail_of(g, ends) == (offsets, 1) else None


def _stacked(g: Builder, n: Node) -> list[Value] | None:
    match terms_of(n["body"].graph, n["body"].scope.values, Step(), 1):
        case [1, (str() as reduction, 0, rows)] if reduction.startswith("Reduce"):
            weights = None
        case _:
            return None
    match rows:
        case "Mul", ("Gather", _, ("Slice", _, *span)) as unscaled, ("column", ("Slice", w, *same)):
            if span != same or reduction != "ReduceSum" or not _is_vector(w):
                return None
            rows, weights = unscaled, g.widened(w)
    match rows:
        case "Gather", table, ("Slice", ids, ("at", starts, 0), ("at", ends, 0)):
            if not (_is_table(table) and all(map(_is_vector, (ids, starts, ends)))):
                return None
        case _:
            return None
    if not (offsets := _offsets(g, starts, ends)):
        return None
    bounds = _bounds(g, offsets, n.inputs[0])
    y = _pooled(g, _Bags(reduction, table, ids, weights), bounds)
    if reduction != "ReduceMax":
        return [y]
    filled = g.ExpandDims(g.GT(g.slice(bounds, 1), g.slice(bounds, 0, -1)), dims=[1])
    peaks = g.Where(filled, y, g.scalar(-np.inf, y))  # The maximum of nothing, as ONNX has it.
    peaks.dtype, peaks.shape = y.dtype, y.shape
    return [peaks]


def _without_last(row: Term, count: Term) -> tuple[Term, Term]:
    """Return the usual row, and the end that the last bag's is worked out with, if it differs."""
    is_last = "Equal", Step(), count - 1 if isinstance(count, int) else ("Sub", count, 1)
    match row:
        case "If", test, last, (("ReduceMean", 1, ("Slice", _, start, _) as rows) as usual):
            match last:
                case "If", ("Greater", ("Sub", end, _), 0), *_ if test == is_last:
                    total, length = ("ReduceSum", 1, rows), ("Sub", end, start)
                    mean = "Div", total, ("Cast", length)
                    if last == ("If", ("Greater", length, 0), mean, total):
                        return usual, end
        case "ReduceMax", 1, ("If", test, ("Slice", *last, end), ("Slice", *_) as usual):
            if test == is_last and tuple(last) == usual[1:3]:
                return ("ReduceMax", 1, usual), end
    return row, None


def _positions_but_for(ids: Term, rows: Term, padding: Term, start: Term, end: Term) -> Term:
    """The inner Loop that lists the positions in a bag whose ids are not the padding's."""
    found, position = "inner 0", "inner 1"
    own, after = ("Gather", ids, position), ("Add", position, 1)
    wrapped = "If", ("Less", own, 0), ("Add", own, rows), own
    more = "If", ("Not", ("Equal", wrapped, padding)), ("Concat", found, position), found
    return "Loop", 0, None, ("Less", start, end), (), start, ("Less", after, end), more, after


class _Row(NamedTuple):
    """What a step appends for a bag that is not empty."""

    pooled: Term
    picked: tuple[Term, ...]  # The term that takes its entries, without the table.
    start: Term
    end: Term
    last_end: Term = None
    padding: tuple[Value, Value | int, int] | None = None  # With the ids and the number of rows.


def _padded(positions: Term, pooled: Term) -> _Row | None:
    match positions:
        case (
            *_,
            start,
            ("Less", _, end),
            ("If", ("Not", ("Equal", own, int() as padding)), *_),
            _,
        ):
            match own:
                case "If", _, ("Add", ("Gather", ids, _), int() | Value() as rows), _:
                    expected = _positions_but_for(ids, rows, padding, start, end)
                    if positions == expected and _is_vector(ids):
                        picked = "Gather", positions
                        return _Row(pooled, picked, start, end, padding=(ids, rows, padding))
    return None


def _read_row(term: Term, count: Term) -> _Row | None:
    match term:
        case "If", ("Equal", ("Size", positions), 0), zeros, pooled if zeros == ZEROS:
            return _padded(positions, pooled)
        case "If", ("Equal", start, end), zeros, pooled if zeros == ZEROS:
            pooled, last_end = _without_last(pooled, count)
            return _Row(pooled, ("Slice", start, end), start, end, last_end)
    return None


def _all_rows(g: Builder, row: _Row, count: Value | int) -> Value | None:
    """Return what the steps append, joined."""
    match row.pooled, row.start:
        case (str() as reduction, 1, (how, table, *where)), ("at", offsets, 0):
            is_bag = (how, *where) == row.picked and row.end == ("at", offsets, 1)
        case _:
            return None
    if not (is_bag and reduction.startswith("Reduce") and _is_table(table) and _is_vector(offsets)):
        return None
    match row.last_end:
        case "length", Value() as x:
            last_end = g.dim(x, 0)
        case None | int() | Value() as last_end:
            pass
        case _:
            return None
    bounds, kept = _bounds(g, offsets, count), None
    if last_end is not None:
        is_whole = g.EQ(g.slice(bounds, -1), _vector(g, last_end))
        g.require(is_whole, "EmbeddingBag: the last offset must be the number of ids")
    if row.padding:
        ids, rows, padding = row.padding
        kept = g.NE(_wrapped(g, ids, _vector(g, rows)), padding)
    return _pooled(g, _unweighted(g, _Bags(reduction, table)), bounds, kept)


def _appended(g: Builder, n: Node) -> list[Value] | None:
    # The order of the two states differs from one export to the next.
    _, going, *states = n.inputs
    turn = slice(None, None, -1 if isinstance(states[0], TensorList) else 1)
    first, sequence = states[turn]
    if term_of(first) != 0 or not isinstance(sequence, TensorList) or term_of(sequence.count) != 0:
        return None
    body, own = n["body"], [Step(), "before"][turn]
    outputs = terms_of(body.graph, body.scope.values, "unused", "on", *own)
    match outputs[:1] + outputs[1:][turn]:
        case ("Less", Step(1), int() | Value() as count), Step(1), (
            "SequenceInsert",
            "before",
            row,
        ):
            pass
        case _:
            return None
    if isinstance(count, int):
        starts = count > 0 and term_of(going) == 1
    else:
        test = g.maker(going, "LT")
        starts = test is not None and list(map(term_of, test.inputs)) == [0, count]
    if not (starts and (read := _read_row(row, count)) and (y := _all_rows(g, read, count))):
        return None
    steps = g.ResizeLike(g.dim(y, 0), first)
    steps.dtype, steps.shape = np.dtype(np.int64), first.shape
    return [steps, of_rows(g, y)][turn]


def embedding_bag(g: Builder, n: Node) -> list[Value] | None:
    """Lower a Loop if it is one of these. Offsets that PyTorch would refuse are then refused."""
    count, going, *states = n.inputs
    if count and not states and term_of(going) in (None, 1):
        return _stacked(g, n)
    return _appended(g, n) if going and not count and len(states) == 2 else None
