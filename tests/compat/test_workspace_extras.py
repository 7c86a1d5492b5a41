"""What scripts ask of a workspace and its blobs, besides running nets."""

import sys
import threading

import numpy as np
import pytest

import opreg
from opreg import core, workspace
from opreg.model_helper import ModelHelper


@pytest.mark.parametrize("value", [np.arange(6.0).reshape(2, 3), b"a\0b", np.array([b"x", b""])])
def test_a_blob_is_serialized_into_another(value):
    ws = workspace.C.Workspace()
    ws.create_blob("a").feed(value)
    ws.create_blob("b").deserialize(ws.blobs["a"].serialize("a"))
    np.testing.assert_array_equal(ws.blobs["b"].fetch(), value)
    with pytest.raises(opreg.Error):
        ws.blobs["b"].deserialize(b"\xff damaged")
    np.testing.assert_array_equal(ws.blobs["b"].fetch(), value)


def test_whatever_has_a_proto_is_stringified():
    model = ModelHelper("model")
    model.Relu("x", "y")
    data = model.Proto().SerializeToString()
    assert {workspace.StringifyProto(x) for x in (model, model.net, model.Proto(), data)} == {data}
    with pytest.raises(opreg.Error, match="got int"):
        workspace.StringifyProto(3)


def test_the_size_of_a_blob():
    workspace.blobs.update(halves=np.zeros((2, 3), np.float16), words=[b"abc", b"de"])
    assert [workspace.GetBlobSizeBytes(name) for name in ("halves", "words")] == [12, 5]
    workspace.RunOperatorOnce(core.CreateOperator("CreateMutex", [], "mutex"))
    with pytest.raises(opreg.Error, match="holds no tensor"):
        workspace.GetBlobSizeBytes("mutex")


def test_an_operators_cost_is_found_without_running_it():
    x, w = np.ones((2, 3), np.float32), np.ones((5, 3), np.float32)
    workspace.blobs.update(x=x, w=w, ids=np.int64([1, 1]))
    layer = core.CreateOperator("FC", ["input", "weights"], "y")
    assert workspace.GetOperatorCost(layer, ["x", "w"]) == (2 * 2 * 3 * 5, 40, 24 + 60)
    assert not workspace.HasBlob("y")
    with pytest.raises(opreg.Error, match="has 2 inputs, but 1"):
        workspace.GetOperatorCost(layer, ["x"])
    with pytest.raises(opreg.Error, match="only running it"):
        workspace.GetOperatorCost(core.CreateOperator("Unique", "ids", "y"), ["ids"])


def test_a_plan_runs_in_the_background():
    gate, net = threading.Event(), core.Net("net")
    net.Python(lambda xs, ys: gate.wait())([], [])
    net.ConstantFill([], "y", value=3.0)
    run = workspace.RunPlanInBackground(core.execution_step("step", net))
    assert not run.is_done()
    gate.set()
    assert run.is_succeeded() and run.is_done() and workspace.FetchBlob("y") == 3


def test_a_background_plan_reports_its_error(monkeypatch):
    seen, reported, net = [], threading.Event(), core.Net("net")
    monkeypatch.setattr(threading, "excepthook", lambda e: (seen.append(e), reported.set()))
    net.Relu("absent", "y")
    assert not workspace.RunPlanInBackground(core.execution_step("step", net)).is_succeeded()
    reported.wait()
    assert "absent" in str(seen[0].exc_value)


def test_fetching_for_pytorch_says_when_that_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(opreg.Error, match=r"opreg\[torch\]"):
        workspace.FetchTorch("x")


def test_fetching_for_pytorch_shares_memory():
    pytest.importorskip("torch")
    workspace.FeedBlob("x", np.zeros(2, np.float32))
    workspace.FetchTorch("x")[1] = 7
    assert workspace.FetchBlob("x").tolist() == [0, 7]
