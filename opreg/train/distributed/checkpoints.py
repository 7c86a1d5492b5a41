"""Sharded checkpoints.

A folder holds `manifest.json` and the subfolder that it names, with one ordinary checkpoint for
each rank. Replacing the manifest commits a save, so the last one is whole until then.
"""

import json
import math
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.io.checkpoint.format import read_checkpoint, write_checkpoint
from opreg.io.checkpoint.restoring import install
from opreg.io.files import FilePath, about, atomic_write, make_folders
from opreg.runtime.workspace import RandomState, Workspace
from opreg.train.distributed.tables import Table
from opreg.train.distributed.world import world

VERSION = 1
_SAVE = re.compile(r"save-[0-9a-f]{16}")


class _Manifest(NamedTuple):
    version: int
    save: str
    ranks: int
    tables: dict[str, Table]

    def shard(self, folder: FilePath, rank: int) -> Path:
        return Path(folder, self.save, f"rank{rank}.minidb")


def _read_manifest(folder: FilePath) -> _Manifest:
    path = Path(folder, "manifest.json")
    with about(path):
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] > VERSION:
                raise Error(
                    f"its format, {fields['version']}, is newer than this opreg's, {VERSION}"
                )
            manifest = _Manifest(
                **fields | {"tables": {k: Table(*v) for k, v in fields["tables"].items()}}
            )
            numbers = [
                manifest.ranks - 1,
                *(n for table in manifest.tables.values() for n in table),
            ]
            if _SAVE.fullmatch(manifest.save) and all(type(n) is int and n >= 0 for n in numbers):
                return manifest
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise Error("it is damaged, or not the manifest of a sharded checkpoint")


def save(
    workspace: Workspace, folder: FilePath, names: Sequence[str], tables: Mapping[str, Table]
) -> None:
    here = world()
    token = here.meet("saving a checkpoint", secrets.randbits(63))[0]
    manifest = _Manifest(VERSION, f"save-{token:016x}", here.size, dict(tables))
    path = manifest.shard(folder, here.rank)
    with here.together("writing the shards"), about(path, "write"):
        make_folders(path.parent)
        mine = [name for name in names if name in tables or here.rank == 0]
        blobs = {name: workspace.view(name) for name in mine}
        # A checkpoint cannot be empty, and a shard must not pass for another.
        blobs["/shard"] = np.array([token, here.rank], np.int64)
        write_checkpoint(path, "minidb", blobs, workspace.random_state)
    with here.together("committing the checkpoint"):
        if here.rank == 0:
            target = Path(folder, "manifest.json")
            with atomic_write(target) as stream:
                stream.write(json.dumps(manifest._asdict(), indent=1).encode())
            for older in Path(folder).iterdir():
                if _SAVE.fullmatch(older.name) and older.name != manifest.save:
                    shutil.rmtree(older, ignore_errors=True)


def _copy_common_rows(target: Array, mine: range, source: Array, theirs: range) -> None:
    """The rows that two shares have in common recur at the least common multiple of their steps."""
    period = math.lcm(mine.step, theirs.step)
    for first in (row for row in range(theirs.start, period, theirs.step) if row in mine):
        rows = source[first // theirs.step :: period // theirs.step]
        target[first // mine.step :: period // mine.step] = rows


def _read_shards(
    folder: FilePath, manifest: _Manifest, shares: Mapping[str, range]
) -> tuple[dict[str, Any], list[RandomState | None]]:
    """Return the blobs, with those rows of each table, reading one shard at a time."""
    blobs: dict[str, Any] = {}
    random_states = []
    for source in range(manifest.ranks):
        path = manifest.shard(folder, source)
        shard = read_checkpoint(path, "minidb")
        if np.ravel(shard.blobs.pop("/shard", [])).tolist() != [int(manifest.save[5:], 16), source]:
            raise Error(f"'{path}' is not shard {source} of this checkpoint")
        random_states.append(shard.random_state)
        for name, table in manifest.tables.items():
            rows, theirs = shard.blobs.pop(name, None), table.share(source, manifest.ranks)
            if np.shape(rows)[:1] != (len(theirs),):
                raise Error(f"'{path}' does not hold its share of the rows of '{name}'")
            mine = shares.get(name, range(table.rows))
            if name not in blobs:
                blobs[name] = np.empty((len(mine), *rows.shape[1:]), rows.dtype)
            _copy_common_rows(blobs[name], mine, rows, theirs)
        blobs |= shard.blobs
    return blobs, random_states


def load(workspace: Workspace, path: FilePath, tables: Mapping[str, Table]) -> None:
    """No blob changes on any rank unless all have read their share."""
    here, random_state = world(), None

    def check_rows(name: str, stored: int) -> None:
        if stored != tables[name].rows:
            raise Error(f"the checkpoint's '{name}' has {stored} rows, not {tables[name].rows}")

    with here.together("loading a checkpoint"):
        sharded: Mapping[str, Table] = {}
        if Path(path).is_dir() and not Path(path, "data.mdb").exists():  # An LMDB is a folder too.
            manifest = _read_manifest(path)
            sharded = manifest.tables
            for name in tables.keys() & sharded.keys():
                check_rows(name, sharded[name].rows)
            shares = {name: table.share(here.rank, here.size) for name, table in tables.items()}
            blobs, random_states = _read_shards(path, manifest, shares)
            random_state = random_states[here.rank] if manifest.ranks == here.size else None
        else:
            blobs = read_checkpoint(path).blobs
        for name in tables.keys() & blobs.keys() - sharded.keys():
            check_rows(name, len(np.atleast_1d(blobs[name])))
            blobs[name] = blobs[name][tables[name].as_slice(here.rank, here.size)]
    install(workspace, blobs)
    if random_state is not None:
        workspace.random_state = random_state


def merge(folder: FilePath, path: FilePath | None = None) -> dict[str, Any]:
    """Return a sharded checkpoint's blobs whole, and with `path` write an ordinary checkpoint.

    One process does this, and needs no MPI.
    """
    blobs, _ = _read_shards(folder, _read_manifest(folder), {})
    if path is not None:
        write_checkpoint(path, "minidb", blobs)
    return blobs
