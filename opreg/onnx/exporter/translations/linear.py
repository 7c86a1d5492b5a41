"""Rules for matrix products."""

from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, rule


@rule("FC", "FCTransposed")
def fc(g: Graph, op: Call, x: Value, w: Value, b: Value | None = None) -> Value:
    bias = b and g.cast(b if b.rank == 1 else g.Reshape(b, [-1]), x.dtype)
    weights = g.cast(g.matrix(w, op.axis_w), x.dtype)
    y = g.Gemm(g.matrix(x, op.axis), weights, bias, transB=int(op.type == "FC"))
    if op.results[0].ndim == 2:
        return y
    return g.reshape(y, g.Shape(x, end=op.axis), g.size(y, 1))


@rule("MatMul")
def matmul(g: Graph, op: Call, a: Value, b: Value, like: Value | None = None) -> Value:
    y = g.Gemm(g.matrix(a, op.axis_a), g.matrix(b, op.axis_b), transA=op.trans_a, transB=op.trans_b)
    return g.reshape(y, g.Shape(like)) if like else y


@rule("BatchMatMul")
def batch_matmul(g: Graph, op: Call, a: Value, b: Value) -> Value:
    def factor(x: Value, transposed: int) -> Value:
        swapped = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
        return g.transpose(x, swapped) if transposed and x.rank > 1 else x

    # Vectors become matrices, since ONNX Runtime is wrong about a transpose times a vector.
    row, column = [-2] * (a.rank == 1), [-1] * (b.rank == 1)
    y = g.MatMul(
        g.unsqueeze(factor(a, op.trans_a), row), g.unsqueeze(factor(b, op.trans_b), column)
    )
    if row and column:
        return g.Reshape(y, [1] * op.results[0].ndim)
    return g.Squeeze(y, row + column) if row or column else y
