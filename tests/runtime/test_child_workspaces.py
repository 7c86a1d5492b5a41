import threading

import numpy as np
import pytest

import opreg
from opreg import core, workspace


def test_a_child_shares_its_parents_blobs_and_keeps_new_ones():
    parent = opreg.Workspace({"x": np.float32([1])})
    child = parent.child().child()
    parent["late"] = np.float32([2])
    child.run([core.CreateOperator("Add", ["x", "late"], y) for y in ("x", "own")])
    assert {name: value.item() for name, value in child.items()} == {"x": 3, "late": 2, "own": 5}
    assert list(parent) == ["late", "x"] and parent["x"] == 3

    parent["own"] = np.float32([0])
    assert child["own"] == 5 and len(child) == 3
    with pytest.raises(opreg.Error, match="its parent's blob 'x'"):
        del child["x"]
    child.clear()
    del parent
    assert child["x"] == 3


def test_children_continue_their_parents_random_numbers():
    fill = core.CreateOperator("UniformFill", [], "r", shape=[4])

    def draw(ws):
        ws.run(fill)
        return ws["r"].tolist()

    alone, parent = opreg.Workspace(seed=1), opreg.Workspace(seed=1)
    assert [draw(parent.child()), draw(parent.child())] == [draw(alone), draw(alone)]


def test_threads_with_a_child_each_take_turns_on_a_shared_blob():
    parent, net = opreg.Workspace({"n": np.int64(0)}), core.Net("count")
    net.Copy(net.Add(["n", net.Const(1)], "next"), "n")
    nets = [parent.child().create_net(net) for _ in range(3)]
    threads = [threading.Thread(target=each.run, args=[3000]) for each in nets]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert dict(parent) == {"n": 9000}


def test_caffe2s_handle_makes_a_child():
    workspace.FeedBlob("x", np.float32([1]))
    child = workspace.C.Workspace(workspace.C.Workspace.current)
    child.run(core.CreateOperator("Negative", "x", "y"))
    assert child.fetch_blob("y") == -1 and workspace.Blobs() == ["x"]


def test_each_instance_of_a_step_has_its_own_workspace():
    workspace.FeedBlob("total", np.int64(0))
    start, count = core.Net("start"), core.Net("count")
    start.Const(0, "i")
    count.Add(["total", count.Add(["i", count.Const(1)], "i")], "total")
    parts = [start, core.execution_step("count", count, num_iter=100)]
    each = core.execution_step("each", parts, create_workspace=True, num_concurrent_instances=3)
    workspace.RunPlan(core.execution_step("twice", each, num_iter=2))
    assert dict(workspace.blobs) == {"total": 6 * 5050}
