"""Time and peak memory of loading a 100 MB model, and of saving and loading a checkpoint.

Run as `python -m benchmarks.files`, on Linux. Each case has a new process, so that its peak is
its own.
"""

import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import opreg
from opreg import core
from opreg.io import save_net
from opreg.io.models import weights_to_net

MODELS = {"one layer": (1, 4472), "20 layers": (20, 1000)}
CHECKPOINT_FLOATS = 10**8


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1.024e-3


def timed(label: str, action: Callable[[], object]) -> None:
    start, before = time.perf_counter(), peak_megabytes()
    action()
    seconds, peak = time.perf_counter() - start, peak_megabytes()
    print(f"{label:<52}{seconds:6.2f} s   peak {peak:4.0f} MB, up {peak - before:4.0f} MB")


def write_model(name: str) -> None:
    layers, width = MODELS[name]
    rng, net, weights = np.random.default_rng(0), core.Net("predict"), {}
    for i in range(layers):
        weights[f"w{i}"] = rng.random((width, width), np.float32) / width
        weights[f"b{i}"] = np.zeros(width, np.float32)
        net.FC([f"x{i}", f"w{i}", f"b{i}"], f"x{i + 1}")
    save_net(weights_to_net(weights), "init.pb")
    save_net(net, "predict.pb")


def load_model(name: str) -> None:
    x = np.ones((1, MODELS[name][1]), np.float32)
    label = f"Load, optimize and run {os.path.getsize('init.pb') / 1e6:.0f} MB in {name}"
    timed(label, lambda: opreg.Predictor("init.pb", "predict.pb").run([x]))


def checkpoint(op_type: str) -> None:
    workspace, ports = opreg.Workspace(), ([], "x")
    if op_type == "Save":
        workspace.share("x", np.ones(CHECKPOINT_FLOATS, np.float32))
        ports = ports[::-1]
    op = core.CreateOperator(op_type, *ports, db="saved")
    timed(f"{op_type} {4 * CHECKPOINT_FLOATS / 1e6:.0f} MB of float32", lambda: workspace.run(op))


def main() -> None:
    cases = [(step, name) for name in MODELS for step in (write_model, load_model)]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for step, argument in [*cases, (checkpoint, "Save"), (checkpoint, "Load")]:
            process = multiprocessing.get_context("fork").Process(target=step, args=[argument])
            process.start()
            process.join()


if __name__ == "__main__":
    main()
