"""Rules for gathers, pooled lookups and segments. Tables keep their type: only rows are widened."""

import itertools
from functools import partial

import numpy as np

from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, refuse, rename, rule
from opreg.onnx.exporter.translations.elementwise import by_row

rename("GatherElements", axis="axis")
rename("Scatter", "ScatterElements", axis="axis")
rename("ScatterElements", axis="axis", reduction="reduction")


@rule("Gather", "BatchGather")
def gather(g: Graph, op: Call, data: Value, ids: Value) -> Value:
    axis = op.axis % data.rank
    if not op.match_outer or axis == 0:
        return g.Gather(data, ids, axis=axis)
    return g.GatherND(data, g.Unsqueeze(g.cast(ids, np.int64), [-1]), batch_dims=axis)


def _add_at(g: Graph, count: Value, at: Value, rows: Value, rank: int) -> Value:
    """Return `count` rows of zeros, with each of `rows` added where `at` says."""
    # Not ScatterND, whose threads race on repeated indices in ONNX Runtime.
    zeros = g.fill(g.join(count, g.Shape(rows, start=1)), 0, rows.dtype)
    return g.ScatterElements(
        zeros, g.Expand(by_row(g, at, rank), g.Shape(rows)), rows, reduction="add"
    )


def _histogram(g: Graph, count: Value, at: Value) -> Value:
    ones = g.fill(g.Shape(at), 1, np.int64)
    return g.ScatterElements(g.fill(count, 0, np.int64), at, ones, reduction="add")


def _segment_ids(g: Graph, lengths: Value) -> Value:
    """An element's segment is the number of segments that end at or before it."""
    total = g.reduce("ReduceSum", lengths, [0], keepdims=1)
    ends = _histogram(g, total + 1, g.CumSum(lengths, np.int64(0)))
    return g.CumSum(g.Slice(ends, [0], [-1]), np.int64(0))


def _positions(g: Graph, lengths: Value, segments: Value) -> Value:
    """Return each element's place in its segment."""
    starts = g.CumSum(lengths, np.int64(0), exclusive=1)
    return g.Range(0, g.Size(segments), 1) - g.Gather(starts, segments)


def _segment_count(g: Graph, ids: Value) -> Value:
    return g.reduce("ReduceMax", g.join(ids, [-1]), [0], keepdims=1) + 1


@rule("GatherFused8BitRowwise")
def dequantized(g: Graph, op: Call, table: Value, ids: Value, bits: int = 8) -> Value:
    """Gather from a table whose rows are packed codes, then a scale and a bias."""
    refuse(not table.constant, "with a computed table")
    real = np.dtype(np.float32 if bits == 8 else np.float16)
    packed, tail = np.split(table.example, [-2 * real.itemsize], axis=1)
    parts = packed, *np.split(np.ascontiguousarray(tail).view(real), 2, axis=1)
    codes, scale, bias = (
        g.Gather(g.constant(part, f"{table.hint}/{name}"), ids)
        for name, part in zip(("codes", "scale", "bias"), parts, strict=True)
    )
    if bits < 8:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        shifted = g.BitShift(g.Unsqueeze(codes, [2]), shifts, direction="RIGHT")
        codes = g.Flatten(g.BitwiseAnd(shifted, 2**bits - 1), axis=1)
    return g.cast(codes, np.float32) * g.cast(scale, np.float32) + g.cast(bias, np.float32)


def reduce_segments(g: Graph, op: Call, *inputs: Value, how: str, bits: int = 0) -> Value:
    ports = {port.name: x for port, x in zip(op.schema.inputs, inputs, strict=True)}
    rows, rank = ports["DATA"], op.results[0].ndim
    if "INDICES" in ports:
        ids = ports["INDICES"]
        rows = dequantized(g, op, rows, ids, bits) if bits else g.Gather(rows, ids)
    if rows.dtype.kind not in "iu" and rows.dtype.itemsize < 4:
        rows = g.cast(rows, np.float32)
    if "LENGTHS" in ports:
        lengths = g.cast(ports["LENGTHS"], np.int64)
        segments, count = _segment_ids(g, lengths), g.Shape(lengths)
    else:
        segments = g.cast(ports["SEGMENT_IDS"], np.int64)
        stated = op.num_segments is not None and op.num_segments >= 0
        count = g.constant(np.array([op.num_segments])) if stated else _segment_count(g, segments)
        lengths = _histogram(g, count, segments)
    if weights := ports.get("WEIGHTS"):
        if how == "PositionalWeightedSum":
            weights = g.Gather(weights, _positions(g, lengths, segments))
        rows = rows * by_row(g, g.cast(weights, rows.dtype), rank)
    sums = _add_at(g, count, segments, rows, rank)
    if how == "Mean":
        return sums / by_row(g, g.cast(g.Max(lengths, 1), rows.dtype), rank)
    return sums


for how in "Sum", "Mean", "WeightedSum":
    forms = itertools.product(("", "Sparse"), ("Lengths", "SortedSegment", "UnsortedSegment"))
    rule(*(f"{lookup}{by}{how}" for lookup, by in forms))(partial(reduce_segments, how=how))
    for bits in 8, 4, 2:
        fused = partial(reduce_segments, how=how, bits=bits)
        rule(f"SparseLengths{how}Fused{bits}BitRowwise")(fused)
rule("SparseLengthsPositionalWeightedSum")(partial(reduce_segments, how="PositionalWeightedSum"))
rule("LengthsToSegmentIds")(lambda g, op, lengths: _segment_ids(g, g.cast(lengths, np.int64)))


@rule("LengthsRangeFill")
def lengths_range_fill(g: Graph, op: Call, lengths: Value) -> Value:
    lengths = g.cast(lengths, np.int64)
    return _positions(g, lengths, _segment_ids(g, lengths))


@rule("LengthsToOffsets")
def lengths_to_offsets(g: Graph, op: Call, lengths: Value) -> Value:
    lengths = g.join(g.cast(lengths, np.int64), [0] if op.include_last_offset else [])
    return g.CumSum(lengths, np.int64(0), exclusive=1)


@rule("SegmentIdsToLengths")
def segment_ids_to_lengths(g: Graph, op: Call, ids: Value, data: Value | None = None) -> Value:
    ids = g.cast(ids, np.int64)
    return _histogram(g, g.size(data, 0) if data else _segment_count(g, ids), ids)


def _presence(g: Graph, lengths: Value, steps: Value) -> tuple[Value, Value]:
    """Return the numbers of the steps, and for each segment and step whether it has an element."""
    numbers = g.Range(0, g.scalar(steps), 1)
    return numbers, g.Less(numbers, g.Unsqueeze(lengths, [1]))


@rule("PackSegments")
def pack_segments(g: Graph, op: Call, lengths: Value, rows: Value) -> list[Value]:
    refuse(rows.dtype.hasobject, "of strings")
    lengths = g.cast(lengths, np.int64)
    longest = g.reduce("ReduceMax", g.join(lengths, [0]), [0])
    steps = longest if op.max_length < 0 else g.constant(np.int64(op.max_length))
    numbers, present = _presence(g, lengths, steps)
    starts = g.Unsqueeze(g.CumSum(lengths, np.int64(0), exclusive=1), [1])
    padded = g.pad(rows, rows.rank, [0], [0, 1], -np.inf if op.pad_minf else 0)
    return [g.Gather(padded, g.Where(present, starts + numbers, -1)), present]


@rule("UnpackSegments")
def unpack_segments(g: Graph, op: Call, lengths: Value, packed: Value) -> Value:
    refuse(not op.cut, "with cut=0")
    _, present = _presence(g, g.cast(lengths, np.int64), g.size(packed, 1))
    return g.GatherND(packed, g.Transpose(g.NonZero(present, dtype=np.int64)))
