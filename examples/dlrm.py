"""Train a DLRM (Naumov et al. 2019) on made-up click data, with float16 tables.

    python examples/dlrm.py [--steps N] [--rows N]

Dense features go through one MLP, each list of ids is pooled from its own table, and a second MLP
scores the pairwise inner products of all those vectors.
"""

import argparse
import time
from itertools import pairwise

import numpy as np

import opreg
from opreg import core, optimizer
from opreg.initializers import He, Initializer
from opreg.model_helper import ExtractPredictorNet, ModelHelper

FEATURES, TABLES, WIDTH, BATCH = 13, 8, 32, 256


class Clicks:
    """Samples whose label depends on the dense features and on a hidden score for each id."""

    def __init__(self, rows: int) -> None:
        self.rng = np.random.default_rng(0)
        self.slopes = self.rng.normal(0, 0.2, FEATURES)
        self.scores = self.rng.normal(0, 0.7, (TABLES, rows))

    def batch(self, size: int) -> dict[str, np.ndarray]:
        blobs = {"dense": self.rng.normal(size=(size, FEATURES)).astype(np.float32)}
        logits = blobs["dense"] @ self.slopes
        for t, scores in enumerate(self.scores):
            lengths = self.rng.integers(0, 6, size, np.int32)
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


def add_dlrm(model: ModelHelper, rows: int) -> core.BlobReference:
    bottom = add_mlp(model, core.BlobReference("dense"), "bottom", [FEATURES, 64, WIDTH])
    small = Initializer("UniformFill", min=-0.05, max=0.05, dtype=core.DataType.FLOAT16)
    vectors = [bottom]
    for t in range(TABLES):
        table = model.create_param(f"table{t}", [rows, WIDTH], small)
        vectors.append(model.SparseLengthsSum([table, f"ids{t}", f"lengths{t}"], f"pooled{t}"))
    stack, _ = model.Concat(vectors, 2, axis=1, add_axis=1)
    pairs = model.Flatten(model.BatchMatMul([stack, stack], trans_b=1))
    joined, _ = model.Concat([bottom, pairs], 2, axis=1)
    return add_mlp(model, joined, "top", [WIDTH + len(vectors) ** 2, 128, 1])


def main(argv: list[str] | None = None) -> float:
    """Return the accuracy on fresh samples."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=100_000, help="in each table")
    args = parser.parse_args(argv)

    model = ModelHelper("dlrm")
    logits = add_dlrm(model, args.rows)
    loss = model.AveragedLoss(model.SigmoidCrossEntropyWithLogits([logits, "labels"]), "loss")
    model.AddGradientOperators([loss])
    # The tables get row-wise Adagrad, fused with their lookups' gradients; the layers get Adagrad.
    optimizer.build_adagrad(model, 0.03, rowWise=True, stochastic_rounding=True)

    clicks = Clicks(args.rows)
    workspace = opreg.Workspace(clicks.batch(BATCH), seed=0)
    workspace.run(model.param_init_net)
    step = workspace.create_net(model.net)
    seconds = 0.0
    for done in range(1, args.steps + 1):
        workspace.update(clicks.batch(BATCH))
        start = time.perf_counter()
        step.run()
        seconds += time.perf_counter() - start
        if done % 100 == 0:
            print(f"step {done}: loss {workspace[loss]:.3f}, {seconds / done * 1e3:.2f} ms a step")

    test = clicks.batch(4096)
    labels = test.pop("labels")
    predict_net, _ = ExtractPredictorNet(model.Proto(), list(test), [logits])
    workspace.update(test)
    workspace.run(predict_net)
    accuracy = float(np.mean((workspace[logits] > 0) == labels))
    print(f"accuracy {accuracy:.3f}")
    return accuracy


if __name__ == "__main__":
    main()
