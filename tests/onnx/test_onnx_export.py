"""Exported models give in ONNX Runtime what they give here."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import opreg
from opreg import brew, model_helper
from opreg.cli import main
from opreg.core import CreateOperator as Op
from opreg.graph.shapes import TensorType
from opreg.graph.tensors import data_type_of
from opreg.inference.optimizing import rewrite
from opreg.io import save_net
from opreg.proto.caffe2_pb2 import NetDef
from opreg.testing.cases import Draw, Mode
from opreg.testing.checks import Trial
from opreg.testing.records import records_of
from opreg.testing.tolerances import assert_close

onnx = pytest.importorskip("onnx")
ort = pytest.importorskip("onnxruntime")

from onnx.reference import ReferenceEvaluator  # noqa: E402

from opreg.onnx import backend, export_model, frontend, import_model  # noqa: E402
from opreg.onnx.exporter import model as exporter  # noqa: E402
from opreg.onnx.exporter.table import RULES  # noqa: E402


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, ["CPUExecutionProvider"])


def run_here(net, blobs, outputs):
    workspace = opreg.Workspace(blobs)
    workspace.run(net)
    return [workspace[name] for name in outputs]


def assert_agree(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted)


def doubled(inputs):
    return {name: x.repeat(2, 0) if x.ndim else x for name, x in inputs.items()}


# Every rule, on the cases of its operator's record.


def check_case(trial, fed):
    """Return whether the case was exported, with the inputs in `fed` and the rest as weights."""
    net, inputs = NetDef(op=[trial.op]), {name: trial.feeds[name] for name in fed}
    for count in range(len(trial.op.output), 0, -1):  # A rule may leave out trailing outputs.
        outputs = trial.op.output[:count]
        try:
            model = export_model(trial.feeds, net, inputs, outputs=outputs)
            break
        except opreg.Error as error:
            if "cannot be exported" not in str(error):
                raise
    else:
        return False
    expected = run_here(net, trial.feeds, outputs)
    if any(x.dtype.name == "bfloat16" for x in [*trial.feeds.values(), *expected]):
        runner = ReferenceEvaluator(model)  # ONNX Runtime's Python API has no bfloat16.
    else:
        runner = session(model)
    assert_agree(runner.run(None, inputs), expected)
    try:
        expected = run_here(net, trial.feeds | doubled(inputs), outputs)
    except opreg.Error:
        return True  # The arguments or the weights fix the first dimension.
    assert_agree(runner.run(None, doubled(inputs)), expected)
    return True


def choose_dtype(record):
    preferred = [np.dtype(name) for name in ("float32", "int32", "bool", "float64")]
    return next((dtype for dtype in preferred if dtype in record.dtypes), record.dtypes[0])


@pytest.mark.parametrize("name", sorted(RULES))
def test_rule(name):
    exported = []

    @settings(max_examples=int(os.environ.get("OPREG_EXAMPLES", 6)), phases=[Phase.generate])
    @given(st.data())
    def check(data):
        records = records_of(name)
        record = records[data.draw(st.integers(1, len(records))) - 1]
        dtype = choose_dtype(record)
        trial = Trial(record, record.cases(Draw(data.draw, dtype, Mode.ORDINARY)), dtype)
        names = tuple(trial.feeds)
        for fed in dict.fromkeys([names, names[:1], names[1:] or names]):
            try:
                exported.append(bool(fed) and check_case(trial, fed))
            except Exception as error:
                shapes = {blob: (x.dtype.name, x.shape) for blob, x in trial.feeds.items()}
                raise AssertionError(f"{error}; fed {fed} of {shapes}, {trial.args}") from error

    for attempt in range(5):  # Some rules refuse most cases.
        seed(int(os.environ.get("OPREG_SEED", 0)) + 1000 * attempt)(check)()
        if any(exported):
            break
    assert any(exported)


# Whole models.


def check_model(weights, ops, inputs, outputs=("y",)):
    """The net has no name, and declares nothing."""
    net = NetDef(op=ops)
    model = export_model(weights, net, inputs)
    onnx.checker.check_model(model, full_check=True)
    for batch in inputs, doubled(inputs):
        assert_agree(session(model).run(None, batch), run_here(net, weights | batch, outputs))
    return model


def dims(value):
    return [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_four_spatial_axes_are_exported_imported_and_optimized(order):
    m = model_helper.ModelHelper("nd", arg_scope={"order": order})
    h = m.Scale(brew.conv(m, "x", "conv", 3, 4, [2, 1, 3, 2], pad=1), "scaled", scale=2.0)
    h = brew.max_pool(m, h, "max", kernels=[3, 2, 2, 2], stride=2, cover_all=True)
    h = brew.conv_transpose(m, h, "up", 4, 2, [2] * 4, strides=[2, 1, 1, 2])
    h = brew.average_pool(m, h, "mean", kernel=2, pads=[1, 0, 0, 1, 0, 1, 0, 0])
    m.Mul([h, brew.max_pool(m, h, "peak", global_pooling=True)], "y")
    weights, inputs = made_by(m.param_init_net), {"x": normal(2, 3, 4, 3, 2, 3)}
    model = check_model(weights, m.Proto().op, inputs)
    (expected,) = run_here(m.net, weights | inputs, ["y"])
    assert_close(backend.run_model(model, [inputs["x"]])[0], expected)
    workspace = opreg.Workspace(weights)
    net = rewrite(m.Proto(), workspace, ["x"], ["y"], consume=True).net
    assert "Scale" not in [op.type for op in net.op]
    assert_close(run_here(net, dict(workspace) | inputs, ["y"])[0], expected)


def classifier(order="NCHW"):
    """Return a model, and an input for it."""
    m = model_helper.ModelHelper("cnn", arg_scope={"order": order})
    m.param_init_net.Proto().device_option.random_seed = 1
    h = brew.conv(m, "x", "h", 3, 8, kernel=3, pad=1)
    h = brew.relu(m, brew.spatial_bn(m, h, "bn", 8, is_test=True), "bn")
    h = brew.max_pool(m, h, "pool", kernel=3, stride=2, legacy_pad=3)
    h = brew.concat(m, [h, brew.average_pool(m, h, "mean", kernel=3, pad=1)], "both")
    h = brew.dropout(m, h, "both", is_test=True)
    brew.softmax(m, brew.fc(m, h, "scores", 16 * 4 * 4, 10), "y")
    return m, normal(2, 3, 8, 8) if order == "NCHW" else normal(2, 8, 8, 3)


def made_by(init_net):
    workspace = opreg.Workspace(seed=0)
    workspace.run(init_net)
    return dict(workspace)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
def test_a_network_keeps_its_names_and_a_dynamic_batch(order):
    m, x = classifier(order)
    graph = check_model(made_by(m.param_init_net), m.net.Proto().op, {"x": x}).graph
    assert [(v.name, dims(v)) for v in graph.input] == [("x", ["batch", *x.shape[1:]])]
    assert [(v.name, dims(v)) for v in graph.output] == [("y", ["batch", 10])]


def test_round_trip():
    m, x = classifier()
    weights = made_by(m.param_init_net)
    predictor = opreg.Predictor(*import_model(export_model(weights, m.net, {"x": x[:1]})))
    assert_agree(predictor.run({"x": x}), run_here(m.net, weights | {"x": x}, ["y"]))


def test_an_imported_model_is_exported_again():
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 19]>
        net (float[n, 3] x) => (float[n, 3] y) <int64[1, 1] row = {-1}> {
            sizes = Shape (x)
            halves = ConstantOfShape <value = float[1] {0.5}> (sizes)
            last = GatherND (x, row)
            y = ScatterND (halves, row, last)
        }""")
    again, inputs = export_model(*import_model(model), {"x": normal(2, 3)}), {"x": normal(5, 3)}
    assert_agree(session(again).run(None, inputs), session(model).run(None, inputs))


@pytest.mark.parametrize("size", [6, 7, 8])
@pytest.mark.parametrize("pad", [0, 1])
@pytest.mark.parametrize(
    ("op_type", "args"),
    [("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})],
)
def test_caffe_pooling(op_type, args, pad, size):
    op = Op(op_type, "x", "y", kernel=3, stride=2, pad=pad, legacy_pad=3, **args)
    check_model({}, [op], {"x": normal(1, 2, size, size + 1)})


def test_legacy_broadcasting_is_by_axis_where_numpy_would_also_fit():
    op = Op("Add", ["x", "b"], "y", broadcast=1, axis=1)
    check_model({"b": normal(3)}, [op], {"x": normal(2, 3, 3, 3)})


def test_sequences_may_vary_in_steps_and_in_batch():
    weights = {"table": normal(9, 5), "w": normal(1, 16, 5), "r": normal(1, 16, 4)}
    net = NetDef(op=[Op("Gather", ["table", "ids"], "x"), Op("LSTM", ["x", "w", "r"], "y")])
    model = export_model(weights, net, {"ids": np.zeros((3, 2), np.int64)})
    inputs = {"ids": np.arange(20).reshape(4, 5) % 9}
    assert_agree(session(model).run(None, inputs), run_here(net, weights | inputs, ["y"]))


def test_blobs_overwritten_in_place():
    ops = [Op("Copy", "x", "y"), Op("Relu", "x", "x"), Op("Sub", ["x", "y"], "x")]
    net = NetDef(op=ops, external_input=["x", "x"], external_output=["x", "y", "y"])
    x = normal(4)
    model = export_model(None, net, {"x": x})
    assert [v.name for v in (*model.graph.input, *model.graph.output)] == ["x", "x_1", "y"]
    assert_agree(session(model).run(None, {"x": x}), [np.maximum(-x, 0), normal(4)])


def test_random_fills_are_run_and_a_placeholder_is_replaced():
    init = NetDef(op=[Op("XavierFill", [], name, shape=[3, 3]) for name in "xw"])
    model = export_model(init, NetDef(op=[Op("FC", ["x", "w"], "y")]), {"x": normal(1, 3)})
    (w,) = map(onnx.numpy_helper.to_array, model.graph.initializer)
    assert w.std() > 0
    assert_agree(session(model).run(None, {"x": normal(5, 3)}), [normal(5, 3) @ w.T])


def test_only_what_the_outputs_need_is_exported():
    m, x = classifier()
    m.AddGradientOperators(
        [m.net.AveragedLoss(m.net.LabelCrossEntropy(["y", "label"], "l"), "loss")]
    )
    weights = made_by(m.param_init_net)
    model = export_model(weights, m.net, {"x": x}, outputs="pool")
    assert [node.op_type for node in model.graph.node][-2:] == ["Relu", "MaxPool"]


@pytest.mark.parametrize("op_type", ["CosineSimilarity", "Moments"])
def test_halves_do_not_overflow_within_an_operator(op_type):
    x = np.float16([[300, -1, 2, 5]] + [[1, 2, 3, 4]] * 7)
    blobs = ("x", ["mean", "y"]) if op_type == "Moments" else (["x", "x"], "y")
    net = NetDef(op=[Op(op_type, *blobs)])
    model = export_model(None, net, {"x": x}, outputs="y")
    results = ReferenceEvaluator(model).run(None, {"x": x})  # It computes in true float16.
    assert_agree(results, run_here(net, {"x": x}, ["y"]))


def test_state_is_carried_by_an_input_and_an_output():
    net, x = NetDef(op=[Op("Add", ["total", "x"], "total")]), normal(2)
    model = export_model({"total": x}, net, {"x": x, "total": x})
    assert_agree(session(model).run(["total_1"], {"x": x, "total": 2 * x}), [3 * x])


def test_a_net_with_state_warns():
    net = NetDef(op=[Op("Add", ["total", "x"], "total")])
    with pytest.warns(opreg.OpregWarning, match=r"changes \['total'\]"):
        export_model({"total": normal(2)}, net, {"x": normal(2)})


@pytest.mark.parametrize("lengths", [[0, 3, 0, 0, 2, 0], [0, 0], [], [4000, 1]])
@pytest.mark.parametrize("op_type", ["SparseLengthsSum", "SparseLengthsMean"])
def test_lookups_in_a_half_table(op_type, lengths):
    """The shapes alone are enough, although lengths of zero do not add up to three ids."""
    weights = {"table": normal(50, 24).astype(np.float16)}
    net = NetDef(op=[Op(op_type, ["table", "ids", "lengths"], "y")])
    types = {"ids": TensorType(data_type_of("int64"), (3,)), "lengths": np.zeros(3, np.int32)}
    model = export_model(weights, net, types)
    (table,) = (each for each in model.graph.initializer if each.name == "table")
    assert table.data_type == onnx.TensorProto.FLOAT16
    inputs = {"ids": np.arange(sum(lengths)) % 50, "lengths": np.array(lengths, np.int32)}
    assert_agree(session(model).run(None, inputs), run_here(net, weights | inputs, ["y"]))


def test_all_that_cannot_be_exported_is_in_one_error(tmp_path):
    ops = [
        Op("IndexHash", "ids", "a", modulo=5),
        Op("Dropout", "x", ["b", "mask"]),
        Op("LRN", "b", ["c", "scale"], size=3, alpha=1.0, beta=0.5),
        Op("Relu", "scale", "d"),
        Op("Frobnicate", "c", "e"),
        Op("Tanh", "e", "f"),
        Op("BatchInverse", "f", "g"),
    ]
    inputs = {"ids": np.arange(3), "x": normal(1, 2, 3, 3)}
    with pytest.raises(opreg.Error) as error:
        export_model(None, NetDef(op=ops), inputs, tmp_path / "model.onnx")
    assert str(error.value) == (
        "these operators cannot be exported: BatchInverse, Dropout without is_test, Frobnicate, "
        "IndexHash, LRN with output 1 in use"
    )
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({}, None, r"an example or a shape for the inputs \['x'\]"),
        ({"z": normal(1, 3)}, None, r"no input 'z'; it takes \['x'\]"),
        ({"x": normal(1, 3)}, ["z"], "no blob 'z'"),
        ({"x": normal(1, 4)}, None, r"FC \(operator 0 of the net\)"),
        ({"x": np.zeros(3, complex)}, None, "example for 'x'"),
    ],
)
def test_mistakes(inputs, outputs, message):
    net = NetDef(op=[Op("FC", ["x", "w"], "y")])
    with pytest.raises(opreg.Error, match=message):
        export_model({"w": normal(2, 3)}, net, inputs, outputs=outputs)


def test_an_init_net_may_not_touch_files(tmp_path):
    init = NetDef(op=[Op("Save", [], [], db=str(tmp_path / "db"), absolute_path=1)])
    with pytest.raises(opreg.Error, match="allow_external"):
        export_model(init, NetDef(op=[Op("Relu", "x", "y")]), {"x": normal(1)})


def test_large_weights_become_external_data(tmp_path, monkeypatch):
    m, x = classifier("NHWC")
    weights, path = made_by(m.param_init_net), tmp_path / "model.onnx"
    whole = export_model(weights, m.net, {"x": x}).ByteSize()
    monkeypatch.setattr(exporter, "MAX_MESSAGE_BYTES", whole - 1)
    with pytest.raises(opreg.Error, match="needs a path"):
        export_model(weights, m.net, {"x": x})
    export_model(weights, m.net, {"x": x}, path)
    assert sorted(os.listdir(tmp_path)) == ["model.onnx", "model.onnx.data"]
    assert path.stat().st_size < whole / 2
    onnx.checker.check_model(path, full_check=True)
    expected = run_here(m.net, weights | {"x": x}, ["y"])
    assert_agree(session(path).run(None, {"x": x}), expected)
    assert_agree(opreg.Predictor(*import_model(path)).run({"x": x}), expected)


def test_a_failed_write_leaves_the_old_model(tmp_path):
    m, x = classifier()
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    (tmp_path / "model.onnx.data").mkdir()
    with pytest.raises(opreg.Error, match=r"cannot write .*model\.onnx\.data"):
        export_model(m.param_init_net, m.net, {"x": x}, path, external_data=True)
    assert path.read_bytes() == b"old"
    assert len(os.listdir(tmp_path)) == 2


def test_an_old_model_is_never_beside_new_weights(tmp_path, monkeypatch):
    net, x, path = NetDef(op=[Op("FC", ["x", "w"], "y")]), normal(1, 99), tmp_path / "model.onnx"
    export_model({"w": normal(9, 99)}, net, {"x": x}, path, external_data=True)
    replace, had_model = os.replace, {}

    def watched(source, target):
        replace(source, target)
        had_model[os.path.basename(target)] = path.exists()

    monkeypatch.setattr(os, "replace", watched)
    export_model({"w": normal(20, 99)}, net, {"x": x}, path, external_data=True)
    assert had_model == {"model.onnx.data": False, "model.onnx": True}
    assert_agree(session(path).run(None, {"x": x}), [x @ normal(20, 99).T])


def test_caffe2_frontend():
    m, x = classifier()
    init, net = m.param_init_net.Proto(), m.net.Proto()
    value_info = {
        "x": (onnx.TensorProto.FLOAT, (1, 3, 8, 8)),
        "y": (onnx.TensorProto.FLOAT, (1, 10)),
    }
    model = frontend.Caffe2Frontend.caffe2_net_to_onnx_model(net, init, value_info)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    assert_agree(session(model).run(None, {"x": x}), run_here(net, weights | {"x": x}, ["y"]))
    assert {each.name for each in frontend.caffe2_init_net_to_initializer(init)} <= set(weights)
    with pytest.raises(opreg.Error, match=r"value_info\['x'\]"):
        frontend.caffe2_net_to_onnx_graph(net, init, {"x": (1, 3, 8, 8)})


def test_caffe2_module_paths():
    code = """
import opreg.compat
opreg.compat.install()
import caffe2.python.onnx.backend
from caffe2.python.onnx import frontend
print(frontend.__name__, caffe2.python.onnx.backend.__name__)
"""
    names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert names == ["opreg.onnx.frontend", "opreg.compat.onnx_backend"]


# The command line.


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run commands in a folder that has a model. Each gives its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    m, x = classifier()
    save_net(m.param_init_net, "init.pb")
    save_net(m.net, "predict.pb")
    np.save("x.npy", x)
    return lambda command: (main(command.split()), *capsys.readouterr())


EXPORT = "convert init.pb predict.pb -o m.onnx"


def test_convert_compares_with_onnx_runtime(cli):
    status, out, err = cli(f"{EXPORT} --input x=x.npy --output scores y")
    assert (status, err) == (0, "")
    differences = dict(re.findall(r"(\w+): largest difference from ONNX Runtime (\S+),", out))
    assert list(differences) == ["scores", "y"]
    assert max(map(float, differences.values())) < 1e-4
    assert "Not compared" in cli(f"{EXPORT} --shape x=1,3,8,8")[1]


@pytest.mark.filterwarnings("default::opreg.errors.OpregWarning")
def test_convert_warns_of_a_wrong_result(cli, monkeypatch):
    monkeypatch.setitem(RULES, "Relu", lambda g, op, x: g.Abs(x))
    assert "'y' differs from ONNX Runtime's" in cli(f"{EXPORT} --input x=x.npy")[2]


def test_commands_take_an_onnx_file(cli):
    cli(f"{EXPORT} --shape x=1,3,8,8")
    expected = session("m.onnx").run(None, {"x": np.load("x.npy")})
    assert cli("convert m.onnx")[:2] == (0, "Wrote m_init_net.pb and m_predict_net.pb\n")
    assert cli("convert m.onnx -o w.npz net.pbtxt") == (0, "", "")
    for files in "m.onnx", "m_init_net.pb m_predict_net.pb", "w.npz net.pbtxt":
        assert cli(f"run {files} --input x=x.npy -o y.npy") == (0, "", "")
        assert_agree([np.load("y.npy")], expected)
    for options, batch in ("", 1), ("--input x=x.npy", 2), ("--shape x=5,3,8,8", 5):
        report = json.loads(cli(f"inspect m.onnx --json {options}")[1])
        assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": [batch, 10]}]
    assert json.loads(cli("bench m.onnx --runs 2 --json")[1])["runs"] == 2
    assert cli("draw m.onnx -o m.dot") == (0, "", "")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (EXPORT, "the model needs --input x=FILE.npy"),
        (f"{EXPORT} other.pb --input x=x.npy", "one file"),
        ("convert predict.pb --input x=x.npy -o net.pbtxt", "for converting to ONNX"),
        ("convert init.pb predict.pb --input x=x.npy -o none/m.onnx", "cannot write"),
    ],
)
def test_convert_mistakes(cli, command, message):
    status, _, err = cli(command)
    assert status == 1
    assert message in err


def test_commands_without_the_onnx_package(cli, monkeypatch):
    cli(f"{EXPORT} --shape x=1,3,8,8")
    monkeypatch.setitem(sys.modules, "onnx", None)
    for command in "inspect m.onnx", f"{EXPORT} --input x=x.npy":
        assert "pip install 'opreg[onnx]'" in cli(command)[2]
