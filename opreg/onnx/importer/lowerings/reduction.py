"""Reductions, scans and searches."""

from opreg.graph.ir import Value
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, Results, lowering, rename, same

rename("ArgMax", "ArgMin", args=same("axis", "keepdims", "select_last_index"))
rename("CumSum", "CumProd", args=same("exclusive", "reverse"))


def _reduce(g: Builder, n: Node, op_type: str, x: Value) -> Value:
    options = {name: n[name] for name in ("keepdims", "noop_with_empty_axes")}
    return g.call_with(op_type, x, {"axes": n.operand("axes")}, **options)


@lowering("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMax", "ReduceMin")
@lowering("ReduceL1", "ReduceL2", "ReduceLogSumExp")
def reduce(g: Builder, n: Node) -> Value:
    return _reduce(g, n, n.type, n.inputs[0])


@lowering("ReduceSumSquare")
def reduce_sum_square(g: Builder, n: Node) -> Value:
    return _reduce(g, n, "ReduceSum", g.Sqr(n.inputs[0]))


@lowering("ReduceLogSum")
def reduce_log_sum(g: Builder, n: Node) -> Value:
    return g.Log(_reduce(g, n, "ReduceSum", n.inputs[0]))


@lowering("TopK")
def top_k(g: Builder, n: Node) -> Results:
    x, k = n.inputs[0], n.operand("K") or g.constant([n["k"]])
    # opreg's TopK would pad its results.
    g.require(k <= g.dim(x, n["axis"]), "TopK: k exceeds the axis's size")
    return g.TopK(x, k, axis=n["axis"], largest=n["largest"], outputs=2)


def _mark_largest(g: Builder, x: Value, axis: int) -> Value:
    first = g.ArgMax(x, axis=axis)
    return g.ScatterElements(g.fill(x, 0), first, g.CastLike(g.fill(first, 1), x), axis=axis)


@lowering("Hardmax")
def hardmax_of_rows(g: Builder, n: Node) -> Value:
    (x,) = n.inputs
    return g.ResizeLike(_mark_largest(g, g.Flatten(x, axis=n["axis"]), 1), x)


@lowering("Hardmax", since=13)
def hardmax(g: Builder, n: Node) -> Value:
    return _mark_largest(g, n.inputs[0], n["axis"])
