"""Nested nets: their errors, their depth, and the blobs that they create."""

import numpy as np
import pytest

import opreg
from opreg import core
from opreg.proto.caffe2_pb2 import NetDef


def when(*ops, **args):
    return core.CreateOperator("If", "go", [], then_net=NetDef(name="branch", op=ops), **args)


def workspace(go=True):
    return opreg.Workspace({"go": np.array(go), "x": np.float32([1, 2])})


def nested(depth):
    """Built in place, since protobuf's copies have a depth limit of their own."""
    net = inner = NetDef()
    for _ in range(depth):
        inner = inner.op.add(type="If", input=["go"]).arg.add(name="then_net").n
    inner.op.add(type="Copy", input=["x"], output=["y"])
    return net


def test_a_later_operator_reads_what_a_branch_wrote():
    ws = workspace()
    ws.run([when(core.CreateOperator("Copy", "x", "y")), core.CreateOperator("Size", "y", "n")])
    assert ws["n"] == 2


def test_a_created_net_takes_either_branch():
    then, otherwise = (core.CreateOperator("ConstantFill", [], "y", value=v) for v in (1, 2))
    ws = workspace()
    net = ws.create_net(when(then, else_net=NetDef(op=[otherwise])))
    for go in (True, False, True):
        ws["go"] = np.array([go])
        net.run()
        assert ws["y"] == (1 if go else 2)


def test_an_error_names_the_whole_path():
    with pytest.raises(opreg.Error, match=r"If: Reshape \(operator 0 of net 'branch'\): cannot"):
        workspace().run(when(core.CreateOperator("Reshape", "x", "y", shape=[3])))


@pytest.mark.parametrize(("op_type", "message"), [("Cpoy", "'Copy'"), ("ResizeLike", "inputs")])
def test_a_branch_that_is_not_taken_is_still_checked(op_type, message):
    with pytest.raises(opreg.Error, match=message):
        workspace(go=False).create_net(when(core.CreateOperator(op_type, "x", "y")))


@pytest.mark.parametrize("condition", [1, [True, True], np.zeros(0, bool)])
def test_the_condition_is_one_bool(condition):
    with pytest.raises(opreg.Error, match=r"'go'.* must be one bool"):
        workspace(condition).run(when())


def test_nesting_is_limited():
    ws = workspace()
    ws.run(nested(23))  # With the outer net, 24.
    assert ws["y"].tolist() == [1, 2]
    for depth in (24, 2000):
        with pytest.raises(opreg.Error, match=r"nested more than 24 deep"):
            ws.run(nested(depth))
