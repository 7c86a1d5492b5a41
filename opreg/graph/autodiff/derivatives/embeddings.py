"""Gradients of lookups, segment reductions, gathers and scatters.

All are linear in their data, so the family differentiates into itself: reducing and spreading are
each other's gradients, as are gathering and scattering.
"""

from opreg.errors import Error
from opreg.graph.autodiff.builder import Builder, Gradient, Pooled, Slice, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient
from opreg.graph.schema import schema_of
from opreg.proto.caffe2_pb2 import TensorProto

# Each reduction, and the operator that Caffe2 has for spreading its gradient over the entries.
_SPREADS = {
    "LengthsSum": "LengthsIndicesInGradientSumGradient",
    "LengthsMean": "LengthsIndicesInGradientMeanGradient",
    "LengthsWeightedSum": "LengthsWeightedSumGradient",
    "SparseLengthsSum": "SparseLengthsIndicesInGradientSumGradient",
    "SparseLengthsMean": "SparseLengthsIndicesInGradientMeanGradient",
    "SparseLengthsWeightedSum": "SparseLengthsIndicesInGradientWeightedSumGradient",
    "SortedSegmentSum": "SortedSegmentSumGradient",
    "SortedSegmentMean": "SortedSegmentMeanGradient",
    "SortedSegmentWeightedSum": "SortedSegmentWeightedSumGradient",
    "UnsortedSegmentSum": "UnsortedSegmentSumGradient",
    "UnsortedSegmentMean": "UnsortedSegmentMeanGradient",
    "UnsortedSegmentWeightedSum": "UnsortedSegmentWeightedSumGradient",
    "SparseSortedSegmentSum": "SortedSegmentSumGradient",
    "SparseSortedSegmentMean": "SortedSegmentMeanGradient",
    "SparseSortedSegmentWeightedSum": "SortedSegmentWeightedSumGradient",
    "SparseUnsortedSegmentSum": "UnsortedSegmentSumGradient",
    "SparseUnsortedSegmentMean": "UnsortedSegmentMeanGradient",
    "SparseUnsortedSegmentWeightedSum": "UnsortedSegmentWeightedSumGradient",
}
# The spreads that give the gradient of the weights too.
_SPREADS_WITH_WEIGHTS = {
    "LengthsWeightedSum": "LengthsWeightedSumWithMainInputGradient",
    "SparseLengthsWeightedSum": "SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient",
}


def _by_port(op: Op, gradients: dict[str, Gradient]) -> Gradients:
    return [gradients.get(port.name) for port in op.schema.inputs]


def _rows(g: Builder, table: Value, indices: Value) -> Value:
    """Gather, with a dense gradient."""
    return g.Gather(table, indices, dense_gradient=1)


def _singles(g: Builder, weights: Value) -> Value:
    """Return the lengths that make each weighted entry a segment of its own."""
    return g.ConstantFill(weights, value=1, dtype=TensorProto.INT32)


def _row_products(g: Builder, a: Value, b: Value, weights: Value) -> Value:
    """Return the inner product of each row of `a` with that of `b`, typed like `weights`."""
    singles = _singles(g, weights)
    return g.LengthsWeightedSumWithMainInputGradient(weights, a, singles, b, outputs=2)[1]


@gradient(**_SPREADS)
def reduction(g: Builder, op: Op) -> Gradients:
    ports, dy = op.node.ports(), op.grad()
    data, indices, weights = ports["DATA"], ports.get("INDICES"), ports.get("WEIGHTS")
    on_weights = weights and op.arg("grad_on_weights") and op.needs(1)
    if (pooling := op.schema.traits.get("pooling")) and not on_weights:
        parts = {"grad": dy, "lengths": ports["LENGTHS"], "indices": ports["INDICES"]}
        parts = {"weights": weights, **parts} if weights else parts
        return [Pooled(pooling, op.partner, parts, g.origin)]
    ports |= {"dY": dy, "INDICES": indices or data}
    spread = schema_of(_SPREADS_WITH_WEIGHTS.get(op.type, op.partner) if on_weights else op.partner)
    operands = (ports[port.name] for port in spread.inputs)
    results = g.call(spread.name, *operands, outputs=len(spread.outputs))
    if on_weights and "LENGTHS" not in ports:
        entries = g.Gather(data, indices) if indices else data
        rows = _rows(g, dy, ports["SEGMENT_IDS"])
        results.append(_row_products(g, rows, entries, ports["WEIGHTS"]))
    return [Slice(indices, results[0], flat=True) if indices else results[0], *results[1:]]


@decomposition("SparseLengthsPositionalWeightedSum")
def positional_sum(g: Builder, op: Op) -> Outputs:
    data, weights, indices, lengths = op.inputs
    each = _rows(g, weights, g.LengthsRangeFill(lengths))
    return [g.SparseLengthsWeightedSum(data, each, indices, lengths, **op.args)]


def _segment_ids(g: Builder, ports: dict[str, Value]) -> Value:
    return ports.get("SEGMENT_IDS") or g.LengthsToSegmentIds(ports["LENGTHS"])


@gradient(
    "LengthsSumGradient",
    "SortedSegmentSumGradient",
    "UnsortedSegmentSumGradient",
    "SparseLengthsSumGradient",
    "SparseSortedSegmentSumGradient",
    "SparseUnsortedSegmentSumGradient",
    "LengthsWeightedSumGradient",
    "SortedSegmentWeightedSumGradient",
    "UnsortedSegmentWeightedSumGradient",
    "SparseLengthsWeightedSumGradient",
    "SparseSortedSegmentWeightedSumGradient",
    "SparseUnsortedSegmentWeightedSumGradient",
    "LengthsIndicesInGradientSumGradient",
    "SparseLengthsIndicesInGradientSumGradient",
    "SparseLengthsIndicesInGradientWeightedSumGradient",
)
def spread(g: Builder, op: Op) -> Gradients:
    ports, incoming = op.node.ports(), op.grad()
    dy, weights, ids = ports["dY"], ports.get("WEIGHTS"), _segment_ids(g, ports)
    found: dict[str, Gradient] = {}
    if weights:
        found["WEIGHTS"] = _row_products(g, incoming, _rows(g, dy, ids), weights)
        incoming = g.LengthsWeightedSumGradient(weights, incoming, _singles(g, weights))
    return _by_port(op, found | {"dY": g.SparseToDense(ids, incoming, dy)})


@gradient(
    "LengthsMeanGradient",
    "SortedSegmentMeanGradient",
    "UnsortedSegmentMeanGradient",
    "SparseLengthsMeanGradient",
    "SparseSortedSegmentMeanGradient",
    "SparseUnsortedSegmentMeanGradient",
    "LengthsIndicesInGradientMeanGradient",
    "SparseLengthsIndicesInGradientMeanGradient",
)
def spread_mean(g: Builder, op: Op) -> Gradients:
    ports = op.node.ports()
    ids = _segment_ids(g, ports)
    # An equal share of its segment's mean for each entry, which the sum puts together.
    shares = g.UnsortedSegmentMeanGradient(g.UnsortedSegmentMean(op.grad(), ids), ids)
    return _by_port(op, {"dY": g.SparseToDense(ids, shares, ports["dY"])})


@gradient(
    "LengthsWeightedSumWithMainInputGradient",
    "SparseLengthsIndicesInGradientWeightedSumWithMainInputGradient",
)
def spread_with_weight_gradient(g: Builder, op: Op) -> Gradients:
    ports = op.node.ports()
    weights, dy, lengths, data = op.inputs[:4]
    indices = ports.get("INDICES")
    found: dict[str, Gradient] = {}
    terms = []
    if op.has_grad(0):
        found["WEIGHTS"] = _row_products(g, op.grad(0), g.LengthsSumGradient(dy, lengths), weights)
        terms.append(g.LengthsWeightedSum(op.grad(0), weights, lengths, grad_on_weights=1))
    if op.has_grad(1):
        rows = g.LengthsWeightedSumGradient(op.grad(1), dy, lengths)
        found["DATA"] = Slice(indices, rows, flat=True) if indices else rows
        pool = "SparseLengthsWeightedSum" if indices else "LengthsWeightedSum"
        operands = (data, op.grad(1), *([indices] if indices else []), lengths)
        terms.append(g.call(pool, *operands, grad_on_weights=1))
    found["dY"] = g.add_up(terms, dy)
    return _by_port(op, found)


@gradient("LengthsMaxWithMainInputAndForwardOutputGradient")
def max_gradient(g: Builder, op: Op) -> Gradients:
    y, dy, lengths, data = op.inputs
    winners = g.call(op.type, y, g.fill(dy, 1), lengths, data)
    return [None, g.LengthsSum(op.grad() * winners, lengths)]


@gradient("Gather")
def gather(g: Builder, op: Op) -> Gradients:
    data, indices = op.inputs
    # A sparse gradient has no way to hold negative indices. A loop can add this one up in place.
    if op.arg("axis") != 0 or op.arg("wrap_indices") or (g.depth and op.arg("dense_gradient")):
        args = op.args_for("BatchGatherGradient") | {"axis": op.arg("axis")}
        return [g.BatchGatherGradient(data, indices, op.grad(), **args)]
    rows = Slice(indices, op.grad())
    return [g.dense(rows, data) if op.arg("dense_gradient") else rows]


@gradient("BatchGatherGradient")
def gather_gradient(g: Builder, op: Op) -> Gradients:
    args = op.args | {"axis": op.arg("axis")}
    return [None, None, g.Gather(op.grad(), op.inputs[1], **args)]


@gradient("BatchGatherAdd")
def gather_add(g: Builder, op: Op) -> Gradients:
    return [op.grad(), *gather_gradient(g, op)[1:]]


@gradient("ScatterAssignGradient")
def scatter_assign_gradient(g: Builder, op: Op) -> Gradients:
    return [g.ScatterAssign(op.grad(0), op.inputs[1], op.grad(1))]


@gradient("SparseToDense")
def sparse_to_dense(g: Builder, op: Op) -> Gradients:
    rows = g.Gather(op.grad(), op.inputs[0])
    return [None, g.CastLike(rows, op.inputs[1]) if op.arg("widen") else rows]


@gradient("ScatterAdd")
def scatter_add(g: Builder, op: Op) -> Gradients:
    _, indices, slices = op.inputs
    return [op.grad(), None, g.ResizeLike(g.Gather(op.grad(), indices), slices)]


@gradient("GatherElements")
def gather_elements(g: Builder, op: Op) -> Gradients:
    data, indices = op.inputs
    zeros = g.fill(data, 0)
    return [g.ScatterElements(zeros, indices, op.grad(), axis=op.arg("axis"), reduction="add")]


@gradient("Scatter", "ScatterElements")
def scatter_elements(g: Builder, op: Op) -> Gradients:
    _, indices, updates = op.inputs
    dy, axis, mode = op.grad(), op.arg("axis"), op.args.get("reduction", "none")
    if mode not in ("none", "add"):
        raise Error(f"ScatterElements has no gradient with reduction '{mode}'")
    kept = dy if mode == "add" else g.ScatterElements(dy, indices, g.fill(updates, 0), axis=axis)
    return [kept, None, g.GatherElements(dy, indices, axis=axis)]


def _padding(op: Op) -> dict[str, int]:
    cuts = op.arg("max_length") >= 0
    return {"max_length": op.arg("max_length"), "cut": op.arg("cut")} if cuts else {}


@gradient("PackSegments")
def pack(g: Builder, op: Op) -> Gradients:
    return [None, g.UnpackSegments(op.inputs[0], op.grad(), **_padding(op))]


@gradient("UnpackSegments")
def unpack(g: Builder, op: Op) -> Gradients:
    lengths, packed = op.inputs
    repacked = g.PackSegments(lengths, op.grad(), **_padding(op))
    if _padding(op):
        return [None, repacked]
    # The input may have more padding than its longest segment called for.
    steps = g.LengthsRangeFill(g.Cast(g.Shape(repacked, axes=[1]), to=TensorProto.INT32))
    return [None, g.BatchGatherGradient(packed, steps, repacked)]


@gradient("Partition", "LengthsPartition")
def partition(g: Builder, op: Op) -> Gradients:
    keys, count = op.node.ports()["keys"], len(op.inputs)

    def merged(i: int) -> Value | None:
        outputs = range(i, len(op.outputs), count)
        if not any(map(op.has_grad, outputs)):
            return None
        return g.GatherByKey(keys, *map(op.grad, outputs))

    return [None, *map(merged, range(1, count))]


@gradient("GatherByKey")
def gather_by_key(g: Builder, op: Op) -> Gradients:
    keys, *shards = op.inputs
    return [None, *g.Partition(keys, op.grad(), outputs=2 * len(shards))[1::2]]


@gradient(
    SortedSegmentRangeSum="SortedSegmentRangeSumGradient",
    SortedSegmentRangeMean="SortedSegmentRangeMeanGradient",
    SortedSegmentRangeMax="SortedSegmentRangeMaxGradient",
    SortedSegmentRangeLogSumExp="SortedSegmentRangeLogSumExpGradient",
    SortedSegmentRangeLogMeanExp="SortedSegmentRangeLogMeanExpGradient",
)
def range_reduction(g: Builder, op: Op) -> Gradients:
    data, ids = op.inputs
    return [g.call(op.partner, data, op.outputs[0], op.grad(), ids)]


def _range_sums(g: Builder, op: Op) -> Value:
    """Return the gradient of dY, by which each entry's share is multiplied."""
    data, y, dy, ids = op.inputs
    return g.SparseToDense(ids, op.grad() * g.call(op.type, data, y, g.fill(dy, 1), ids), dy)


@gradient(
    "SortedSegmentRangeSumGradient",
    "SortedSegmentRangeMeanGradient",
    "SortedSegmentRangeMaxGradient",
)
def range_gradient(g: Builder, op: Op) -> Gradients:
    return [None, None, _range_sums(g, op)]


@gradient("SortedSegmentRangeLogSumExpGradient", "SortedSegmentRangeLogMeanExpGradient")
def smooth_range_gradient(g: Builder, op: Op) -> Gradients:
    sums = _range_sums(g, op)
    return [op.grad() * op.outputs[0], -sums * op.inputs[2], sums]
