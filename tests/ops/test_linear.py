"""Matrix products at sizes that reach every path of the GEMM, and their errors."""

import itertools

import numpy as np
import pytest

import opreg
from opreg import core

rng = np.random.default_rng(0)


def run(op_type, *inputs, **args):
    ws = opreg.Workspace({f"in{i}": x for i, x in enumerate(inputs)})
    ws.run(core.CreateOperator(op_type, [f"in{i}" for i in range(len(inputs))], ["out"], **args))
    return ws["out"]


def whole_numbers(*shape, dtype=np.float32):
    """Their products and sums are exact, so any wrong term shows."""
    return rng.integers(-4, 5, shape).astype(dtype)


# Partial tiles, several blocks of k and of n, packed A, matrix times vector, dots, outer products.
SIZES = [(49, 145, 70), (13, 1100, 200), (100, 600, 17), (7, 300, 700), (1, 530, 333)]
SIZES += [(300, 130, 1), (3, 64, 300), (9, 64, 9), (50, 1, 70)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "k", "n"), SIZES)
def test_every_path_of_the_gemm_is_exact(instruction_set, m, k, n, dtype):
    a, b = whole_numbers(m, k, dtype=dtype), whole_numbers(k, n, dtype=dtype)
    expected = np.einsum("ik,kj->ij", a, b)
    for trans_a, trans_b in itertools.product([0, 1], repeat=2):
        left, right = a.T if trans_a else a, b.T if trans_b else b
        y = run("MatMul", left, right, trans_a=trans_a, trans_b=trans_b)
        np.testing.assert_array_equal(y, expected)
    bias = whole_numbers(n, dtype=dtype)
    np.testing.assert_array_equal(run("FC", a, b.T, bias), expected + bias)


@pytest.mark.parametrize(("m", "k", "n"), [(130, 700, 210), (2, 900, 1000), (1000, 300, 3)])
def test_products_do_not_depend_on_the_thread_count(threads, m, k, n):
    x, w, b = (rng.standard_normal(shape, np.float32) for shape in [(m, k), (n, k), (n,)])
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(run("FC", x, w, b).tobytes())
    assert len(set(results)) == 1


def mostly_zeros(share, *shape):
    return rng.standard_normal(shape, np.float32) * (rng.random(shape) >= share)


@pytest.mark.parametrize("share", [0.6, 0.75, 0.97, 1])
@pytest.mark.parametrize(("m", "k", "n"), [(32, 64, 64), (101, 577, 145), (50, 130, 1000)])
def test_skipping_zeros_changes_no_result(instruction_set, m, k, n, share):
    """Some sixteen rows at a time are too few for their zeros to be skipped."""
    x, w, b = mostly_zeros(share, m, k), mostly_zeros(0, k, n), mostly_zeros(0, n)
    x[m // 2, k // 2] = np.nan
    expected = np.concatenate([run("MatMul", rows, w) for rows in np.array_split(x, m // 16)])
    np.testing.assert_allclose(expected, x.astype(float) @ w, atol=1e-4)
    for trans_a, trans_b in itertools.product([0, 1], repeat=2):
        left, right = x.T if trans_a else x, w.T if trans_b else w
        y = run("MatMul", left, right, trans_a=trans_a, trans_b=trans_b)
        np.testing.assert_array_equal(y, expected)
    tiny = np.nan_to_num(x) * 1e-30, w * 1e-30  # Their products round to zeros of either sign.
    assert not np.signbit([*run("MatMul", *tiny), *run("MatMul", tiny[0][:16], tiny[1])]).any()
    np.testing.assert_allclose(run("FC", x, w.T, b), expected + b, atol=1e-4)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("column", [0, 144])
def test_zero_times_infinity_is_still_nan(instruction_set, value, column):
    w = whole_numbers(70, 145)
    w[69, column] = value
    y = run("MatMul", np.zeros((64, 70), np.float32), w)
    assert (np.isnan(y) == (np.arange(145) == column)).all()


def test_many_tiny_products():
    a = whole_numbers(700, 9, 64)
    np.testing.assert_array_equal(run("BatchMatMul", a, a, trans_b=1), a @ a.swapaxes(1, 2))


def test_a_vector_without_broadcast_has_no_silently_wrong_gradient():
    net = core.Net("train")
    y = net.BatchMatMul(["a", "v"], "y")
    net.AddGradientOperators([y])
    ws = opreg.Workspace({"a": whole_numbers(3, 3), "v": whole_numbers(3)})
    with pytest.raises(opreg.Error, match="give it broadcast=1"):
        ws.run(net)


@pytest.mark.parametrize(
    ("op_type", "shapes", "message"),
    [
        ("FC", [(2, 17), (4, 13), (4,)], "takes 13 features.* has 17"),
        ("FC", [(2, 13), (4, 13), (5,)], r"in2.*\[4\]"),
        ("MatMul", [(2, 3), (4, 5)], "2 x 3 matrix.* 4 x 5 matrix"),
        ("BatchMatMul", [(1, 2, 3), (4, 3, 5)], "equal unless broadcast=1"),
        ("BatchInverse", [(2, 3)], "square"),
    ],
)
def test_shapes_that_do_not_fit_are_named(op_type, shapes, message):
    with pytest.raises(opreg.Error, match=message):
        run(op_type, *(whole_numbers(*shape) for shape in shapes))


def test_a_singular_matrix_is_named_and_nothing_is_written():
    x = np.stack([2 * np.eye(2), np.ones((2, 2))])
    ws = opreg.Workspace({"x": x})
    with pytest.raises(opreg.Error, match=r"matrix 1 of .* is singular"):
        ws.run(core.CreateOperator("BatchInverse", ["x"], ["x"]))
    np.testing.assert_array_equal(ws["x"], x)
