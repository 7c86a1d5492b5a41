"""Data movement at sizes that reach the tiles and the threads, and its refusals."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opreg
from opreg import core
from opreg.testing.reference.shape import padded
from opreg.testing.tolerances import assert_same


def run(op_type, *inputs, outputs=1, **args):
    ws = opreg.Workspace({f"x{i}": x for i, x in enumerate(inputs)})
    names = [f"y{j}" for j in range(outputs)]
    ws.run(core.CreateOperator(op_type, [f"x{i}" for i in range(len(inputs))], names, **args))
    return ws["y0"] if outputs == 1 else [ws[name] for name in names]


def values(*shape, dtype="float32"):
    return np.random.default_rng(0).integers(0, 250, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((517, 301), (1, 0)),
        ((300, 512), (1, 0)),  # Strides that are multiples of 512 bytes are staged.
        ((5, 3, 9001), (0, 2, 1)),
        ((5, 9001, 3), (0, 2, 1)),
        ((23, 70, 41), (2, 1, 0)),
        ((150, 131, 2), (1, 0, 2)),  # Short runs move as one element.
        ((140, 128, 4), (1, 0, 2)),
        ((9, 50, 13, 24), (0, 2, 1, 3)),
        ((2,) * 16, tuple(reversed(range(16)))),
    ],
)
def test_large_transposes(shape, axes, dtype):
    x = values(*shape, dtype=dtype)
    np.testing.assert_array_equal(run("Transpose", x, axes=axes), x.transpose(axes))


@pytest.mark.parametrize("shape", [(3000, 1), (3000, 2), (7, 900), (1, 4000)])
def test_large_concat_and_split(shape):
    outer, inner = shape
    sizes = [1, 0, 20, 3, 34]
    parts = [values(outer, size, inner) + size for size in sizes]
    whole = run("Concat", *parts, axis=1)
    np.testing.assert_array_equal(whole, np.concatenate(parts, 1))
    for got, part in zip(run("Split", whole, outputs=5, axis=1, split=sizes), parts, strict=True):
        np.testing.assert_array_equal(got, part)


bounds = st.integers(-80, 80) | st.sampled_from([-(2**63), 2**63 - 1])


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(bounds, bounds, bounds.filter(bool)), min_size=1, max_size=3))
def test_strided_slice_is_numpys(ranges):
    x = values(9, 70, 66)
    starts, ends, steps = zip(*ranges, strict=True)
    y = run("StridedSlice", x, starts=starts, ends=ends, steps=steps)
    assert_same(y, x[tuple(slice(*each) for each in ranges)], "the result")


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_large_pad(mode):
    x = values(6, 3, 40, 50, 2)
    y = run("Pad", x, axes=[1, 3], pads=[7, 2, 0, 120], mode=mode)
    np.testing.assert_array_equal(y, padded(x, [1, 3], [7, 2, 0, 120], mode, 0))


def test_tile_of_the_highest_rank():
    x = values(2, 3, *[1] * 13, 2)
    repeats = [2, 1, *[1, 2] * 7]
    np.testing.assert_array_equal(run("NumpyTile", x, repeats=repeats), np.tile(x, repeats))


def test_tile_gradient_of_long_rows():
    dy = values(3, 4 * 5000)
    dx = run("TileGradient", dy, tiles=4, axis=1)
    np.testing.assert_array_equal(dx, dy.reshape(3, 4, 5000).sum(1))


def test_split_evenly_and_unevenly():
    assert [len(part) for part in run("Split", values(9), outputs=3, axis=0)] == [3, 3, 3]
    assert [len(part) for part in run("Split", values(7), outputs=3, axis=0, uneven=1)] == [3, 3, 1]


def test_zero_in_a_new_shape():
    empty = values(2, 3, 0)
    assert run("Reshape", empty, shape=[0, 5]).shape == (0, 5)
    assert run("Reshape", empty, shape=[0, 5, -1], allow_zero=0).shape == (2, 5, 0)
    with pytest.raises(opreg.Error, match="cannot reshape"):
        run("Reshape", values(2, 3), shape=[0, 3], allow_zero=1)


def test_a_dimension_listed_twice_counts_once():
    assert run("ExpandDims", values(2, 3), dims=[0, 0, 2]).shape == (1, 2, 1, 3)


X = values(4, 6)
IMAGES = values(1, 3, 4, 4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "args", "message"),
    [
        ("Reshape", [X], {"shape": [5, 7]}, r"cannot reshape \[4, 6\].*\[5, 7\]"),
        ("Reshape", [X], {"shape": [-1, -1]}, "one -1"),
        ("Reshape", [X], {"shape": [2**40, 2**40]}, "too large"),
        ("Reshape", [X], {}, "new shape is missing"),
        ("Reshape", [X, np.array([24])], {"shape": [24]}, "cannot both be given"),
        ("Squeeze", [X], {"dims": [1]}, "cannot squeeze axis 1"),
        ("ExpandDims", [X], {"dims": list(range(15))}, "limit of 16"),
        ("PrependDim", [X], {"dim_size": 3}, "does not divide"),
        ("Concat", [X, X.astype(np.float16)], {}, "like .*got float16"),
        ("Concat", [X.astype(np.int32), X.astype(np.float32)], {"widen": 1}, "must be int32"),
        ("Concat", [X, X], {"axis": 7}, "axis 7 is out of range for rank 2"),
        ("Concat", [X, X.T], {"axis": 0}, r"\[6, 4\].*only on axis 0"),
        ("Split", [X], {"outputs": 4}, "does not split evenly"),
        ("Split", [X], {"outputs": 2, "split": [7, -1]}, "negative"),
        ("Split", [X], {"outputs": 2, "split": [1, 2]}, "add up to the size of the axis, 6"),
        ("Slice", [X], {"starts": [3], "ends": [1]}, "not a range on axis 0"),
        ("StridedSlice", [X], {"starts": [0], "ends": [1], "steps": [0]}, "must not have a 0"),
        ("SliceGradient", [X, X], {"starts": [1], "ends": [2]}, r"must have shape \[1, 6\]"),
        ("BooleanMaskGradient", [np.array([True, False]), X], {}, "the 1 rows"),
        ("Transpose", [X], {"axes": [0, 0]}, "axis 0 appears twice"),
        ("Transpose", [X], {"axes": [0]}, "permutation"),
        ("ChannelShuffle", [IMAGES], {"group": 2}, "does not divide the 3 channels"),
        ("SpaceToBatch", [IMAGES], {"block_size": 3}, "does not divide 4"),
        ("BatchToSpace", [IMAGES], {"block_size": 1, "pad": 3}, "cannot be cut"),
        ("Tile", [X], {"tiles": 2**62, "axis": 0}, "overflow|too large"),
        ("Repeat", [X], {"repeats": [1, 2], "axis": 0}, "each of the 4 positions"),
        ("Pad", [X], {"pads": [1, 1]}, "4 entries"),
        ("Pad", [X], {"pads": [-3, 0, -3, 0]}, "more than all of axis 0"),
        ("Pad", [X[:0]], {"pads": [1, 0, 0, 0], "mode": "edge"}, "nothing to copy"),
    ],
)
def test_refusals(op_type, inputs, args, message):
    with pytest.raises(opreg.Error, match=message):
        run(op_type, *inputs, **args)
