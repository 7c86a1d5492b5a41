"""Optimizer steps on 65,536 rows of a large table, and on a whole tensor."""

from __future__ import annotations

import functools
import importlib
import itertools
from typing import NamedTuple

import numpy as np

from benchmarks.harness import Step, netdef_api, uniform, workload

TOUCHED, BAG = 65536, 32
BATCHES = 8  # Steps take turns among these, so that their rows are not in the cache.
LR = 0.05
FUSED = "RowWiseSparseAdagradFusedWithSparseLengthsSumGradient"


class Job(NamedTuple):
    operator: str
    states: int
    rows: int = 1_000_000
    width: int = 64
    dtype: str = "float32"
    zipf: bool = False
    stochastic: bool = False

    def batches(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        order = rng.permutation(self.rows)
        if not self.zipf:
            return np.split(order[: BATCHES * TOUCHED], BATCHES)
        # The k-th commonest row comes with a probability proportional to 1 / k.
        ranks = (self.rows ** rng.random((BATCHES, TOUCHED))).astype(np.int64) - 1
        return list(order[ranks])


def in_turn(steps: list[Step]) -> Step:
    cycle = itertools.cycle(steps)
    return lambda: next(cycle)()


def sparse_step(library: str, job: Job) -> Step:
    core, workspace = netdef_api(library)
    workspace.ResetWorkspace()
    fused, tables = job.operator == FUSED, ["table", *(f"state{i}" for i in range(job.states))]
    # Caffe2 has no float16 optimizer on a CPU.
    zeros = np.zeros((job.rows, job.width), job.dtype if library == "opreg" else "float32")
    blobs = {name: zeros[:, 0] if fused and name != "table" else zeros for name in tables}
    blobs["grad"] = uniform(TOUCHED // BAG if fused else TOUCHED, job.width)
    blobs.update(
        lr=np.float32([-LR]), iter=np.int64([0]), lengths=np.int32([BAG] * (TOUCHED // BAG))
    )
    blobs.update({f"ids{i}": ids for i, ids in enumerate(job.batches())})
    for name, value in blobs.items():
        workspace.FeedBlob(name, np.ascontiguousarray(value))
    extra = {FUSED: ["lengths"], "SparseAdam": ["iter"]}.get(job.operator, [])
    args = {"stochastic_rounding": 1} if job.stochastic and library == "opreg" else {}
    steps = []
    for i in range(BATCHES):
        net = core.Net(f"step{i}")
        if fused:
            net.SparseLengthsSum(["table", f"ids{i}", "lengths"], "pooled")
        getattr(net, job.operator)([*tables, f"ids{i}", "grad", "lr", *extra], tables, **args)
        workspace.CreateNet(net)
        steps.append(functools.partial(workspace.RunNet, net.Proto().name))
    return in_turn(steps)


ADADELTA, TRAINING = Job("SparseAdadelta", 2), Job(FUSED, 1)
HALF_ADADELTA = ADADELTA._replace(dtype="float16")
JOBS = {
    "sparse_adadelta": ADADELTA,
    "sparse_adadelta_zipf": ADADELTA._replace(zipf=True),
    "sparse_adadelta_width_33": ADADELTA._replace(width=33),
    "sparse_adadelta_fp16": HALF_ADADELTA,
    "sparse_adadelta_fp16_stochastic": HALF_ADADELTA._replace(stochastic=True),
    "sparse_adam": Job("SparseAdam", 2),
    "sparse_adagrad": Job("SparseAdagrad", 1),
    "embedding_train": TRAINING,
    "embedding_train_zipf": TRAINING._replace(zipf=True),
    "embedding_train_10m_rows": TRAINING._replace(rows=10_000_000),
}
for name, job in JOBS.items():
    for library in ("opreg", "caffe2"):
        workload(name, library)(functools.partial(sparse_step, library, job))
# Alone, since Caffe2's float32 tables would take 7.7 GB.
workload("sparse_adadelta_fp16_10m_rows", "opreg")(
    functools.partial(sparse_step, "opreg", HALF_ADADELTA._replace(rows=10_000_000))
)


def builder_step(library: str, builder: str, dtype: str) -> Step:
    """A pooled lookup of repeating ids and a builder's update. Caffe2 is told to sum repeats."""
    core, workspace = netdef_api(library)
    package, job = core.__name__.removesuffix(".core"), Job("", 0, zipf=True)
    workspace.ResetWorkspace()
    model = importlib.import_module(f"{package}.model_helper").ModelHelper("step")
    table = model.param_init_net.UniformFill([], "table", shape=[job.rows, job.width])
    if dtype == "float16" and library == "opreg":  # Caffe2 has no float16 optimizer on a CPU.
        model.param_init_net.FloatToHalf(table, table)
    model.AddParameter(table)
    pooled = model.net.SparseLengthsSum([table, "ids", "lengths"])
    model.AddGradientOperators({pooled: model.net.AddExternalInput("grad")})
    options = {"sparse_dedup_aggregator": "sum"} if library == "caffe2" else {}
    getattr(importlib.import_module(f"{package}.optimizer"), builder)(model, LR, **options)
    batches = job.batches()
    workspace.FeedBlob("ids", batches[0])
    workspace.FeedBlob("lengths", np.full(TOUCHED // BAG, BAG, np.int32))
    workspace.FeedBlob("grad", uniform(TOUCHED // BAG, job.width))
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)

    def step(ids: np.ndarray) -> None:
        workspace.FeedBlob("ids", ids)
        workspace.RunNet(model.net.Proto().name)

    return in_turn([functools.partial(step, ids) for ids in batches])


for library, rule, dtype in itertools.product(
    ("opreg", "caffe2"), ("adam", "adadelta"), ("float32", "float16")
):
    workload(f"default_{rule}_{dtype}", library)(
        functools.partial(builder_step, library, f"build_{rule}", dtype)
    )


def torch_step(library: str, optimizer: str, job: Job | None) -> Step:
    import torch

    module = importlib.import_module("opreg.torch" if library == "opreg" else "torch.optim")
    param = torch.nn.Parameter(torch.from_numpy(uniform(job.rows if job else 250_000, 64)))
    update = getattr(module, optimizer)([param], lr=LR)

    def step(grad: torch.Tensor) -> None:
        param.grad = grad
        update.step()

    if not job:
        return functools.partial(step, torch.from_numpy(uniform(*param.shape, seed=1)))
    values = torch.from_numpy(uniform(TOUCHED, 64))
    grads = [
        torch.sparse_coo_tensor(ids[None], values, param.shape, check_invariants=True)
        for ids in job.batches()
    ]
    return in_turn([functools.partial(step, grad) for grad in grads])


for library in ("opreg", "torch"):
    for name, arguments in {
        "torch_adadelta": ("Adadelta", None),
        "torch_sparse_adagrad": ("Adagrad", JOBS["sparse_adagrad"]),
    }.items():
        workload(name, library)(functools.partial(torch_step, library, *arguments))
