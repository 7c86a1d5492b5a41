"""Threads that share the pool, a workspace or a Predictor, and exiting with work in flight.

`make sanitize` runs these under ThreadSanitizer.
"""

import contextlib
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg import core, ops, workspace
from opreg.testing import backends

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.random(shape, np.float32)


def together(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [future.result() for future in [pool.submit(f) for f in functions]]


@pytest.fixture
def split():
    with backends.SEVERAL_THREADS.active():
        yield


def test_threads_share_the_pool_while_it_is_resized(split):
    x = floats(64, 33)
    expected = ops.Softmax(x)

    def compute():
        return all(np.array_equal(ops.Softmax(x), expected) for _ in range(100))

    def resize():
        for count in [2, 4, 1, 3] * 10:
            opreg.set_num_threads(count)
            ops.Softmax(x)
        return True

    assert all(together(compute, compute, resize))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs"),
    [
        ("Adagrad", "w h dense lr", "w h"),
        ("Adam", "w h v dense lr iter", "w h v"),
        ("SparseAdagrad", "w h ids rows lr", "w h"),
        ("SparseAdadelta", "w h v ids rows lr", "w h v"),
        ("RowWiseSparseAdagrad", "w row_h ids rows lr", "w row_h"),
        ("SparseAdagradFusedWithSparseLengthsSumGradient", "w h ids bags lr lengths", "w h"),
    ],
)
def test_a_parallel_update_with_repeated_rows_matches_a_serial_one(op_type, inputs, outputs, dtype):
    blobs = {name: floats(50, 19).astype(dtype) for name in ("w", "h", "v", "dense")}
    blobs |= {"rows": floats(400, 19).astype(dtype), "bags": floats(100, 19).astype(dtype)}
    blobs |= {"row_h": floats(50), "lr": np.float32([-0.1]), "iter": np.int64([1])}
    blobs |= {"ids": rng.integers(0, 50, 400), "lengths": np.full(100, 4, np.int32)}

    def weights(backend):
        ws = opreg.Workspace(blobs)
        with backend.active():
            ws.create_net(core.CreateOperator(op_type, inputs.split(), outputs.split())).run(10)
        return ws["w"]

    assert np.array_equal(weights(backends.SEVERAL_THREADS), weights(backends.ONE_THREAD))


def test_threads_share_a_predictor_from_its_first_call(split):
    init, net = core.Net("init"), core.Net("predict")
    h = net.Conv(["x", init.Const(floats(16, 8, 3, 3)), init.Const(floats(16))], kernel=3)
    h = net.AveragePool(net.Relu(h), global_pooling=1)
    net.Softmax(net.FC([h, init.Const(floats(10, 16) / 99), init.Const(floats(10))]), "y")
    batches = [floats(count, 8, 9, 9) for count in (1, 2, 3)]
    expected = [opreg.Predictor(init, net).run([x])[0] for x in batches]
    predictor = opreg.Predictor(init, net)

    def serve():
        pairs = list(zip(batches, expected, strict=True)) * 10
        return all(np.array_equal(predictor.run([x])[0], y) for x, y in pairs)

    assert all(together(serve, serve, serve))


def test_threads_share_a_predictors_growing_index():
    init, net = core.Net("init"), core.Net("predict")
    net.IndexGet([init.LongIndexCreate([], "index"), "keys"], "ids")
    predictor, keys = opreg.Predictor(init, net), np.arange(20_000).reshape(40, -1)

    def serve():
        return np.concatenate([predictor.run({"keys": row})[0] for row in keys])

    first, second = together(serve, serve)
    assert np.array_equal(first, second)
    assert len(set(first)) == keys.size


def test_a_long_run_lets_other_threads_in():
    """Only the main thread can end the run, by feeding an input that it refuses."""
    ws = opreg.Workspace({"x": floats(1 << 18)})
    net = ws.create_net(core.CreateOperator("Relu", "x", "y"))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(net.run, 10**12)
        while "y" not in ws:
            pass
        for _ in range(20):
            assert np.array_equal(ws["y"], ws["x"])
        ws["x"] = "text"
        assert isinstance(running.exception(), opreg.Error)


@pytest.mark.parametrize(
    "disturb",
    [
        lambda ws: ws.update(x=floats(int(rng.integers(1, 999)))),
        lambda ws: ws.share("x", floats(7)),
        lambda ws: np.from_dlpack(ws.tensor("y")).sum(),
        lambda ws: ws.pop("y"),
        lambda ws: ws.clear(),
        lambda ws: workspace.ResetWorkspace(),
        lambda ws: workspace.CreateNet(ws.definition, overwrite=True),
    ],
    ids=["feed", "share", "view", "delete", "clear", "reset", "replace"],
)
def test_a_workspace_may_be_changed_under_a_running_net(disturb, split):
    net, finished = core.Net("busy"), threading.Event()
    net.Sub([net.Scale("x", "y", scale=2.0), "x"], "z")
    net.Assert(net.EQ(["x", "z"]), [])

    def restore():
        ws = opreg.runtime.current.current_workspace()
        ws.definition, ws["x"] = net, floats(64)
        if net.Name() not in ws.nets:
            ws.create_net(net)
        return ws

    def run():
        while not finished.is_set():
            try:
                workspace.RunNet(net, 20)
            except opreg.Error as error:
                assert "Assert" not in str(error)

    def change():
        try:
            for _ in range(50):
                with contextlib.suppress(opreg.Error):
                    disturb(restore())
        finally:
            finished.set()

    together(run, change)
    ws = restore()
    workspace.RunNet(net)
    assert np.array_equal(ws["z"], ws["x"])


WORK_IN_FLIGHT = {
    "kernel": "net.Relu('x', 'y')",
    "loop": "body = core.Net('body'); body.Relu('x', 'y'); net.While('yes', [], loop_net=body)",
    "python": "net.Python(lambda xs, ys: (time.sleep(0.001), ys[0].feed(xs[0].data)))('x', 'y')",
    "file": "net.Save('x', [], db='saved')",
}


@pytest.mark.parametrize("work", WORK_IN_FLIGHT)
def test_the_interpreter_exits_with_work_in_flight(work, tmp_path):
    script = f"""
        import sys, threading, time, numpy as np, opreg
        from opreg import core
        opreg.set_num_threads(3)
        ws, net = opreg.Workspace({{"yes": True}}), core.Net("busy")
        ws.share("x", np.ones(1 << 18, "f"))
        exported = np.from_dlpack(ws.tensor("x"))
        {WORK_IN_FLIGHT[work]}

        def feed():
            while True:
                ws.share("x", np.ones(1 << 18, "f"))

        threading.Thread(target=ws.create_net(net).run, args=[10**12], daemon=True).start()
        threading.Thread(target=feed, daemon=True).start()
        time.sleep(0.1)
        sys.exit(7)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (7, "")
