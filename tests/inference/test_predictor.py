"""What a Predictor costs: copies of the weights, and built nets."""

import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg import core
from opreg.inference import predictor as module
from opreg.io import models, save_weights

pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")

ONE = np.ones(1, np.float32)


@pytest.fixture
def sessions(monkeypatch):
    """Every session that is built."""
    built, build = [], module.Session
    monkeypatch.setattr(module, "Session", lambda *args: built.append(build(*args)) or built[-1])
    return built


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.parametrize("file", ["w.npz", "w.safetensors", "w.minidb", "w.lmdb"])
def test_a_table_goes_from_its_file_to_the_net_without_a_copy(file, sessions, monkeypatch):
    table = np.arange(10_000_000, dtype=np.float32).reshape(-1, 4)
    save_weights({"table": table, "unused": ONE}, file)
    net, addresses, load = core.Net("net"), [], models.load_blobs
    net.Gather(["table", "ids"], "rows")

    def spy(path):
        checkpoint = load(path)
        addresses.append(checkpoint.blobs["table"].ctypes.data)
        return checkpoint

    monkeypatch.setattr(models, "load_blobs", spy)
    tracemalloc.start()
    (rows,) = opreg.Predictor(file, net).run([np.array([1])])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows.tolist() == [[4, 5, 6, 7]] and peak < 1.5 * table.nbytes
    assert [sessions[0].workspace.view("table").ctypes.data] == addresses
    assert "unused" not in sessions[0].workspace


def test_a_checkpoint_may_hold_an_index():
    ws, init, net = opreg.Workspace({"keys": np.int64([7, 9])}), core.Net("init"), core.Net("net")
    init.IndexLoad([init.LongIndexCreate([], "index"), "keys"], "index")
    init.Save("index", [], db="saved")
    ws.run(init)
    net.IndexGet(["index", "x"], "ids")
    assert opreg.Predictor("saved", net).run([np.int64([9, 7])])[0].tolist() == [2, 1]


def test_an_onnx_model_is_taken_by_path_or_as_bytes():
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 18]>
        g (float[1, 2] x) => (float[1, 2] y) <float[2] w = {1, 2}> {y = Add(x, w)}""")
    onnx.save(model, "model.onnx")
    for source in "model.onnx", model.SerializeToString():
        assert opreg.Predictor(source).run([np.ones((1, 2), "f4")])[0].tolist() == [[2, 3]]
        assert [op.output for op in opreg.io.load_model(source).init_net.op] == [["w"]]
    with pytest.raises(opreg.Error, match="size 2 on axis 1"):
        opreg.Predictor("model.onnx").run([np.ones((1, 1), "f4")])


def test_a_thread_for_each_request_builds_one_net(sessions):
    net = core.Net("net")
    net.Negative("x", "y")
    predictor = opreg.Predictor(net)
    with pytest.raises(opreg.Error):
        predictor.run([b"text"])
    assert [in_a_new_thread(predictor.run, [i * ONE]) for i in range(3)] == [[0], [-1], [-2]]
    assert len(sessions) == 1


def test_calls_at_once_have_a_net_each_and_one_copy_of_the_weights(sessions):
    init, net, together = core.Net("init"), core.Net("net"), threading.Barrier(3, timeout=30)
    init.ConstantFill([], "w", shape=[1], value=2.0)
    net.Python(lambda inputs, outputs: together.wait())(["x"], [])
    net.Mul(["x", "w"], "y")
    predictor = opreg.Predictor(init, net, allow_external=True)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda i: predictor.run([i * ONE])[0].item(), range(6)))
    assert results == [0, 2, 4, 6, 8, 10] and len(sessions) == 3
    assert len({each.workspace.view("w").ctypes.data for each in sessions}) == 1


def test_a_net_that_carries_state_keeps_it_for_each_thread():
    init, net = core.Net("init"), core.Net("net")
    init.ConstantFill([], "total", shape=[1], value=0.0)
    net.Add(["total", "x"], "total")
    predictor = opreg.Predictor(init, net, outputs="total")
    totals = [predictor.run([ONE]), in_a_new_thread(predictor.run, [ONE]), predictor.run([ONE])]
    assert totals == [[1], [1], [2]]


def test_ctrl_c_while_optimizing_never_leaves_a_net_without_its_weights(monkeypatch):
    def interrupt(*args, **options):
        raise KeyboardInterrupt

    net = core.Net("net")
    net.Negative("x", "y")
    predictor = opreg.Predictor(net)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, "rewrite", interrupt)
        predictor.run([ONE])
    with pytest.raises(opreg.Error, match="load it again"):
        predictor.run([ONE])


def two_steps():
    net = core.Net("net")
    net.Negative(net.Sqr("x"), "y")
    return opreg.Predictor(net)


def numbers(count, value=1):
    return np.full(count, value, np.float32)


@pytest.mark.parametrize(
    ("sizes", "is_kept"),
    [
        ([10, 10, 9000], False),
        ([9000, 10, 10, 9000, 10], True),
        ([9000, 9000, *[10] * 7], False),
        ([10, 10, 11, 12], True),
    ],
)
def test_buffers_are_kept_only_for_sizes_that_recur(sizes, is_kept, sessions):
    predictor = two_steps()
    for size in sizes:
        assert predictor.run([numbers(size, 2)])[0].tolist() == [-4] * size
    assert any(blob.size for blob in sessions[0].workspace.values()) == is_kept


def test_large_results_stay_as_they_were_and_reuse_memory_once_dropped():
    predictor, addresses = two_steps(), []
    held = [predictor.run([numbers(50_000, i)])[0] for i in range(4)]
    assert [set(y) for y in held] == [{0}, {-1}, {-4}, {-9}]
    y = held.pop()
    for i in range(20):  # As a decoder does, with a cache that grows.
        (y,) = predictor.run([numbers(50_000 + i, i)])
        assert set(y) == {-i * i}
        addresses.append(y.ctypes.data)
    assert len(set(addresses[4:])) == 2


def test_a_large_input_is_neither_changed_nor_kept():
    net = core.Net("net")
    net.Negative("x", "x")
    net.Add(["x", "z"], "y")
    predictor, x, z = opreg.Predictor(net, outputs=["y", "z"]), numbers(50_000), numbers(50_000, 3)
    for _ in range(3):
        y, same = predictor.run([x, z])
    assert set(x) == {1} and set(y) == {2} and not np.shares_memory(same, z)
    reference = weakref.ref(z)
    del z
    assert reference() is None
