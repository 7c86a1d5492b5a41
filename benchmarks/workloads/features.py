"""Feature processing and ranking, on a batch of 1,024 examples, beside Caffe2."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.harness import Step, netdef_api, uniform, workload

BATCH = 1024
Call = tuple[list[Any], int, dict[str, Any]]  # Inputs, the number of outputs, and arguments.


def lengths(each: int, count: int = BATCH) -> np.ndarray:
    return np.full(count, each, np.int32)


def ids(count: int, limit: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).integers(0, limit, count)


def rising(each: int, columns: int) -> np.ndarray:
    return np.sort(uniform(columns, each, seed=1)).ravel()


def pruned_lookup() -> Call:
    table = np.zeros((300_000, 72), np.uint8)
    table[:, 64:] = np.float32([1, 0]).view(np.uint8)
    mapping = np.maximum(ids(1_000_000, 600_000) - 300_000, -1).astype(np.int32)
    return [table, ids(40 * BATCH, mapping.size, 1), lengths(40), mapping], 1, {}


def merged_lists() -> Call:
    group = [lengths(3), ids(3 * BATCH, 10**6), np.ones(BATCH, bool)]
    return group * 50, 4, {"feature_ids": list(range(50))}


def sessions() -> list[np.ndarray]:
    return [uniform(20 * BATCH), ids(20 * BATCH, 4).astype(np.float32), lengths(20)]


CALLS: dict[str, Callable[[], Call]] = {
    "SparseToDenseMask": lambda: (
        [ids(100 * BATCH, 400), uniform(100 * BATCH), np.zeros((), np.float32), lengths(100)],
        1,
        {"mask": list(range(200))},
    ),
    "MergeSingleListFeatureTensors": merged_lists,
    "BatchBoxCox": lambda: ([uniform(BATCH, 200) + 1, uniform(200), uniform(200) + 1], 1, {}),
    "BatchBucketOneHot": lambda: ([uniform(BATCH, 50), lengths(10, 50), rising(10, 50)], 1, {}),
    "Percentile": lambda: (
        [uniform(BATCH, 50), np.stack([rising(100, 50)] * 2, 1), lengths(100, 50)],
        1,
        {},
    ),
    "SparseLengthsSum8BitRowwiseSparse": pruned_lookup,
    "SparseLengthsSum8BitsRowwise": lambda: (
        [np.ones((10**6, 64), np.uint8), ids(40 * BATCH, 10**6), lengths(40), uniform(10**6, 2)],
        1,
        {},
    ),
    "PairWiseLoss": lambda: (sessions(), 1, {}),
    "LambdaRankNdcg": lambda: (sessions(), 2, {}),
}


def call_step(library: str, op_type: str) -> Step:
    core, workspace = netdef_api(library)
    inputs, outputs, args = CALLS[op_type]()
    workspace.ResetWorkspace()
    for i, value in enumerate(inputs):
        workspace.FeedBlob(f"x{i}", value)
    net = core.Net(op_type)
    getattr(net, op_type)([f"x{i}" for i in range(len(inputs))], outputs, **args)
    workspace.CreateNet(net)
    return lambda: workspace.RunNet(net.Name())


for name in CALLS:
    for each in ("opreg", "caffe2"):
        workload(name, each)(functools.partial(call_step, each, name))
