"""Rules for softmax, and for the distances and losses that nets score with."""

import numpy as np

from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, rule


def _softmax(g: Graph, op: Call, op_type: str, x: Value) -> Value:
    """Caffe2 normalizes jointly over every dimension from `axis` on, and ONNX over that one."""
    if op.single_axis or op.axis in (-1, x.rank - 1):
        return g.call(op_type, x, axis=op.axis)
    return g.reshape(g.call(op_type, g.matrix(x, op.axis), axis=1), g.Shape(x))


rule("Softmax", "LogSoftmax")(lambda g, op, x: _softmax(g, op, op.type, x))
rule("SoftmaxWithLoss")(lambda g, op, x, *labels: _softmax(g, op, "Softmax", x))
rule("AveragedLoss")(lambda g, op, x: g.reduce("ReduceMean", x, range(x.rank)))
rule("MakeTwoClass")(
    lambda g, op, x: g.Concat(g.Unsqueeze(1 - x, [-1]), g.Unsqueeze(x, [-1]), axis=-1)
)


def _row_sums(g: Graph, terms: Value, rank: int) -> Value:
    return g.reduce("ReduceSum", terms, range(1, rank)) if rank else g.Reshape(terms, [1])


rule("DotProduct")(lambda g, op, x, y: _row_sums(g, x * y, x.rank))
rule("L1Distance")(lambda g, op, x, y: _row_sums(g, g.Abs(x - y), x.rank))
rule("SquaredL2Distance")(lambda g, op, x, y: _row_sums(g, g.Pow(x - y, 2), x.rank) * 0.5)


@rule("CosineSimilarity")
def cosine_similarity(g: Graph, op: Call, x: Value, y: Value) -> Value:
    xx, yy = (g.Max(_row_sums(g, each * each, x.rank), 1e-12) for each in (x, y))
    return _row_sums(g, x * y, x.rank) / g.Sqrt(xx * yy)


@rule("LabelCrossEntropy")
def label_cross_entropy(g: Graph, op: Call, x: Value, label: Value) -> Value:
    rows = g.matrix(x, min(x.rank - 1, 1))
    chosen = g.GatherElements(rows, g.Reshape(g.cast(label, np.int64), [-1, 1]), axis=1)
    return g.Neg(g.Log(g.Max(g.Reshape(chosen, [-1]), 1e-20)))
