"""The saves of a sharded model, and reading any save into any number of ranks.

Each rank writes its rows as a save of its own, a part. Only when all have does rank 0 write
everything else, with the names of the parts, and that file is what makes the checkpoint exist.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from opreg.errors import Error
from opreg.io.files import make_folders
from opreg.torch._distributed.placement import INDEX, Shard, regrouped
from opreg.torch._distributed.ranks import Alone, Ranks
from opreg.torch._growing import Growing
from opreg.torch._saves import Manifest, Save, Saves, Written, stored_name
from opreg.train.distributed.tables import Table as Layout

Chain = dict[Path, Manifest]
Places = Callable[[Any], Any]  # From numbers of old rows to those of new ones, or to -1.


class _Table(NamedTuple):
    """A table of the model, by the names of its tensors in a save."""

    shard: Shard | None
    rows: list[str]  # The weight, and then the optimizers' states that have a part for each row.
    keys: dict[str, str]  # If it grows, the key of each other tensor.

    @property
    def names(self) -> list[str]:
        return [*self.rows, *self.keys]

    @property
    def first(self) -> int | None:
        """How a save describes the placement of a shard."""
        return None if self.keys or not self.shard else self.shard.layout.first


def _tables_in(model: Any, others: Sequence[Any], state: Any, shapes: Any) -> list[_Table]:
    """Return the tables that are sharded or that grow. `state` is a save's."""
    saved, tables = dict(state["model"]["dict"]), dict[Any, _Table]()
    for prefix, module in model.named_modules(remove_duplicate=False):
        weight, prefix = module._parameters.get("weight"), prefix + "." * bool(prefix)
        shard, grows = getattr(weight, "_shard", None), isinstance(module, Growing)
        names: Any = [stored_name(saved.get(prefix + key)) for key in ("weight", *INDEX * grows)]
        if (shard or grows) and all(names):
            table = tables.setdefault(weight, _Table(shard, names[:1], {}))
            table.keys.update(zip(names[1:], INDEX, strict=False))
    for optimizer, other in zip(others, state["others"], strict=False):
        if not isinstance(optimizer, torch.optim.Optimizer):
            continue
        states = dict(dict(other["state"]["dict"])["state"]["dict"])
        params = [(group, param) for group in optimizer.param_groups for param in group["params"]]
        for number, (group, param) in enumerate(params):
            for key, value in (
                states[number]["dict"] if param in tables and number in states else ()
            ):
                if isinstance(value, dict) and "sparse" in value and tables[param].shard:
                    raise Error(f"the sparse '{key}' cannot be sharded: use opreg's optimizers")
                if (name := stored_name(value)) and (shape := tuple(shapes[name])):
                    # One number may be a table's or, in a table of one row, that row's.
                    by_row = getattr(optimizer, "_row_states", lambda *_: ())
                    if shape != (1,) or key in by_row(group, param):
                        tables[param].rows.append(name)
    return list(tables.values())


class Parts:
    """A folder's subfolders, one for each rank. `root` has the saves that name their files."""

    def __init__(self, root: Saves, model: Any, others: Sequence[Any]) -> None:
        self.root, self.model, self.others = root, model, others
        self.of_rank = functools.cache(lambda rank: Saves(root.folder / f"rank-{rank}"))

    def write(self, ranks: Ranks | Alone, step: int, state: Any, tensors: dict[str, Any]) -> None:
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        tables = _tables_in(self.model, self.others, state, shapes)
        split = {name: each.first for each in tables if each.shard for name in each.names}
        ranks.meet(f"a save of step {step}")
        parts: Sequence[Written] = ()
        if split:
            make_folders((own := self.of_rank(ranks.rank)).folder)
            part = own.write(step, None, {name: tensors.pop(name) for name in split})
            ranks.meet("the end of a save's parts")
            parts, splits = zip(*ranks.gather((part, split)), strict=True)
            if any(each != split for each in splits):
                raise Error("the ranks' optimizers have different states")
            names = [{"file": each.file, "id": each.id} for each in parts]
            state = state | {"shards": {"parts": names, "tensors": split}}
        if ranks.rank == 0:
            for rank, part in enumerate(parts):
                if not (self.of_rank(rank).folder / part.file).exists():
                    raise Error(f"rank 0 cannot see what rank {rank} wrote: they need one folder")
            # A chain's saves all keep their parts, so it must not outlast the parts' own chains.
            self.root.write(step, state, tensors, whole=any(each.is_whole for each in parts))
        ranks.meet("the end of a save")

    def prune(self, ranks: Ranks | Alone, keep: int) -> None:
        """Remove the saves that are not needed, and then the parts that no save names."""
        named = self._prune_root(keep) if ranks.rank == 0 else None
        ranks.meet("pruning")
        for rank, files in (ranks.gather(named)[0] or {}).items():
            if rank % ranks.size == ranks.rank:
                saves = self.of_rank(rank)
                saves.retain([save for save in saves.listed() if save.path.name in files])
                with contextlib.suppress(OSError):
                    saves.folder.rmdir()
        ranks.meet("the end of pruning")

    def _prune_root(self, keep: int) -> dict[int, set[str]] | None:
        self.root.retain(self.root.listed()[-keep:])
        numbers = (path.name.removeprefix("rank-") for path in self.root.folder.glob("rank-*"))
        named = {int(number): set[str]() for number in numbers if number.isdecimal()}
        try:
            for save in self.root.listed() if named else ():
                for rank, part in enumerate(_shards_in(self.root.manifest_of(save))["parts"]):
                    named.setdefault(rank, set()).add(part["file"])
        except Error:  # What a damaged save needs is unknown.
            return None
        return named


def _shards_in(manifest: Manifest) -> Manifest:
    return manifest["state"].get("shards", {"parts": [], "tensors": {}})


class Reading:
    """One save, as this rank's model needs it: `entries` describes the tensors that `read` fills.

    The ranks verify the files between them. A table that is placed as it was needs only this rank's
    part. For any other, all the parts stream past, and this rank keeps its rows.
    """

    def __init__(self, parts: Parts, ranks: Ranks | Alone, save: Save) -> None:
        self._parts, self._ranks = parts, ranks
        self._root = (parts.root.verified if ranks.rank == 0 else parts.root.chain_of)(save)
        manifest = self._root[save.path]
        self.step, self.state = manifest["step"], manifest["state"]
        self._named, self._split = _shards_in(manifest)["parts"], _shards_in(manifest)["tensors"]
        self._chains: dict[int, Chain] = {}
        for rank in range(ranks.rank, len(self._named), ranks.size):
            self._source(rank)
        ranks.meet("the end of verifying a save")
        self.entries = dict(manifest["tensors"])
        if self._named:
            self.entries |= self._entries(ranks.rank % len(self._named))
        self._moves: dict[str, Mapping[int | None, Places]] = {}  # By tensor, and then by source.
        self._indices: dict[str, Any] = {}

    def _source(self, rank: int | None) -> tuple[Saves, Chain]:
        """Return a part, or with None the save itself."""
        if rank is None:
            return self._parts.root, self._root
        saves, named = self._parts.of_rank(rank), self._named[rank]
        if rank not in self._chains:
            is_own = rank % self._ranks.size == self._ranks.rank
            save = Save(0, 0, saves.folder / Path(named["file"]).name)
            chain = self._chains[rank] = (saves.verified if is_own else saves.chain_of)(save)
            if chain[save.path]["id"] != named["id"]:
                raise Error(f"'{save.path}' is part of another save")
        return saves, self._chains[rank]

    def _entries(self, source: int | None) -> Manifest:
        return list(self._source(source)[1].values())[-1]["tensors"]

    def _sources(self, name: str) -> Sequence[int | None]:
        return range(len(self._named)) if name in self._split else [None]

    def _resize(self, name: str, shape: Sequence[int]) -> None:
        self.entries[name] = self.entries[name] | {"shape": list(shape)}

    def place(self) -> None:
        """Work out which rows this rank takes, once the save is known to be of such optimizers."""
        shapes = {name: entry["shape"] for name, entry in self.entries.items()}
        tables = _tables_in(self._parts.model, self._parts.others, self.state, shapes)
        for table in tables:
            weight = table.rows[0]
            was = len(self._sources(weight)), self._split.get(weight)
            if was == ((self._ranks.size, table.first) if table.shard else (1, None)):
                continue
            if table.keys:
                self._place_growing(table)
            for name in table.rows if not table.keys else ():
                self._place_fixed(name, table.shard)
        for name in self._split.keys() - {name for table in tables for name in table.names}:
            if self._split[name] is not None:
                self._place_fixed(name, None)

    def _place_fixed(self, name: str, shard: Shard | None) -> None:
        sources = self._sources(name)
        rows = sum(sum(self._entries(each)[name]["shape"][:1]) for each in sources)
        if shard and rows != shard.layout.rows:
            raise Error(f"'{name}' has {rows} rows there, and {shard.layout.rows} here")
        old, new = Layout(rows, self._split.get(name) or 0), shard.ids if shard else range(rows)
        self._resize(name, [len(new), *self.entries[name]["shape"][1:]])
        self._moves[name] = {
            each: functools.partial(_fixed_places, old.share(k, len(sources)), new)
            for k, each in enumerate(sources)
        }

    def _place_growing(self, table: _Table) -> None:
        sources = self._sources(table.rows[0])
        index, slots = regrouped((self._old_index(table, each) for each in sources), table.shard)
        for name, key in table.keys.items():
            self._indices[name] = index[key]
            self._resize(name, index[key].shape)
        moves, count = {}, 0
        for source, taken in zip(sources, slots, strict=True):
            moves[source] = functools.partial(_slot_places, taken.numpy(), count)
            count += len(taken)
        for name in table.rows:
            self._moves[name] = moves
            self._resize(name, [count, *self.entries[name]["shape"][1:]])

    def _old_index(self, table: _Table, source: int | None) -> dict[str, Any]:
        entries, (saves, chain) = self._entries(source), self._source(source)
        tensors = {
            name: torch.empty(entries[name]["shape"], dtype=torch.int64, device="cpu")
            for name in table.keys
        }
        saves.scatter(chain, {name: (x, np.asarray) for name, x in tensors.items()})
        index = {key: tensors[name] for name, key in table.keys.items()}
        # Rows that came since the last step have no state yet, and so need a fresh one.
        lengths = [entries[name]["shape"][0] for name in table.rows]
        stateless = torch.arange(min(lengths), lengths[0], device="cpu")
        return index | {"reused": torch.cat([index["reused"], stateless])}

    def read(self, targets: Mapping[str, Any]) -> None:
        for name in targets.keys() & self._indices.keys():
            targets[name].copy_(self._indices[name])
        for source in (None, *range(len(self._named))):
            moves = {k: self._moves[k] for k in targets.keys() & self._moves.keys()}
            if moved := {k: (targets[k], x[source]) for k, x in moves.items() if source in x}:
                saves, chain = self._source(source)
                saves.scatter(chain, moved)
        kept = {k: x for k, x in targets.items() if k not in self._moves and k not in self._indices}
        self._parts.root.read(self._root, {k: x for k, x in kept.items() if k not in self._split})
        if own := {name: x for name, x in kept.items() if name in self._split}:
            saves, chain = self._source(self._ranks.rank)
            saves.read(chain, own)


def _fixed_places(old: range, new: range, rows: Any) -> Any:
    places, rest = np.divmod(old.start + rows * old.step - new.start, new.step)
    return np.where(rest == 0, places, -1)


def _slot_places(taken: Any, first: int, slots: Any) -> Any:
    before, through = np.searchsorted(taken, slots), np.searchsorted(taken, slots + 1)
    return np.where(through > before, first + before, -1)
