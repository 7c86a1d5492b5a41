"""Caffe2's smaller methods of nets, blobs, plans, scopes and exports."""

import numpy as np
import pytest

import opreg
from opreg import core, scope, workspace
from opreg.cnn import CNNModelHelper
from opreg.predictor import mobile_exporter, predictor_exporter, predictor_py_utils
from opreg.proto.caffe2_pb2 import CUDA, NetDef
from opreg.proto.metanet_pb2 import MetaNetDef


def test_a_net_knows_its_blobs():
    net = core.Net("net")
    x, _ = net.AddExternalInputs("x", "unread")
    net.AddExternalOutputs(x.Relu([], "y"))
    assert [net.BlobIsDefined(name) for name in "xyz"] == [True, True, False]
    assert [net.is_external_input(name) for name in "xy"] == [True, False]
    assert (net.NextBlob("y"), net.NextBlob("z"), net.external_outputs) == ("y_2", "z", ["y"])
    assert net.NextName("step") != net.NextName("step")
    with pytest.raises(opreg.Error, match="nothing writes it"):
        net.AddExternalOutputs("z")


def test_empty_scopes_hide_the_outer_ones():
    with core.NameScope("outer"), core.DeviceScope(core.DeviceOption(CUDA, 1)):
        blob = core.ScopedBlobReference("x")
        assert (core.ScopedName("x"), blob.GetNameScope()) == ("outer/x", "outer/")
        with scope.EmptyNameScope(), scope.EmptyDeviceScope():
            assert (scope.CurrentNameScope(), scope.CurrentDeviceScope()) == ("", None)
        assert (scope.CurrentNameScope(), scope.CurrentDeviceScope().device_id) == ("outer/", 1)


def test_a_step_holds_either_nets_or_steps():
    net, other = core.Net("net"), core.Net("other")
    inner = core.to_execution_step(net).AddNet(other)
    outer = core.ExecutionStep("outer").AddSubstep(inner)
    assert [(s.HasNets(), s.HasSubsteps()) for s in (inner, outer)] == [(1, 0), (0, 1)]
    with pytest.raises(opreg.Error, match="has substeps, so it cannot have nets"):
        outer.AddNet(net)
    plan = core.Plan(outer)
    plan.AddNets([net])
    assert [each.name for each in plan.Proto().network] == [net.Name(), other.Name()]


def test_the_cnn_helpers_rarer_layers():
    model = CNNModelHelper()
    x = model.GroupConv("x", "grouped", 4, 6, 1, model.XavierInit, group=2)
    x = model.SpatialGN(model.ConvNd(x, "wide", 6, 8, [3, 1]), "normed", 8, group=2)
    ws = opreg.Workspace({"x": np.random.default_rng(0).random((1, 4, 5, 5), np.float32)}, seed=0)
    ws.run(model.param_init_net)
    ws.run(model.net)
    assert (ws["grouped_w"].shape, ws["normed"].shape) == ((6, 2, 1, 1), (1, 8, 3, 5))
    np.testing.assert_allclose(ws["normed"].reshape(2, -1).mean(1), 0, atol=1e-5)


def test_a_named_export_is_found_by_its_keys():
    init, net = NetDef(), core.Net("net")
    mobile_exporter.add_tensor(init, "w", np.float32([2]))
    workspace.RunNetOnce(init)
    net.Mul(["x", "w"], "y")
    export = predictor_exporter.PredictorExportMeta(net, ["w"], ["x"], ["y"], name="mine")
    meta = predictor_exporter.get_meta_net_def(export)

    assert export.predict_net_name() == "PREDICT_NET_TYPE_mine"
    lists = export.inputs_name(), export.parameters_name(), export.outputs_name()
    assert [predictor_py_utils.GetBlobs(meta, key) for key in lists] == [["x"], ["w"], ["y"]]
    nets = export.global_init_name(), export.predict_init_name(), export.predict_net_name()
    first_ops = [predictor_py_utils.GetNet(meta, key).op[0].type for key in nets]
    assert first_ops == ["Load", "ConstantFill", "Mul"]

    predictor_py_utils.AddNet(meta := MetaNetDef(), "key", net)
    assert predictor_py_utils.GetNet(meta, "key") == net.Proto()


def test_what_scripts_ask_about_the_build():
    core.RefreshRegisteredOperators()
    assert workspace.NumCudaDevices() == workspace.NumGpuDevices()
    assert not (workspace.GetCuDNNVersion() or workspace.has_hip_support or workspace.has_fbgemm)
