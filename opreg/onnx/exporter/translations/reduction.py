"""Rules for the reduction family."""

from functools import partial

import numpy as np

from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, fixed, indices, refuse, rename, rule

for name in ("ArgMax", "ArgMin"):
    rename(name, axis="axis", keepdims="keepdims", select_last_index="select_last_index")

rule("ColwiseMax")(lambda g, op, x: g.reduce("ReduceMax", x, [1]))
rule("RowwiseMax")(lambda g, op, x: g.reduce("ReduceMax", x, [2]))
rule("ReduceTailSum")(lambda g, op, x: g.reduce("ReduceSum", x, range(1, x.rank)))
rule("Expand")(lambda g, op, x, shape: g.Expand(x, g.Abs(indices(g, shape, None))))


@rule("BroadcastLike")
def broadcast_like(g: Graph, op: Call, x: Value, like: Value) -> Value:
    refuse(op.axis is not None or x.rank > like.rank, "with X aligned otherwise than by its end")
    return g.Expand(x, g.Shape(like))


def _axes(op: Call, x: Value, given: Value | None) -> list[int]:
    every = list(range(x.rank))
    if op.from_axis is not None:
        return every[op.from_axis :]
    axes = [every[axis] for axis in fixed(given, op.axes or [], "axes")]
    return axes if axes or op.noop_with_empty_axes else every


@rule(*(f"Reduce{how}" for how in ("Sum", "Mean", "Max", "Min", "L1", "L2", "Prod", "LogSumExp")))
def reduce(g: Graph, op: Call, x: Value, axes: Value | None = None) -> Value:
    operand = g.cast(x, np.int32) if x.dtype == bool else x
    return g.reduce(op.type, operand, _axes(op, x, axes), op.keepdims)


@rule("Moments")
def moments(g: Graph, op: Call, x: Value, given: Value | None = None) -> list[Value]:
    axes = _axes(op, x, given)
    centred = x - g.reduce("ReduceMean", x, axes, keepdims=1)
    return [g.reduce("ReduceMean", each, axes, op.keepdims) for each in (x, centred * centred)]


def reduce_at_one_end(op_type: str, g: Graph, op: Call, x: Value, *lengths: Value) -> Value:
    refuse(any(lengths), "with lengths")
    first = 0 if op.schema.traits["along"] == "front" else x.rank - op.num_reduce_dim
    return g.reduce(op_type, x, range(first, first + op.num_reduce_dim))


for how in "Sum", "Mean", "Max":
    rule(f"ReduceFront{how}", f"ReduceBack{how}")(partial(reduce_at_one_end, f"Reduce{how}"))


@rule("SumElements", "SumElementsInt", "SumSqrElements")
def sum_elements(g: Graph, op: Call, x: Value) -> Value:
    terms = x * x if op.type == "SumSqrElements" else x
    return g.reduce("ReduceMean" if op.average else "ReduceSum", terms, range(x.rank))


@rule("LpNorm")
def lp_norm(g: Graph, op: Call, x: Value) -> Value:
    terms = g.Reshape(g.Abs(x) if op.p == 1 else x * x, [-1])
    return g.reduce("ReduceMean" if op.average else "ReduceSum", terms, [0], keepdims=1)


@rule("TopK")
def top_k(g: Graph, op: Call, x: Value, k: Value | None = None) -> list[Value]:
    refuse(op.results[0].shape[op.axis] > x.example.shape[op.axis], "with k past the axis's end")
    values, positions = g.TopK(
        x, indices(g, k, [op.k]), axis=op.axis, largest=op.largest, outputs=2
    )
    positions.dtype = np.dtype(np.int64)
    return [values, positions]


@rule("CumSum")
def cum_sum(g: Graph, op: Call, x: Value, axis: Value | None = None) -> Value:
    along = g.scalar(axis) if axis else np.int64(op.axis)
    return g.CumSum(x, along, exclusive=op.exclusive, reverse=op.reverse)
