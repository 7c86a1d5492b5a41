"""A plain PyTorch model on census data, trained without opreg and then with it.

It tells whether a person earns over $50,000. Each fact, such as "age=39", and each pair of facts
is hashed to a row of a large table. The data is UCI Adult, by Becker and Kohavi (1996),
doi:10.24432/C5XW20, CC BY 4.0.
"""

import argparse
import csv
import gzip
import time
import zlib
from importlib import resources

import torch
from torch import nn

import opreg.torch

TRAINING_ROWS, BATCH, WIDTH = 26_000, 500, 32


def load_people(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each person's ids and label."""
    with gzip.open(str(resources.files("opreg") / "cli/data/adult.csv.gz"), "rt") as stream:
        _, *people = csv.reader(stream, skipinitialspace=True)
    facts = torch.tensor(
        [[zlib.crc32(f"{k}={v}".encode()) for k, v in enumerate(row[1:-1])] for row in people]
    )
    first, second = torch.triu_indices(facts.shape[1], facts.shape[1])
    ids = (facts[:, first] * 1_000_003 + facts[:, second]) % rows
    return ids, torch.tensor([row[-1] == ">50K" for row in people]).float()


class Recommender(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(rows, WIDTH, mode="sum", sparse=True)
        self.top = nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))
        nn.init.uniform_(self.table.weight, -0.01, 0.01)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.top(self.table(ids))[:, 0]


def with_pytorch(model: Recommender) -> list[torch.optim.Optimizer]:
    return [
        torch.optim.SparseAdam(model.table.parameters()),
        torch.optim.Adam(model.top.parameters()),
    ]


def with_opreg(model: Recommender) -> list[torch.optim.Optimizer]:
    model = opreg.torch.convert(model)
    return [opreg.torch.Adam(model.parameters())]


def with_opreg_in_halves(model: Recommender) -> list[torch.optim.Optimizer]:
    model = opreg.torch.convert(model, storage=torch.float16)
    return [opreg.torch.Adam(model.parameters(), state_dtype=torch.bfloat16)]


def area_under_curve(scores: torch.Tensor, labels: torch.Tensor) -> float:
    """Return the chance that a positive outscores a negative."""
    negatives = scores[labels == 0].sort().values
    return torch.searchsorted(negatives, scores[labels == 1]).double().mean().item() / len(
        negatives
    )


def mebibytes(model: nn.Module, optimizers: list[torch.optim.Optimizer]) -> float:
    """Return the size of the weights and of the optimizers' state."""
    states = [x for each in optimizers for state in each.state.values() for x in state.values()]
    return (
        sum(x.nbytes for x in [*model.state_dict().values(), *states] if torch.is_tensor(x)) / 2**20
    )


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the table")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args(argv)
    ids, labels = load_people(options.rows)

    setups = {"PyTorch": with_pytorch, "opreg": with_opreg, "opreg, halves": with_opreg_in_halves}
    scores = {}
    for name, set_up in setups.items():
        torch.manual_seed(0)
        model = Recommender(options.rows)
        optimizers = set_up(model)
        order = torch.cat([torch.randperm(TRAINING_ROWS) for _ in range(options.epochs)])
        start = time.perf_counter()
        for batch in order.split(BATCH):
            model.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(
                model(ids[batch]), labels[batch]
            ).backward()
            for optimizer in optimizers:
                optimizer.step()
        seconds = time.perf_counter() - start
        with torch.no_grad():
            scores[name] = area_under_curve(model(ids[TRAINING_ROWS:]), labels[TRAINING_ROWS:])
        memory = mebibytes(model, optimizers)
        print(f"{name:14} {seconds:5.2f} s  {memory:4.0f} MiB  AUC {scores[name]:.4f}")
    for bits in 8, 4, 2:
        name, small = f"served in {bits} bits", opreg.torch.quantize(model, bits)
        with torch.no_grad():
            scores[name] = area_under_curve(small(ids[TRAINING_ROWS:]), labels[TRAINING_ROWS:])
        print(f"{name:22}  {mebibytes(small, []):4.0f} MiB  AUC {scores[name]:.4f}")
    return scores


if __name__ == "__main__":
    main()
