"""Declaring workloads, and timing one.

A workload is a function for each library that does the set-up and returns the step to time:

    @workload("softmax", "opreg")
    def _() -> Step:
        return operator_step("Softmax", uniform(4096, 1000))

    @workload("softmax", "torch")
    def _() -> Step:
        import torch

        x = torch.from_numpy(uniform(4096, 1000))
        return lambda: x.softmax(1)

Each library runs in a process of its own, perhaps under another Python, so a workload module
imports libraries inside its functions.
"""

from __future__ import annotations

import importlib
import pkgutil
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Step = Callable[[], Any]
Builder = Callable[[], Step]

WORKLOADS: dict[str, dict[str, Builder]] = {}
FAMILIES: dict[str, str] = {}


def workload(name: str, library: str) -> Callable[[Builder], Builder]:
    """Register the set-up of `name` for opreg, torch, fbgemm, onnxruntime or caffe2."""

    def register(build: Builder) -> Builder:
        WORKLOADS.setdefault(name, {})[library] = build
        return build

    return register


def load_workloads() -> None:
    from benchmarks import workloads

    for module in pkgutil.iter_modules(workloads.__path__):
        importlib.import_module(f"{workloads.__name__}.{module.name}")
        FAMILIES.update({name: module.name for name in WORKLOADS if name not in FAMILIES})


def uniform(*shape: int, seed: int = 0) -> np.ndarray:
    """Return float32 values in [-0.5, 0.5), the same for every library."""
    return np.random.default_rng(seed).random(shape, dtype=np.float32) - np.float32(0.5)


def netdef_api(library: str) -> tuple[Any, Any]:
    """Return `core` and `workspace` of opreg or of Caffe2."""
    package = "caffe2.python" if library == "caffe2" else library
    return importlib.import_module(f"{package}.core"), importlib.import_module(
        f"{package}.workspace"
    )


def operator_step(op_type: str, *inputs: Any, outputs: int = 1, **args: Any) -> Step:
    """Return a step that runs one operator of opreg."""
    import opreg.core

    blobs = {f"x{i}": value for i, value in enumerate(inputs)}
    op = opreg.core.CreateOperator(op_type, list(blobs), [f"y{j}" for j in range(outputs)], **args)
    return opreg.Workspace(blobs).create_net(op).run


def median_seconds(step: Step, duration: float) -> float:
    times, end = [], time.perf_counter() + duration
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
