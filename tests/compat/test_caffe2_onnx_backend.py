"""Caffe2's face on the ONNX backend, whose nets and workspace scripts take out and use."""

import gc

import numpy as np
import pytest

import opreg
from opreg import core, workspace
from opreg.predictor import mobile_exporter

onnx = pytest.importorskip("onnx")

from opreg.compat.onnx_backend import Caffe2Backend, prepare  # noqa: E402
from opreg.onnx import frontend  # noqa: E402

X, Y = np.float32([[-1, 2]]), [[0, 8]]


@pytest.fixture
def model():
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        scaled (float[N, 2] x) => (float[N, 2] y) <float[2] w = {3, 4}> {
            hidden = Mul(x, w)
            y = Relu(hidden)
        }""")


def test_a_model_or_its_graph_becomes_two_nets(model):
    for source in (model, model.graph):
        nets = Caffe2Backend.onnx_graph_to_caffe2_net(source)
        assert workspace.Predictor(*nets).run([X])[0].tolist() == Y


@pytest.mark.parametrize("runs", [0, 1])
def test_a_prepared_model_is_exported_for_mobile(model, runs):
    rep = prepare(model)
    for _ in range(runs):
        rep.run([X])
    net = rep.predict_net
    nets = mobile_exporter.Export(rep.workspace, net, net.external_input)
    assert workspace.Predictor(*nets).run([X])[0].tolist() == Y
    assert workspace.Blobs() == []


def test_the_workspace_shows_the_last_run_and_serves_the_next(model):
    rep, x = prepare(model), X.copy()
    rep.run(x)
    x[:] = 0
    assert rep.workspace.FetchBlob("hidden").tolist() == [[-3, 8]]
    rep.workspace.FeedBlob("w", np.float32([-1, 1]))
    assert rep.run({"x": X}).y.tolist() == [[1, 2]]
    with pytest.raises(opreg.Error, match="takes the inputs"):
        rep.run({"z": X})


def test_the_workspace_goes_with_its_model(model):
    gc.collect()
    before = workspace.Workspaces()
    assert prepare(model).workspace.HasBlob("w")
    gc.collect()
    assert workspace.Workspaces() == before


def test_export_passes_over_blobs_that_the_net_does_not_read():
    net = core.Net("net")
    net.Relu("x", "y")
    described = dict.fromkeys(["x", "y", "label"], (onnx.TensorProto.FLOAT, (1, 2)))
    model = frontend.caffe2_net_to_onnx_model(net.Proto(), None, described)
    assert [each.name for each in model.graph.input] == ["x"]
