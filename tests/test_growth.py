"""Large nets cost in proportion to their size, and long runs leak nothing."""

import cProfile
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg import core

GROWTH = runpy.run_path(Path(__file__).parent.parent / "benchmarks/growth.py")


def calls_by_stage(make, count):
    stages, calls = GROWTH["stages"](GROWTH[make], count), {}
    while stage := (profile := cProfile.Profile()).runcall(next, stages, None):
        calls[stage] = sum(entry.callcount for entry in profile.getstats())
    return calls


@pytest.mark.parametrize("make", ["deep", "layered", "wide"])
def test_ten_times_the_operators_take_ten_times_the_calls(make):
    """The larger net is also deeper than Python's limit on recursion."""
    small, large = calls_by_stage(make, 150), calls_by_stage(make, 1500)
    assert [stage for stage in large if large[stage] > 11 * small[stage]] == []


def test_an_operator_may_have_very_many_inputs_and_outputs():
    names = [f"x{i}" for i in range(100_000)]
    ws = opreg.Workspace({"x": np.arange(len(names))})
    ws.run(core.CreateOperator("Split", "x", names, axis=0))
    ws.run(core.CreateOperator("Concat", names, "y", axis=0))
    assert np.array_equal(ws["y"], ws["x"])


LOOPS = {
    "training": (1_000_000, "created.run(count)"),
    "reshaping": (20_000, "for i in range(count): ws['x'] = xs[i % 3]; created.run(); ws['y']"),
    "creating": (5_000, "for _ in range(count): ws.create_net(net, overwrite=True).run()"),
    "sharing": (50_000, "for _ in range(count): ws.share('z', np.from_dlpack(ws.tensor('w')))"),
    "refusing": (
        10_000,
        "ws['x'] = 1\n"
        "for _ in range(count):\n"
        "    with contextlib.suppress(opreg.Error): created.run()",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", LOOPS)
def test_steps_leak_nothing(name):
    """smaps_rollup counts the pages. statm gives an estimate, off by up to 32 for each CPU."""
    count, loop = LOOPS[name]
    script = f"""
        import contextlib, numpy as np, opreg
        from opreg import core
        xs = [np.ones((rows, 4), "f") for rows in (1, 2, 3)]
        ws = opreg.Workspace(dict(x=xs[0], w=xs[1], h=xs[1], lr=np.float32([-0.1])))
        net = core.Net("step")
        y, _ = net.Dropout(net.MatMul(["x", "w"], trans_b=1), ["y", "mask"], is_test=0)
        net.Adagrad(["w", "h", net.AddGradientOperators([y])["w"], "lr"], ["w", "h"])
        created = ws.create_net(net)
        for count in ({count} // 10, {count}):
            exec({loop!r})
            print(open("/proc/self/smaps_rollup").read().split("Anonymous:")[1].split()[0])
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    before, after = map(int, output.split())
    assert after - before < 128  # KiB. The least that malloc gives, at each step, would be more.
