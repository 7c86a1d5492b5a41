"""Differentiating whole nets."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import opreg.gradients
from opreg import core
from opreg.testing.gradients import Function, Pullback, check_pullback

X = np.array([[0.5, -1.0], [2.0, 0.25], [-0.75, 1.5]])


def run(net, **blobs):
    ws = opreg.Workspace(blobs)
    ws.run(net)
    return ws


def test_gradients_have_caffe2s_names_and_operators():
    net = core.Net("names")
    gradients = net.AddGradientOperators([net.AveragedLoss(net.FC(["x", "w", "b"], "y"), "loss")])
    backward = net.Proto().op[2:]
    assert [op.type for op in backward] == ["ConstantFill", "AveragedLossGradient", "FCGradient"]
    assert all(op.is_gradient_op for op in backward)
    assert gradients == {"loss": "loss_autogen_grad", **{x: f"{x}_grad" for x in "xwby"}}


def test_losses_may_come_from_a_generator():
    net = core.Net("generated")
    net.Tanh("x", "y")
    gradients = net.AddGradientOperators(name for name in ["y"])
    assert net.get_attributes("backward_passes") == [({"y": None}, gradients)]


BLOBS = st.sampled_from("abc")
STEPS = st.tuples(st.sampled_from(["Tanh", "Sin", "Add", "Mul", "Sub", "Sum"]), BLOBS, BLOBS, BLOBS)


@given(st.lists(STEPS, min_size=1, max_size=6))
def test_any_pattern_of_reuse_and_overwriting(steps):
    ops = [core.CreateOperator("Copy", f"{name}0", name) for name in "abc"]
    ops += [
        core.CreateOperator(t, [x] if t in ("Tanh", "Sin") else [x, y], z) for t, x, y, z in steps
    ]
    inputs = {f"{name}0": X * (i + 1) / 8 for i, name in enumerate("abc")}
    pullback = Pullback.seeded_at_random(Function(ops, inputs, ["a", "b"]), list(inputs))
    check_pullback(pullback)
    check_pullback(pullback.second_order())


def test_a_second_backward_pass_leaves_the_first_alone():
    net = core.Net("twice")
    first = net.AddGradientOperators([net.Tanh("x", "y")])["x"]
    second = net.AddGradientOperators([first])["x"]
    ws, y = run(net, x=X), np.tanh(X)
    np.testing.assert_allclose([ws[first], ws[second]], [1 - y**2, -2 * y * (1 - y**2)])


def test_sparse_gradients_stay_sparse_until_a_dense_one_joins():
    def gradient(dense):
        net = core.Net("lookups")
        losses = [net.Gather(["table", ids]) for ids in ("vector", "matrix")]
        found = net.AddGradientOperators(losses + [net.Sqr("table")] * dense)["table"]
        return found, run(net, table=X, vector=[2], matrix=[[0, 2]])

    found, ws = gradient(dense=False)
    assert isinstance(found, core.GradientSlice)
    assert (sorted(ws[found.indices]), ws[found.values].shape) == ([0, 2, 2], (3, 2))
    found, ws = gradient(dense=True)
    np.testing.assert_allclose(ws[found], 2 * X + [[1], [0], [2]])


def test_an_operator_without_a_gradient_is_named_unless_stopped():
    def build(stop):
        net = core.Net("stopped")
        h = net.Python(lambda inputs, outputs: None)("x", "h")
        return net.AddGradientOperators([net.Mul([net.StopGradient(h, h) if stop else h, "w"])])

    assert "x" not in build(stop=True)
    with pytest.raises(opreg.Error, match="Python operator has no gradient"):
        build(stop=False)


def test_a_gradient_registered_in_caffe2s_way():
    opreg.register_operator("TestTriple")(lambda x: 3 * x)

    @core.GradientRegistry.RegisterGradient("TestTriple")
    def make(op, g_output):
        name = f"{op.input[0]}_grad"
        return core.CreateOperator("Scale", g_output[0], name, scale=3.0), [name]

    net = core.Net("legacy")
    gradients = net.AddGradientOperators([net.Mul([net.TestTriple("x", "y"), "x"])])
    np.testing.assert_allclose(run(net, x=X)[gradients["x"]], 6 * X)


def test_one_operators_gradient():
    ops, names = core.GradientRegistry.GetGradientForOp(
        core.CreateOperator("Relu", "x", "y"), ["dy"]
    )
    assert ([(op.type, op.input) for op in ops], names) == (
        [("ReluGradient", ["y", "dy"])],
        ["x_grad"],
    )


def test_stopping_a_gradient_in_place_freezes_the_blob():
    net = core.Net("frozen")
    loss = net.Mul([net.StopGradient("w", "w"), "x"])
    gradients = net.AddGradientOperators([loss])
    assert "x" in gradients and "w" not in gradients

    net = core.Net("partly_frozen")
    loss = net.Mul([net.Sqr("w"), net.StopGradient("w", "w")])
    gradients = net.AddGradientOperators([loss])
    np.testing.assert_allclose(run(net, w=X)[gradients["w"]], 2 * X * X)


def test_what_a_nested_net_writes_is_seen():
    def build(loss):
        branch, net = core.Net("branch"), core.Net("outer")
        branch.Scale("h", "h", scale=3.0)
        net.Sqr(net.Copy("x", "h"), "before")
        net.If("condition", [], then_net=branch)
        net.Sqr("h", "after")
        return net, net.AddGradientOperators([loss])

    net, gradients = build("before")
    np.testing.assert_allclose(run(net, x=X, condition=True)[gradients["x"]], 2 * X)
    net, gradients = build("after")
    np.testing.assert_allclose(run(net, x=X, condition=True)[gradients["x"]], 18 * X, rtol=1e-6)


def test_an_empty_name_at_the_end_is_an_input_left_out():
    def backward(inputs):
        net = core.Net("old_form")
        net.DivGradient(inputs, ["da", "db"])
        net.AddGradientOperators(["db"])
        return net.Proto().op[1:]

    assert backward(["b", "c", "dc", ""]) == backward(["b", "c", "dc"])


def derivative(function):
    return lambda x: opreg.vjp(function, x)[1]()[0]


def test_powers_of_zero_have_finite_slopes():
    x, exponents = np.array([[0.0], [2.0]]), np.arange(3.0)
    polynomial = derivative(lambda x: x**exponents)
    assert polynomial(x).tolist() == [[1], [5]]
    assert derivative(polynomial)(x).tolist() == [[2], [2]]
    by_exponent = derivative(lambda b: x**b)(exponents)
    np.testing.assert_allclose(by_exponent, 2**exponents * np.log(2))


@pytest.mark.parametrize("to", ["int32", "BOOL", core.DataType.INT64])
def test_no_gradient_passes_through_whole_numbers(to):
    slopes = derivative(lambda x: x + 2.5 * opreg.ops.Cast(opreg.ops.Cast(x, to=to), to="double"))(
        X
    )
    assert (slopes == 1).all()


def test_prelus_second_order_agrees_with_its_first_at_zero():
    def by_x(slope):
        return derivative(lambda x: opreg.ops.PRelu(x, slope))(np.zeros((3, 1)))

    assert by_x(np.array([0.25])).sum() == 0.75
    assert derivative(by_x)(np.array([0.25])) == 3


def test_an_update_in_place_also_overwrites_aliases():
    def build(loss):
        net = core.Net("aliased")
        net.Sin(net.Copy("x", "h"), "before")
        net.Reshape(net.Alias("h", "view"), ["view", "old_shape"], shape=[-1])
        net.Sin("h", "reshaped")
        net.Exp("view", "view")
        net.Sin("h", "after")
        return net, net.AddGradientOperators([loss])["x"]

    for loss, expected in {"before": np.cos(X), "reshaped": np.cos(X), "view": np.exp(X)}.items():
        net, gradient = build(loss)
        np.testing.assert_allclose(run(net, x=X)[gradient], expected)
    with pytest.raises(opreg.Error, match="'h' after Exp updates 'view' in place"):
        build("after")


@pytest.mark.parametrize("omega", [1.0, 10.0, -10.0])
def test_soft_maxima_of_large_halves_keep_their_slopes(omega):
    x, offsets = np.float16(300), np.array([0, 0.25, 0.25, -1])
    slopes = derivative(lambda x: opreg.ops.Mellowmax(x, omega=omega))(x + offsets.astype(x.dtype))
    weights = np.exp(omega * offsets)
    np.testing.assert_allclose(slopes, weights / weights.sum(), atol=1e-3)
    slopes = derivative(opreg.ops.ReduceLogSumExp)(np.full(4, 10 * x))
    assert slopes.tolist() == [0.25] * 4


def test_fast_gelu_is_straight_far_from_zero():
    slope = derivative(lambda x: opreg.ops.Gelu(x, fast_gelu=1))
    assert derivative(slope)(np.float16([-300, 300])).tolist() == [0, 0]


def test_a_python_operator_declares_traits():
    opreg.register_operator("TestPenalty", traits={"starts_gradient": ""})(lambda x: x)
    opreg.gradients.gradient("TestPenalty")(lambda g, op: [g.Mul(op.inputs[0], np.float32(3))])
    net, ws = core.Net("penalized"), opreg.Workspace({"x": np.float32([2])})
    net.TestPenalty("x", "unused")
    gradients = net.AddGradientOperators([net.Sqr("x")])
    ws.run(net)
    assert ws[gradients["x"]] == 4 + 6
    with pytest.raises(opreg.Error, match="no trait 'pointwize'"):
        opreg.register_operator("TestMisspelt", traits={"pointwize": ""})
