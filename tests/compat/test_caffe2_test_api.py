"""Caffe2's test utilities: they pass what is right, and fail what is wrong."""

import runpy
import shutil
import unittest

import numpy as np
import pytest
from hypothesis import given, settings
from paths import DATA

import opreg
from opreg import core, workspace
from opreg.compat.testing import gradient_checker
from opreg.compat.testing import hypothesis_test_util as hu
from opreg.compat.testing import serialized_test_util as serial
from opreg.testing import CheckFailure

X = np.float32([[0.5, -1.0], [2.0, 0.25]])
EXP = core.CreateOperator("Exp", "x", "y")
opreg.register_operator("TestBadSquare", gradient=lambda x, y, dy: x * dy)(lambda x: x * x)


class TestChecks(hu.HypothesisTestCase):
    @given(x=hu.tensor(), **hu.gcs)
    def test_a_right_operator(self, x, gc, dc):
        self.assertReferenceChecks(
            gc,
            EXP,
            [x, np.e],
            lambda x, base: [base**x],
            output_to_grad="y",
            grad_reference=lambda dy, outputs, inputs: [dy * outputs[0]],
        )
        self.assertGradientChecks(gc, EXP, [x], 0, [0])
        self.assertDeviceChecks(dc, EXP, [x], [0])
        self.assertValidationChecks(gc, EXP, [x], lambda x, y: self.assertTrue((y > x).all()))
        self.assertRunOpRaises(gc, EXP, [x.astype(bool)], regexp="bool")

    @given(inputs=hu.sparse_lengths_tensor(allow_empty=True), **hu.gcs_cpu_only)
    def test_a_sparse_gradient(self, inputs, gc, dc):
        op = core.CreateOperator("SparseLengthsSum", ["table", "ids", "lengths"], "y")
        self.assertGradientChecks(gc, op, inputs, 0, [0])

    @given(inputs=hu.segmented_tensor())
    def test_sorted_segments_skip_no_id(self, inputs):
        data, ids = inputs
        self.assertEqual((len(ids), set(ids)), (len(data), set(range(ids[-1] + 1))))

    def test_wrong_ones(self):
        bad = core.CreateOperator("TestBadSquare", "x", "y")
        with self.assertRaisesRegex(AssertionError, "output y: 4 of 4"):
            self.assertReferenceChecks(hu.cpu_do, EXP, [X], lambda x: [x])
        with self.assertRaisesRegex(AssertionError, "gradient of x"):
            self.assertGradientChecks(hu.cpu_do, bad, [X], 0, [0])
        with self.assertRaises(AssertionError):
            self.assertRunOpRaises(hu.cpu_do, EXP, [X])
        self.assertFalse(
            gradient_checker.GradientChecker(0.05, 0.005).CheckSimple(bad, [X], 0, [0])[0]
        )

    def test_a_reference_must_cover_the_outputs(self):
        op = core.CreateOperator("Split", "x", ["a", "b"], axis=0)
        with self.assertRaisesRegex(AssertionError, "gives 1 outputs"):
            self.assertReferenceChecks(hu.cpu_do, op, [X], lambda x: [x[:1]])
        self.assertReferenceChecks(hu.cpu_do, op, [X], lambda x: [x[1:]], outputs_to_check=[1])

    def test_neither_curvature_nor_a_kink_excuses_a_wrong_gradient(self):
        opreg.register_operator("TestBadExp", gradient=lambda x, y, dy: 1.02 * y * dy)(
            lambda x: np.exp(x)
        )
        opreg.register_operator("TestBadAbs", gradient=lambda x, y, dy: 9 * dy)(
            lambda x: np.abs(x) + 1
        )
        for name, x in (("TestBadExp", np.float32([2, 3])), ("TestBadAbs", np.float32([0]))):
            with self.assertRaisesRegex(AssertionError, "gradient of x"):
                self.assertGradientChecks(
                    hu.cpu_do, core.CreateOperator(name, "x", "y"), [x], 0, [0]
                )
        self.assertGradientChecks(hu.cpu_do, EXP, [np.float32([2, 3])], 0, [0])

    def test_its_own_workspace(self):
        self.ws.create_blob("x").feed(X)
        self.ws.run(EXP)
        np.testing.assert_allclose(self.ws.blobs["y"].fetch(), np.exp(X), rtol=1e-6)


def test_whole_nets():
    nets = [core.Net("a"), core.Net("b"), core.Net("c")]
    outputs = [[nets[0].Sqr("x")], [nets[1].Mul(["x", "x"])], [nets[2].TestBadSquare("x")]]
    checker = gradient_checker.NetGradientChecker
    checker.Check(nets[0], outputs[0], {"x": X}, "x", step_size=0.01)
    checker.CompareNets(nets[:2], outputs[:2], [0], ["x"], {"x": X})
    with pytest.raises(CheckFailure, match="x of net 2"):
        checker.CompareNets(nets, outputs, [0], ["x"], {"x": X})


def run_recorded(op, reference):
    class Recorded(serial.SerializedTestCase):
        @serial.given(x=hu.tensor(elements=hu.floats(1, 2)), **hu.gcs)
        def test(self, x, gc, dc):
            self.assertReferenceChecks(gc, op, [x], lambda x: [reference(x)])

    result = unittest.TestResult()
    Recorded("test").run(result)
    return "".join(text for _, text in result.failures + result.errors)


def test_a_recording_catches_a_change_that_the_reference_shares(tmp_path, monkeypatch):
    factor = [2]
    opreg.register_operator("TestDrifting")(lambda x: factor[0] * x)
    op = core.CreateOperator("TestDrifting", "x", "y")
    monkeypatch.setenv("OPREG_RECORDINGS", str(tmp_path))
    assert not run_recorded(op, lambda x: 2 * x) and not list(tmp_path.iterdir())
    with monkeypatch.context() as patch:
        patch.setenv("OPREG_RECORD", "1")
        assert not run_recorded(op, lambda x: 2 * x)
    assert not run_recorded(op, lambda x: 2 * x)
    assert "the operator is" in run_recorded(EXP, np.exp)
    factor[0] = 3
    assert "against the recording" in run_recorded(op, lambda x: 3 * x)


def test_a_recording_of_format_1_still_opens(tmp_path, monkeypatch):
    stored = tmp_path / "test_caffe2_test_api.Recorded.test.npz"
    shutil.copy(DATA / "recording_v1.npz", stored)
    monkeypatch.setenv("OPREG_RECORDINGS", str(tmp_path))
    assert [call.op.type for call in serial._read(stored)] == ["Exp"] * 3
    assert not run_recorded(EXP, np.exp)


def test_importing_the_utilities_lifts_the_deadline_and_keeps_other_settings():
    settings.register_profile("hurried", deadline=1, max_examples=7)
    settings.load_profile("hurried")
    try:
        runpy.run_path(hu.__file__)
        assert (settings().deadline, settings().max_examples) == (None, 7)
    finally:
        settings.load_profile("opreg")


def test_a_nets_gradient_is_checked_with_the_workspaces_parameters():
    net = core.Net("net")
    net.Mul([net.TestBadSquare("x"), "w"], "y")
    workspace.FeedBlob("w", X)
    gradient_checker.NetGradientChecker.Check(net, ["y"], {"x": X}, "w", step_size=0.01)
    with pytest.raises(CheckFailure):
        gradient_checker.NetGradientChecker.Check(net, ["y"], {"x": X}, "x", step_size=0.01)
