import numpy as np
import pytest

import opreg
from opreg import brew, core, optimizer, workspace
from opreg.compat import memonger
from opreg.graph.dataflow import written_blobs
from opreg.model_helper import ModelHelper

rng = np.random.default_rng()


def model_and_blobs(trains):
    model = ModelHelper("deep")
    with core.NameScope("s"):
        x = first = brew.fc(model, "x", "fc0", 4, 4)
        for i in range(1, 8):
            x = brew.fc(model, x, f"fc{i}", 4, 4)
            x = brew.dropout(model, x, "dropped") if i == 3 else brew.tanh(model, x, x)
        loss = model.AveragedLoss(model.Sum([x, first], "skip"), "loss")
    if trains:
        model.AddGradientOperators([loss])
        optimizer.build_adam(model, 0.1)
    ws = opreg.Workspace({"s/x": rng.standard_normal((3, 4), np.float32)})
    ws.run(model.param_init_net)
    return model, dict(ws)


def after_two_runs(net, blobs):
    ws = opreg.Workspace(blobs, seed=1)
    ws.create_net(net).run(2)
    return ws


def gradients(model, **options):
    grads = model.param_to_grad.values()
    return memonger.share_grad_blobs(model.net, ["s/loss"], grads, "s", ["s/fc5"], **options)


@pytest.mark.parametrize(
    ("trains", "share", "least_saved"),
    [
        (False, lambda m: memonger.optimize_inference_fast(m.Proto(), ["s/fc5"]), 3),
        (True, lambda m: memonger.optimize_interference(m.Proto(), ["s/fc5", "s/loss"]).net, 10),
        (True, gradients, 8),
        (True, lambda m: gradients(m, share_activations=True), 10),
        (True, lambda m: memonger.release_blobs_when_used(m.Proto(), ["s/fc5"]), 20),
    ],
)
def test_fewer_blobs_hold_memory_and_the_results_are_the_same(trains, share, least_saved):
    model, blobs = model_and_blobs(trains)
    before = str(model.Proto())
    plain, shared = (after_two_runs(net, blobs) for net in (model.net, share(model)))
    assert str(model.Proto()) == before
    for name in [*blobs, "s/loss", "s/fc5"]:
        np.testing.assert_array_equal(shared[name], plain[name], name)
    assert sum(value.size > 0 for value in shared.values()) <= len(plain) - least_saved


def test_only_the_name_scope_is_shared():
    model, _ = model_and_blobs(False)
    assert memonger.optimize_inference_for_dag(model.net, ["s/x"], "other") == model.Proto()
    shared = written_blobs(memonger.optimize_inference_for_dag(model.net, ["s/x"], "s"))
    assert "s/fc1" not in shared and all(name.startswith("s/") for name in shared)


def test_blobs_that_a_nested_net_reads_keep_their_names():
    net, branch = core.Net("outer"), core.Net("branch")
    branch.Add(["a", "b"], "y")
    net.Negative(net.Negative(net.Negative("x", "a"), "b"), "c")
    net.If(net.Const(True), [], then_net=branch.Proto())
    ws = after_two_runs(memonger.optimize_inference_fast(net, []), {"x": np.float32([2])})
    assert (ws["y"], ws["c"]) == (0, -2)


def test_memory_is_estimated_and_measured():
    net = core.Net("chain")
    net.Exp(net.Relu(net.Relu("x", "a"), "b"), "y")
    workspace.FeedBlob("x", np.zeros(5, np.float32))
    known = workspace.InferShapesAndTypes([net])
    device, freeing = net.Proto().device_option, memonger.release_blobs_when_used(net, [])
    usage = memonger.estimate_memory_usage([freeing], *known, device)
    assert usage == (20, 40, {"Relu": 40, "Exp": 20})
    assert memonger.collect_blob_sizes(net.Proto()) == {"x": 20, "a": 0, "b": 0, "y": 0}
