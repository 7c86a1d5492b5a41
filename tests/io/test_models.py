import gzip
import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
from paths import DATA

import opreg
from opreg import brew, core, model_helper, net_drawer, workspace
from opreg.core import CreateOperator
from opreg.io import load_model, load_net, save_net, save_weights
from opreg.io.models import weights_to_net
from opreg.predictor import mobile_exporter, predictor_exporter, predictor_py_utils
from opreg.predictor_constants import predictor_constants
from opreg.proto.caffe2_pb2 import CPU, CUDA, NetDef
from opreg.proto.wire import delimited

X = np.float32([[1, 2, 3]])
WEIGHTS = {"w": np.float32([[1, 0, 0], [0, -1, 1]]), "b": np.float32([10, 20])}
Y = [[11, 21]]
TEXT = """# Says cuda_gpu_id, "once
name: "cuda_gpu_id é"
op { input: "x" output: "y" type: "Relu" device_option { device_type: 1 cuda_gpu_id: 3 } }
"""


pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")


def nets():
    return weights_to_net(WEIGHTS), NetDef(op=[CreateOperator("FC", ["x", "w", "b"], "y")])


def predict(*sources, **options):
    return opreg.Predictor(*sources, **options).run([X])[0].tolist()


def field(number, *parts):
    return b"".join(delimited(number, *parts))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_old_text_in_any_encoding(encoding, newline):
    mark = "\ufeff" * ("16" in encoding)
    Path("net.pb").write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    net = load_net("net.pb")
    assert (net.name, net.op[0].device_option.device_id) == ("cuda_gpu_id é", 3)


@pytest.mark.parametrize("text", [False, True])
def test_round_trip(text):
    net = weights_to_net({"é": np.float32([0.1, -0.0, np.inf, 1e-45]), "s": np.array([b"\xff\"'"])})
    save_net(net, "net", text)
    assert Path("net").read_bytes().isascii() == text
    assert load_net("net").SerializeToString() == net.SerializeToString()


def test_unknown_fields_survive_in_binary():
    data = nets()[1].SerializeToString() + field(77, b"from the future")
    save_net(load_net(data), "net.pb")
    assert Path("net.pb").read_bytes() == data
    with pytest.warns(opreg.OpregWarning, match="only the binary form keeps"):
        save_net(load_net(data), "net.pbtxt")


def test_long_float_lists_are_read_exactly():
    values = np.random.default_rng(0).random(250_000, np.float32)
    net = weights_to_net({"a": values, "small": values[:3], "b": values[::-1]})
    net.op[2].arg[1].ints.extend([1, 2, 3, 4])  # The floats no longer reach the argument's end.
    assert load_net(net.SerializeToString()) == net


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html>Not Found</html>", "HTML"),
        (b"\x08\x07" + field(2, b"pytorch") + field(7, field(2, b"graph")), "ONNX"),
        (field(1, b"LeNet") + field(100, field(1, b"conv1"), field(2, b"Convolution")), "Caffe 1"),
        (field(1, b"LeNet") + field(2, field(4, b"conv1"), b"\x28\x04"), "Caffe 1"),
        (b'name: "LeNet"\nlayer {\n  type: "Convolution"\n}\n', "Caffe 1"),
        (pickle.dumps({}), "pickle"),
        (gzip.compress(b"net", mtime=0), "gzip"),
        (nets()[0].SerializeToString()[:-3], "truncated"),
        (TEXT.encode()[:-3], "truncated or invalid at line 3"),
        (b'op {\n  inptu: "x"\n}', 'line 2: .*no field named "inptu"'),
        (TEXT.encode("latin-1"), "neither UTF-8 nor UTF-16"),
        (field(2, field(1, b"\xff"), field(4, b"Relu")), "not UTF-8|damaged"),
        (b'op { type: "If" arg { n { ' * 30 + b"} } }" * 30, "nested more than"),
        (b'op { type: "If" arg { n { ' * 3000, "nested more than"),
    ],
    ids=range(15),
)
def test_a_wrong_file_is_told_for_what_it_is(data, message):
    Path("net.pb").write_bytes(data)
    with pytest.raises(opreg.Error, match=f"cannot read 'net.pb': .*({message})"):
        load_net("net.pb")


def test_files_that_cannot_be_nets_are_not_read():
    with open("sparse.pb", "wb") as stream:
        stream.truncate(2**31)
    cases = {
        "sparse.pb": "limited to 2 GiB",
        os.devnull: "a device",
        ".": "directory",
        "no": "No such",
    }
    for path, message in cases.items():
        with pytest.raises(opreg.Error, match=message):
            load_model(path)


@pytest.mark.parametrize("first", ["init.pb", "init.pbtxt", "w.npz", "w.safetensors", "w.minidb"])
def test_two_files_in_either_order(first):
    init, net = nets()
    save_net(init, first) if first.startswith("init") else save_weights(WEIGHTS, first)
    save_net(net, "predict")
    assert predict(first, "predict") == predict("predict", first) == Y


def test_an_untidy_model_runs_with_one_warning():
    init, net = nets()
    init.op.append(CreateOperator("ConstantFill", [], "x", shape=[1]))
    net.external_input.extend(["x", "w", "b", "x"])
    net.op[0].engine = "CUDNN"
    for each in init, net:
        each.device_option.device_type = CUDA
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert predict(net.SerializeToString(), init.SerializeToString()) == Y
    assert ["running on the CPU" in str(warning.message) for warning in caught] == [True]


def nested(op):
    return CreateOperator("If", "condition", [], then_net=NetDef(op=[op]))


def test_missing_operators_are_listed_before_anything_runs():
    init, net = nets()
    init.op.extend([CreateOperator("Save", "w", [], db="ran"), CreateOperator("Foo", [], "f")])
    net.op.extend([CreateOperator("Bar", "y", "z"), nested(CreateOperator("Baz", [], "z"))])
    with pytest.raises(opreg.Error, match="lacks: Bar, Baz, Foo"):
        opreg.Predictor(init, net, allow_external=True)
    assert os.listdir() == []


@pytest.mark.parametrize(
    "op_type",
    [
        "Save",
        "Load",
        "Checkpoint",
        "DBExists",
        "CreateDB",
        "TensorProtosDBInput",
        "Python",
        "Allreduce",
    ],
)
def test_a_model_is_data(op_type):
    op = CreateOperator(op_type, "w", [], db="written")
    for position, extra in (0, op), (1, op), (1, nested(nested(op))):
        pair = nets()
        pair[position].op.append(extra)
        with pytest.raises(opreg.Error, match=f"uses {op_type}, .*allow_external"):
            opreg.Predictor(*pair)
    assert os.listdir() == []


def test_a_trusted_model_may_load_its_weights():
    save_weights(WEIGHTS, "w.minidb")
    init = NetDef(op=[CreateOperator("Load", [], ["w", "b"], db="w.minidb")])
    assert predict(init, nets()[1], allow_external=True) == Y


@pytest.fixture
def trained():
    """A model whose batch-norm statistics are not among its `params`, an input and its output."""
    model = model_helper.ModelHelper("model")
    hidden = brew.spatial_bn(
        model, brew.conv(model, "x", "c", 1, 2, kernel=1), "n", 2, is_test=True
    )
    brew.fc(model, hidden, "y", 8, 3)
    workspace.RunNetOnce(model.param_init_net)
    workspace.FeedBlob("n_rm", np.float32([3, -1]))
    workspace.FeedBlob("x", x := np.arange(8, dtype=np.float32).reshape(2, 1, 2, 2))
    workspace.RunNetOnce(model.net)
    assert "n_rm" not in model.params
    return model, x, workspace.FetchBlob("y")


def test_mobile_exporter(trained):
    model, x, y = trained
    init, net = mobile_exporter.Export(workspace, model.net, model.params)
    assert (net.external_input[0], net.external_output) == ("x", ["y"])
    np.testing.assert_allclose(workspace.Predictor(init, net).run([x])[0], y, atol=1e-5)


def test_mobile_exporter_saves_the_statistics_of_batch_renormalization():
    model, ws = model_helper.ModelHelper("model"), opreg.Workspace()
    brew.batch_renorm(model, "x", "y", 3)
    ws.run(model.param_init_net)
    ws["y_rm"] = X[0] - 1
    net, _ = model_helper.ExtractPredictorNet(model.Proto(), ["x"], ["y"])
    (y,) = opreg.Predictor(*mobile_exporter.Export(ws, net, model.params)).run([X])
    np.testing.assert_allclose(y, [[1, 1, 1]], atol=1e-4)


@pytest.mark.parametrize(("db_type", "name"), [("minidb", ""), ("lmdb", "named")])
def test_predictor_exporter(trained, db_type, name):
    model, x, y = trained
    export = predictor_exporter.PredictorExportMeta(
        model.net, model.params, ["x"], ["y"], name=name
    )
    predictor_exporter.save_to_db(db_type, "model", export)
    workspace.ResetWorkspace()
    net = predictor_exporter.prepare_prediction_net("model", db_type)
    workspace.FeedBlob("x", x)
    workspace.RunNet(net)
    np.testing.assert_array_equal(workspace.FetchBlob("y"), y)
    np.testing.assert_allclose(opreg.Predictor("model").run([x])[0], y, atol=1e-5)


def test_a_device_scope_replaces_an_exported_predictors_devices(trained):
    model, x, y = trained
    for op in model.Proto().op:
        op.device_option.device_type = CUDA
    export = predictor_exporter.PredictorExportMeta(model.net, model.params, ["x"], ["y"])
    predictor_exporter.save_to_db("minidb", "model", export)
    with core.DeviceScope(core.DeviceOption(CPU)):
        meta = predictor_exporter.load_from_db("model", "minidb")
        net = predictor_exporter.prepare_prediction_net("model", "minidb")
    ops = [*net.Proto().op, *(op for entry in meta.nets for op in entry.value.op)]
    assert {op.device_option.device_type for op in ops} == {CPU}
    workspace.FeedBlob("x", x)
    workspace.RunNet(net)
    np.testing.assert_array_equal(workspace.FetchBlob("y"), y)


def test_a_predictor_that_caffe2_exported():
    assert predict(DATA / "predictor_caffe2.minidb") == Y
    meta = predictor_exporter.load_from_db(DATA / "predictor_caffe2.minidb", "minidb")
    workspace.RunNetOnce(predictor_py_utils.GetNet(meta, predictor_constants.GLOBAL_INIT_NET_TYPE))
    assert workspace.FetchBlob("b").tolist() == [10, 20]


def test_an_exported_predictor_is_data_too():
    workspace.RunNetOnce(nets()[0])
    extra = NetDef(op=[CreateOperator("Save", "w", [], db="written")])
    export = predictor_exporter.PredictorExportMeta(nets()[1], "wb", "x", "y", extra_init_net=extra)
    predictor_exporter.save_to_db("minidb", "model", export)
    with pytest.raises(opreg.Error, match="uses Save"):
        predictor_exporter.prepare_prediction_net("model", "minidb")
    with pytest.raises(opreg.Error, match="uses Save"):
        opreg.Predictor("model")
    assert os.listdir() == ["model"]


def test_a_meta_net_is_filled_and_read_by_key():
    workspace.RunNetOnce(nets()[0])
    export = predictor_exporter.PredictorExportMeta(nets()[1], "wb", "x", "y", name="n")
    meta, utils = predictor_exporter.get_meta_net_def(export), predictor_py_utils
    utils.AddBlobs(meta, export.inputs_name(), ["z"])
    utils.AddPlan(meta, "plan", plan := core.Plan("plan").Proto())
    meta.applicationSpecificInfo.add(key="owner", value="us")
    assert utils.GetBlobs(meta, utils.get_comp_name("INPUTS_BLOB_TYPE", "n")) == ["x", "z"]
    assert (utils.GetPlan(meta, "plan"), utils.GetPlan(meta, "other")) == (plan, None)
    assert utils.GetApplicationSpecificInfo(meta, "owner") == "us"


def test_net_drawer_takes_styles_and_lists_a_plans_nets():
    net = core.Net("net")
    net.Relu("x", "y")
    op_node = net_drawer.GetOpNodeProducer(True, color="red")
    blob_node = net_drawer.GetBlobNodeProducer(color="blue")
    op, *blobs = net_drawer.GetPydotGraph(net, None, "LR", op_node, blob_node).get_nodes()
    assert (op.get_color(), op.get_label()) == ("red", r'"Relu (op#0)\ny"')
    assert [blob.get_color() for blob in blobs] == ["blue", "blue"]
    plan = core.Plan(core.execution_step("step", net))
    assert list(net_drawer.GetOperatorMapForPlan(plan).values()) == [net.Proto().op]


def test_net_drawer():
    net = core.Net("a:net")
    net.Add([net.Relu('<b>"x":1', "h"), net.Relu(net.Relu("h", "h2"), "h2")], "y")
    graph = net_drawer.GetPydotGraph(net)
    assert (len(graph.get_nodes()), len(graph.get_edges())) == (9, 9)
    assert r'label="<b>\"x\":1"' in graph.to_string()
    for minimal, edges in (False, 4), (True, 3):
        graph = net_drawer.GetPydotGraphMinimal(net.Proto().op, minimal_dependency=minimal)
        assert len(graph.get_edges()) == edges
    plan = core.Plan(core.execution_step("outer", [core.execution_step("inner", net, 3)]))
    assert len(net_drawer.GetPlanGraph(plan).get_nodes()) == 4
