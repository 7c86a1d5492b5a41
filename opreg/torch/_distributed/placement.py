"""Which rank holds which rows, and dealing a growing table's index out to other ranks."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from opreg.errors import Error
from opreg.torch._distributed.ranks import Ranks
from opreg.torch._host import host
from opreg.torch._slots import Slots
from opreg.train.distributed.tables import Table as Layout

GROWING = Layout(rows=-1)  # Any id, placed by its hash.
INDEX = Slots.KEYS  # Beside the rows, the state that differs between its shards.

# As in tables::Sightings.
_WAYS, _MOST_BUCKETS = 8, 1 << 19


class Shard(NamedTuple):
    """What the weight of a sharded table has as `_shard`."""

    name: str
    layout: Layout
    ranks: Ranks
    max_rows: int | None = None  # Of a whole growing table.

    @property
    def ids(self) -> range:
        """Those of this rank's rows of a fixed table."""
        return self.layout.share(self.ranks.rank, self.ranks.size)

    @property
    def own_max_rows(self) -> int | None:
        return self.max_rows and len(range(self.ranks.rank, self.max_rows, self.ranks.size))


def regrouped(
    sources: Iterable[Mapping[str, Any]], shard: Shard | None
) -> tuple[dict[str, Any], list[Any]]:
    """Return the index of one shard, or of the whole table, given those of all the old shards.

    Also returns the slots of each old shard that make up the new one's, in order.
    """
    rank, ranks = (shard.ranks.rank, shard.ranks.size) if shard else (0, 1)
    taken, slots, counts, clocks, total = [], list[Any](), [], [], 0
    for source in sources:
        ids, stamps = source["row_ids"].contiguous(), source["last_used"]
        total += int(stamps.count_nonzero())
        kept = (torch.from_dlpack(host.owners(ids, ranks, 0, GROWING.rows)) == rank) & (stamps != 0)
        kept[0] = not slots  # The row of zeros.
        slots.append(own := kept.nonzero()[:, 0])
        taken.append(torch.stack([ids[own], stamps[own], torch.isin(own, source["reused"])]))
        entries = source["counts"].numpy().view(np.uint64).ravel()
        owners = (entries >> 16 & 0xFFFFFF) * ranks >> 24  # As lookup::Placement has it.
        counts.append(entries[(owners == rank) & (entries != 0)])
        clocks.append(source["clock"])
    ids, stamps, is_reused = torch.cat(taken, 1)
    kept = torch.ones_like(ids, dtype=torch.bool)
    if shard and shard.max_rows and (room := shard.own_max_rows):
        if total > shard.max_rows:
            raise Error(f"{shard.name} had {total} rows, and max_rows is {shard.max_rows}")
        # A full table's ids do not divide evenly, so the longest-unused make room as they would.
        kept[1 + stamps[1:].argsort(stable=True)[:-room]] = False
    index = {
        "row_ids": ids[kept],
        "last_used": stamps[kept],
        "counts": _in_buckets(np.concatenate(counts)),
        "reused": is_reused[kept].nonzero()[:, 0],
        "clock": torch.stack(clocks).amax(0),
    }
    marks = kept.split([len(each) for each in slots])
    return index, [each[mark] for each, mark in zip(slots, marks, strict=True)]


def _in_buckets(entries: Any) -> Any:
    """Lay out the counts of ids that wait for a row. Those that overflow the last size are lost."""
    tops, count = (entries >> 32).astype(np.int64), 1
    while count < _MOST_BUCKETS and np.bincount(tops * count >> 32, minlength=1).max() > _WAYS:
        count *= 2
    order = np.argsort(tops * count >> 32, kind="stable")
    buckets = tops[order] * count >> 32
    ways = np.arange(len(order)) - np.searchsorted(buckets, buckets)
    fits, table = ways < _WAYS, np.zeros((count, _WAYS), np.uint64)
    table[buckets[fits], ways[fits]] = entries[order[fits]]
    return torch.from_numpy(table.view(np.int64))
