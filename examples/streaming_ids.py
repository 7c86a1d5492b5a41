"""Training on a stream of raw 64-bit ids, being killed, resuming, and serving.

The stream is made up: users click on items by a taste and an appeal that each id has, and new
ids keep coming. A hashed table of the same size is trained beside it, to show what collisions cost.
"""

import argparse
import multiprocessing
import os
import signal
import tempfile
from pathlib import Path

import torch
from torch import nn

import opreg.torch

BATCH, WIDTH, SAVE_EVERY = 1024, 16, 25


def batch_of(step: int, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Return pairs of a user's and an item's id, and whether the user clicked."""
    generator = torch.Generator().manual_seed(2 * step + seed)
    ranks = (torch.rand(BATCH, 2, generator=generator) ** 2 * (4000 + 10 * step)).long()
    ids = (2 * ranks + torch.tensor([0, 1])) * -7046029254386353131
    leanings = (ids >> 20) % 1001 / 200 - 2.5
    return ids, (torch.rand(BATCH, generator=generator) < leanings.sum(1).sigmoid()).float()


class Hashed(opreg.torch.EmbeddingBag):
    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return super().forward((ids ^ ids >> 29) % self.num_embeddings)


def model_with(table: nn.Module) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(table, nn.Linear(WIDTH, 1), nn.Flatten(0))


def growing_model() -> nn.Module:
    return model_with(opreg.torch.GrowingEmbeddingBag(WIDTH, mode="sum", admit_after=2))


def train(model: nn.Module, folder: Path, steps: int, killed_at: int | None = None) -> nn.Module:
    """Train up to `steps`, from wherever the folder's last checkpoint is."""
    optimizer = opreg.torch.RowWiseAdagrad(model.parameters(), lr=0.1)
    checkpoints = opreg.torch.Checkpoints(folder, model, optimizer)
    if done := checkpoints.load() or 0:
        print(f"Resumed at step {done}.")
    for step in range(done + 1, steps + 1):
        if step == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        ids, clicks = batch_of(step)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(ids), clicks).backward()
        optimizer.step()
        if step % SAVE_EVERY == 0 or step == steps:
            checkpoints.save(step)
    return model


def doomed_job(folder: Path, steps: int) -> None:
    train(growing_model(), folder, steps, killed_at=steps * 2 // 3)


def log_loss(model: nn.Module, step: int) -> float:
    ids, clicks = map(torch.cat, zip(*(batch_of(step - k, seed=1) for k in range(20)), strict=True))
    with torch.no_grad():
        return nn.functional.binary_cross_entropy_with_logits(model.eval()(ids), clicks).item()


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args(argv).steps
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "growing"
        job = multiprocessing.get_context("spawn").Process(target=doomed_job, args=(folder, steps))
        job.start()
        job.join()
        print(f"The first job was killed by signal {-job.exitcode}.")
        train(growing_model(), folder, steps)

        served = growing_model()  # A server needs the model alone.
        opreg.torch.Checkpoints(folder, served).load()
        rows = len(served[0])
        hashed = Hashed.from_pretrained(torch.zeros(rows, WIDTH), freeze=False, mode="sum")
        models = {
            "growing, resumed": served,
            "growing, never killed": train(growing_model(), Path(scratch) / "whole", steps),
            "growing, in 8 bits": opreg.torch.quantize(served, bits=8),
            "hashed": train(model_with(hashed), Path(scratch) / "hashed", steps),
        }
    losses = {name: log_loss(model, steps) for name, model in models.items()}
    for name, loss in losses.items():
        print(f"{name:22} {rows} rows  log loss {loss:.4f}")
    return losses


if __name__ == "__main__":
    main()
