"""`net_builder` and `control`."""

import numpy as np
import pytest

import opreg
from opreg import core, workspace
from opreg.compat import control
from opreg.compat.net_builder import NetBuilder, ops


def run(builder, *blobs):
    workspace.RunPlan(core.to_execution_step(builder))
    return [workspace.FetchBlob(blob).item() for blob in blobs]


def add(blob, amount):
    ops.Add([blob, ops.Const(amount) if isinstance(amount, int) else amount], blob)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_nested_loops_start_again_each_time(count):
    with NetBuilder() as builder:
        total = ops.Const(0)
        with ops.loop(ops.Const(np.int32(count))) as outer, ops.loop(outer.iter()) as inner:
            add(total, inner.iter())
    assert run(builder, total) == [sum(j for i in range(count) for j in range(i))]


def test_a_chain_of_branches_takes_one_on_each_pass():
    with NetBuilder() as builder:
        total, n = ops.Const(0), ops.Const(0)
        with ops.loop():
            with ops.If(ops.LT([n, ops.Const(1)])) as first:
                add(total, 1)
            with first.Elif(ops.LT([n, ops.Const(3)])) as second:
                add(total, 10)
            with second.Else():
                add(total, 100)
            add(n, 1)
            ops.stop_if(ops.GE([n, ops.Const(6)]))
    assert run(builder, total) == [321]


@pytest.mark.parametrize("stops", [False, True])
def test_a_guard_skips_only_the_rest_of_its_block(stops):
    with NetBuilder() as builder:
        total = ops.Const(0)
        with ops.stop_guard() as guard:
            add(total, 1)
            ops.stop_if(ops.Const(stops))
            add(total, 10)
        add(total, 100)
    assert run(builder, total, guard.has_stopped()) == [101 if stops else 111, stops]


def test_control_operators_make_one_net_and_keep_their_own_blobs():
    workspace.FeedBlob("diff", np.int64(-1))
    with NetBuilder(initial_scope=["last"], _use_control_ops=True) as builder:
        n, total = ops.Const(0), ops.Const(0)
        with ops.WhileNet():
            with ops.Condition():
                add(n, 1)
                ops.LE([n, ops.Const(5)])
            with ops.IfNet(ops.GT([n, ops.Const(3)])):
                add(total, ops.Mul([n, ops.Const(10)], "diff"))
            with ops.Else():
                add(total, ops.Copy(n, "last"))
    assert len(builder.get()) == 1
    assert run(builder, total, "last", "diff") == [96, 3, -1]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ([ops.loop], "would never end"),
        ([ops.Else], "straight after"),
        ([ops.Condition], "first thing"),
        ([ops.WhileNet], "needs an ops.Condition"),
        ([ops.WhileNet, ops.Condition], "must end with an operator"),
        ([ops.WhileNet, ops.stop_guard], "makes one net"),
    ],
)
def test_misplaced_blocks_are_refused(blocks, message):
    def enter(first, *rest):
        with first():
            return rest and enter(*rest)

    with pytest.raises(opreg.Error, match=message):
        enter(NetBuilder, *blocks)
    with pytest.raises(opreg.Error, match="only inside"):
        ops.Const(1)


def counter(amount=1):
    net = core.Net("count")
    net.Add(["n", net.Const(amount)], "n")
    return net


def comparing(comparison, limit):
    net = core.Net("test")
    net.AddExternalOutput(net.add_operator(comparison, ["n", net.Const(limit)]))
    return net


def count(*steps):
    workspace.FeedBlob("n", np.int64(0))
    return run(control.Do("all", *steps), "n")[0]


@pytest.mark.parametrize(
    ("loop", "comparison", "least"),
    [
        (control.While, "LT", 0),
        (control.Until, "GE", 0),
        (control.DoWhile, "LT", 1),
        (control.DoUntil, "GE", 1),
    ],
)
@pytest.mark.parametrize("limit", [0, 4])
def test_loops_of_steps(loop, comparison, least, limit):
    step = loop("loop", comparing(comparison, limit), counter())
    assert count(step) == max(limit, least)
    assert count(step, counter(-100), step) == limit


def test_branches_of_steps():
    yes, no = comparing("GE", 0), comparing("LT", 0)
    assert count(control.For("for", [counter(), counter(10)], 3)) == 33
    assert count(control.DoParallel("both", control.Do("a", counter()), counter(10))) == 11
    assert count(control.If("if", comparing("LT", 1), counter(), counter(10))) == 1
    assert count(control.IfNot("if", yes, counter(), counter(10))) == 10
    assert count(control.BoolNet(("flag", False)), control.If("if", "flag", counter())) == 0
    cases = [(yes, counter()), (no, counter(10)), (yes, counter(100))]
    assert (count(control.Switch("s", cases)), count(control.SwitchNot("s", *cases))) == (101, 10)
    for relation, expected in [("And", 0), ("Or", 1)]:
        merged = control.MergeConditionNets("merged", [yes, no], relation)
        combined = control.CombineConditions("combined", [yes, no], relation)
        assert count(control.If("if", merged, counter())) == expected
        assert count(yes, no, control.If("if", combined, counter())) == expected
