"""Caffe2's smaller names for building nets: scopes, steps, fills and parameters."""

import numpy as np

import opreg
from opreg import brew, core, scope
from opreg.cnn import CNNModelHelper
from opreg.model_helper import ParameterInfo


def test_scopes_are_read_and_emptied():
    device = core.DeviceOption(0, random_seed=3)
    with scope.NameScope("outer"), scope.DeviceScope(device):
        assert (scope.CurrentNameScope(), scope.CurrentDeviceScope()) == ("outer/", device)
        assert core.ScopedName("x") == "outer/x"
        with scope.EmptyNameScope(), scope.EmptyDeviceScope():
            assert (scope.CurrentNameScope(), scope.CurrentDeviceScope()) == ("", None)
        assert (scope.CurrentNameScope(), scope.CurrentDeviceScope()) == ("outer/", device)


def test_a_net_becomes_a_step_and_a_step_stays_itself():
    net = core.Net("net")
    step = core.to_execution_step(net)
    assert step.HasNets() and not step.HasSubsteps() and step.Nets() == [net]
    assert core.to_execution_step(step) is step


def test_a_new_operator_is_known_with_or_without_a_refresh():
    opreg.register_operator("TestKnownAtOnce")(lambda x: x)
    assert core.IsOperator("TestKnownAtOnce")
    core.RefreshRegisteredOperators()
    assert core.IsOperator("TestKnownAtOnce")


def test_the_fills_and_devices_of_a_cnn_model():
    model = CNNModelHelper()
    model.FC("x", "a", 3, 50, model.XavierInit, model.ConstantInit(2))
    model.FC("a", "b", 50, 2, model.MSRAInit, model.ZeroInit)
    fills = [op.type for op in model.param_init_net.Proto().op]
    assert fills == ["XavierFill", "ConstantFill", "MSRAFill", "ConstantFill"]
    workspace = opreg.Workspace(seed=0)
    workspace.run(model.param_init_net)
    assert np.all(workspace["a_b"] == 2) and not workspace["b_b"].any()
    assert isinstance(model.get_param_info("a_w"), ParameterInfo)
    assert [core.IsGPUDeviceType(d.device_type) for d in (model.CPU, model.GPU)] == [False, True]


def test_brew_exports_its_layers_and_nothing_that_it_imports():
    assert {"Register", "arg_scope", "fc", "has_helper", "unpool"} <= set(brew.__all__)
    assert not {"Layer", "dense", "with_defaults"} & set(brew.__all__)
