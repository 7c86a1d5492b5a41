"""The distributions of the random fills, the forms that values may take, and refusals."""

import math

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import core
from opreg.proto.caffe2_pb2 import TensorProto
from opreg.testing.tolerances import assert_same


def fill(op_type, *inputs, **args):
    ws = opreg.Workspace({f"x{i}": x for i, x in enumerate(inputs)}, seed=0)
    ws.run(core.CreateOperator(op_type, [f"x{i}" for i in range(len(inputs))], "y", **args))
    return ws["y"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("op_type", "cdf"),
    [("GaussianFill", lambda x: (1 + math.erf(x / math.sqrt(2))) / 2), ("UniformFill", float)],
)
def test_draws_follow_the_distribution_independently(op_type, cdf, dtype):
    count = 400_001
    y = fill(op_type, shape=[count], dtype=dtype).astype(np.float64)
    levels = np.linspace(0.001, 0.999, 200)
    distance = np.abs([cdf(x) for x in np.quantile(y, levels)] - levels).max()
    assert distance < 2 / math.sqrt(count)  # Kolmogorov and Smirnov's bound, at 0.1%.
    for series in (y, np.abs(y - y.mean())):
        for lag in (1, 2, 1024):
            assert abs(np.corrcoef(series[:-lag], series[lag:])[0, 1]) < 4 / math.sqrt(count)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_the_rounded_float32_draws(dtype):
    args = {"shape": [5000], "random_seed": 3}
    half = fill("GaussianFill", dtype=np.dtype(dtype).name, **args)
    np.testing.assert_array_equal(half, fill("GaussianFill", **args).astype(dtype))


def test_each_run_and_each_blob_draws_anew():
    net = core.Net("draws")
    net.UniformFill([], "a", shape=[8])
    net.UniformFill([], "b", shape=[8])
    ws = opreg.Workspace(seed=0)
    created, seen = ws.create_net(net), set()
    for _ in range(2):
        created.run()
        seen |= {ws["a"].tobytes(), ws["b"].tobytes()}
    assert len(seen) == 4


def test_integers_over_the_whole_range():
    y = fill("UniformIntFill", shape=[999], min=-(2**63), max=2**63 - 1, dtype="int64")
    assert y.min() < -(2**62) and y.max() > 2**62


def test_bounds_from_inputs():
    shape, low, high = np.array([50, 2]), np.int32(3), np.int32(4)
    assert set(fill("UniformIntFill", shape, low, high, input_as_shape=1).ravel()) == {3, 4}
    assert fill("UniformIntFill", shape, high, low, input_as_shape=1).shape == (0, 2)


def test_dropout_keeps_its_share_of_a_large_tensor():
    y = fill("Dropout", np.ones(400_001, np.float32), ratio=0.75)
    assert set(np.unique(y)) == {0, 4}
    assert np.mean(y[::2] > 0) == pytest.approx(0.25, abs=0.005)
    assert np.mean(y[1:] * y[:-1] > 0) == pytest.approx(0.25**2, abs=0.002)


def test_the_gradient_of_dropout_asks_for_the_mask():
    net = core.Net("unmasked")
    with pytest.raises(opreg.Error, match="needs its mask"):
        net.AddGradientOperators([net.Dropout("x", "y")])


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
def test_large_constant(dtype):
    y = fill("ConstantFill", shape=[300_007], value=3, dtype=dtype)
    assert_same(y, np.full(300_007, 3, dtype), "the result")


def test_the_value_gives_the_type():
    assert fill("ConstantFill", value=2**62 + 1).tolist() == 2**62 + 1
    assert fill("ConstantFill", value=2.0).dtype == np.float32
    assert fill("ConstantFill", value="text", shape=[2]).tolist() == [b"text", b"text"]


def test_values_as_a_tensor_keep_their_precision():
    tensor = TensorProto(data_type=TensorProto.DOUBLE, dims=[1, 1], double_data=[0.1])
    assert fill("GivenTensorFill", values=tensor).tolist() == [[0.1]]
    assert fill("ConstantFill", value=tensor, shape=[2]).tolist() == [0.1, 0.1]


def test_range_counts_exactly_beyond_the_reach_of_a_double():
    start = 2**62 + 1
    y = fill("Range", np.int64(start), np.int64(start + 5), np.int64(2))
    assert y.tolist() == [start, start + 2, start + 4]


@pytest.mark.parametrize(
    ("op_type", "inputs", "args", "message"),
    [
        ("ConstantFill", [], {"shape": [10**6, 10**7]}, "memory|allocat|too large"),
        ("ConstantFill", [], {"shape": [2, -1]}, "negative"),
        ("ConstantFill", [], {"shape": 32}, "list of integers"),
        ("ConstantFill", [np.zeros(2)], {"shape": [2]}, "cannot both be given"),
        ("ConstantFill", [], {"like_input": 1}, "needs one"),
        ("ConstantFill", [], {"value": "a", "dtype": "int32"}, "int32 with values of"),
        ("GivenTensorFill", [], {"shape": [2, 2], "values": [1.0]}, "needs 4 values, got 1"),
        ("DiagonalFill", [], {"shape": [2, 2, 3]}, "all equal"),
        ("UniformFill", [], {"min": 2.0, "max": 1.0}, "min must be at most max"),
        ("UniformFill", [], {"dtype": "int32"}, "dtype must be"),
        ("UniformIntFill", [], {"max": 2**31}, "does not fit int32"),
        ("UniqueUniformFill", [], {"shape": [5], "min": 0, "max": 3}, "cannot draw 5"),
        ("GaussianFill", [], {"std": math.nan}, "finite"),
        ("MSRAFill", [], {"shape": [4]}, "rank 2"),
        ("Range", [np.int32(0), np.int32(9), np.int32(0)], {}, "cannot be 0"),
        ("Range", [np.float32(np.nan)], {}, "cannot count"),
        ("OneHot", [np.array([1, 37]), np.array(4)], {}, "37 at position 1"),
        ("Dropout", [np.zeros(2)], {"ratio": 1.0}, r"ratio must be in \[0, 1\)"),
    ],
)
def test_refusals(op_type, inputs, args, message):
    with pytest.raises(opreg.Error, match=message):
        fill(op_type, *inputs, **args)


def test_workspaces_without_a_seed_draw_different_numbers(monkeypatch):
    monkeypatch.undo()  # The other tests' workspaces are all given a seed.
    assert opreg.Workspace().random_state.seed != opreg.Workspace().random_state.seed
