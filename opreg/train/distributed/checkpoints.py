"""Sharded checkpoints.

A folder holds `manifest.json` and the subfolder that it names, with one ordinary checkpoint for
each rank. Replacing the manifest commits a save, so the last one is whole until then.
"""

import json
import re
import secrets
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.io.blobs import install
from opreg.io.checkpoints import read_checkpoint, write_checkpoint
from opreg.io.files import FilePath, about, atomic_write
from opreg.runtime.workspace import RandomState, Workspace
from opreg.train.distributed.world import world

VERSION = 1
_SAVE = re.compile(r"save-[0-9a-f]{16}")


class _Manifest(NamedTuple):
    version: int
    save: str
    ranks: int
    tables: dict[str, int]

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
            manifest = _Manifest(**fields)
            numbers = [manifest.ranks - 1, *manifest.tables.values()]
            if _SAVE.fullmatch(manifest.save) and all(type(n) is int and n >= 0 for n in numbers):
                return manifest
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise Error("it is damaged, or not the manifest of a sharded checkpoint")


def save(
    workspace: Workspace, folder: FilePath, names: Sequence[str], tables: Mapping[str, int]
) -> None:
    here = world()
    token = here.meet("saving a checkpoint", secrets.randbits(63))[0]
    manifest = _Manifest(VERSION, f"save-{token:016x}", here.size, dict(tables))
    path = manifest.shard(folder, here.rank)
    with here.together("writing the shards"), about(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        mine = [name for name in names if name in tables or here.rank == 0]
        blobs = {name: workspace.view(name) for name in mine}
        # A checkpoint cannot be empty, and a shard must not pass for another.
        blobs["/shard"] = np.array([token, here.rank], np.int64)
        write_checkpoint(path, "minidb", blobs, workspace.random_state)
    with here.together("committing the checkpoint"):
        if here.rank == 0:
            target = Path(folder, "manifest.json")
            with about(target, "write"), atomic_write(target) as stream:
                stream.write(json.dumps(manifest._asdict(), indent=1).encode())
            for older in Path(folder).iterdir():
                if _SAVE.fullmatch(older.name) and older.name != manifest.save:
                    shutil.rmtree(older, ignore_errors=True)


def _read_share(
    folder: FilePath, rank: int, ranks: int
) -> tuple[dict[str, Any], RandomState | None, dict[str, int]]:
    """Return the blobs of one rank of `ranks`, reading one shard at a time."""
    manifest = _read_manifest(folder)
    blobs: dict[str, Any] = {}
    random_state, step = None, np.gcd(ranks, manifest.ranks)
    for source in range(manifest.ranks):
        has_my_rows = source % step == rank % step
        if not has_my_rows and source != 0:
            continue
        path = manifest.shard(folder, source)
        shard = read_checkpoint(path, "minidb")
        if np.ravel(shard.blobs.pop("/shard", [])).tolist() != [int(manifest.save[5:], 16), source]:
            raise Error(f"'{path}' is not shard {source} of this checkpoint")
        if source == rank % manifest.ranks:
            random_state = shard.random_state
        blobs |= {name: value for name, value in shard.blobs.items() if name not in manifest.tables}
        for name, rows in manifest.tables.items() if has_my_rows else ():
            theirs: Any = shard.blobs.get(name)
            if np.shape(theirs)[:1] != (len(range(source, rows, manifest.ranks)),):
                raise Error(f"'{path}' does not hold its share of the {rows} rows of '{name}'")
            if name not in blobs:
                blobs[name] = np.empty(
                    (len(range(rank, rows, ranks)), *theirs.shape[1:]), theirs.dtype
                )
            # The rows that both hold recur at the least common multiple of the two counts.
            period = np.lcm(ranks, manifest.ranks)
            first = next(
                row for row in range(source, period, manifest.ranks) if row % ranks == rank
            )
            blobs[name][first // ranks :: period // ranks] = theirs[
                first // manifest.ranks :: period // manifest.ranks
            ]
    return blobs, random_state if ranks == manifest.ranks else None, manifest.tables


def load(workspace: Workspace, path: FilePath, tables: Mapping[str, int]) -> None:
    """No blob changes on any rank unless all have read their share."""
    here = world()
    with here.together("loading a checkpoint"):
        if Path(path).is_dir():
            blobs, random_state, stored = _read_share(path, here.rank, here.size)
        else:
            blobs, random_state = read_checkpoint(path).blobs, None
            stored = {name: len(blobs[name]) for name in tables if name in blobs}
            blobs |= {name: blobs[name][here.rank :: here.size] for name in stored}
        for name in stored:
            if stored[name] != tables.get(name):
                raise Error(
                    f"the checkpoint's table '{name}' has {stored[name]} rows, "
                    f"and this model's {tables.get(name, 'is not sharded')}"
                )
        for name in tables.keys() & blobs.keys() - stored.keys():
            raise Error(f"the checkpoint's '{name}' is not sharded; merge it, and load that")
    install(workspace, blobs)
    if random_state is not None:
        workspace.random_state = random_state


def merge(folder: FilePath, path: FilePath | None = None) -> dict[str, Any]:
    """Return a sharded checkpoint's blobs whole, and with `path` write an ordinary checkpoint.

    One process does this, and needs no MPI.
    """
    blobs, _, _ = _read_share(folder, 0, 1)
    if path is not None:
        write_checkpoint(path, "minidb", blobs)
    return blobs
