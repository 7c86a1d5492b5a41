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
from opreg import core, optimizer
from opreg.initializers import Initializer
from opreg.model_helper import ExtractPredictorNet, ModelHelper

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


def tables(count):
    model, zeros = ModelHelper("tables", dtype=np.float16), Initializer("ConstantFill")
    model.pooled, model.inputs = [], []
    for i in range(count):
        model.create_param(f"mean{i}", [2], zeros, "COMPUTED_PARAM")
        model.AddParameter(f"scale{i}")
        model.inputs += [f"ids{i}", f"lengths{i}"]
        table = model.create_param(f"table{i}", [4, 2], zeros, "WEIGHT")
        rows = model.net.SparseLengthsSum([table, *model.inputs[-2:]])
        model.pooled.append(model.net.Mul([rows, f"scale{i}"]))
    model.AddGradientOperators([model.net.Sum(model.pooled)])
    return model


BUILDING = {
    "fused": lambda m: optimizer.build_adam(m, 0.1),
    "spread": lambda m: optimizer.build_sgd(m, 0.1, max_gradient_norm=1.0),
    "clip": lambda m: optimizer.clip_gradients(m, 1.0, 1.0),
    "decay": lambda m: optimizer.add_weight_decay(m, 0.1),
    "extract": lambda m: ExtractPredictorNet(m.Proto(), m.inputs, m.pooled),
    "ask": lambda m: [(m.net.UsesBlob(y), m.net.AddExternalOutput(y)) for y in m.pooled],
}


@pytest.mark.parametrize("name", BUILDING)
def test_five_times_the_tables_take_five_times_the_calls(name):
    def calls(count):
        (profile := cProfile.Profile()).runcall(lambda: BUILDING[name](tables(count)))
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # Loads what is loaded once.
    assert calls(150) < 5.05 * calls(30)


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
