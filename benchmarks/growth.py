"""How the cost of each stage grows with the size of a net.

python -m benchmarks.growth [OPERATORS]    Compares that many, by default 100,000, with a tenth.
"""

import sys
import time
from collections.abc import Iterator

import numpy as np

import opreg
from opreg import brew, core, optimizer
from opreg.model_helper import ModelHelper

X = np.full((2, 8), 0.1, np.float32)


def deep(count: int) -> tuple[ModelHelper, core.BlobReference, list[str]]:
    """One chain, half of it in place, in which every other operator reads one weight."""
    model = ModelHelper("deep")
    w, h = model.param_init_net.ConstantFill([], "w", shape=[8], value=1.0), "x"
    model.AddParameter(w)
    for _ in range(count // 2):
        h = model.net.Mul([h, w])
        h = model.net.Tanh(h, h)
    return model, h, ["x"]


def layered(count: int) -> tuple[ModelHelper, core.BlobReference, list[str]]:
    """Layers that have weights of their own."""
    model, h = ModelHelper("layered"), "x"
    for i in range(count // 10):
        h = brew.fc(model, h, f"fc{i}", 8, 8)
        for _ in range(9):
            h = brew.relu(model, h, h)
    return model, h, ["x"]


def wide(count: int) -> tuple[ModelHelper, core.BlobReference, list[str]]:
    """An input for each operator, and a Concat of them all."""
    model, inputs = ModelHelper("wide"), [f"x{i}" for i in range(count)]
    w = model.param_init_net.ConstantFill([], "w", shape=[8], value=1.0)
    model.AddParameter(w)
    y, _ = model.net.Concat([model.net.Add([x, w]) for x in inputs], 2, axis=0)
    return model, y, inputs


def stages(make, count: int) -> Iterator[str]:
    """Yield the name of each stage as it ends."""
    model, y, inputs = make(count)
    forward, feeds = model.net.Clone("forward"), dict.fromkeys(inputs, X)
    yield "build"
    model.AddGradientOperators([y])
    optimizer.build_sgd(model, 0.01)
    yield "differentiate"
    workspace = opreg.Workspace(feeds)
    workspace.run(model.param_init_net)
    workspace.create_net(model.net).run(2)
    yield "train"
    workspace.run(opreg.optimize(forward, workspace, inputs=inputs, keep=[y]))
    yield "optimize"
    opreg.Predictor(model.param_init_net, forward, inputs=inputs, outputs=[y]).run(feeds)
    yield "serve"


def seconds(make, count: int) -> dict[str, float]:
    taken, start = {}, time.process_time()
    for stage in stages(make, count):
        taken[stage], start = time.process_time() - start, time.process_time()
    return taken


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 100_000
    opreg.set_num_threads(1)
    for make in (deep, layered, wide):
        small, large = seconds(make, count // 10), seconds(make, count)
        for stage, taken in large.items():
            print(f"{make.__name__:8} {stage:14} {taken:6.2f} s {taken / small[stage]:6.1f}x")


if __name__ == "__main__":
    main()
