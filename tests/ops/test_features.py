"""What the records of the feature and sequence operators cannot see."""

import numpy as np
import pytest
from paths import DATA
from running import run

import opreg
from opreg import core, ops

i32, f32 = np.int32, np.float32
PRESENT = np.array([True, True])
TABLE = ops.FloatToFused8BitRowwiseQuantized(np.eye(2, dtype=f32))

MISTAKES = [
    (
        "GatherRanges",
        [f32([1, 2]), i32([[[1, 2]]])],
        {"outputs": 2},
        "starts at 1 and has length 2",
    ),
    (
        "MergeSingleListFeatureTensors",
        [i32([1, 2]), f32([1, 2]), PRESENT],
        {"outputs": 4, "feature_ids": [7]},
        "must have 3 values, got 2",
    ),
    (
        "MergeSingleScalarFeatureTensors",
        [f32([1, 2]), PRESENT, i32([1, 2]), PRESENT],
        {"outputs": 3, "feature_ids": [7, 8]},
        "must be float32, got int32",
    ),
    ("SparseToDenseMask", [i32([1]), f32([1]), f32(0)], {"mask": [4, 4]}, "the id 4 twice"),
    ("BatchSparseToDense", [i32([1]), i32([0]), f32([1])], {}, "the width must be given"),
    ("BatchBucketOneHot", [f32([[1]]), i32([2]), f32([2, 1])], {}, "must be sorted"),
    ("Percentile", [f32([[1, 1]]), f32([[1, 1]]), i32([1, 0])], {}, "must be at least 1"),
    ("PiecewiseLinearTransform", [f32([[1]])], {"bounds": [0, 1]}, "slopes must be given once"),
    ("WeightedSample", [f32([[1, 1], [0, 0]])], {}, "from position 2 to 3 are all zero"),
    ("WeightedSample", [f32([[2, -1]])], {}, "position 1 a weight that is negative"),
    ("WeightedMultiSampling", [f32([2, 1])], {"num_samples": 1}, "negative"),
    ("RemovePadding", [f32([1, 2, 3, 4]), i32([1, 3])], {}, "segment 0 has 1 rows"),
    ("LengthsPad", [f32([1, 2]), i32([2])], {"target_length": 1}, "target_length is 1"),
    ("LengthsToShape", [i32([2, 3])], {}, "must be equal"),
    ("BooleanUnmask", [np.array([True, False]), f32([1])], {}, "false at position 1"),
    ("SequenceMask", [f32([[1]])], {"mode": "sequence"}, "input 1 is needed"),
    ("Histogram", [f32([1])], {"bin_edges": [1, 1]}, "must rise"),
    ("SelfBinningHistogram", [f32([np.nan])], {"outputs": 2, "num_bins": 2}, "no bin can hold"),
    ("SparseLengthsSum8BitRowwiseSparse", [TABLE, i32([1]), i32([1]), i32([0, 2])], {}, "has 2 at"),
]


@pytest.mark.parametrize(("op_type", "inputs", "args", "cause"), MISTAKES)
def test_a_mistake_is_named(op_type, inputs, args, cause):
    with pytest.raises(opreg.Error, match=cause):
        run(op_type, *inputs, **args)


def test_ranges_of_another_length_are_counted_over_batches_of_any_size():
    ws = opreg.Workspace({"data": f32([1, 2]), "ranges": i32([[[0, 2]]] * 3 + [[[0, 1]]])})
    limits = {"lengths": [2], "min_observation": 0, "max_mismatched_ratio": 0.35}
    net = ws.create_net(
        core.CreateOperator("GatherRangesToDense", ["data", "ranges"], "y", **limits)
    )
    net.run()
    ws["ranges"] = i32([[[0, 2]], [[1, 1]]])
    net.run()
    assert ws["y"].tolist() == [[1, 2], [0, 0]]
    with pytest.raises(opreg.Error, match="in 3 of 8 examples"):
        net.run()


def test_negative_ids_are_skipped_until_too_many_examples_have_had_one():
    ws = opreg.Workspace({"ids": i32([-1, 5]), "values": f32([1, 2]), "default": f32(0)})
    op = core.CreateOperator(
        "SparseToDenseMask", ["ids", "values", "default"], "y", mask=[5], max_skipped_indices=3
    )
    net = ws.create_net(op)
    net.run(2)
    assert ws["y"].tolist() == [2]
    with pytest.raises(opreg.Error, match="3 examples have had negative ids"):
        net.run()


def test_an_element_that_is_never_read_has_no_gradient():
    def read(dense):
        return ops.BatchDenseToSparse(i32([2]), i32([1, 1]), dense, default_value=2.0)

    assert opreg.vjp(read, f32([[5, 6]]))[1]()[0].tolist() == [[0, 2]]


def test_draws_follow_their_weights():
    weights, count = f32([1, 0, 3, 4]), 20000
    one_each = run("WeightedSample", np.tile(weights, (count, 1)), random_seed=1)
    many = run("WeightedMultiSampling", weights.cumsum(), num_samples=count, random_seed=1)
    for drawn in (one_each, many):
        np.testing.assert_allclose(np.bincount(drawn) / count, weights / 8, atol=0.015)


@pytest.mark.parametrize(
    "op_type", ["SparseDropoutWithReplacement", "SparseItemwiseDropoutWithReplacement"]
)
def test_dropout_replaces_its_share(op_type):
    ones = np.ones(20000, i32)
    kept, _ = run(op_type, ones, ones, outputs=2, ratio=0.3, random_seed=1)
    assert kept.mean() == pytest.approx(0.7, abs=0.015)


def test_nan_stays_nan_through_a_curve():
    x = f32([[np.nan]])
    assert np.isnan(run("Percentile", x, f32([[0, 0.5]]), i32([1])))
    assert np.isnan(run("PiecewiseLinearTransform", x, bounds=[0, 1], slopes=[1], intercepts=[0]))
    assert np.isnan(run("BatchBoxCox", x, f32([0.5]), f32([0])))


def contents(ws):
    ws.run(core.CreateOperator("MapToKeyValue", "m", ["k", "v"]))
    ws.run(core.CreateOperator("RetrieveCount", "c", "n"))
    return ws["k"].dtype, dict(zip(ws["k"].tolist(), ws["v"].tolist(), strict=True)), ws["n"]


def test_maps_and_counters_load_from_caffe2_and_from_their_own_files(tmp_path):
    def file_operator(op_type, inputs, outputs, path):
        return core.CreateOperator(op_type, inputs, outputs, db=str(path), absolute_path=1)

    first, second = opreg.Workspace(), opreg.Workspace()
    first.run(file_operator("Load", [], ["m", "c"], DATA / "objects_caffe2.minidb"))
    first.run(file_operator("Save", ["m", "c"], [], tmp_path / "again"))
    second.run(file_operator("Load", [], ["m", "c"], tmp_path / "again"))
    assert contents(first) == contents(second) == (i32, {3: 7, -4: 2**40}, 22)
