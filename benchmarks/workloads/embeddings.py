"""Pooled lookups at several row widths, storage types and id distributions, and related operators.

Each step sums 65,536 rows in bags of 32. Steps rotate through eight sets of ids, so that the rows
of uniform ids are not in the cache.
"""

from __future__ import annotations

import itertools
from functools import partial

import numpy as np

from benchmarks.harness import Step, operator_step, uniform, workload

IDS, BAG, SETS = 65536, 32, 8


def id_sets(rows: int, zipf: bool = False) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    if not zipf:
        return list(rng.integers(0, rows, (SETS, IDS)))
    # The multiplier scatters the popular rows over the table.
    return list(rng.zipf(1.05, (SETS, IDS)) % rows * 2654435761 % rows)


def table(rows: int, width: int) -> np.ndarray:
    return np.resize(uniform(4096, width), (rows, width))


def rotation(steps: list[Step]) -> Step:
    cycle = itertools.cycle(steps)
    return lambda: next(cycle)()


def lookup(rows: int = 10**6, width: int = 64, zipf: bool = False, storage: str = "") -> Step:
    import opreg
    from opreg.core import CreateOperator

    ws = opreg.Workspace({"table": table(rows, width), "lengths": np.full(IDS // BAG, BAG)})
    op_type = "SparseLengthsSum"
    if storage == "float16":
        ws["table"] = ws.view("table").astype(storage)
    elif storage:
        ws.run(CreateOperator(f"FloatToFused{storage}RowwiseQuantized", "table", "table"))
        op_type += f"Fused{storage}Rowwise"
    ws.update({f"ids{i}": ids for i, ids in enumerate(id_sets(rows, zipf))})
    ops = [CreateOperator(op_type, ["table", f"ids{i}", "lengths"], "y") for i in range(SETS)]
    return rotation([ws.create_net(op).run for op in ops])


def torch_lookup(rows: int = 10**6, width: int = 64, zipf: bool = False, storage: str = "") -> Step:
    import torch

    weights = torch.from_numpy(table(rows, width))
    offsets = torch.arange(0, IDS + 1, BAG)
    if storage.endswith("Bit"):
        kind = "byte" if storage == "8Bit" else storage.lower()
        weights = getattr(torch.ops.quantized, f"embedding_bag_{kind}_prepack")(weights)
        pool = getattr(torch.ops.quantized, f"embedding_bag_{kind}_rowwise_offsets")
    else:
        weights = weights.half() if storage else weights
        pool = torch.embedding_bag
    return rotation(
        [
            partial(pool, weights, torch.from_numpy(ids), offsets, include_last_offset=True)
            if storage.endswith("Bit")
            else partial(pool, weights, torch.from_numpy(ids), offsets, False, 0, False, None, True)
            for ids in id_sets(rows, zipf)
        ]
    )


LOOKUPS = {
    "lookup": {},
    **{f"lookup_width_{width}": {"width": width} for width in (12, 16, 37, 100, 256)},
    "lookup_zipf": {"zipf": True},
    "lookup_10m_rows": {"rows": 10**7},
    **{f"lookup_{kind.lower()}": {"storage": kind} for kind in ("float16", "8Bit", "4Bit")},
}
for name, options in LOOKUPS.items():
    workload(name, "opreg")(partial(lookup, **options))
    workload(name, "torch")(partial(torch_lookup, **options))


@workload("gather", "opreg")
def _() -> Step:
    return operator_step("Gather", table(10**6, 64), id_sets(10**6)[0])


@workload("gather", "torch")
def _() -> Step:
    import torch

    weights, ids = torch.from_numpy(table(10**6, 64)), torch.from_numpy(id_sets(10**6)[0])
    return partial(torch.index_select, weights, 0, ids, out=torch.empty(IDS, 64))


@workload("unsorted_segment_sum", "opreg")
def _() -> Step:
    ids = id_sets(8192)[0]
    return operator_step("UnsortedSegmentSum", uniform(IDS, 64), ids, num_segments=8192)


@workload("unsorted_segment_sum", "torch")
def _() -> Step:
    import torch

    rows, ids = torch.from_numpy(uniform(IDS, 64)), torch.from_numpy(id_sets(8192)[0])
    sums = torch.empty(8192, 64)
    return lambda: sums.zero_().index_add_(0, ids, rows)


@workload("unique", "opreg")
def _() -> Step:
    return operator_step("Unique", id_sets(10**6, zipf=True)[0], outputs=2)


@workload("unique", "torch")
def _() -> Step:
    import torch

    ids = torch.from_numpy(id_sets(10**6, zipf=True)[0])
    return partial(torch.unique, ids, return_inverse=True)
