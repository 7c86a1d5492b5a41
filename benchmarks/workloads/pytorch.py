"""Whole training steps of PyTorch models, on ids that repeat as real ones do.

Every library trains the same model with the same rule, and only the tables and their optimizer
differ. PyTorch has no row-wise Adagrad, so its steps are written out here. FBGEMM has no other
tuned rule on a CPU.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from benchmarks.harness import Step, workload
from benchmarks.workloads.optimizers import in_turn

BATCHES, RATE = 12, 0.05


class Ranker(NamedTuple):
    tables: int
    rows: int
    width: int
    batch: int
    bag: int  # 0 for one id and no pooling.
    collection: bool = False
    storage: str | None = None
    growing: bool = False  # opreg then finds each id's row, and the peers are given it.


def common_and_rare(rows: int, *shape: int) -> Any:
    """Return ids of which the k-th commonest comes with a probability proportional to 1 / k."""
    import torch

    return torch.randperm(rows)[(rows ** torch.rand(shape, dtype=torch.float64)).long() - 1]


def plain_tables(job: Ranker) -> Any:
    from torch import nn

    kind = functools.partial(nn.EmbeddingBag, mode="sum") if job.bag else nn.Embedding
    return nn.ModuleList(kind(job.rows, job.width, sparse=True) for _ in range(job.tables))


def with_pytorch(job: Ranker) -> tuple[Any, Step]:
    import torch

    tables = plain_tables(job)
    squares = torch.zeros(job.tables, job.rows)

    @torch.no_grad()
    def update() -> None:
        for table, total in zip(tables, squares, strict=True):
            grad = table.weight.grad.coalesce()
            (ids,), rows = grad.indices(), grad.values()
            total[ids] += rows.square().mean(1)
            table.weight.index_add_(0, ids, rows * (-RATE / (total[ids, None].sqrt() + 1e-8)))
        tables.zero_grad()

    return lambda ids: [table(x) for table, x in zip(tables, ids, strict=True)], update


def with_opreg(job: Ranker) -> tuple[Any, Step]:
    import torch

    import opreg.torch

    storage = job.storage and getattr(torch, job.storage)
    names, offsets = [f"t{k}" for k in range(job.tables)], torch.arange(job.batch) * max(job.bag, 1)
    if job.collection:
        configs = [opreg.torch.EmbeddingBagConfig(job.rows, job.width, name) for name in names]
        tables = opreg.torch.EmbeddingBagCollection(configs, storage=storage)
    elif job.growing:
        tables = torch.nn.ModuleList(
            opreg.torch.GrowingEmbeddingBag(job.width, "sum") for _ in names
        )
    else:
        tables = opreg.torch.convert(plain_tables(job), storage)
    optimizer = opreg.torch.RowWiseAdagrad(tables.parameters(), RATE)

    def look_up(ids: Any) -> list[Any]:
        if not job.collection:
            return [table(x) for table, x in zip(tables, ids, strict=True)]
        return [
            tables({k: (x.flatten(), offsets) for k, x in zip(names, ids, strict=True)}).values()
        ]

    return look_up, lambda: (optimizer.step(), optimizer.zero_grad())


def with_fbgemm(job: Ranker) -> tuple[Any, Step]:
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(job.rows, job.width, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU)] * job.tables,
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=RATE,
    )
    offsets = torch.arange(job.tables * job.batch + 1) * max(job.bag, 1)
    return lambda ids: [tables(ids.flatten(), offsets)], lambda: None  # It updates in `backward`.


def ranking_step(set_up: Any, job: Ranker) -> Step:
    import torch
    from torch import nn

    torch.manual_seed(0)
    look_up, update = set_up(job)
    top = nn.Sequential(nn.Linear(job.tables * job.width, 128), nn.ReLU(), nn.Linear(128, 1))
    dense = torch.optim.Adagrad(top.parameters(), fused=True)
    labels = torch.rand(job.batch, 1).round()

    def step(ids: Any) -> None:
        logits = top(torch.cat(look_up(ids), 1))
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        update()
        dense.step()
        dense.zero_grad()

    batches = common_and_rare(job.rows, BATCHES, job.tables, job.batch, *[job.bag] * bool(job.bag))
    for ids in batches if job.growing else ():  # The peers have all their rows already.
        step(ids)
    return in_turn([functools.partial(step, ids) for ids in batches])


ONE_ID, BAGS = Ranker(26, 200_000, 16, 2048, 0), Ranker(8, 500_000, 64, 1024, 32)
for name, job in {
    "one_id_a_table": ONE_ID,
    "one_id_a_table_collection": ONE_ID._replace(collection=True),
    "bags": BAGS,
    "bags_collection": BAGS._replace(collection=True),
    "bags_float16": BAGS._replace(storage="float16"),
    "bags_growing": BAGS._replace(growing=True),
}.items():
    for library, set_up in {
        "opreg": with_opreg,
        "torch": with_pytorch,
        "fbgemm": with_fbgemm,
    }.items():
        workload(name, library)(functools.partial(ranking_step, set_up, job))


def retrieval_step(library: str) -> Step:
    """One table of a million items serves a history of 20 and five candidates, under Adam."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    rows, width, batch = 1_000_000, 64, 2048
    history, items = nn.EmbeddingBag(rows, width, sparse=True), nn.Embedding(1, width, sparse=True)
    items.weight = history.weight
    tables, kind = nn.ModuleList([history, items]), torch.optim.SparseAdam
    if library == "opreg":
        import opreg.torch

        tables, kind = opreg.torch.convert(tables), opreg.torch.SparseAdam
    tower = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
    optimizers = [kind(tables.parameters()), torch.optim.Adam(tower.parameters(), fused=True)]

    def step(seen: Any, candidates: Any) -> None:
        scores = (tower(history(seen))[:, None] * items(candidates)).sum(2)
        nn.functional.cross_entropy(scores, torch.zeros(batch, dtype=torch.long)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    batches = [ids.split([20, 5], 1) for ids in common_and_rare(rows, BATCHES, batch, 25)]
    return in_turn([functools.partial(step, *[x.contiguous() for x in ids]) for ids in batches])


def small_parameters_step(library: str) -> Step:
    """Adam alone, on 150 matrices of 32 by 32 and their biases."""
    import torch

    params = [torch.nn.Parameter(torch.randn(shape)) for shape in [(32, 32), (32,)] * 150]
    for param in params:
        param.grad = torch.randn_like(param)
    if library == "torch":
        return torch.optim.Adam(params, fused=True).step
    import opreg.torch

    return opreg.torch.Adam(params).step


for library in ("opreg", "torch"):
    workload("retrieval", library)(functools.partial(retrieval_step, library))
    workload("small_parameters", library)(functools.partial(small_parameters_step, library))


def quantized_lookup(library: str, bits: int) -> Step:
    """1,024 bags of 32 ids, in a table of a million rows of 64. PyTorch has no 2-bit module."""
    import torch

    torch.manual_seed(0)
    table = torch.nn.EmbeddingBag(1_000_000, 64, mode="sum", include_last_offset=True)
    if library == "opreg":
        import opreg.torch

        table = opreg.torch.quantize(table, bits)
    else:
        from torch.ao import nn, quantization

        table.qconfig = getattr(
            quantization, "float_qparams_weight_only_qconfig" + "_4bit" * (bits == 4)
        )
        table = nn.quantized.EmbeddingBag.from_float(table)
    offsets, batches = torch.arange(1025) * 32, common_and_rare(1_000_000, BATCHES, 1024 * 32)
    return in_turn([functools.partial(table, ids, offsets) for ids in batches])


for library, bits in ("opreg", 8), ("torch", 8), ("opreg", 4), ("torch", 4), ("opreg", 2):
    workload(f"lookup_in_{bits}_bits", library)(functools.partial(quantized_lookup, library, bits))
