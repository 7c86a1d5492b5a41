"""What the utility operators do to memory, gradients and standard error."""

import numpy as np
import pytest

import opreg
from opreg import core
from opreg.testing.tolerances import assert_same


def test_an_alias_sees_updates_in_place_and_a_copy_does_not():
    net = core.Net("sharing")
    net.Alias("x", "alias")
    net.Copy("x", "copy")
    net.EnsureClipped("x", "x", max=1.0)
    ws = opreg.Workspace({"x": np.float32([0, 5])})
    ws.run(net)
    assert (ws["alias"].tolist(), ws["copy"].tolist()) == ([0, 1], [0, 5])


def test_stop_gradient_and_zero_gradient():
    net = core.Net("cut")
    net.ZeroGradient("unused", [])
    y = net.Concat([net.StopGradient("frozen"), "x"], "y", axis=0)
    gradients = net.AddGradientOperators([y])
    ws = opreg.Workspace(dict.fromkeys(["unused", "frozen", "x"], np.float16([3, 4])))
    ws.run(net)
    assert "frozen" not in gradients
    assert ws[gradients["x"]].tolist() == [1, 1]
    assert_same(ws[gradients["unused"]], np.zeros(2, np.float16), "the result")


@pytest.mark.parametrize(("op_type", "sparse"), [("Copy", True), ("EnsureDense", False)])
def test_a_sparse_gradient_stays_sparse_unless_asked(op_type, sparse):
    net = core.Net("lookup")
    rows = net.Gather([net.add_operator(op_type, "table"), "rows"])
    gradient = net.AddGradientOperators([rows])["table"]
    ws = opreg.Workspace({"table": np.zeros(3, np.float32), "rows": np.array([2, 2])})
    ws.run(net)
    assert isinstance(gradient, core.GradientSlice) == sparse
    assert ws[gradient.values if sparse else gradient].tolist() == ([1, 1] if sparse else [0, 0, 2])


def test_nan_check_checks_the_gradient():
    net = core.Net("checked")
    net.AddGradientOperators({net.NanCheck("x", "y"): "dy"})
    ws = opreg.Workspace({"x": np.zeros((3, 999)), "dy": np.zeros((3, 999))})
    ws.run(net)
    ws["dy"] = np.where(np.arange(3 * 999).reshape(3, 999) == 2000, -np.inf, 0)
    with pytest.raises(opreg.Error, match=r"'dy'.* must be finite, but has -inf at \[2, 2\]"):
        ws.run(net)


def test_assert_adds_its_message():
    ws = opreg.Workspace({"ok": np.array([True, False])})
    with pytest.raises(opreg.Error, match=r"false at \[1\]: the batch is bad"):
        ws.run(core.CreateOperator("Assert", "ok", [], error_msg="the batch is bad"))


def test_print_counts_runs_across_shapes(capfd):
    ws = opreg.Workspace({"x": np.zeros(0)})
    net = ws.create_net(core.CreateOperator("Print", "x", [], every_n=2))
    for size in (1, 2, 3):
        ws["x"] = np.full(size, 0.5, np.float16)
        net.run()
    assert capfd.readouterr().err == "x float16[1]: 0.5\nx float16[3]: 0.5 0.5 0.5\n"


def test_summarize_without_an_output_prints(capfd):
    opreg.Workspace({"x": np.float32([1, 3, 5])}).run(core.CreateOperator("Summarize", "x", []))
    assert capfd.readouterr().err == "x: min 1, max 5, mean 3, std 2\n"
