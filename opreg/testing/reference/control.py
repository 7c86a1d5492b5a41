"""References for the control family."""

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Draw
from opreg.testing.records import scenario


@scenario("If")
def if_(d: Draw, workspace: Workspace) -> None:
    values = {"a": d.tensor(), "b": d.tensor(), "y": d.tensor()}
    then_net, else_net = (NetDef(op=[CreateOperator("Copy", x, "y")]) for x in "ab")
    has_else, holds = d.flag(), d.flag()
    workspace.update(values | {"holds": np.array(holds)})
    workspace.run(
        CreateOperator(
            "If", "holds", [], then_net=then_net, else_net=else_net if has_else else None
        )
    )
    expected = "a" if holds else "b" if has_else else "y"
    np.testing.assert_array_equal(workspace["y"], values[expected])


@scenario("While")
def while_(d: Draw, workspace: Workspace) -> None:
    """Move a vector's elements to another, one in each turn."""
    x = d.tensor(d.size())
    workspace.update({"left": x, "moved": x[:0], "more": np.array(x.size > 0)})
    body = [
        CreateOperator("Slice", "left", "first", starts=[0], ends=[1]),
        CreateOperator("Slice", "left", "left", starts=[1], ends=[-1]),
        CreateOperator("Concat", ["first", "moved"], "moved", axis=0),
    ]
    test = [CreateOperator("HasElements", "left", "more")]
    loop_net, cond_net = d.choice(
        (NetDef(op=body), NetDef(op=test)), (NetDef(op=body + test), None)
    )
    workspace.run(CreateOperator("While", "more", [], loop_net=loop_net, cond_net=cond_net))
    np.testing.assert_array_equal(workspace["moved"], x[::-1])


@scenario(["CreateTape", "TapeRecord", "TapeRewind", "TapeReplay", "TapeConcat"])
def tape(d: Draw, workspace: Workspace) -> None:
    parts = [d.tensor((d.size(), 2)) for _ in range(d.size())]
    workspace.run(CreateOperator("CreateTape", [], "tape"))
    for workspace["x"] in parts:
        workspace.run(CreateOperator("TapeRecord", ["tape", "x"], "tape"))
    none = workspace["none"] = d.tensor((0, 2))
    workspace.run(CreateOperator("TapeConcat", ["tape", "none"], "all"))
    np.testing.assert_array_equal(workspace["all"], np.concatenate([none, *parts]))
    workspace.run(CreateOperator("TapeRewind", "tape", ["at", "more"]))
    while workspace["more"]:
        workspace.run(CreateOperator("TapeReplay", ["tape", "at"], ["at", "more", "x"]))
        np.testing.assert_array_equal(workspace["x"], parts.pop())
    assert not parts


@scenario("Snapshot")
def snapshot(d: Draw, workspace: Workspace) -> None:
    workspace.declare("x")
    expected = np.empty(0, np.float32)
    if d.flag():
        expected = workspace["x"] = d.tensor()
    workspace.run(CreateOperator("Snapshot", "x", "y"))
    np.testing.assert_array_equal(workspace["y"], expected, strict=True)
