"""Train a small CNN with brew on digits that this script draws, then score it on unseen ones.

Run it with `python examples/digits.py`. It takes a few seconds, and downloads nothing.
"""

import argparse

import numpy as np

import opreg
from opreg import brew, optimizer
from opreg.model_helper import ModelHelper
from opreg.train.initializers import He

SIDE, BATCH = 16, 50

# Each digit is one stroke of the pen through points "xy" of a grid, 5 wide and 9 high.
STROKES = [
    "20 02 06 28 46 42 20",
    "12 20 28",
    "02 20 42 08 48",
    "01 20 42 24 46 28 07",
    "38 30 05 45",
    "40 00 04 34 46 28 07",
    "30 04 06 28 46 34 05",
    "00 40 18",
    "20 02 46 28 06 42 20",
    "43 14 02 20 42 44 28",
]


def pen_positions(stroke: str, count: int = 48) -> np.ndarray:
    """Return points at even distances along a stroke, in pixels from the image's centre."""
    corners = np.array([[int(x) - 2, int(y) - 4] for x, y in stroke.split()]) * [1.6, 1.2]
    along = np.cumsum([0, *np.linalg.norm(np.diff(corners, axis=0), axis=1)])
    return np.stack([np.interp(np.linspace(0, along[-1], count), along, c) for c in corners.T], 1)


def draw_digits(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return slanted, shifted and speckled images, [count, 1, SIDE, SIDE], and their labels."""
    labels = rng.integers(0, 10, count)
    points = np.array([pen_positions(stroke) for stroke in STROKES])[labels]
    points = points @ rng.normal(np.eye(2), 0.15, (count, 2, 2)) + rng.normal(0, 1, (count, 1, 2))
    # The pen leaves a round blot at each position, which is the product of two profiles.
    offsets = points[..., None] + (SIDE - 1) / 2 - np.arange(SIDE)
    blots = np.exp(-((offsets / rng.uniform(0.6, 1.2, (count, 1, 1, 1))) ** 2))
    ink = np.tanh(blots[:, :, 1].transpose(0, 2, 1) @ blots[:, :, 0])
    return (ink + rng.normal(0, 0.2, ink.shape))[:, None].astype(np.float32), labels


def add_cnn(model: ModelHelper, is_test: bool) -> None:
    """Add the layers from "images" to "scores"."""
    with brew.arg_scope([brew.conv], kernel=3, pad=1, no_bias=True, weight_init=He()):
        x = "images"
        for name, dim_in, dim_out in [("first", 1, 16), ("second", 16, 32)]:
            x = brew.conv(model, x, f"{name}/conv", dim_in, dim_out)
            x = brew.spatial_bn(model, x, f"{name}/norm", dim_out, is_test=is_test)
            x = brew.relu(model, x, x)
            x = brew.max_pool(model, x, f"{name}/pool", kernel=2, stride=2)
    x = brew.dropout(model, x, "dropped", ratio=0.2, is_test=is_test)
    brew.fc(model, x, "scores", 32 * (SIDE // 4) ** 2, 10)


def main(steps: int) -> float:
    """Train, and return the accuracy on digits that training never saw."""
    train = ModelHelper("train")
    add_cnn(train, is_test=False)
    _, loss = train.SoftmaxWithLoss(["scores", "labels"], ["probabilities", "loss"])
    train.AddGradientOperators([loss])
    optimizer.build_adam(train, base_learning_rate=0.003)

    # The same names make the two models use the same parameters.
    test = ModelHelper("test", init_params=False)
    add_cnn(test, is_test=True)
    brew.accuracy(test, ["scores", "labels"], "accuracy")

    rng, ws = np.random.default_rng(0), opreg.Workspace(seed=0)
    ws.run(train.param_init_net)
    ws["images"], ws["labels"] = draw_digits(BATCH, rng)
    train_net = ws.create_net(train.net)
    for step in range(1, steps + 1):
        train_net.run()
        if step % 50 == 0:
            print(f"step {step}: loss {ws['loss']:.4f}")
        ws["images"], ws["labels"] = draw_digits(BATCH, rng)

    ws["images"], ws["labels"] = draw_digits(2000, rng)
    ws.run(test.net)
    return float(ws["accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600, help=f"batches of {BATCH} to train on")
    print(f"accuracy {main(parser.parse_args().steps):.4f}")
