"""Running nets: checks, cached plans, threads, signals and forks."""

import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest

import opreg
from opreg import core
from opreg.proto import caffe2_pb2

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def python(code, **environment):
    return subprocess.run(
        [
            sys.executable,
            "-c",
            "import opreg, numpy as np\nfrom opreg import core\n" + textwrap.dedent(code),
        ],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )


def test_an_error_names_the_operator_its_place_and_the_blob():
    net = core.Net("model")
    net.FC([net.Relu("x", "h"), "weights", "b"], "y")
    ws = opreg.Workspace({"x": X, "weights": X.astype(np.int32), "b": X[0]})
    with pytest.raises(RuntimeError, match=rf"FC \(operator 1 of net '{net}'\).*'weights'.*int32"):
        ws.run(net)
    assert "y" not in ws


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (core.CreateOperator("Rleu", "x", "y"), "did you mean 'Relu'"),
        (core.CreateOperator("Relu", "missing", "y"), "'missing' is not in the workspace"),
        (core.CreateOperator("Relu", ["x", "x"], "y"), r"inputs must be 1 \(X\), got 2"),
        (core.CreateOperator("Softmax", "x", "y", axis="last"), "'axis' must be of type int"),
        (core.CreateOperator("Split", "x", ["y", "y"]), "'y' is given for two outputs"),
    ],
)
def test_a_bad_operator_is_refused_before_anything_runs(op, message):
    ws = opreg.Workspace({"x": X})
    with pytest.raises(opreg.Error, match=message):
        ws.run([core.CreateOperator("Negative", "x", "x"), op])
    assert np.array_equal(ws["x"], X)


def test_missing_operators_are_listed_together():
    with pytest.raises(opreg.Error, match="'Bar', 'Foo'"):
        opreg.Workspace().run([core.CreateOperator(name, [], "y") for name in ("Foo", "Bar")])


def test_unknown_arguments_warn_and_old_hints_do_not():
    ws = opreg.Workspace({"x": X})
    ws.run(core.CreateOperator("Scale", "x", "y", scale=2, use_cudnn=True, order="NCHW"))
    assert np.array_equal(ws["y"], 2 * X)
    with pytest.warns(opreg.OpregWarning, match="'scael'; did you mean 'scale'") as caught:
        ws.run(core.CreateOperator("Scale", "x", "y", scael=2.0))
    assert caught[0].filename == __file__


def test_an_absent_device_or_engine_warns_once():
    ws, cuda = opreg.Workspace({"x": X}), core.DeviceOption(caffe2_pb2.HIP)
    with pytest.warns(opreg.OpregWarning, match="running on the CPU") as caught:
        ws.run(core.CreateOperator("Negative", "x", "y", device_option=cuda))
        ws.run(core.CreateOperator("Negative", "y", "y", engine="CUDNN"))
    assert len(caught) == 1
    assert np.array_equal(ws["y"], X)


def test_buffers_are_reused_and_plans_follow_the_inputs():
    ws = opreg.Workspace({"x": X})
    net = ws.create_net(core.CreateOperator("Negative", "x", "y"))
    addresses = set()
    for x in (X, X, X[:1], X.T, X.astype(np.float16), X):
        ws["x"] = x
        net.run()
        assert np.array_equal(ws["y"], -x) and ws["y"].dtype == x.dtype
        addresses.add(ws.view("y").ctypes.data)
    assert len(addresses) == 1
    ws["y"] = "replaced"
    net.run()
    assert np.array_equal(ws["y"], -X)


def test_a_refused_run_leaves_a_resized_output_alone():
    ws = opreg.Workspace({"table": X, "ids": [0, 1, 0]})
    net = ws.create_net(core.CreateOperator("Gather", ["table", "ids"], "rows"))
    net.run()
    ws["ids"] = [1, 9]
    with pytest.raises(opreg.Error, match="9 at position 1"):
        net.run()
    assert np.array_equal(ws["rows"], X[[0, 1, 0]])


def test_any_output_may_replace_an_input():
    ws = opreg.Workspace({"x": X})
    ws.run(core.CreateOperator("MatMul", ["x", "x"], "x", trans_a=1))
    assert np.array_equal(ws["x"], X.T @ X)


def test_indices_that_alias_the_table_are_read_before_it_changes():
    ws = opreg.Workspace({"data": np.int64([1, 0]), "rows": np.int64([10**9, 10**9 + 1])})
    ws.share("ids", ws.tensor("data"))
    ws.run(core.CreateOperator("ScatterAssign", ["data", "ids", "rows"], "data"))
    assert ws["data"].tolist() == [10**9 + 1, 10**9]


def test_random_numbers_follow_the_seeds():
    def draws(workspace_seed, **seed):
        ws = opreg.Workspace(seed=workspace_seed)
        net = ws.create_net(core.CreateOperator("UniformFill", [], "x", shape=[2], **seed))
        return [net.run() or ws["x"].tolist() for _ in range(2)]

    first, second = draws(1)
    assert first != second
    assert draws(1) == draws(1) != draws(2)
    assert draws(1, random_seed=5) == draws(2, random_seed=5)


def test_feeding_while_another_thread_runs_is_safe():
    ws = opreg.Workspace({"x": X})
    net = ws.create_net(
        [core.CreateOperator("Copy", "x", "y"), core.CreateOperator("Sub", ["x", "y"], "z")]
    )
    net.run()
    thread = threading.Thread(target=net.run, args=(20_000,))
    thread.start()
    for size in range(1, 500):
        ws["x"] = np.full(size * 7, size, np.float32)
        assert not ws["z"].any()
    thread.join()


LONG_RUN = """
import os, signal, threading
ws = opreg.Workspace({"x": np.ones(1 << 18, "f")})
net = ws.create_net(core.CreateOperator("Relu", "x", "y"))
net.run()
"""


def test_ctrl_c_stops_a_net_that_has_released_the_gil():
    result = python(
        LONG_RUN
        + "threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()\nnet.run(10**12)"
    )
    assert result.stderr.endswith("KeyboardInterrupt\n")


def test_a_fork_can_run_while_the_parent_is_mid_run_and_both_exit_cleanly():
    result = python(
        LONG_RUN
        + textwrap.dedent("""
        threading.Thread(target=net.run, args=(10**12,), daemon=True).start()
        for _ in range(5):
            if (pid := os.fork()) == 0:
                ws.run(core.CreateOperator("Negative", "x", "z"))
                os._exit(int(ws["z"].sum() != -(1 << 18)))
            assert os.waitpid(pid, 0)[1] == 0
        """),
        OPREG_NUM_THREADS="3",
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", opreg.instruction_sets())
def test_the_environment_chooses_threads_and_instruction_set(name):
    code = "print(opreg.get_num_threads(), opreg.get_instruction_set())"
    assert python(code, OPREG_NUM_THREADS="5", OPREG_ISA=name).stdout == f"5 {name}\n"


@pytest.mark.parametrize("setting", [{"OPREG_ISA": "mmx"}, {"OPREG_NUM_THREADS": "0"}])
def test_a_bad_setting_is_named(setting):
    assert next(iter(setting)) in python("", **setting).stderr.splitlines()[-1]


def test_importing_opreg_leaves_heavy_packages_alone():
    heavy = {"torch", "onnx", "hypothesis", "rich", "ml_dtypes", "mpi4py", "importlib.metadata"}
    code = f"import sys, opreg.workspace; print(sorted({heavy} & set(sys.modules)))"
    assert python(code).stdout == "[]\n"
