"""Building nets, and their protobufs."""

import pickle

import numpy as np
import pytest
from google.protobuf import text_format

import opreg
from opreg import core, utils
from opreg.graph.arguments import argument_values
from opreg.graph.tensors import DTYPE_NAMES, numpy_dtype
from opreg.model_helper import ModelHelper
from opreg.proto import caffe2_pb2


def test_the_wire_format_is_caffe2s_and_unknown_fields_survive():
    op = core.CreateOperator("R", "x", "y", k=[1.0])
    assert op.SerializeToString() == b'\n\x01x\x12\x01y\x1a\x00"\x01R*\x08\n\x01k-\x00\x00\x80?'
    with_unknown = op.SerializeToString() + b"\xf8\x01\x07"
    assert caffe2_pb2.OperatorDef.FromString(with_unknown).SerializeToString() == with_unknown
    assert pickle.loads(pickle.dumps(op)) == op == text_format.Parse(str(op), type(op)())
    assert (caffe2_pb2.CPU, caffe2_pb2.CUDA, caffe2_pb2.TensorProto.FLOAT16) == (0, 1, 12)
    assert {t.name: t.value for t in core.DataType} == dict(caffe2_pb2.TensorProto.DataType.items())


@pytest.mark.parametrize(
    ("value", "field", "stored"),
    [
        (True, "i", 1),
        (np.int32(3), "i", 3),
        (np.float16(0.5), "f", 0.5),
        ("é", "s", "é".encode()),
        ((1, np.int64(2)), "ints", [1, 2]),
        ([1, 2.5], "floats", [1.0, 2.5]),
        (np.eye(2), "floats", [1.0, 0.0, 0.0, 1.0]),
        (["a", b"b"], "strings", [b"a", b"b"]),
    ],
)
def test_an_arguments_field_follows_its_type(value, field, stored):
    assert getattr(utils.MakeArgument("k", value), field) == stored


@pytest.mark.parametrize("value", [{"a": 1}, [1, "a"], 2**70, object()])
def test_an_impossible_argument_is_named(value):
    with pytest.raises(opreg.Error, match="argument 'k'"):
        core.CreateOperator("Relu", "x", "y", k=value)


def test_long_float_lists_keep_every_value():
    values = np.random.default_rng(0).normal(size=5000).astype(np.float32)
    assert np.array_equal(argument_values([utils.MakeArgument("v", values)])["v"], values)


@pytest.mark.parametrize("data_type", DTYPE_NAMES, ids=DTYPE_NAMES.get)
def test_constants_and_tensor_protos_are_exact(data_type):
    dtype = numpy_dtype(data_type)
    source = np.array([[b"", b"\xff"]], object) if dtype.kind == "O" else np.array([[-100, 3]])
    array = (source / 3 if "float" in dtype.name else source).astype(dtype)
    net, ws = core.Net("constant"), opreg.Workspace()
    net.Const(array, "x", dtype)
    ws.run(net)
    for found in (ws["x"], utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(array))):
        assert found.dtype == dtype and np.array_equal(found, array)


def test_scopes_apply_to_strings_and_not_to_references():
    net, device = core.Net("scoped"), core.DeviceOption(caffe2_pb2.CUDA, 1)
    assert device == core.DeviceOption(caffe2_pb2.CUDA, cuda_gpu_id=1)
    with core.NameScope("a"), core.NameScope("b"), core.DeviceScope(device):
        y = net.Add(["x", core.BlobReference("w")], "y")
        automatic = y.Relu()
    first, second = net.Proto().op
    assert (first.input, first.output, first.device_option) == (["a/b/x", "w"], ["a/b/y"], device)
    assert second.input == [y] and str(automatic).startswith("a/b/scoped")
    assert net.Proto().external_input == ["a/b/x", "w"]


def test_names_are_never_handed_out_twice():
    net = core.Net("twice")
    assert core.Net("twice").Name() != net.Name()
    assert len({net.Relu("x"), net.Relu("x"), *net.Split("x", 2)}) == 4


def test_a_misspelt_method_gets_a_suggestion():
    with pytest.raises(AttributeError, match="did you mean 'Sigmoid'"):
        core.Net("typo").Sigmiod("x")


def test_nets_can_be_cloned_and_joined():
    first, second = core.Net("first"), core.Net("second")
    first.Relu("x", "h")
    second.AddExternalOutput(second.Add(["h", "b"], "y"))
    joined = first.Clone("joined", {"x": "input"}).AppendNet(second)
    assert (joined.external_inputs, joined.external_outputs) == (["input", "b"], ["y"])
    assert len(first.Proto().op) == 1


def test_a_clone_renames_blobs_in_nested_nets():
    branch, net = core.Net("branch"), core.Net("outer")
    branch.Negative("x", "y")
    net.If(["condition", "x"], "y", then_net=branch)
    ws = opreg.Workspace({"condition": True, "x": 1.0, "other": 2.0})
    ws.run(net.Clone("renamed", {"x": "other", "y": "z"}))
    assert ws["z"] == -2 and "y" not in ws


def test_a_name_scope_leaves_a_nets_name_alone():
    with core.NameScope("tower"):
        assert core.Net("known_by_this_name").Name() == "known_by_this_name"


@pytest.mark.parametrize(
    ("value", "dtype"), [([2**40], "int64"), ([0.5], "float32"), (np.ones(2), "float32")]
)
def test_constants_have_caffe2s_types(value, dtype):
    net, ws = core.Net("typed"), opreg.Workspace()
    net.Const(value, "x")
    ws.run(net)
    assert ws["x"].dtype == dtype and np.array_equal(ws["x"], value)


def test_seeds_from_definitions_differ_and_ignore_position():
    def seeds(*names):
        net = core.Net("seeded")
        for name in names:
            net.GaussianFill([], name, shape=[2])
        net.set_rand_seed(1, sequence_seed=False, seed_on_op_def=True)
        return {op.output[0]: op.device_option.random_seed for op in net.Proto().op}

    assert seeds("a", "b") == seeds("b", "a")
    assert len(set(seeds("a", "b").values())) == 2


def test_a_net_knows_its_blobs():
    net = core.Net("known")
    with core.NameScope("in"):
        (x,) = net.AddScopedExternalInputs("x")
        y = net.Relu(x, net.NextScopedBlob("x"))
        net.AddScopedExternalOutputs("x_2", "x_2")
    assert (y, y.GetUnscopedName(), net.external_outputs) == ("in/x_2", "x_2", [y])
    assert (net.UsesBlob(x), net.UsesBlob(y), net.UsedBlobNames()) == (True, False, {x, y})
    net.GetBlobRef("in/x_2").Relu()
    assert net.UsesBlob(y)
    net.Proto().op.pop()
    assert not net.UsesBlob(y)
    with pytest.raises(KeyError, match="does not define"):
        net.GetBlobRef("x")
    net.AddArgument("version", 2)
    assert argument_values(net.Proto().arg) == {"version": 2}


def test_devices_and_engines_can_be_asked_about():
    assert core.IsGPUDeviceType(caffe2_pb2.CUDA)
    assert not core.IsGPUDeviceType(caffe2_pb2.CPU)
    assert core.IsOperatorWithEngine("Relu", "DEFAULT")
    assert not core.IsOperatorWithEngine("Relu", "ABSENT")


def test_a_backward_pass_can_be_had_without_a_net():
    forward = [core.CreateOperator("Relu", "x", "y")]
    (op,), gradients = core.GradientRegistry.GetBackwardPass(forward, {"y": "dy"})
    assert (op.type, op.input, gradients["x"]) == ("ReluGradient", ["y", "dy"], op.output[0])


def test_a_model_knows_its_parameters():
    model = ModelHelper("named")
    model.params += [core.BlobReference("w"), core.BlobReference("idle")]
    model.AddGradientOperators([model.net.Relu("w")])
    assert (model.get_name(), model.GetDevices()) == ("named", [])
    assert model.get_param_to_grad(["w", "idle"]) == {"w": "w_grad"}
    assert [info.name for info in model.GetOptimizationParamInfo()] == ["w"]
    model.AddParameter("w")
    with pytest.raises(opreg.Error, match="more than once"):
        model.Validate()
