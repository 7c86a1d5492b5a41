"""Large nets cost in proportion to their size, and long runs leak nothing."""

import cProfile
import ctypes
import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
from paths import PROGRAMS, ROOT

import opreg
from opreg import core

GROWTH = runpy.run_path(ROOT / "benchmarks/growth.py")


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


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
class TestLeaks:
    def leaked_bytes(self, loop):
        """Python's objects go through malloc too, and malloc keeps no freed block in a cache."""
        exact = {"PYTHONMALLOC": "malloc", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
        program = PROGRAMS / "leaks.py"
        return int(subprocess.check_output([sys.executable, program, loop], env=os.environ | exact))

    @pytest.mark.parametrize("loop", ["training", "reshaping", "creating", "sharing", "refusing"])
    def test_steps_leak_nothing(self, loop):
        assert self.leaked_bytes(loop) < 4096  # Less than a byte a step, in the shortest loop.

    def test_the_least_leak_is_seen(self):
        assert self.leaked_bytes("leaking") > 10 * 4096
