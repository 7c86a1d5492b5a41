"""Tensors of more than 2^31 elements.

The inputs are zeros that were never written, which take no memory, but for a mark near the end.
"""

import os

import numpy as np
import pytest

import opreg
from opreg import core, ops

ROWS, WIDTH = 2**21 + 8, 1024
LAST = ROWS - 1

pytestmark = pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12 << 30,
    reason="needs 12 GiB of memory",
)
thorough = pytest.mark.skipif("OPREG_THOROUGH" not in os.environ, reason="set OPREG_THOROUGH=1")


def marked(dtype=np.float32):
    x = np.zeros((ROWS, WIDTH), dtype)
    x[LAST, -1] = 3
    return x


def assert_ends_with(y, value):
    """Also that nothing landed where a 32-bit offset would have wrapped to."""
    flat = y.reshape(-1)
    assert flat[-1] == value
    assert not flat[: min(flat.size - 1, 16 * WIDTH)].any()


def test_lookups():
    x, ids = marked(), np.int32([0, LAST])
    assert_ends_with(ops.Gather(x, ids), 3)
    assert_ends_with(ops.Gather(x.reshape(-1), np.int64([0, x.size - 1])), 3)
    assert_ends_with(ops.SparseLengthsSum(x, ids, np.int32([2])), 3)
    assert_ends_with(ops.Slice(x, starts=[LAST, 0], ends=[-1, -1]), 3)
    assert ops.Size(x) == x.size
    assert ops.Shape(x.reshape(-1)).tolist() == [x.size]


@pytest.mark.parametrize(
    ("op_type", "inputs", "expected"),
    [
        ("ScatterAssign", "w ids grad", 1),
        ("SparseSGD", "w ids grad lr", 1),
        ("SparseAdagrad", "w h ids grad lr", 1),
    ],
)
def test_sparse_updates(op_type, inputs, expected):
    ws = opreg.Workspace({"ids": np.int32([LAST]), "lr": np.float32([-2])})
    ws["grad"] = np.ones((1, WIDTH), np.float16)
    ws.share("w", w := marked(np.float16))
    ws.share("h", np.zeros_like(w, shape=0) if "h" not in inputs else np.zeros(w.shape, w.dtype))
    names = inputs.split()
    ws.run(core.CreateOperator(op_type, names, names[: names.index("ids")]))
    assert_ends_with(w, expected)


def test_a_sum():
    assert ops.SumElements(marked()) == 3


@thorough
def test_a_cast():
    assert_ends_with(ops.Cast(marked(np.uint8), to=core.DataType.INT8), 3)


def as_images(x):
    return x.reshape(-1, 8, 32, 32)


@thorough
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.ReduceMax(x, axes=[0]), 3),
        (lambda x: ops.ReduceBackSum(x), 3),
        (lambda x: ops.ArgMax(x.reshape(-1)), ROWS * WIDTH - 1),
        (lambda x: ops.LpNorm(x), 9),
        (lambda x: ops.DotProduct(x, x), 9),
        (lambda x: ops.GT(x, np.float32(0)), True),
        (lambda x: ops.FC(x[-1:], x, np.zeros(ROWS, "f")), 9),
        (lambda x: ops.MatMul(x, np.ones((WIDTH, 1), "f")), 3),
        (lambda x: ops.MaxPool(as_images(x), kernel=4, stride=4), 3),
        (lambda x: ops.Conv(as_images(x), np.ones((1, 8, 2, 2), "f"), kernel=2, stride=2), 3),
        (lambda x: ops.LengthsSum(x, np.int32([1, LAST])), 3),
    ],
)
def test_reading_every_element(function, expected):
    assert_ends_with(function(marked()), expected)


@thorough
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.Copy(x), 3),
        (lambda x: ops.Transpose(x), 3),
        (lambda x: ops.Concat(x[:-1], x[-1:], axis=0), 3),
        (lambda x: ops.Add(x, x[-1:, :1]), 3),
        (lambda x: ops.Tile(x[-1, -1:], tiles=x.size, axis=0)[-1:], 3),
        (lambda x: ops.ConstantFill(x, value=5, dtype=core.DataType.UINT8)[-1, -1:], 5),
        (lambda x: opreg.Workspace({"x": x}).view("x"), 3),
    ],
)
def test_writing_every_element(function, expected):
    assert_ends_with(function(marked(np.uint8)), expected)


@thorough
def test_softmax_in_place():
    ws = opreg.Workspace()
    ws.share("x", x := marked())
    ws.run(core.CreateOperator("Softmax", "x", "x"))
    assert x[LAST, -1] == pytest.approx(np.exp(3) / (np.exp(3) + WIDTH - 1))
    assert x[LAST - 1, -1] == x[0, 0] == 1 / WIDTH
