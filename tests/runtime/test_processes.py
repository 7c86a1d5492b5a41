"""Forks, Ctrl-C and lazy loading, each in an interpreter of its own."""

import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import opreg
from opreg import core, workspace


def start(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread

def in_child(function):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(60)
    try:
        function()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)

def endless_loop(entered):
    "Return a net that sets an event, and then loops without coming back to Python."
    body, net = core.Net("body"), core.Net("endless")
    net.Python(lambda inputs, outputs: entered.set())([], [])
    body.Iter("count", "count")
    net.While(["go", "count"], ["count"], loop_net=body.Proto())
    workspace.FeedBlob("go", True)
    workspace.FeedBlob("count", np.int64([0]))
    return net

def is_interrupted(function, once):
    main = threading.get_ident()
    start(lambda: (once.wait(), time.sleep(0.1), signal.pthread_kill(main, signal.SIGINT)))
    try:
        function()
    except KeyboardInterrupt:
        return True
"""


@pytest.fixture
def python(tmp_path):
    def run(script):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run


@pytest.fixture
def slow_plug_in(tmp_path):
    """Install, in the interpreter's folder, a plug-in that calls `__main__.while_loading`."""
    (tmp_path / "slow-1.dist-info").mkdir()
    (tmp_path / "slow-1.dist-info/METADATA").write_text("Name: slow\nVersion: 1\n")
    (tmp_path / "slow-1.dist-info/entry_points.txt").write_text("[opreg.plugins]\nslow = slow\n")
    (tmp_path / "slow.py").write_text(
        "import __main__, opreg.core\n"
        "assert not opreg.core.IsOperator('Slow')\n"
        "__main__.while_loading()\n"
        "opreg.register_operator('Slow')(lambda x: x)\n"
    )


@pytest.mark.parametrize("ask", ["find()", "in_child(find)"])
def test_a_plug_in_is_found_while_another_thread_loads_it(ask, python, slow_plug_in):
    script = f"""
        loading = threading.Event()
        while_loading = lambda: (loading.set(), time.sleep(0.2))
        find = lambda: print(core.IsOperator("Slow"), flush=True)
        start(core.IsOperator, "Slow")
        loading.wait()
        {ask}
    """
    assert python(script) == ["True"]


def test_a_plug_in_is_found_after_ctrl_c_stopped_its_loading(python, slow_plug_in):
    script = """
        loading = threading.Event()
        while_loading = lambda: loading.is_set() or (loading.set(), time.sleep(100))
        print(is_interrupted(lambda: core.IsOperator("Slow"), loading), core.IsOperator("Slow"))
    """
    assert python(script) == ["True True"]


def test_a_child_runs_the_net_and_takes_the_lock_that_another_thread_was_inside(python):
    python("""
        from opreg._threads import new_lock
        parent, inside, lock = os.getpid(), threading.Event(), new_lock()

        def pause(inputs, outputs):
            with lock:
                inside.set()
                time.sleep(1000 if os.getpid() == parent else 0)

        net = core.Net("net")
        net.Python(pause)([], [])
        created = opreg.Workspace().create_net(net)
        start(created.run)
        inside.wait()
        in_child(created.run)
    """)


def test_a_child_finds_no_operator_half_done(python):
    python("""
        ws = opreg.Workspace({"x": np.zeros(1 << 20), "one": 1.0, "keys": np.arange(50000)})
        ws.run(core.CreateOperator("LongIndexCreate", [], "index"))
        ops = [core.CreateOperator("Add", ["x", "one"], "x")]
        ops += [core.CreateOperator("IndexGet", ["index", "keys"], "ids")]
        created = ws.create_net(ops)
        start(created.run, 10**12)

        def check():
            created.run()
            assert np.ptp(ws["x"]) == 0

        for _ in range(10):
            time.sleep(0.005)
            in_child(check)
    """)


@pytest.mark.parametrize(("seed", "distinct"), [(None, 3), (7, 1)])
def test_children_draw_their_own_numbers_unless_a_seed_was_chosen(seed, distinct, python):
    draws = python(f"""
        ws = opreg.Workspace(seed={seed})
        net = ws.create_net(core.CreateOperator("UniformFill", [], "noise", shape=[4]))
        draw = lambda: (net.run(), print(ws["noise"], flush=True))
        in_child(draw), in_child(draw), draw()
    """)
    assert len(set(draws)) == distinct


def test_ctrl_c_ends_a_wait_for_the_workspace(python):
    python("""
        entered = threading.Event()
        start(workspace.RunNetOnce, endless_loop(entered))
        entered.wait()
        assert is_interrupted(lambda: workspace.FetchBlob("count"), entered)
    """)


def test_ctrl_c_stops_every_thread_of_a_plan(python):
    python("""
        entered = threading.Event()
        step = core.execution_step("s", endless_loop(entered), num_concurrent_instances=3)
        assert is_interrupted(lambda: workspace.RunPlan(step), entered)
        assert workspace.FetchBlob("count") == workspace.FetchBlob("count") > 0
    """)
