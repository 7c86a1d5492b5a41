"""Train an embedding model on census data, save it, reload it and score it.

The task is to tell whether a person earns over $50,000. The data is UCI Adult, by Becker and
Kohavi (1996), doi:10.24432/C5XW20, CC BY 4.0.
"""

# This file is also the tutorial: start at `run`, at the bottom.

import argparse
import csv
import gzip
import json
from pathlib import Path

import numpy as np

import opreg
from opreg import core, optimizer
from opreg.graph.tensors import Array
from opreg.initializers import Initializer
from opreg.io import save_net
from opreg.model_helper import ModelHelper

DATA = Path(__file__).parent / "data" / "adult.csv.gz"
TRAINING_ROWS, BATCH, EPOCHS = 26_000, 100, 8
WIDTH, HIDDEN = 32, 32
DENSE_WEIGHTS = {"w1": (HIDDEN, WIDTH), "b1": (HIDDEN,), "w2": (1, HIDDEN), "b2": (1,)}


def load_people() -> tuple[Array, Array, dict[str, int]]:
    """Return a row of ids and a label for each person, and the vocabulary.

    Each fact, such as "age=39", has an id. Id 0 stands for any that training never sees.
    """
    with gzip.open(DATA, "rt") as stream:
        (_, *columns, _), *rows = csv.reader(stream, skipinitialspace=True)
    facts = [[f"{k}={v}" for k, v in zip(columns, row[1:-1], strict=True)] for row in rows]
    seen = sorted({fact for person in facts[:TRAINING_ROWS] for fact in person})
    vocabulary = {fact: i for i, fact in enumerate(seen, start=1)}
    ids = np.array([[vocabulary.get(fact, 0) for fact in person] for person in facts])
    return ids, np.array([[row[-1] == ">50K"] for row in rows], np.float32), vocabulary


def as_bags(ids: Array) -> dict[str, Array]:
    """Lookups take all ids in one vector, with the number that belongs to each person."""
    return {"ids": ids.ravel(), "lengths": np.full(len(ids), ids.shape[1], np.int32)}


def add_model(net: core.Net) -> core.BlobReference:
    """Sum each person's rows of the table, and pass the sum through two layers."""
    net.AddExternalInput("ids", "lengths")
    pooled = net.SparseLengthsSum(["table", "ids", "lengths"], "pooled")
    hidden = net.Relu(net.FC([pooled, "w1", "b1"], "hidden"), "hidden")
    return net.FC([hidden, "w2", "b2"], "logit")


def make_trainer(rows: int) -> ModelHelper:
    """Return two nets: one makes the weights and the optimizer's state, and one takes a step."""
    model = ModelHelper("train")
    table = model.create_param(
        "table", [rows, WIDTH], Initializer("UniformFill", min=-0.05, max=0.05)
    )
    model.param_init_net.FloatToHalf(table, table)
    for name, shape in DENSE_WEIGHTS.items():
        model.create_param(name, shape, Initializer("UniformFill", min=-0.3, max=0.3))
    losses = model.net.SigmoidCrossEntropyWithLogits([add_model(model.net), "labels"], "losses")
    model.AddGradientOperators([model.net.AveragedLoss(losses, "loss")])
    # The table gets a sparse update, of only the rows that the batch touched.
    optimizer.build_adadelta(model, 1.0, epsilon=1e-5, policy="exp", gamma=0.999)
    return model


def train(ids: Array, labels: Array, rows: int) -> opreg.Workspace:
    from rich.console import Console
    from rich.progress import track

    model, workspace = make_trainer(rows), opreg.Workspace(seed=0)
    workspace.run(model.param_init_net)
    workspace.update(as_bags(ids[:BATCH]), labels=labels[:BATCH])
    step = workspace.create_net(model.net)  # Checked once, and then run many times.

    rng = np.random.default_rng(0)
    batches = np.concatenate([rng.permutation(len(ids)) for _ in range(EPOCHS)]).reshape(-1, BATCH)
    for batch in track(batches, "Training", console=Console(stderr=True)):
        workspace.update(as_bags(ids[batch]), labels=labels[batch])
        step.run()
    return workspace


def save_model(workspace: opreg.Workspace, folder: Path) -> None:
    """A model is two nets: one holds the weights, and the other computes with them."""
    init_net, predict_net = core.Net("init"), core.Net("predict")
    for name in DENSE_WEIGHTS:
        init_net.Const(workspace[name], name)
    # Caffe2 has no float16 fill. Going through float32 is exact, and lets it read the file.
    init_net.FloatToHalf(
        init_net.Const(workspace["table"].astype(np.float32), "table_float"), "table"
    )
    predict_net.AddExternalOutput(predict_net.Sigmoid(add_model(predict_net), "probability"))
    save_net(init_net, folder / "init_net.pb")
    save_net(predict_net, folder / "predict_net.pb")


def area_under_curve(scores: Array, labels: Array) -> float:
    """Return the chance that a positive outscores a negative, with ties counting half."""
    negatives, positives = np.sort(scores[labels == 0]), scores[labels == 1]
    below = np.searchsorted(negatives, positives, "left") + np.searchsorted(
        negatives, positives, "right"
    )
    return float(below.mean() / 2 / len(negatives))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("demo_model"),
        metavar="DIR",
        help="where to write the model (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> None:
    folder: Path = args.output
    folder.mkdir(parents=True, exist_ok=True)
    ids, labels, vocabulary = load_people()

    workspace = train(ids[:TRAINING_ROWS], labels[:TRAINING_ROWS], rows=len(vocabulary) + 1)
    save_model(workspace, folder)
    (folder / "vocabulary.json").write_text(json.dumps(vocabulary))
    print(f"Wrote init_net.pb, predict_net.pb and vocabulary.json to {folder}")

    predictor = opreg.Predictor(folder / "init_net.pb", folder / "predict_net.pb")
    (scores,) = predictor.run(as_bags(ids[TRAINING_ROWS:]))
    print(f"AUC {area_under_curve(scores, labels[TRAINING_ROWS:]):.4f}")
