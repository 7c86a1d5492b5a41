"""Caffe2's smaller functions, in its modules for workspaces and for tests."""

import importlib
import unittest

import numpy as np
import pytest
from hypothesis import given

import opreg
from opreg import core, utils, workspace
from opreg.compat.modules import MODULES
from opreg.compat.testing import device_checker, gradient_checker, hip_test_util, test_util
from opreg.compat.testing import hypothesis_test_util as hu


def test_every_mapped_module_exists():
    for name in MODULES.values():
        if ".onnx" not in name:
            assert importlib.import_module(name).__doc__


def test_a_workspace_handle_feeds_fetches_and_removes():
    handle = workspace.C.Workspace()
    handle.feed_blob("x", [1, 2])
    assert handle.fetch_blob("x").tolist() == [1, 2]
    assert handle.blobs["x"].is_tensor() and not handle.create_blob("empty").is_tensor()
    handle.remove_blob("x")
    assert (handle.has_blob("x"), handle.has_blob("empty")) == (False, True)


def test_running_operators_in_the_current_workspace():
    count = core.CreateOperator("Iter", [], "count")
    double = core.CreatePythonOperator(lambda x, y: y[0].feed(2 * x[0].data), "count", "twice")
    workspace.RunOperatorMultiple(count, 3)
    workspace.RunOperatorsOnce([count, double])
    assert workspace.FetchBlobs(["count", "twice"]) == [4, 8]
    utils.ResetBlobs(["count"])
    workspace.CreateBlob("later")
    assert (workspace.Blobs(), list(workspace.blobs)) == (["count", "later", "twice"], ["twice"])


def test_the_root_folder_outlives_a_reset(tmp_path):
    workspace.ResetWorkspace(tmp_path / "root")
    workspace.ResetWorkspace()
    workspace.FeedBlob("x", 1)
    workspace.RunOperatorOnce(core.CreateOperator("Save", "x", [], db="saved"))
    assert workspace.RootFolder() == str(tmp_path / "root")
    assert (tmp_path / "root/saved").exists()


def test_random_inputs_go_only_where_no_operator_writes():
    net = core.Net("net")
    net.Gather([net.Relu("x", "y"), "ids"], "z")
    workspace.FillRandomNetworkInputs(net, [[[2, 3]], [[9], [4]]], [["float"], ["float", "long"]])
    found = {name: (x.shape, x.dtype) for name, x in workspace.blobs.items()}
    assert found == {"x": ((2, 3), np.float32), "ids": ((4,), np.int64)}
    assert {workspace.GetNetName(each) for each in (net, net.Proto(), str(net))} == {net.Name()}


def test_types_without_shapes_are_refused():
    with pytest.raises(opreg.Error, match="blob_types needs blob_dimensions"):
        workspace.InferShapesAndTypes([], blob_types={"x": core.DataType.INT32})


def test_comparing_operators_and_reading_their_arguments():
    first, second = (core.CreateOperator("Scale", "x", "y", name=n, scale=2.0) for n in "ab")
    assert utils.OpAlmostEqual(first, second, "name") and not utils.OpAlmostEqual(first, second)
    assert utils.ArgsToDict([*first.arg, utils.MakeArgument("f", [0.5])]) == {
        "scale": 2,
        "f": [0.5],
    }
    with pytest.raises(ValueError, match="size: expected 2, got 1"):
        utils.raiseIfNotEqual(1, 2, "size")


def test_the_helpers_of_test_util(monkeypatch):
    test_util.randBlobsFloat32(["a", "b"], 2, 3, offset=5)
    assert all(x.shape == (2, 3) and x.min() >= 5 for x in workspace.FetchBlobs(["a", "b"]))
    assert abs(test_util.rand_array(50)).max() <= 0.5
    assert test_util.str_compare(b"a", "a") and test_util.numOps(core.Net("net")) == 0
    workspace.GlobalInit(test_util.get_default_test_flags())
    monkeypatch.delenv("CAFFE2_RUN_FLAKY_TESTS", raising=False)
    folders = []

    class Case(test_util.TestCase):
        def test_folder(self):
            folders.append(self.make_tempdir())
            assert folders[0].is_dir() and not workspace.Blobs()

        test_flaky = test_util.caffe2_flaky(lambda self: self.fail())

    result = unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    assert result.wasSuccessful() and len(result.skipped) == 1 and not folders[0].exists()


def test_the_checkers_helpers():
    net, x = core.Net("net"), np.float32([-1, 2])
    net.Relu("x", "y")
    (relu,) = net.Proto().op
    assert device_checker.DeviceChecker(0, hu.device_options).CheckNet(net, {"x": x})
    assert [op.type for op in gradient_checker.getGradientForOp(relu)[0]] == ["ReluGradient"]
    assert hu.runOpOnInput(hu.cpu_do, relu, [x])[0].tolist() == [0, 2]
    assert hip_test_util.run_in_hip(hu.cpu_do, [hu.hip_do]) and hu.to_float32(0.1) != 0.1
    with hu.temp_workspace():
        workspace.FeedBlob("x", x)
    assert not workspace.HasBlob("x")


@given(hu.tensor1d(2, 3), hu.tensors1d(2), hu.lengths_tensor(), hu.sparse_segmented_tensor())
def test_the_strategies_draw_parts_that_fit(vector, pair, with_lengths, with_segments):
    assert vector.shape in [(2,), (3,)] and pair[0].shape == pair[1].shape
    assert len(with_lengths[0]) == with_lengths[1].sum()
    data, indices, segments = with_segments
    assert indices.max() < len(data) and indices.shape == segments.shape
