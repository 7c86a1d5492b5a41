"""Train a DLRM (Naumov et al. 2019) on made-up click data, with float16 tables.

    python examples/dlrm.py [--steps N] [--rows N] [--batch N] [--size small|large]
    mpiexec -n 2 python examples/dlrm.py

Dense features go through one MLP, each list of ids is pooled from its own table, and a second MLP
scores the pairwise inner products of all those vectors.
"""

import argparse
import time
from itertools import pairwise
from typing import NamedTuple

import numpy as np

import opreg
from opreg import core, distributed, ops, optimizer
from opreg.initializers import He, Initializer
from opreg.model_helper import ExtractPredictorNet, ModelHelper

FEATURES, TABLES = 13, 8


class Size(NamedTuple):
    width: int
    bottom: list[int]
    top: list[int]
    most_ids: int


SIZES = {"small": Size(32, [64], [128], 5), "large": Size(64, [256], [512, 256], 40)}


class Clicks:
    """Samples whose label depends on the dense features and on a hidden score for each id."""

    def __init__(self, rows: int, most_ids: int) -> None:
        self.most_ids = most_ids
        truth = np.random.default_rng(0)
        self.slopes = truth.normal(0, 0.2, FEATURES)
        self.scores = truth.normal(0, 0.7, (TABLES, rows))
        self.rng = np.random.default_rng(1 + distributed.rank())

    def batch(self, size: int) -> dict[str, np.ndarray]:
        blobs = {"dense": self.rng.normal(size=(size, FEATURES)).astype(np.float32)}
        logits = blobs["dense"] @ self.slopes
        for t, scores in enumerate(self.scores):
            lengths = self.rng.integers(0, self.most_ids + 1, size, np.int32)
            ids = self.rng.zipf(1.3, lengths.sum()) % len(scores)  # A few ids are very common.
            logits += np.bincount(np.repeat(np.arange(size), lengths), scores[ids], size)
            blobs |= {f"ids{t}": ids, f"lengths{t}": lengths}
        clicked = self.rng.logistic(size=size) < logits - logits.mean()
        return blobs | {"labels": clicked.astype(np.float32)[:, None]}


def add_mlp(model: ModelHelper, x: core.BlobReference, name: str, widths: list[int]):
    """Add layers with a Relu between each two."""
    for i, (inputs, outputs) in enumerate(pairwise(widths)):
        w = model.create_param(f"{name}{i}_w", [outputs, inputs], He(), "WEIGHT")
        b = model.create_param(f"{name}{i}_b", [outputs], Initializer("ConstantFill"), "BIAS")
        x = model.FC([model.Relu(x, x) if i else x, w, b], f"{name}{i}")
    return x


def add_dlrm(model: ModelHelper, rows: int, size: Size) -> core.BlobReference:
    bottom = add_mlp(
        model, core.BlobReference("dense"), "bottom", [FEATURES, *size.bottom, size.width]
    )
    small = Initializer("UniformFill", min=-0.05, max=0.05, dtype=core.DataType.FLOAT16)
    vectors = [bottom]
    for t in range(TABLES):
        table = model.create_param(f"table{t}", [rows, size.width], small)
        vectors.append(model.SparseLengthsSum([table, f"ids{t}", f"lengths{t}"], f"pooled{t}"))
    stack, _ = model.Concat(vectors, 2, axis=1, add_axis=1)
    pairs = model.Flatten(model.BatchMatMul([stack, stack], trans_b=1))
    joined, _ = model.Concat([bottom, pairs], 2, axis=1)
    return add_mlp(model, joined, "top", [size.width + len(vectors) ** 2, *size.top, 1])


def main(argv: list[str] | None = None) -> float:
    """Return the accuracy on fresh samples."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=100_000, help="in each table")
    parser.add_argument("--batch", type=int, default=1024, help="samples per step on each rank")
    parser.add_argument("--size", choices=SIZES, default="small")
    args = parser.parse_args(argv)
    report = print if distributed.rank() == 0 else lambda text: None

    model = ModelHelper("dlrm")
    logits = add_dlrm(model, args.rows, SIZES[args.size])
    predict_net, _ = ExtractPredictorNet(model.Proto(), [], [logits])
    loss = model.AveragedLoss(model.SigmoidCrossEntropyWithLogits([logits, "labels"]), "loss")
    model.AddGradientOperators([loss])
    # The tables get row-wise Adagrad, fused with their lookups' gradients; the layers get Adagrad.
    optimizer.build_adagrad(model, 0.03, rowWise=True)
    if distributed.size() > 1:
        distributed.parallelize(model).convert(predict_net)

    clicks = Clicks(args.rows, SIZES[args.size].most_ids)
    workspace = opreg.Workspace(clicks.batch(args.batch), seed=0)
    workspace.run(model.param_init_net)
    step = workspace.create_net(model.net)
    seconds = 0.0
    for done in range(0, args.steps, 50):
        batches = [clicks.batch(args.batch) for _ in range(min(50, args.steps - done))]
        ops.Barrier()  # So that waiting for another rank's samples is not timed either.
        start = time.perf_counter()
        for batch in batches:
            workspace.update(batch)
            step.run()
        seconds += time.perf_counter() - start
        report(f"step {done + len(batches)}: loss {workspace[loss]:.3f}")
    rate = args.steps * args.batch * distributed.size() / seconds
    table_bytes = sum(workspace.view(f"table{t}").nbytes for t in range(TABLES))
    report(f"{rate:.0f} samples/s, not counting making them; {table_bytes / 1e6:.1f} MB of tables")

    workspace.update(clicks.batch(4096))
    workspace.run(predict_net)
    accuracy = float(np.mean((workspace[logits] > 0) == workspace["labels"]))
    report(f"accuracy {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
