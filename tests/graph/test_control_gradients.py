"""Gradients through If and While, against those of the same operators run in a straight line."""

import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import brew, core, optimizer
from opreg.core import CreateOperator as op
from opreg.graph.autodiff import table
from opreg.graph.dataflow import all_operators
from opreg.model_helper import ExtractPredictorNet, ModelHelper
from opreg.proto.caffe2_pb2 import NetDef

STATES, ROWS = "abc", 5
SHAPES = dict.fromkeys([*(x + "0" for x in STATES), "v"], (1, 3)) | {
    "w": (3, 3),
    "table": (ROWS, 3),
    "bags": (ROWS, 3),
    "series": (ROWS, 3),
    "buffer0": (ROWS, 3),
}


def integer(name, value):
    return op("ConstantFill", [], name, shape=[1], value=value, dtype=core.DataType.INT32)


def repeat(count, body, test=None, i="i"):
    """Return a loop that runs `body` for `i` in range(count), and perhaps `test` around it."""
    compare, step = op("LT", [i, f"{i}_end"], f"{i}_go"), op("Add", [i, "one"], i)
    nets = {"loop_net": NetDef(op=[*body, step, compare])}
    if test is not None:
        nets = {"loop_net": NetDef(op=[*body, step]), "cond_net": NetDef(op=[*test, compare])}
    start = [integer("one", 1), integer(i, 0), integer(f"{i}_end", count), compare]
    return [*start, op("While", f"{i}_go", [], **nets)]


def when(condition, then, otherwise=None):
    else_net = None if otherwise is None else NetDef(op=otherwise)
    return op("If", condition, [], then_net=NetDef(op=then), else_net=else_net)


def net_of(*ops):
    return core.Net(NetDef(op=ops))


def gradients(net, inputs, loss="loss"):
    """Return each input's dense gradient."""
    found, ws = net.AddGradientOperators([loss]), opreg.Workspace(inputs, seed=0)
    ws.create_net(net).run(2)
    dense = {name: np.zeros_like(value) for name, value in inputs.items()}
    for name, each in ((name, found[name]) for name in inputs if name in found):
        if isinstance(each, core.GradientSlice):
            np.add.at(dense[name], ws[each.indices], ws[each.values])
        else:
            assert (ws[each].shape, ws[each].dtype) == (inputs[name].shape, inputs[name].dtype)
            dense[name] = ws[each]
    return dense


class Program:
    """Draws nets whose branches and rows follow from a clock, which any statement may advance."""

    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), itertools.count()

    def statements(self, depth):
        return [each for _ in range(self.rng.randint(1, 4)) for each in self.statement(depth)]

    def statement(self, depth):
        rng, name = self.rng, f"t{next(self.names)}"
        if depth and rng.random() < 0.3:
            test = self.statements(depth - 1) if rng.random() < 0.3 else None
            return repeat(rng.randint(0, 3), self.statements(depth - 1), test, name)
        if depth and rng.random() < 0.3:
            otherwise = self.statements(depth - 1) if rng.random() < 0.6 else None
            return [
                op("LT", ["row", "two"], name),
                when(name, self.statements(depth - 1), otherwise),
            ]
        x, y, z = (rng.choice(STATES) for _ in range(3))
        tick = [op("Add", ["row", "two"], "row"), op("Mod", ["row", "rows"], "row")]

        def added(*ops):
            return [*ops, op("Add", [name, x], z), *tick]

        bounds = [op("Add", ["row", "one"], "end")]
        return rng.choice(
            [
                [op("Tanh", x, z)],
                [op("Mul", [x, y], name), op("Sin", name, z)],
                [op("Sum", [x, y, "v"], z)],
                [op("Copy", x, name), op("Copy", y, x), op("Copy", name, y)],
                [op("Copy", "v", z)],
                [op("StopGradient", x, name), op("Mul", [name, "v"], z)],
                [op("MatMul", [x, "w"], z), op("Sigmoid", z, z)],
                [op("ScatterAssign", ["buffer", "row", x], "buffer"), *tick],
                added(op("Gather", ["buffer", "row"], name)),
                added(op("Gather", ["table", "row"], name)),
                added(op("Gather", ["series", "row"], name, wrap_indices=1)),
                added(op("SparseLengthsSum", ["bags", "pair", "two"], name)),
                added(op("ReduceSum", rng.choice(["bags", "buffer"]), name, axes=[0])),
                added(*bounds, op("Slice", [rng.choice(["series", "buffer"]), "row", "end"], name)),
                added(*bounds, op("StridedSlice", ["series", "row", "end"], name)),
            ]
        )

    def ops(self):
        start = [op("Copy", f"{x}0", x) for x in (*STATES, "buffer")]
        start += map(integer, ("row", "one", "two", "rows"), (0, 1, 2, ROWS))
        start.append(op("GivenTensorInt64Fill", [], "pair", shape=[2], values=[3, 1]))
        end = [
            op("Concat", [*STATES, "buffer"], "all", axis=0),
            op("SumSqrElements", "all", "loss"),
        ]
        return [*start, *self.statements(3), *self.statements(3), *end]


def unrolled(ops, ws):
    """Run the operators, and yield each one that runs."""
    for each in ops:
        nets = {arg.name: arg.n.op for arg in each.arg}
        if each.type == "If":
            yield from unrolled(nets.get("then_net" if ws[each.input[0]] else "else_net", []), ws)
        elif each.type == "While":
            yield from unrolled(nets.get("cond_net", []), ws)
            while ws[each.input[0]]:
                yield from unrolled([*nets["loop_net"], *nets.get("cond_net", [])], ws)
        else:
            ws.run(each)
            yield each


@pytest.mark.parametrize("seed", range(40))
def test_a_net_has_the_gradients_of_the_unrolled_net(seed):
    ops, rng = Program(seed).ops(), np.random.default_rng(seed)
    inputs = {name: rng.uniform(-1, 1, shape) for name, shape in SHAPES.items()}
    expected = gradients(net_of(*unrolled(ops, opreg.Workspace(inputs))), inputs)
    for name, actual in gradients(net_of(*ops), inputs).items():
        assert_allclose(actual, expected[name], rtol=1e-9, atol=1e-9, err_msg=name)


def power(count):
    return net_of(op("Copy", "x", "y"), *repeat(count, [op("Mul", ["y", "w"], "y")]))


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_loop_may_run_any_number_of_times(count):
    found = gradients(power(count), {"x": np.float32([3]), "w": np.float32([2])}, "y")
    assert (found["x"], found["w"]) == (2**count, 3 * count * 2 ** (count - 1))


def test_one_created_net_follows_each_run():
    net = net_of(when("go", [op("Sqr", "x", "y")], [op("Scale", "x", "y", scale=7.0)]))
    dx, ws = net.AddGradientOperators(["y"])["x"], opreg.Workspace({"go": True, "x": 0.0})
    created = ws.create_net(net)
    for go, x, expected in [(True, [3.0], [6]), (False, [1.0, 2], [7, 7]), (True, [4.0], [8])]:
        ws.update({"go": go, "x": np.array(x)})
        created.run()
        assert ws[dx].tolist() == expected


@pytest.mark.parametrize("go", [False, True])
@pytest.mark.parametrize("count", [None, 2])
def test_a_blob_need_not_exist_when_its_branches_are_not_taken(go, count):
    body = [
        when("go", [op("Exp", "y", "t")]),
        when("go", [op("Mul", ["t", "t"], "y")]),
        when("go", [op("Log", "y", "t"), op("Copy", "t", "y")]),
    ]
    net = net_of(op("Copy", "x", "y"), *(repeat(count, body) if count else body))
    found = gradients(net, {"x": np.array([0.5]), "go": np.array(go)}, "y")
    assert_allclose(found["x"], 2 ** (count or 1) if go else 1)


def test_a_state_may_change_its_shape():
    body = [op("Scale", "y", "t", scale=2.0), op("Concat", ["y", "t"], "y", axis=0)]
    net = net_of(op("Copy", "x", "y"), *repeat(3, body))
    assert gradients(net, {"x": np.ones(2)}, "y")["x"].tolist() == [27, 27]


def test_random_numbers_are_not_drawn_again():
    net = net_of(op("Copy", "x", "y"), *repeat(3, [op("Dropout", "y", ["y", "mask"], ratio=0.2)]))
    dx, ws = net.AddGradientOperators(["y"])["x"], opreg.Workspace({"x": np.ones(99)}, seed=0)
    ws.run(net)
    assert 0 < np.count_nonzero(ws["y"]) < 99
    assert_allclose(ws[dx], ws["y"])


def test_the_passes_of_a_half_are_summed_in_float32():
    net = net_of(op("Copy", "x", "y"), *repeat(4000, [op("Add", ["y", "w"], "y")]))
    assert gradients(net, {"x": np.float16([0]), "w": np.float16([0])}, "y")["w"] == 4000


def test_integers_and_flags_may_be_cast_in_a_loop():
    body = [
        op("StridedSlice", "flags", "flag", starts=[0], ends=[1]),
        *(op("Cast", x, f"{x}_real", to="double") for x in ("flag", "i")),
        op("Sum", ["flag_real", "i_real"], "factor"),
        op("Mul", ["y", "factor"], "y"),
    ]
    net = net_of(op("Copy", "x", "y"), *repeat(4, body))
    assert gradients(net, {"x": np.ones(1), "flags": np.array([True, False])}, "y")["x"] == 24


@pytest.mark.parametrize("count", [0, 3])
def test_a_table_keeps_a_sparse_gradient_that_trains_it(count):
    model = ModelHelper("lookups")
    model.AddParameter(model.param_init_net.ConstantFill([], "table", shape=[1000, 2], value=1.0))
    body = [op("Gather", ["table", "i"], "row"), op("Add", ["y", "row"], "y")]
    model.net.extend([op("ConstantFill", [], "y", shape=[1, 2]), *repeat(count, body)])
    rows = model.AddGradientOperators(["y"])["table"]
    optimizer.build_sgd(model, 0.5)
    ws = opreg.Workspace()
    ws.run(model.param_init_net)
    ws.run(model.net)
    assert sorted(ws[rows.indices]) == list(range(count))
    assert ws[rows.values].shape == (count, 2)
    assert_array_equal(ws["table"][:, 0], np.where(np.arange(1000) < count, 0.5, 1))


def test_no_pass_copies_a_large_blob():
    """Not a sequence that is read, nor a buffer that is filled, nor the gradient of either."""
    read = [op("Gather", [x, "i"], f"{x}_row", wrap_indices=1) for x in ("x", "buffer")]
    fill = [
        op("Mul", ["x_row", "buffer_row"], "y"),
        op("ScatterAssign", ["buffer", "i", "y"], "buffer"),
    ]
    net = net_of(op("Exp", "x", "buffer"), *repeat(9, [*read, when("go", fill)]))
    net.AddGradientOperators(["buffer"])
    ws = opreg.Workspace({"x": np.ones((100, 2)), "go": True})
    ws.run(net)
    loops = [arg.n for each in net.Proto().op if each.type == "While" for arg in each.arg]
    for each in (each for loop in loops for each in all_operators(loop.op)):
        large = [x for x in each.input if np.size(ws[x]) == 200]
        assert each.type != "TapeRecord" or not large
        assert all(y == each.input[0] for y in each.output if np.size(ws[y]) == 200), each
        assert each.type in ("Gather", "CastLike") or len(large) < 2


def test_deep_nests_are_differentiated_in_polynomial_time(monkeypatch):
    rule, calls = table.rule_for("Sin"), []
    monkeypatch.setitem(table.overrides, "Sin", lambda g, op: calls.append(op) or rule(g, op))
    body = [op("Sin", "b", "a"), op("Copy", "c", "b"), op("Copy", "a", "c")]
    for depth in range(10):
        body = repeat(1, body, i=f"i{depth}")
    net_of(*(op("Copy", "x", y) for y in "abc"), *body).AddGradientOperators(["a"])
    assert len(calls) < 30


def test_two_losses_each_get_a_backward_pass():
    net = power(2)
    net.Sqr("y", "z")
    first, second = (net.AddGradientOperators([loss])["w"] for loss in "yz")
    ws = opreg.Workspace({"x": np.array([1.0]), "w": np.array([3.0])})
    ws.run(net)
    assert (ws[first], ws[second]) == (6, 108)


def test_brew_adds_a_branch_that_has_a_gradient():
    model, square, cube = (ModelHelper(name) for name in ("outer", "square", "cube"))
    model.net.ConstantFill([], "z", shape=[1])
    square.net.Pow("y", "z", exponent=2.0)
    cube.net.Pow("y", "z", exponent=3.0)
    brew.cond(model, "flag", ["y", "z"], square, cube)
    assert gradients(model.net, {"y": np.float32([4]), "flag": np.array(False)}, "z")["y"] == 48


def test_a_predictor_net_records_nothing():
    net = power(3)
    net.AddGradientOperators(["y"])
    predict, weights = ExtractPredictorNet(net.Proto(), ["x"], ["y"])
    assert weights == ["w"]
    types = [[each.type for each in all_operators(n.Proto().op)] for n in (predict, power(3))]
    assert types[0] == types[1]


def test_a_whole_workspace_is_saved_with_its_tapes(tmp_path):
    net, path = power(2), {"db": str(tmp_path / "all"), "absolute_path": 1}
    dw = net.AddGradientOperators(["y"])["w"]
    ws, loaded = opreg.Workspace({"x": np.ones(1), "w": np.array([3.0])}), opreg.Workspace()
    ws.run(net)
    ws.run(op("Save", list(ws), [], **path))
    loaded.run(op("Load", [], [], load_all=1, **path))
    loaded["w"] = np.array([5.0])
    loaded.run(net)
    assert loaded[dw] == 10


def test_a_second_order_is_refused():
    net = power(2)
    with pytest.raises(opreg.Error, match="no gradient of its own"):
        net.AddGradientOperators([net.AddGradientOperators(["y"])["w"]])


def test_a_change_through_an_alias_is_refused():
    body = [op("Exp", "view", "view"), op("Mul", ["y", "h"], "y")]
    net = net_of(
        op("Sin", "x", "h"), op("Alias", "h", "view"), op("Copy", "x", "y"), *repeat(2, body)
    )
    with pytest.raises(opreg.Error, match=r"share|Alias"):
        net.AddGradientOperators(["y"])


def test_a_list_of_operators_cannot_keep_a_loop_s_values():
    with pytest.raises(opreg.Error, match=r"inside a branch or a loop; Net\.AddGradientOperators"):
        core.GradientRegistry.GetBackwardPass(power(2).Proto().op, {"y": "dy"})
