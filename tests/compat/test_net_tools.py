"""Caffe2's tools for reading and editing a net."""

import sys

import numpy as np
import pytest

import opreg
from opreg import core
from opreg.compat import net_printer
from opreg.proto.caffe2_pb2 import CPU, CUDA


@pytest.fixture
def net():
    net = core.Net("net")
    net.Relu("x", "x")
    net.Exp("x", "a")
    net.Sqr("other", "b")
    net.Add(["a", "b"], "a")
    return net


def test_versions_of_blobs(net):
    ssa, versions = core.get_ssa(net)
    assert versions == {"x": 1, "other": 0, "a": 2, "b": 1}
    assert ssa[3] == ([("a", 1), ("b", 1)], [("a", 2)])
    assert core.get_undefined_blobs(ssa) == {"x", "other"}
    assert core.get_output_producers(ssa)["a", 1] == 1
    assert core.get_op_ids_in_path(ssa, versions, ["x", "b"], ["a"]) == [1, 3]
    assert core.get_ssa([net, net.Proto()])[1] == {"x": 2, "other": 0, "a": 4, "b": 2}


def test_an_operator_is_put_between_a_blob_and_some_readers(net):
    shift = core.CreateOperator("Add", ["x", "shift"], "shifted")
    with pytest.raises(opreg.Error, match="reads 'x'"):
        net.reroute_tensor("x", shift, [net.Proto().op[2]])
    net.reroute_tensor("x", shift, [net.Proto().op[1]])
    ws = opreg.Workspace({"x": [-5.0], "shift": [1.0], "other": [0.0]})
    ws.run(net)
    assert ws["a"] == pytest.approx(np.e) and net.is_external_input("shift")


def test_operators_are_named_after_their_lines():
    net, first = core.Net("net"), sys._getframe().f_lineno
    net.Sqr("x", "x")
    net.Sqr("x", "x")
    net.AddGradientOperators(["x"])  # Puts copies before both.
    net.PopulateProtoWithFileName()
    names = [op.name for op in net.Proto().op if op.type == "Sqr"]
    here = "test_operators_are_named_after_their_lines"
    assert names == [f"{__file__}:{first + i}:{here}" for i in (1, 2)]


def test_devices_are_compared_by_what_they_name():
    equal, option = core.device_option_equal, core.DeviceOption
    assert equal(option(CPU, 5), option(CPU, random_seed=1, node_name="a"))
    assert not equal(option(CUDA, 0), option(CUDA, 1)) and not equal(option(CUDA), option(CPU))
    assert not equal(option(CPU), option(CPU, node_name="a"), ignore_node_name=False)
    assert not equal(option(CPU), option(CPU, random_seed=1), ignore_random_seed=False)


def test_no_net_needs_copies_between_devices(net):
    second = core.Net("second")
    with core.DeviceScope(core.DeviceOption(CUDA, 1)):
        second.Relu("a", "b")
    copies, places = core.InjectDeviceCopiesAmongNets([net, second])
    assert [each.Proto().op for each in copies] == [net.Proto().op, second.Proto().op]
    assert (places["a"].device_type, places["b"].device_id) == (CPU, 1)


def test_a_plan_prints_as_a_program():
    branch, net = core.Net("branch"), core.Net("printed")
    branch.Cast("x", "y", to="two\nlines")
    net.GivenTensorFill([], "x", values=[0.1] * 17, shape=[17])
    net.If("go", [], then_net=branch.Proto())
    assert net_printer.to_string(core.Plan(core.execution_step("s", net, num_iter=2))) == (
        "with step('s', num_iter=2):\n"
        "  # net: printed\n"
        f"  x = GivenTensorFill([], values=[{'0.1, ' * 16}...], shape=[17])\n"
        "  If([go])\n"
        "  with then_net:\n"
        "    y = Cast([x], to='two\\nlines')"
    )
    with pytest.raises(opreg.Error, match="got str"):
        net_printer.to_string("net")
