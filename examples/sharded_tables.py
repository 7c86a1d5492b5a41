"""Train a click model whose tables are split over several processes.

    torchrun --standalone --nproc-per-node 2 examples/sharded_tables.py [--folder DIR]

Items have a fixed table, which is made on the meta device and so is never whole anywhere. Users
have raw 64-bit ids, and a table that grows. Run it again with more `--steps` and any number of
processes, and it goes on from the last checkpoint.
"""

import argparse

import torch
from torch import distributed, nn

import opreg.torch
from opreg.torch import EmbeddingBagCollection, EmbeddingBagConfig

USERS, HISTORY, WIDTH = 2000, 20, 16


class Clicks(nn.Module):
    def __init__(self, items: int) -> None:
        super().__init__()
        configs = [
            EmbeddingBagConfig(items, WIDTH, "catalogue", ["item", "history"], pooling="mean"),
            EmbeddingBagConfig(None, WIDTH, "user"),
            EmbeddingBagConfig(24, WIDTH, "hour"),  # So small that every rank keeps it whole.
        ]
        self.tables = EmbeddingBagCollection(configs, device="meta")
        self.top = nn.Sequential(nn.Linear(4 * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, features: dict[str, torch.Tensor]) -> torch.Tensor:
        bags = {name: (ids, None) for name, ids in features.items()}  # A row of ids is a bag.
        return self.top(self.tables(bags).values())[:, 0]


def draw_batch(size: int, items: int) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """Make up samples in which each user, item and hour adds a hidden amount to the odds."""
    user, hour = torch.randint(USERS, (size, 1)), torch.randint(24, (size, 1))
    item, history = (items ** torch.rand(size, 1 + HISTORY)).long().sub(1).split([1, HISTORY], 1)
    odds = 2 * (user.sin() + item.cos()) + hour.sin()
    features = {"item": item, "history": history, "user": user * 0x5DEECE66D5DEECE6, "hour": hour}
    return features, odds[:, 0].sigmoid().bernoulli()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--batch", type=int, default=512, help="samples per step on each rank")
    parser.add_argument("--folder", default="clicks", help="for checkpoints; all ranks must see it")
    parser.add_argument("--rendezvous", default="env://", help="by default, torchrun's")
    options = parser.parse_args()
    distributed.init_process_group("gloo", options.rendezvous)
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    report = print if rank == 0 else lambda text: None

    model = opreg.torch.shard(Clicks(options.items))
    optimizer = opreg.torch.RowWiseAdagrad(model.parameters(), 0.05)
    checkpoints = opreg.torch.Checkpoints(options.folder, model, optimizer)
    done = checkpoints.load() or 0
    rows = len(model.tables.embedding_bags["catalogue"].weight)
    report(f"from step {done}, with {rows} of the {options.items} items on each of {ranks} ranks")

    for step in range(done + 1, options.steps + 1):
        torch.manual_seed(step * ranks + rank)  # Each rank has its own samples.
        features, clicked = draw_batch(options.batch, options.items)
        optimizer.zero_grad()
        loss = nn.functional.binary_cross_entropy_with_logits(model(features), clicked)
        loss.backward()
        opreg.torch.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 100 == 0 or step == options.steps:
            checkpoints.save(step)
            report(f"step {step}: loss {loss.item():.3f}")

    # Every rank takes part in a lookup, even one that only rank 0 needs.
    features, clicked = draw_batch(4096, options.items)
    with torch.no_grad():
        accuracy = ((model.eval()(features) > 0) == clicked).float().mean()
    report(f"accuracy {accuracy:.3f}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
