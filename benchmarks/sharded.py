"""A PyTorch ranking model on two gloo ranks against one, each of one thread and the same batch.

python -m benchmarks.sharded [--bag N] [--batch N] [--width N] [--tables N] [--rounds N]

The limit is two ranks that exchange nothing, and only wait for each other after each step. The
bytes for more ranks are what the router would send for the same ids. TorchRec runs too, if it is
installed.
"""

import argparse
import importlib.util
import itertools
import os
import statistics
import tempfile
import time
from typing import Any

import torch
from torch import distributed, multiprocessing, nn

import opreg.torch
from benchmarks.harness import Step
from opreg import _native
from opreg.torch._gradients import Request
from opreg.torch._host import host

ROWS, FEATURES, BATCHES, RATE = 500_000, 13, 16, 0.05


class Ranker(nn.Module):
    def __init__(self, job: Any, library: Any = opreg.torch, device: Any = None) -> None:
        super().__init__()
        config, width = library.EmbeddingBagConfig, job.width
        configs = [config(ROWS, width, f"t{k}", feature_names=[f"t{k}"]) for k in range(job.tables)]
        self.tables = library.EmbeddingBagCollection(configs, device=device)
        self.bottom = nn.Sequential(
            nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, width), nn.ReLU()
        )
        self.top = nn.Sequential(
            nn.Linear(width * (job.tables + 1), 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def forward(self, dense: Any, bags: Any) -> Any:
        return self.top(torch.cat([self.bottom(dense), self.tables(bags).values()], 1))[:, 0]


def draw_batches(job: Any) -> list[Any]:
    """The k-th commonest id comes in proportion to k ** -1.05, and lies anywhere in its table."""
    share = (torch.arange(1, ROWS + 1, dtype=torch.float64) ** -1.05).cumsum(0)

    def bags() -> tuple[Any, Any]:
        lengths = torch.full((job.batch,), float(job.bag))
        lengths = (torch.poisson(lengths) if job.bag > 1 else lengths).long()
        places = torch.searchsorted(share, torch.rand(int(lengths.sum())).double() * share[-1])
        return places * 2654435761 % ROWS, lengths.cumsum(0) - lengths

    return [
        (
            torch.randn(job.batch, FEATURES),
            {f"t{k}": bags() for k in range(job.tables)},
            (torch.rand(job.batch) < 0.3).float(),
        )
        for _ in range(BATCHES)
    ]


def with_opreg(model: Any, batches: list[Any]) -> Step:
    return trainer(model, batches, opreg.torch.RowWiseAdagrad(model.tables.parameters(), RATE))


def with_torchrec(job: Any, batches: list[Any]) -> Step:
    """On CPUs it cannot split a pooled table by row, so each rank has every other table."""
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    def jagged(bags: Any) -> Any:
        ids, offsets = zip(*bags.values(), strict=True)
        lengths = [x.diff(append=torch.tensor([len(y)])) for x, y in zip(offsets, ids, strict=True)]
        return torchrec.KeyedJaggedTensor(list(bags), torch.cat(ids), lengths=torch.cat(lengths))

    model = Ranker(job, torchrec, torch.device("meta"))
    rule = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": RATE}
    sharder = EmbeddingBagCollectionSharder(fused_params=rule)
    places = {f"t{k}": sharding_plan.table_wise(k % 2, None, "fused") for k in range(job.tables)}
    plan = sharding_plan.construct_module_sharding_plan(model.tables, places, sharder, 2, 2, "cpu")
    model = DistributedModelParallel(model, plan=ShardingPlan({"tables": plan}), sharders=[sharder])
    return trainer(model, [(dense, jagged(bags), labels) for dense, bags, labels in batches])


def layers_of(model: Any) -> list[Any]:
    return [param for name, param in model.named_parameters() if not name.startswith("tables")]


def trainer(model: Any, batches: list[Any], *others: Any) -> Step:
    optimizers = [*others, torch.optim.Adagrad(layers_of(model), 1e-3, fused=True)]
    turns = itertools.cycle(batches)

    def step() -> None:
        dense, bags, labels = next(turns)
        nn.functional.binary_cross_entropy_with_logits(model(dense, bags), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return step


def bytes_sent(job: Any, bags: Any, weights: int, ranks: int) -> float:
    """Return what a rank sends in a step: ids, vectors both ways, two headers and an allreduce."""
    routes = _native.Routes(host, 0, ranks)
    for first, (ids, offsets) in enumerate(bags.values()):
        routes.add(Request(ids, offsets), job.batch, ROWS, first, job.width, False)
    _, words, floats = routes.write(1)
    everyone_s = 4 * sum(map(sum, words)) + 8 * sum(floats) + 1024 * ranks + 8 * weights
    return everyone_s * (ranks - 1) / ranks


def work(rank: int, job: Any, folder: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    batches, model = draw_batches(job), Ranker(job)
    alone = with_opreg(model, batches)
    steps = {
        "one rank": alone if rank == 0 else lambda: None,
        "two ranks": with_opreg(opreg.torch.shard(Ranker(job, device="meta")), batches),
        "the limit": lambda: (alone(), distributed.barrier()),
    }
    if importlib.util.find_spec("torchrec"):
        steps["TorchRec on two ranks"] = with_torchrec(job, batches)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(job.rounds + 1):
        for name, step in steps.items():
            distributed.barrier()
            start = time.perf_counter()
            for _ in batches:
                step()
            seconds[name].append((time.perf_counter() - start) / BATCHES)
    distributed.destroy_process_group()
    if rank > 0:
        return
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    for name, median in medians.items():
        rate = job.batch * (1 if name == "one rank" else 2) / median
        ratio = rate * medians["one rank"] / job.batch
        print(f"{name}: {1e3 * median:.1f} ms, {rate:.0f} samples/s, {ratio:.2f}x")
    weights = sum(x.numel() for x in layers_of(model))
    for ranks in (2, 16, 64):
        sent = bytes_sent(job, batches[0][1], weights, ranks)
        print(f"{ranks} ranks: {sent / job.batch:.0f} bytes sent for each sample")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, value in {"bag": 32, "batch": 1024, "width": 64, "tables": 8, "rounds": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=value)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        multiprocessing.start_processes(work, (parser.parse_args(), folder), 2, start_method="fork")


if __name__ == "__main__":
    main()
