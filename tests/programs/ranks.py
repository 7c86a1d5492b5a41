"""What each rank runs in test_distributed.py: `ranks.py FUNCTION [ARGUMENT ...]`."""

import itertools
import os
import signal
import sys

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import core, distributed, ops, optimizer
from opreg.initializers import Initializer
from opreg.model_helper import ModelHelper
from opreg.runtime import settings
from opreg.train.distributed import world

if sys.argv[1] == "share_cpus":  # As in a container that may use 8 of its host's CPUs.
    del os.environ["OPREG_NUM_THREADS"]
    settings.USABLE_CPUS = 8
    opreg.set_num_threads(8)

RANK, SIZE = distributed.rank(), distributed.size()
ROWS, WIDTH = 23, 6  # No number of ranks here divides the rows.
TABLES = ["sum", "mean", "weighted", "gathered", "twice"]


def collectives():
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16, np.int64):
        everyone = [(np.arange(10).reshape(5, 2) + rank).astype(dtype) for rank in range(SIZE)]
        mine, total = everyone[RANK], sum(x.astype(float) for x in everyone)
        ws = opreg.Workspace({"x": mine})
        view = ws.view("x")
        ws.run(core.CreateOperator("Allreduce", ["x"], ["x"]))
        assert view.dtype == dtype and np.array_equal(view, total)
        assert np.array_equal(ops.Broadcast(mine, root=1), everyone[1])
        assert np.array_equal(ops.ReduceScatter(mine), np.array_split(total, SIZE)[RANK])
        assert np.array_equal(
            ops.Allgather(mine[:RANK]), np.concatenate([x[:r] for r, x in enumerate(everyone)])
        )
        assert np.array_equal(
            ops.Alltoall(mine), np.concatenate([np.array_split(x, SIZE)[RANK] for x in everyone])
        )
        sums = ops.AllreduceInBuckets(mine, mine[0], mine.astype(float), outputs=3, bucket_bytes=64)
        assert all(map(np.array_equal, sums, (total, total[0], total)))
    ops.Barrier()
    with pytest.raises(opreg.Error, match=r"disagree: rank 0 .*\[1\].* rank 1 .*\[2\]"):
        ops.Allreduce(np.zeros(RANK + 1))
    assert ops.Allreduce(1.0) == SIZE


def split_messages():
    class Limited:
        def __getattr__(self, name):
            def call(*arguments):
                sizes = [x.nbytes for x in arguments if isinstance(x, np.ndarray)]
                assert name == "Ialltoall" or all(size <= 12 for size in sizes)
                return getattr(real, name)(*arguments)

            return call

    real, world.world()._comm = world.world()._comm, Limited()
    world.MAX_MESSAGE_BYTES = 12
    collectives()


def share_cpus():
    assert opreg.get_num_threads() == 8 // SIZE


def build(rule="adadelta", dtype=core.DataType.FLOAT, **options):
    model = ModelHelper("model")
    for name in TABLES:
        model.create_param(name, [ROWS, WIDTH], Initializer("UniformFill", min=-1.0, dtype=dtype))
    vectors = [
        model.SparseLengthsSum(["sum", "ids", "lengths"]),
        model.SparseLengthsMean(["mean", "ids", "lengths"]),
        model.SparseLengthsWeightedSum(["weighted", "weights", "ids", "lengths"]),
        model.SparseLengthsMean(["twice", "ids", "lengths"]),
        model.ReduceSum(
            model.Cast(model.Gather(["twice", "pairs"]), to=core.DataType.FLOAT),
            axes=[1],
            keepdims=0,
        ),
        model.Flatten(model.Cast(model.Gather(["gathered", "pairs"]), to=core.DataType.FLOAT)),
    ]
    w = model.create_param("w", [1, 7 * WIDTH], Initializer("XavierFill"))
    b = model.create_param("b", [1], Initializer("ConstantFill"))
    logits = model.FC([model.Concat(vectors, 2, axis=1)[0], w, b], "logits")
    model.AddGradientOperators(
        [model.AveragedLoss(model.SigmoidCrossEntropyWithLogits([logits, "y"]))]
    )
    optimizer.reset_optimizer_instance_count()
    rate = 1.0 if rule == "adadelta" else 0.1
    getattr(optimizer, f"build_{rule}")(model, rate, epsilon=0.01, **options)
    return model


def batch(step, rank):
    """Ranks have batches of different sizes, by turns an empty one, and most ids are 0 or 1."""
    rng = np.random.default_rng([step, rank])
    size = (step + rank) % 4 * 3
    lengths = rng.integers(0, 5, size, np.int32)
    return {
        "ids": (rng.zipf(1.5, lengths.sum()) - 1) % ROWS,
        "lengths": lengths,
        "weights": rng.random(lengths.sum(), np.float32),
        "pairs": rng.integers(0, ROWS, (size, 2)),
        "y": rng.integers(0, 2, (size, 1)).astype(np.float32),
    }


def start(model, seed):
    ws = opreg.Workspace(batch(1, 0), seed=seed)
    ws.run(model.param_init_net)
    return ws


def start_distributed(*arguments, **options):
    model = build(*arguments, **options)
    job = distributed.parallelize(model, bucket_bytes=64)
    return job, model, start(model, seed=RANK)


def train(ws, model, batches):
    for blobs in batches:
        ws.update(blobs)
        ws.run(model.net)


def matches_one_process(folder):
    # A shard's rows have other numbers than the table's, so they would round at random otherwise.
    half = {"dtype": core.DataType.FLOAT16, "stochastic_rounding": False}
    cases = [{}, half, {"sparse_dedup_aggregator": "sum", "fuse": False}]
    for rule, options in itertools.product(["adadelta", "adagrad", "adam"], cases):
        job, model, ws = start_distributed(rule, **options)
        assert sum("Fused" in op.type for op in model.Proto().op) == 3 * ("fuse" not in options)
        assert all(
            len(ws[name]) == len(rows) <= ROWS // SIZE + 1 for name, rows in job.shards.items()
        )
        assert job.shards["sum"] != job.shards["gathered"]
        job.save(ws, folder)
        initial, single = distributed.merge(folder), build(rule, **options)
        assert len(np.unique(initial["sum"], axis=0)) == ROWS
        alone = opreg.Workspace(initial)

        train(ws, model, [batch(step, RANK) for step in range(12)])
        steps = ([batch(step, rank) for rank in range(SIZE)] for step in range(12))
        train(
            alone,
            single,
            [{k: np.concatenate([b[k] for b in each]) for k in each[0]} for each in steps],
        )
        for name, before in initial.items():
            expected = alone[name][job.shards.get(name, ...)]
            tolerance = 2e-3 if options is half else 1e-5
            np.testing.assert_allclose(
                ws[name], expected, rtol=tolerance, atol=tolerance, err_msg=name
            )
            assert name not in TABLES or np.abs(alone[name] - before).max() > 0.01
        ops.Barrier()


def halves_round_alike_and_add_up():
    """Each step is a tenth of the gap between two float16 numbers, and the ranks' seeds differ."""
    model, ones = (
        ModelHelper("model"),
        Initializer("ConstantFill", value=1.0, dtype=core.DataType.FLOAT16),
    )
    table, w = (model.create_param(name, [SIZE, 256], ones) for name in ("table", "w"))
    pooled = model.SparseLengthsSum([table, "ids", "lengths"])
    model.AddGradientOperators([model.SumElements(pooled), model.SumElements(w)])
    optimizer.build_sgd(model, 5e-5)
    distributed.parallelize(model)
    ws = opreg.Workspace({"ids": [RANK], "lengths": [1]}, seed=RANK)
    ws.run(model.param_init_net)
    ws.create_net(model.net).run(200)
    for name in ("table", "w"):
        assert ws[name].mean(dtype=float) == pytest.approx(0.99, abs=0.001)
    assert np.array_equal(ws["w"], ops.Broadcast(ws["w"])) and len(np.unique(ws["w"])) > 3


def resumes_with_half_state(folder):
    """The checkpoint is from when a table's state had the table's type."""
    model = ModelHelper("model")
    zeros = Initializer("ConstantFill", dtype=core.DataType.FLOAT16)
    table = model.create_param("table", [5, 2], zeros)
    pooled = model.SparseLengthsSum([table, "ids", "lengths"])
    model.AddGradientOperators([model.SumElements(model.Scale(pooled, scale=300.0))])
    optimizer.build_adagrad(model, 0.5)
    job, ws = distributed.parallelize(model), opreg.Workspace({"ids": [0], "lengths": [1]})
    before = distributed.merge(folder)
    assert before["table_squared_sum"].dtype == np.float16
    job.load(ws, folder)
    ws.run(model.net)
    ops.Barrier()
    job.save(ws, folder)
    after = distributed.merge(folder)
    assert after["table_squared_sum"][:, 0].tolist() == [4 + (300 * SIZE) ** 2, 4, 0, 0, 0]
    assert after["table"][:, 0] == pytest.approx([-1, -0.5, 0, 0, 0], abs=1e-3)


def traffic():
    """The formula of docs/distributed.md."""
    model = ModelHelper("model")
    model.create_param("table", [ROWS, WIDTH], Initializer("UniformFill"))
    w, b = (
        model.create_param(name, shape, Initializer("UniformFill"))
        for name, shape in [("w", [3, WIDTH]), ("b", [3])]
    )
    model.AddGradientOperators(
        [model.AveragedLoss(model.FC([model.SparseLengthsSum(["table", "ids", "lengths"]), w, b]))]
    )
    optimizer.build_adagrad(model, 0.1)
    distributed.parallelize(model)
    ws, blobs = start(model, 0), batch(RANK % 2 + 1, RANK)
    before = distributed.bytes_sent()
    train(ws, model, [blobs])
    sent = distributed.bytes_sent() - before
    owners = np.split(blobs["ids"] % SIZE, np.cumsum(blobs["lengths"]))
    ids = sum((bag != RANK).sum() for bag in owners)
    parts = sum(len(set(bag) - {RANK}) for bag in owners)
    formula = 8 * ids + (4 + 8 * WIDTH) * parts + 32 * (SIZE - 1) + 8 * 21 * (SIZE - 1) // SIZE
    formula += 2 * (16 * (SIZE - 1) // SIZE)  # The mean and its gradient.
    assert ops.Allreduce(sent) == ops.Allreduce(formula) > 500


def save(folder):
    job, model, ws = start_distributed()
    train(ws, model, [batch(step, RANK) for step in range(3)])
    job.save(ws, folder)


def load(folder, merged):
    expected = opreg.io.load_weights(merged)
    for path in (folder, merged):
        job, model, ws = start_distributed()
        job.load(ws, path)
        for name, value in expected.items():
            assert np.array_equal(ws[name], value[job.shards.get(name, ...)])
        train(ws, model, [batch(1, RANK)])


def killed_while_saving(folder):
    job, _, ws = start_distributed()
    if RANK == 1:
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    job.save(ws, folder)


def fails(how):
    _, model, ws = start_distributed()
    blobs = batch(1, RANK)
    if RANK == 1 and how == "exit":
        sys.exit(3)
    if RANK == 1:
        blobs["ids"][0] = 777
    try:
        train(ws, model, [blobs])
    except opreg.Error as error:
        print(f"rank {RANK} got: {' '.join(str(error).split())}\n", end="", flush=True)
        raise


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
