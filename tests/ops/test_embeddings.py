"""Lookups, segments, gathers and indexes: large shapes, refusals and inherited quirks."""

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import core, ops
from opreg.testing import backends
from opreg.testing.reference.embeddings.segments import dequantize, quantize

rng = np.random.default_rng(0)
TABLE = rng.random((20, 8), np.float32)


def ints(*values):
    return np.array(values, np.int64)


def on_every_backend(compute):
    """Yield the result on each instruction set, having compared it across thread counts."""
    with backends.ONE_THREAD.active():
        alone = compute()
    with backends.SEVERAL_THREADS.active():
        np.testing.assert_array_equal(compute(), alone)
    yield alone
    for backend in backends.other_instruction_sets():
        with backend.active():
            yield compute()


@pytest.mark.parametrize(
    "storage", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, 8, 4, 2]
)
def test_lookup_at_every_kind_of_width(storage):
    lengths = ints(0, 300, 1, 0, 7, 40, 0)
    ids, weights = rng.integers(0, 50, lengths.sum()), rng.random(lengths.sum(), np.float32)
    bags = (
        np.repeat(np.arange(lengths.size), lengths) == np.arange(lengths.size)[:, None]
    ) * weights
    for width in (1, 3, 4, 7, 8, 12, 16, 17, 32, 63, 128, 256, *range(36, 280, 16), 600):
        table, lookup = rng.random((50, width)), ops.SparseLengthsWeightedSum
        if not isinstance(storage, int):
            table = values = table.astype(storage)
        elif width % (8 // storage) == 0:
            table = quantize(storage, table)
            values = dequantize(storage, table)
            lookup = getattr(ops, f"SparseLengthsWeightedSumFused{storage}BitRowwise")
        else:
            continue
        for pooled in on_every_backend(lambda f=lookup, t=table: f(t, weights, ids, lengths)):
            np.testing.assert_allclose(pooled, bags @ values[ids].astype(np.float64), rtol=2e-5)


def test_repeated_rows_are_scattered_in_order_on_any_thread_count():
    ids, slices = rng.zipf(1.2, 5000) % 100, rng.normal(size=(5000, 33)).astype(np.float32)
    expected = np.zeros((100, 33), np.float32)
    np.add.at(expected, ids, slices)
    for compute in (
        lambda: ops.SparseToDense(ids, slices, expected),
        lambda: ops.ScatterAdd(0 * expected, ids, slices),
        lambda: ops.UnsortedSegmentSum(slices, ids, num_segments=100),
    ):
        for total in on_every_backend(compute):
            np.testing.assert_array_equal(total, expected)


def test_half_rows_are_summed_in_float32():
    ones, ids = np.ones((3000, 2), np.float16), np.zeros(3000, np.int32)
    for total in (ops.SparseToDense(ids, ones), ops.UnsortedSegmentSum(ones, ids)):
        assert (total.dtype, total.tolist()) == (np.float16, [[3000, 3000]])


@pytest.mark.parametrize("limit", [50, 2**20, 2**63 - 1])
def test_unique_of_many_ids(limit):
    ids = rng.integers(-limit, limit, 6000)
    for actual, expected in zip(
        ops.Unique(ids, outputs=2), np.unique(ids, return_inverse=True), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_quantizing_constant_and_non_finite_rows(bits):
    rows = np.array(
        [[0.5] * 4, [np.nan, 0, 1, 2], [np.inf, -np.inf, 0, 0], [0, 3, 3, 0]], np.float32
    )
    quantized = getattr(ops, f"FloatToFused{bits}BitRowwiseQuantized")(rows)
    restored = getattr(ops, f"Fused{bits}BitRowwiseQuantizedToFloat")(quantized)
    np.testing.assert_allclose(restored[[0, 3]], rows[[0, 3]], rtol=1e-3)
    assert np.isnan(restored[1:3]).all()


@pytest.mark.parametrize(
    ("bits", "row"),
    [(4, [0, 1, 2, 1e6]), (4, [-7e4, 0, 0, 0]), (2, [7e4] * 4), (8, [-3e38, 0, 0, 3e38])],
)
def test_a_row_too_large_for_its_scale_and_bias_is_refused(bits, row):
    workspace = opreg.Workspace({"x": np.ones((2, 4), np.float32)})
    quantizer = core.CreateOperator(f"FloatToFused{bits}BitRowwiseQuantized", "x", "y")
    workspace.run(quantizer)
    before = workspace["y"].copy()
    workspace["x"] = np.float32([[0, 1, 2, 3], row])
    with pytest.raises(opreg.Error, match=r"row 1 of .* is too large"):
        workspace.run(quantizer)
    np.testing.assert_array_equal(workspace["y"], before)


@pytest.mark.parametrize("width", [1, 19])
def test_long_bags_among_short_ones_are_accurate(width):
    lengths, table = ints(3, 1_000_000, 0, 1025, 1024), np.full((2, width), 0.1, np.float32)
    ids = np.arange(lengths.sum()) % 2
    for sums in on_every_backend(lambda: ops.SparseLengthsSum(table, ids, lengths)):
        np.testing.assert_allclose(sums, np.outer(lengths, table[0]), rtol=2e-5)
    means = ops.SparseLengthsMean(table, ids, lengths)
    np.testing.assert_allclose(means, np.outer(lengths > 0, table[0]), rtol=2e-5)


REFUSALS = [
    ("SparseLengthsSum", [TABLE, ints(1, 37), ints(2)], {}, r"37 at position 1.*\[0, 20\)"),
    ("SparseLengthsSum", [TABLE, ints(1, -1), ints(2)], {}, "-1 at position 1"),
    ("SparseLengthsMean", [TABLE, ints(1, 2), ints(1, 9)], {}, "add up to 2, got 10"),
    ("SparseLengthsSum", [TABLE, ints(1, 2), ints(5, -3)], {}, "negative length -3"),
    ("SparseLengthsWeightedSum", [TABLE, TABLE[0], ints(1), ints(1)], {}, r"WEIGHTS.*shape \[1\]"),
    (
        "SparseLengthsPositionalWeightedSum",
        [TABLE, TABLE[0, :1], ints(1, 2), ints(2)],
        {},
        "covers only 1",
    ),
    (
        "SparseLengthsSumFused8BitRowwise",
        [np.zeros((2, 7), np.uint8), ints(), ints()],
        {},
        "8 bytes",
    ),
    ("FloatToFused2BitRowwiseQuantized", [TABLE[:, :6]], {}, "multiple of 4"),
    ("SortedSegmentSum", [TABLE[:2], ints(1, 0)], {}, "must be sorted"),
    ("UnsortedSegmentSum", [TABLE[:2], ints(1, -4)], {}, "negative value -4"),
    ("UnsortedSegmentSum", [TABLE[:2], ints(1, 4)], {"num_segments": 3}, r"4 at.*\[0, 3\)"),
    ("UnsortedSegmentSum", [TABLE[:1], ints(2**63 - 1)], {}, "overflow|too large"),
    ("UnsortedSegmentSumGradient", [TABLE, ints(20)], {}, "20 at position 0"),
    ("LengthsSumGradient", [TABLE[:2], ints(2**62, 2**62)], {}, "overflows"),
    ("LengthsToSegmentIds", [ints(2**40)], {}, "does not fit"),
    ("FloatToFused8BitRowwiseQuantizedHalfScaleBias", [TABLE - 1e6], {}, "row 0 .* too large"),
    ("Gather", [TABLE, ints(-21)], {}, r"-21.*\[-20, 20\)"),
    ("Gather", [TABLE, ints(-1)], {"axis": 1}, r"-1.*\[0, 8\)"),
    ("Gather", [TABLE[:0], ints(0)], {"wrap_indices": 1}, "out of the range"),
    ("Gather", [TABLE, ints(1, 2)], {"axis": 1, "match_outer": 1}, r"begin with \[20\]"),
    ("GatherElements", [TABLE, np.zeros((1, 9), int)], {}, "larger than"),
    ("SparseToDense", [ints(20), TABLE[:1], TABLE], {}, "20 at position 0"),
    ("PackSegments", [ints(1, 2), TABLE], {}, "add up to 20, got 3"),
    ("UnpackSegments", [ints(9), TABLE[:1]], {}, "9 at position 0"),
    ("GatherByKey", [ints(0, 2), TABLE[:1], TABLE[:1]], {}, "each of the 2 keys"),
    ("IndexHash", [ints(1)], {}, "modulo"),
]


@pytest.mark.parametrize(("op_type", "inputs", "args", "message"), REFUSALS)
def test_refusal_names_the_cause(op_type, inputs, args, message):
    with pytest.raises(opreg.Error, match=message):
        getattr(ops, op_type)(*inputs, **args)


@pytest.mark.parametrize("op_type", ["ScatterAssign", "ScatterAdd", "ScatterElements"])
def test_a_bad_index_leaves_the_table_as_it_was(op_type):
    ws = opreg.Workspace({"t": TABLE[0], "i": ints(0, 8), "s": TABLE[1, :2]})
    with pytest.raises(opreg.Error, match="8 at position 1"):
        ws.run(core.CreateOperator(op_type, ["t", "i", "s"], "t"))
    np.testing.assert_array_equal(ws["t"], TABLE[0])


def test_gather_keeps_the_quirks_of_axis_zero():
    np.testing.assert_array_equal(ops.Gather(TABLE, ints(-1)), TABLE[-1:])
    assert ops.Gather(TABLE[:0], ints(3, 4)).shape == (0, 8)


def test_a_full_index_takes_none_of_the_batch():
    ws = opreg.Workspace({"some": ints(7), "more": ints(7, 8, 8, 9)})
    ws.run(core.CreateOperator("LongIndexCreate", [], "index", max_elements=3))
    ws.run(core.CreateOperator("IndexGet", ["index", "some"], "ids"))
    ws["ids"] = np.zeros(4, np.int64)
    with pytest.raises(opreg.Error, match="full: the key '9'"):
        ws.run(core.CreateOperator("IndexGet", ["index", "more"], "ids"))
    assert not ws["ids"].any()
    with pytest.raises(opreg.Error, match="cannot load 4 keys"):
        ws.run(core.CreateOperator("IndexLoad", ["index", "more"], "index"))
    ws.run(core.CreateOperator("IndexStore", "index", "keys"))
    assert ws["keys"].tolist() == [7]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_half_table_may_be_computed_and_also_used_densely(dtype):
    net = core.Net("tied")
    table = net.Negative("negated", "table")
    pooled = net.SparseLengthsSum([table, "ids", "lengths"])
    gradient = net.AddGradientOperators([pooled, net.Scale(table, scale=3.0)])["negated"]
    ws = opreg.Workspace({"negated": np.ones((3, 2), dtype), "ids": [2, 0, 2], "lengths": [3]})
    ws.run(net)
    assert ws[gradient].dtype == dtype
    assert ws[gradient].astype(float).tolist() == [[-4, -4], [-3, -3], [-5, -5]]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_lookups_of_different_types_share_a_table(dtype):
    net = core.Net("shared")
    lookups = [net.Gather(["table", "item"]), net.SparseLengthsSum(["table", "seen", "lengths"])]
    first = net.AddGradientOperators([net.Sqr(each) for each in lookups])["table"]
    second = net.AddGradientOperators([first.values])["table"]
    feeds = {"item": np.int32([1]), "seen": ints(2, 0), "lengths": [2]}
    ws = opreg.Workspace({"table": np.array([[1], [2], [4]], dtype), **feeds})
    ws.run(net)
    for gradient, expected in (first, {0: 10, 1: 4, 2: 10}), (second, {0: 4, 1: 2, 2: 4}):
        assert dict(zip(ws[gradient.indices], ws[gradient.values][:, 0], strict=True)) == expected
