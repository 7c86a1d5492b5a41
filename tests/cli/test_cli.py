import json
import os
import re
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from paths import DATA, ROOT

import opreg
from opreg.cli import main
from opreg.core import CreateOperator
from opreg.io import load_net, load_weights, save_net, save_weights
from opreg.io.models import weights_to_net
from opreg.proto.caffe2_pb2 import NetDef

rng = np.random.default_rng(0)
WEIGHTS = {
    name: rng.standard_normal(shape, np.float32)
    for name, shape in {"k": (4, 2, 3, 3), "c": (4,), "w": (5, 36), "b": (5,)}.items()
}
X = rng.standard_normal((2, 2, 5, 5), np.float32)
OPS = [
    CreateOperator("Conv", ["x", "k", "c"], "h", kernel=3),
    CreateOperator("Relu", "h", "h"),
    CreateOperator("FC", ["h", "w", "b"], "y"),
]
MODEL = "init.pb predict.pb"
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


@pytest.fixture(autouse=True)
def model_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_net(weights_to_net(WEIGHTS), "init.pb")
    save_net(NetDef(op=OPS), "predict.pb")
    np.save("x.npy", X)


@pytest.fixture
def cli(capsys):
    """Run a command that must succeed, and return what it printed."""

    def run(command):
        status, printed = main(command.split()), capsys.readouterr()
        assert (status, printed.err) == (0, "")
        return printed.out

    return run


def expected(name):
    ws = opreg.Workspace(WEIGHTS | {"x": X})
    ws.run(OPS)
    return ws[name]


def test_as_a_program():
    def call(*args):
        return subprocess.run(
            [sys.executable, "-m", "opreg", *args], capture_output=True, text=True
        )

    assert call("--version").stdout == f"opreg {opreg.__version__}\n"
    wrong = call("run", "init.pb", "--inptu")
    assert (wrong.returncode, len(wrong.stderr.splitlines())) == (2, 1)


@pytest.mark.parametrize("command", ["run", "inspect", "draw", "bench", "convert"])
def test_help(command, capsys):
    for args in ["--help"], [command, "--help"]:
        with pytest.raises(SystemExit, match="0"):
            main(args)
        assert command in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["", "--no-optimize"])
def test_run(cli, flags):
    assert cli(f"run predict.pb init.pb --input x=x.npy {flags}").startswith("y: float32[2, 5]\n[[")
    cli(f"run {MODEL} --input x=x.npy --output h --output y -o out {flags}")
    cli(f"run {MODEL} --input x=x.npy -o y.npy {flags}")
    with np.load("out") as outputs:
        np.testing.assert_allclose(outputs["h"], expected("h"), atol=1e-4)
    np.testing.assert_allclose(np.load("y.npy"), expected("y"), atol=1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"run {MODEL}", "needs --input x=FILE.npy"),
        ("run predict.pb --input x=x.npy", "or else its init net"),
        ("exec .", "no script '.'"),
        (f"run {MODEL} --input z=x.npy", "no input 'z'; it takes ['x']"),
        (f"run {MODEL} --input x=x.npy x=x.npy", "given twice"),
        (f"run {MODEL} --input x=init.pb", "not a .npy file"),
        (f"run {MODEL} --input x=pickled.npy", "pickled"),
        (f"run {MODEL} --input x=flat.npy", "Conv"),
        (f"run {MODEL} --input x=x.npy --output z", "no blob 'z'"),
        (f"run {MODEL} --input x=x.npy -o absent/out.npz", "cannot write 'absent/out.npz'"),
        ("run init.pb absent.pb", "cannot read 'absent.pb'"),
        ("run saver.pb predict.pb --input x=x.npy", "--allow-external"),
        ("bench saver.pb predict.pb --input x=x.npy", "--allow-external"),
        ("convert saver.pb -o w.npz", "--allow-external"),
        (f"bench {MODEL}", "needs --shape x=DIMS"),
        (f"bench {MODEL} --shape x=999999999,999999999,99", "too large"),
        (f"draw {MODEL} -o graph.jpg", "must end in"),
        ("convert predict.pb -o w.npz", "not an init net"),
        (f"convert {MODEL} -o init.pb ./init.pb", "the same file"),
        (f"convert {MODEL} -o both.pb", "needs two files"),
        (f"convert {MODEL} -o w.npz absent/predict.pb", "cannot write 'absent/predict.pb'"),
        (f"convert {MODEL} -o absent/w.npz again.pb", "cannot write 'absent/w.npz'"),
        ("inspect w.minidb --shape x=1", "are for a model"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(command, message, capsys):
    np.save("flat.npy", X.ravel())
    np.save("pickled.npy", np.array([{}]))
    saver = weights_to_net(WEIGHTS)
    saver.op.append(CreateOperator("Save", "w", [], db="written"))
    save_net(saver, "saver.pb")
    save_weights(WEIGHTS, "w.minidb")
    before = sorted(os.listdir())
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("opreg: error: ") and message in line
    assert sorted(os.listdir()) == before


def test_a_placeholder_gives_a_shape_but_is_not_taken_for_the_input(cli):
    save_net(weights_to_net(WEIGHTS | {"x": 0 * X}), "init.pb")
    assert "Parameters: 261\nFLOPs: 3,312" in cli(f"inspect {MODEL}")
    assert "One call" in cli(f"bench {MODEL} --runs 1")
    cli(f"run {MODEL} --input x=x.npy -o y.npy")
    np.testing.assert_allclose(np.load("y.npy"), expected("y"), atol=1e-4)
    with pytest.raises(opreg.OpregWarning, match="without --input x="):
        main(f"run {MODEL}".split())


def test_inspect_a_model(cli):
    report = json.loads(cli(f"inspect {MODEL} --shape x=2,2,5,5 --json"))
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": [2, 2, 5, 5]}]
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": [2, 5]}]
    assert [op["parameters"] for op in report["operators"]] == [76, 0, 185]
    assert [op["flops"] for op in report["operators"]] == [2 * 72 * 18, 0, 2 * 2 * 36 * 5]
    assert "Parameters: 261\nFLOPs: 3,312" in cli(f"inspect {MODEL} --input x=x.npy")
    assert "Parameters: 261\nFLOPs: unknown" in cli(f"inspect {MODEL}")


def test_inspect_counts_every_kind_of_product_and_follows_small_constants(cli):
    ops = [
        CreateOperator("ConvTranspose", ["x", "k"], "up", kernel=3),
        CreateOperator("BatchMatMul", ["x", "x"], "square", trans_a=1),
        CreateOperator("GivenTensorInt64Fill", [], "dims", shape=[2], values=[8, 5]),
        CreateOperator("Reshape", ["x", "dims"], ["flat", "old"]),
        CreateOperator("MatMul", ["flat", "w"], "y"),
    ]
    save_net(NetDef(op=ops), "predict.pb")
    report = json.loads(cli(f"inspect {MODEL} --shape x=1,4,2,5 --json"))
    flops = [2 * 40 * 18, 2 * 100 * 2, 0, 0, 2 * 8 * 5 * 36]
    assert [op["flops"] for op in report["operators"]] == flops


def test_inspect_runs_nothing_and_obeys_no_name(cli):
    ops = [CreateOperator("Novel", "x", "\x1b[2J"), CreateOperator("Save", "x", [], db="written")]
    save_net(NetDef(op=ops), "odd.pb")
    printed = cli("inspect odd.pb --shape x=2")
    assert "Not in opreg: Novel\nNeed --allow-external: Save" in printed
    assert r"\x1b[2J" in printed and not os.path.exists("written")


def test_inspect_other_files(cli):
    for name in "checkpoint_v1", "predictor_caffe2":
        shutil.copy(DATA / f"{name}.minidb", name)
    blobs = json.loads(cli("inspect checkpoint_v1 --json"))["blobs"]
    assert {"name": "int16", "dtype": "int16", "shape": [2, 3], "bytes": 12} in blobs
    assert "16 blobs" in cli("inspect checkpoint_v1")
    assert "FLOPs: 12" in cli("inspect predictor_caffe2")
    transaction = opreg.core.C.create_db("minidb", "data", opreg.core.C.Mode.new).new_transaction()
    for key in "abc":
        transaction.put(key, b"\x0a\x04\x10\x02\x20\x07")  # One int32 scalar.
    transaction.commit()
    assert "0       int32[]\n\nThat is the first of 3 records" in cli("inspect data")


@needs_graphviz
def test_draw(cli):
    names = ['"quoted" -> }', "<img src='x'/> &amp;", r"\N\n\\", "a:b é"]
    ops = [CreateOperator("Relu", x, y) for x, y in zip(["y", *names], names, strict=False)]
    save_net(NetDef(op=OPS + ops), "predict.pb")
    svg = ElementTree.fromstring(cli(f"draw {MODEL} --shape x=2,2,5,5"))
    texts = [" ".join((each.text or "").split()) for each in svg.iterfind(".//{*}text")]
    assert {"Conv", "k 4×2×3×3", "h 2×4×3×3", names[-1]} <= set(texts)
    assert {f"{name} 2×5" for name in names[:-1]} <= set(texts)
    cli(f"draw {MODEL} --horizontal -o graph.png")
    assert Path("graph.png").read_bytes().startswith(b"\x89PNG")


def test_draw_without_graphviz(cli, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    cli(f"draw {MODEL} -o graph.dot")
    assert "op0 -> op1" in Path("graph.dot").read_text()
    assert main(f"draw {MODEL}".split()) == 1
    assert "install graphviz" in capsys.readouterr().err


def test_bench(cli):
    command = f"bench {MODEL} --shape x=2,2,5,5 --runs 3"
    assert "One call: median" in cli(command)
    report = json.loads(cli(f"{command} --no-optimize --json --trace trace.json"))
    assert [op["type"] for op in report["operators"]] == ["Conv", "Relu", "FC"]
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["cat"] == "operator"] == [
        op.type for op in OPS
    ] * 3


def test_an_onnx_model_declares_types_and_sizes(cli, capsys):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 8, opset_import: ["" : 18]>
        g (int64[1, 2] ids) => (float[1, 2] y) <float[1] table = {1}> {y = Gather(table, ids)}"""
    onnx.save(onnx.parser.parse_model(text), "model.onnx")
    cli("bench model.onnx --shape ids=4,2 --runs 1")
    cli("bench model.onnx --shape ids=4,3 --runs 1 --free-axes")
    assert main(["bench", "model.onnx", "--shape", "ids=4,3"]) == 1
    assert "size 2 on axis 1" in capsys.readouterr().err


def test_convert_through_every_format(cli):
    files = ["init.pb", "a.pbtxt", "b.npz", "c.safetensors", "d.minidb", "e.lmdb", "f.pb"]
    for source, target in pairwise(files):
        cli(f"convert {source} -o {target}")
    assert load_net("a.pbtxt") == load_net("init.pb")
    cli("convert f.pb -o last --to npz")
    assert {k: v.tolist() for k, v in load_weights("last").items()} == {
        k: v.tolist() for k, v in WEIGHTS.items()
    }


def test_convert_keeps_what_is_no_array_or_says_so(cli):
    shutil.copy(DATA / "checkpoint_v1.minidb", "a")
    cli("convert a -o b.lmdb")
    ws = opreg.Workspace({"keys": np.array([9, 7])})
    ws.run(CreateOperator("Load", [], [], db="b.lmdb", load_all=1))
    ws.run(CreateOperator("IndexGet", ["index", "keys"], "ids"))
    assert ws["ids"].tolist() == [2, 1] and ws.random_state.seed == 5
    with pytest.raises(opreg.OpregWarning, match="left out 'index', 'mutex'"):
        main(["convert", "a", "-o", "init.pb"])


def test_convert_an_exported_predictor_to_two_nets(cli):
    shutil.copy(DATA / "predictor_caffe2.minidb", "exported")
    cli("convert exported -o i.pb p.pbtxt")
    assert opreg.Predictor("i.pb", "p.pbtxt").run([np.float32([[1, 2, 3]])])[0].tolist() == [
        [11, 21]
    ]


@needs_graphviz
def test_the_commands_in_the_docs(cli):
    page = (ROOT / "docs" / "command-line.md").read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.M | re.S)
    printed = ""
    for language, code in blocks:
        if language == "python":
            exec(code, {})
        elif language == "sh":
            printed = "".join(cli(line.removeprefix("opreg ")) for line in code.splitlines())
        else:
            assert code == printed
