"""Feeding, fetching and sharing blobs."""

import gc
import os
import threading

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import core, utils, workspace
from opreg.graph.tensors import DTYPE_NAMES, numpy_dtype

BASE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("data_type", DTYPE_NAMES, ids=DTYPE_NAMES.get)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (3, 2)])
def test_round_trip(data_type, shape):
    dtype = numpy_dtype(data_type)
    array = np.array(np.full(shape, b"a\0b" if dtype.kind == "O" else 1), dtype)
    fetched = opreg.Workspace({"x": array})["x"]
    assert (fetched.dtype, fetched.shape) == (dtype, shape)
    assert np.array_equal(fetched, array)


@pytest.mark.parametrize(
    "array",
    [
        BASE[::-1, 1:, ::2],
        np.asfortranarray(BASE),
        BASE.astype(">f4"),
        np.broadcast_to(BASE[0, 0], (5, 4)),
        np.frombuffer(b"\0" + BASE.tobytes(), np.float32, offset=1),
        BASE.astype(ml_dtypes.bfloat16).T,
        np.float32(2.5),
        [[1.5, 2]],
    ],
    ids=[
        "strided",
        "fortran",
        "big-endian",
        "read-only",
        "unaligned",
        "bfloat16",
        "scalar",
        "list",
    ],
)
def test_any_layout_can_be_fed(array):
    ws = opreg.Workspace({"x": array})
    ws.run(core.CreateOperator("Add", ["x", "x"], "x"))
    assert np.array_equal(ws["x"].astype(float), 2 * np.array(array, float))


def test_text_is_stored_as_utf8():
    workspace.FeedBlob("words", np.array(["é", "b"]))
    workspace.FeedBlob("one", b"a\0")
    assert workspace.FetchBlob("words").tolist() == ["é".encode(), b"b"]
    assert workspace.FetchBlob("one") == b"a\0"


@pytest.mark.parametrize(
    ("value", "cause"),
    [(np.zeros(2, complex), "complex128"), ([None], "NoneType"), (np.zeros((1,) * 17), "rank 17")],
)
def test_a_refused_feed_keeps_the_blob(value, cause):
    ws = opreg.Workspace({"x": BASE})
    with pytest.raises(opreg.Error, match=f"'x'.*{cause}"):
        ws["x"] = value
    assert np.array_equal(ws["x"], BASE)


def test_a_workspace_is_a_mapping():
    ws = opreg.Workspace({"weights": BASE, "b": 1})
    del ws["b"]
    assert (list(ws), len(ws), "b" in ws, ws.get("b")) == (["weights"], 1, False, None)
    with pytest.raises(KeyError, match="did you mean 'weights'"):
        ws["wieghts"]


def test_a_blob_may_be_declared_without_a_value():
    ws = opreg.Workspace({"a": 1})
    ws.declare("b")
    assert (list(ws), ws.declared(), ws.is_declared("b")) == (["a"], ["a", "b"], True)
    assert (ws.get("b", 2), ws.pop("b", 3), ws.setdefault("b", 4), ws.pop("b")) == (2, 3, 4, 4)
    ws.discard("b")
    ws.discard("a")
    assert ws.declared() == []


def test_a_miss_does_not_search_a_large_workspace():
    ws = opreg.Workspace({f"blob{i}": 0 for i in range(3000)})
    with pytest.raises(KeyError, match=r"no blob 'blob'$"):
        ws["blob"]


@pytest.mark.parametrize("keys", [[b"a\0\0", b"a\0", b"\0"], [["a\0"], ["\0"]], "a\0"])
def test_strings_keep_their_trailing_zeros(keys):
    expected = np.vectorize(os.fsencode, [object])(np.array(keys, object)).tolist()
    ws, net = opreg.Workspace({"fed": keys}), core.Net("net")
    net.Const(keys, "constant")
    ws.run(net)
    stored = utils.Caffe2TensorToNumpyArray(utils.NumpyArrayToCaffe2Tensor(keys))
    for array in ws["fed"], ws["constant"], opreg.ops.Copy(keys), stored:
        assert array.tolist() == expected


def test_a_check_can_stop_a_run_and_a_negative_count_is_refused():
    net = opreg.Workspace().create_net(core.CreateOperator("Iter", [], "count"))
    with pytest.raises(ZeroDivisionError):
        net.run(10**12, check=lambda: 1 / 0)
    with pytest.raises(opreg.Error, match="-1 times"):
        net.run(-1)


def test_fetched_arrays_are_copies_and_views_outlive_their_blob():
    ws = opreg.Workspace({"x": BASE})
    fetched, view, exported = ws["x"], ws.view("x"), np.from_dlpack(ws.tensor("x"))
    ws.run(core.CreateOperator("Scale", "x", "x", scale=2.0))
    ws["x"] = np.zeros_like(BASE)
    del ws
    gc.collect()
    assert np.array_equal(fetched, BASE)
    assert np.array_equal(view, 2 * BASE)
    assert np.array_equal(exported, 2 * BASE)


def test_only_in_place_operators_write_to_shared_memory():
    mine, ws = BASE.copy(), opreg.Workspace({"other": BASE + 1})
    ws.share("x", mine)
    ws.run(core.CreateOperator("Negative", "x", "x"))
    ws.run(core.CreateOperator("Copy", "other", "x"))
    assert np.array_equal(mine, -BASE)


def test_dlpack_goes_both_ways_with_torch():
    torch = pytest.importorskip("torch")
    mine, ws = torch.ones(4, dtype=torch.bfloat16), opreg.Workspace()
    ws.share("x", mine)
    ws.run(core.CreateOperator("Scale", "x", "x", scale=3.0))
    assert mine.tolist() == [3] * 4
    assert torch.from_dlpack(ws.tensor("x")).data_ptr() == mine.data_ptr()
    with pytest.raises(opreg.Error, match="contiguous"):
        ws.share("x", torch.ones(2, 3).T)


def test_a_table_can_live_in_a_memmap(tmp_path):
    path = tmp_path / "table"
    table = np.memmap(path, np.float32, "w+", shape=(1000, 4))
    ws = opreg.Workspace({"ids": [7], "grad": np.ones((1, 4), "f"), "lr": np.float32([-2])})
    update = core.CreateOperator("SparseSGD", ["table", "ids", "grad", "lr"], "table")
    ws.share("table", table)
    ws.run(update)
    table.flush()
    assert np.flatnonzero(np.fromfile(path, np.float32)).tolist() == [28, 29, 30, 31]
    ws.share("table", np.memmap(path, np.float32, "r", shape=(1000, 4)))
    with pytest.raises(opreg.Error, match="read-only"):
        ws.run(update)


def test_each_thread_has_its_own_current_workspace():
    seen = []
    with workspace.WorkspaceGuard("mine"):
        workspace.FeedBlob("x", 1)
        thread = threading.Thread(target=lambda: seen.append(workspace.CurrentWorkspace()))
        thread.start()
        thread.join()
    assert (seen, workspace.HasBlob("x")) == (["default"], False)
    with pytest.raises(opreg.Error, match="create_if_missing"):
        workspace.SwitchWorkspace("absent")


def test_nets_are_created_once_and_run_by_name():
    net = core.Net("count")
    net.Add(["x", "one"], "x")
    workspace.blobs.update(x=np.float32(0), one=np.float32(1))
    with pytest.raises(opreg.Error, match="CreateNet"):
        workspace.RunNet(net)
    workspace.CreateNet(net)
    with pytest.raises(opreg.Error, match="overwrite"):
        workspace.CreateNet(net)
    workspace.RunNet(net.Name(), 5)
    assert workspace.blobs["x"] == 5


def test_shapes_are_inferred_without_running():
    net = core.Net("shapes")
    net.Unique(net.Cast(net.FC(["x", "w", "b"], "y"), "ids", to=core.DataType.INT32), "unique")
    shapes, types = workspace.InferShapesAndTypes([net], {"x": [2, 3], "w": [5, 3], "b": [5]})
    assert (shapes["y"], types["ids"], "unique" in shapes) == ([2, 5], core.DataType.INT32, False)


def test_caffe2s_workspace_object_runs_plans():
    net, plan, ws = core.Net("double"), core.Plan("thrice"), workspace.C.Workspace()
    net.Add(["x", "x"], "x")
    plan.AddStep(core.execution_step("step", net, num_iter=3))
    ws.create_blob("x").feed(np.float32([1]))
    ws.run(plan)
    assert ws.blobs["x"].fetch() == 8


def test_a_benchmark_prints_what_it_returns(capsys):
    net = core.Net("timed")
    net.ConstantFill([], "x", shape=[1]).Relu([], "y")
    workspace.CreateNet(net)
    times = workspace.BenchmarkNet(net.Name().encode(), 1, 2, True)
    lines = capsys.readouterr().out.splitlines()
    assert all(f"{ms:.4f} ms" in line for ms, line in zip(times, lines, strict=True))
    assert [line.split()[-1] for line in lines[1:]] == ["ConstantFill", "Relu"]


@pytest.mark.parametrize("flag", ["--caffe2_omp_num_threads=3", "--caffe2_omp_num_threads 3"])
def test_global_init_sets_the_threads(flag, threads):
    threads(1)
    workspace.GlobalInit(["caffe2", *flag.split(), "--caffe2_log_level=0"])
    assert opreg.get_num_threads() == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: workspace.RunNet(object()), "a net or its name, got object"),
        (lambda: workspace.RunOperatorOnce(b"junk"), "not a serialized OperatorDef"),
    ],
)
def test_misuse_of_caffe2s_functions(call, message):
    with pytest.raises(opreg.Error, match=message):
        call()
