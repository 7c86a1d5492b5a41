"""Eager calls, vjp, and operators written as NumPy functions."""

import inspect
import operator
import pydoc

import numpy as np
import pytest

import opreg
from opreg import ops
from opreg.testing import Case, check_operator, record

X = np.array([[0.5, -1.0], [2.0, 0.25]])


def test_a_call_returns_arrays_and_changes_no_input():
    assert ops.LeakyRelu(X, alpha=0.5).tolist() == [[0.5, -0.5], [2.0, 0.25]]
    assert [part.tolist() for part in ops.Split(X, axis=0, outputs=2)] == [[[0.5, -1]], [[2, 0.25]]]
    table = X.copy()
    assert ops.ScatterAssign(table, [0], X[1:]).tolist() == [[2, 0.25]] * 2
    assert np.array_equal(table, X)


def test_help_comes_from_the_schema():
    assert "axis (int = 1): " in pydoc.render_doc(ops.Softmax, renderer=pydoc.plaintext)
    assert inspect.signature(ops.Softmax).parameters["axis"].default == 1
    with pytest.raises(AttributeError, match="did you mean 'Softmax'"):
        ops.Softmx(X)


def test_vjp_of_several_inputs_and_outputs():
    def function(table, ids, unused):
        rows = ops.Gather(table, ids)
        return 2 * rows, ops.Exp(table) - 1

    (rows, grown), pullback = opreg.vjp(function, X, [1, 1], X)
    np.testing.assert_allclose([rows, grown], [2 * X[[1, 1]], np.expm1(X)])
    table, ids, unused = pullback(np.ones((2, 2)), X)
    np.testing.assert_allclose(table, X * np.exp(X) + [[0], [4]])
    assert ids is None and not unused.any()


def test_vjp_nests():
    def slope(x):
        return opreg.vjp(ops.Sin, x)[1]()[0]

    value, pullback = opreg.vjp(slope, X)
    np.testing.assert_allclose([value, *pullback()], [np.cos(X), -np.sin(X)])


def test_vjp_follows_the_branch_that_the_values_choose():
    def function(x):
        return x**2 if ops.GT(x, 0.0) else -x

    assert [opreg.vjp(function, x)[1]() for x in (3.0, -3.0)] == [(6,), (-1,)]


@pytest.mark.parametrize("compare", ["eq", "ne", "lt", "le", "gt", "ge"])
@pytest.mark.parametrize("value", [0.0, 1.0, 2.0])
def test_vjp_compares_values(compare, value):
    holds = getattr(operator, compare)
    _, pullback = opreg.vjp(lambda x: 2 * x if holds(x, 1) else 3 * x, np.float32(value))
    assert pullback() == (2 if holds(value, 1) else 3,)


def test_gradients_share_no_memory():
    assert not np.shares_memory(*opreg.vjp(ops.Sum, X, X)[1]())


def test_vjp_refuses_what_would_give_a_wrong_gradient():
    with pytest.raises(opreg.Error, match="gradient would be lost"):
        opreg.vjp(np.asarray, X)
    with pytest.raises(opreg.Error, match="shape"):
        opreg.vjp(ops.Sin, X)[1](np.ones(2))
    with pytest.raises(opreg.Error, match="int64"):
        opreg.vjp(lambda ids: ids * 0.5, np.int64([2]))


@opreg.register_operator("TestCube")
def cube(x, scale=1.0):
    """Cubes."""
    return (scale * x.astype(np.float64) ** 3).astype(x.dtype)


@cube.gradient
def cube_gradient(x, y, dy, scale):
    return (3 * scale * x**2 * dy).astype(x.dtype)


@cube_gradient.gradient
def _(x, y, dy, dx, ddx, scale):
    return 6 * scale * x * dy * ddx, None, 3 * scale * x**2 * ddx


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_numpy_operator_passes_the_whole_kit():
    record("TestCube", lambda d: Case(d.tensor(), scale=d.real(1, 2)))(
        lambda x, scale: scale * x**3
    )
    assert check_operator("TestCube") > 0


def test_a_numpy_operator_is_held_to_its_signature():
    with pytest.raises(opreg.Error, match=r"TestCube.*must be.*got int64"):
        ops.TestCube([1])


def test_only_a_numpy_operator_can_be_replaced():
    opreg.register_operator("TestAgain", gradient=lambda x, y, dy: -dy)(lambda x: -x)
    ws = opreg.Workspace({"x": X})
    before = ws.create_net(opreg.core.CreateOperator("TestAgain", "x", "y"))
    assert "by" not in inspect.signature(ops.TestAgain).parameters

    opreg.register_operator("TestAgain")(lambda x, by=2.0: x * by)
    before.run()
    assert np.array_equal(ws["y"], -X) and np.array_equal(ops.TestAgain(X, by=3), 3 * X)
    assert "by" in inspect.signature(ops.TestAgain).parameters
    with pytest.raises(opreg.Error, match="TestAgain has no gradient"):
        opreg.vjp(ops.TestAgain, X)[1]()
    for built_in in ("Relu", "Save"):
        with pytest.raises(opreg.Error, match=f"{built_in} is already registered"):
            opreg.register_operator(built_in)(lambda x: x)


def test_a_numpy_operators_exception_is_the_cause():
    opreg.register_operator("TestMeddler")(lambda x: x.fill(0))
    with pytest.raises(opreg.Error, match=r"TestMeddler raised ValueError.*read-only") as caught:
        ops.TestMeddler(X)
    assert isinstance(caught.value.__cause__, ValueError)


def test_a_gradient_that_forgets_a_broadcast_is_refused():
    opreg.register_operator("TestShift", gradient=lambda x, by, y, dy: (dy, dy))(
        lambda x, by: x + by
    )
    with pytest.raises(opreg.Error, match=r"gradient of by must have its shape, \(2,\)"):
        opreg.vjp(ops.TestShift, X, X[0])[1]()


def test_a_numpy_operator_needs_a_name():
    with pytest.raises(TypeError, match="needs a name"):
        opreg.register_operator(lambda x: x)


def test_an_argument_that_could_never_be_given_is_refused():
    with pytest.raises(opreg.Error, match="'random_seed' is reserved"):
        opreg.register_operator("TestNoise")(lambda x, random_seed=0: x)
