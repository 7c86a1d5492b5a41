"""A folder of saves, each of which holds only the rows that changed since the one before.

docs/large-tables.md describes the format.
"""

from __future__ import annotations

import json
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from opreg.errors import Error
from opreg.io.files import about, atomic_write
from opreg.torch import _memory
from opreg.torch._host import dtype_name, host

FORMAT, VERSION = "opreg.torch.Checkpoints", 1

_NAME = re.compile(r"(\d{8,})-step-(\d+)\.zip")
_MANIFEST = "manifest.json"
_BLOCK = 16 << 20
# A new chain starts when the changes in the old one outweigh this share of its first save.
_MOST_CHANGES, _MOST_SAVES = 0.5, 100

Manifest = dict[str, Any]


class Save(NamedTuple):
    number: int  # In the order of writing.
    step: int
    path: Path


class Written(NamedTuple):
    file: str
    id: str
    is_whole: bool


class _Known(NamedTuple):
    """A tensor as the last save has it."""

    layout: tuple[Any, ...]
    digests: Any


def _as_rows(tensor: Any) -> Any:
    """Return the bytes of each row, without a copy if the tensor is contiguous on the CPU."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    shape = math.prod(tensor.shape[:1]), math.prod(tensor.shape[1:]) * tensor.element_size()
    flat = tensor.as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).view(shape)


def _know(tensor: Any, rows: Any) -> _Known:
    # Each mapped tensor keeps a file open, and a process may have only a thousand.
    if len(rows) * 8 > _BLOCK and (folder := _memory.folder_of(rows)):
        digests = _memory.zeros([len(rows)], torch.int64, folder)
    else:
        digests = torch.empty(len(rows), dtype=torch.int64, device="cpu")
    for part in _memory.parts(rows):
        host.digest_rows(rows[part], digests[part], torch.get_num_threads())
    return _Known((tensor.dtype, tensor.ndim, tensor.shape[1:]), digests)


def _changed_rows(old: _Known | None, new: _Known) -> Any:
    """Return the numbers of the rows to write, or None for all."""
    if old is None or old.layout != new.layout:
        return None
    both = min(len(old.digests), len(new.digests))
    differing = np.flatnonzero(old.digests[:both].numpy() != new.digests[:both].numpy())
    changed = np.append(differing, np.arange(both, len(new.digests)))
    return changed if len(changed) < len(new.digests) else None


def _pieces(rows: Any, chosen: Any, written: bool = False) -> Iterator[tuple[Any, int]]:
    """Go through the chosen rows, or through all, and give each piece's index and length."""
    if chosen is None:
        return ((part, part.stop - part.start) for part in _memory.parts(rows, written))
    most = max(_BLOCK // max(rows.shape[1], 1), 1)
    return ((some, len(some)) for some in np.split(chosen, range(most, len(chosen), most)))


def _fill(stream: IO[bytes], rows: Any, chosen: Any) -> None:
    chosen = None if chosen is None else chosen[chosen < len(rows)]  # It may have shrunk since.
    for piece, count in _pieces(rows, chosen, written=True):
        data = np.frombuffer(stream.read(count * rows.shape[1]), np.uint8)
        rows.numpy()[piece] = data.reshape(count, rows.shape[1])


def _chosen_rows(archive: zipfile.ZipFile, entry: Manifest) -> Any:
    if "gaps" not in entry:
        return None
    gaps = np.frombuffer(archive.read(entry["member"] + ".gaps"), f"<u{entry['gaps']}")
    return gaps.cumsum(dtype=np.int64)


def _last_whole(chain: Mapping[Path, Manifest]) -> dict[str, int]:
    """Return the place in the chain of the last file that has each tensor whole."""
    return {
        name: number
        for number, manifest in enumerate(chain.values())
        for name, entry in manifest["tensors"].items()
        if "member" in entry and "gaps" not in entry
    }


def _members(
    chain: Mapping[Path, Manifest], names: Iterable[str]
) -> Iterator[tuple[str, Manifest, IO[bytes], Any]]:
    """Go through all that makes up these tensors, as (name, entry, stream, chosen rows)."""
    first = _last_whole(chain)
    for number, (path, manifest) in enumerate(chain.items()):
        with _opened(path) as archive:
            for name in names:
                entry = manifest["tensors"].get(name, {})
                if number >= first.get(name, 0) and "member" in entry:
                    with archive.open(entry["member"]) as stream:
                        yield name, entry, stream, _chosen_rows(archive, entry)


def stored_name(value: Any) -> str | None:
    """Return the name of the tensor that a value of a save's state stands for, if it does."""
    return value.get("tensor") if isinstance(value, dict) else None


def dtype_named(name: str) -> Any:
    if not isinstance(dtype := getattr(torch, name, None), torch.dtype):
        raise Error(f"this PyTorch has no type '{name}'")
    return dtype


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    with about(path):
        try:
            with zipfile.ZipFile(path) as archive:
                yield archive
        except Error:
            raise
        # zipfile has no one exception for a damaged header.
        except (zipfile.error, RuntimeError, LookupError, TypeError, ValueError, EOFError) as error:
            raise Error(f"it is damaged: {error}") from None


def _manifest_in(archive: zipfile.ZipFile) -> Manifest:
    if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
        raise Error("it is damaged: a member is marked as compressed")
    manifest = json.loads(archive.read(_MANIFEST))
    if manifest["format"] != FORMAT or manifest["version"] != VERSION:
        found = f"version {manifest['version']} of {manifest['format']}"
        raise Error(f"it is {found}, and this opreg reads version {VERSION} of {FORMAT}")
    return manifest


def _check(archive: zipfile.ZipFile, manifest: Manifest, parent: Manifest | None) -> None:
    """Read all that loading would, so that it cannot stop halfway."""
    for name, entry in manifest["tensors"].items():
        shape, size = entry["shape"], dtype_named(entry["dtype"]).itemsize
        count, chosen = math.prod(shape[:1]), _chosen_rows(archive, entry)
        if chosen is not None or "member" not in entry:
            before = parent["tensors"][name] if parent else {}
            if (before["dtype"], before["shape"][1:]) != (entry["dtype"], shape[1:]):
                raise ValueError(f"'{name}' is not as it was in the save before")
            chosen = np.zeros(0, np.int64) if chosen is None else chosen
            added = np.arange(math.prod(before["shape"][:1]), count)
            ascends = (np.diff(chosen, prepend=-1, append=count) > 0).all()
            if not ascends or not np.array_equal(chosen[len(chosen) - len(added) :], added):
                raise ValueError(f"'{name}' has the wrong rows")
            count = len(chosen)
        held = 0
        if "member" in entry:
            with archive.open(entry["member"]) as stream:
                while block := stream.read(_BLOCK):
                    held += len(block)
        if min(shape, default=0) < 0 or held != count * math.prod(shape[1:]) * size:
            raise ValueError(f"'{name}' has the wrong size")


def _stamp(path: Path) -> tuple[int, ...] | None:
    status = path.stat() if path.exists() else None
    return status and (status.st_size, status.st_mtime_ns, status.st_ino)


class Saves:
    """One folder. It remembers the save that it last wrote or read, to write the changes since."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._chain: dict[Path, Any] = {}  # The files of that save, as they were then.
        self._id, self._known = "", dict[str, _Known]()

    def listed(self) -> list[Save]:
        """Return the saves, oldest first."""
        with about(self.folder):
            names = os.listdir(self.folder) if self.folder.exists() else []
        found = filter(None, map(_NAME.fullmatch, names))
        return sorted(Save(int(m[1]), int(m[2]), self.folder / m[0]) for m in found)

    def write(
        self, step: int, state: Any, tensors: Mapping[str, Any], whole: bool = False
    ) -> Written:
        """Add a save of `state`, which is fit for JSON, and `tensors`. `whole` starts a chain."""
        saves = self.listed()
        for partial in self.folder.glob(".*-step-*.partial"):
            partial.unlink(missing_ok=True)
        rows = {name: _as_rows(tensor) for name, tensor in tensors.items()}
        known = {name: _know(tensor, rows[name]) for name, tensor in tensors.items()}
        changed = {name: _changed_rows(self._known.get(name), known[name]) for name in tensors}
        size = sum(
            len(x if changed[k] is None else changed[k]) * x.shape[1] for k, x in rows.items()
        )
        follows = not whole and self._can_follow(saves, size)
        manifest: Manifest = {"format": FORMAT, "version": VERSION, "id": os.urandom(8).hex()}
        manifest["parent"] = {"file": saves[-1].path.name, "id": self._id} if follows else None
        manifest |= {"step": step, "state": state, "tensors": {}}

        path = self.folder / f"{saves[-1].number + 1 if saves else 1:08}-step-{step}.zip"
        with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
            for number, (name, tensor) in enumerate(tensors.items()):
                chosen = changed[name] if follows else None
                entry = {"dtype": dtype_name(tensor.dtype), "shape": tensor.shape}
                manifest["tensors"][name] = entry
                if chosen is not None and not len(chosen):
                    continue
                entry["member"] = str(number)
                if chosen is not None:
                    gaps = np.diff(chosen, prepend=0)
                    entry["gaps"] = np.min_scalar_type(gaps.max()).itemsize
                    archive.writestr(f"{number}.gaps", gaps.astype(f"<u{entry['gaps']}").tobytes())
                with archive.open(str(number), "w", force_zip64=True) as stream:
                    for piece, _ in _pieces(rows[name], chosen):
                        stream.write(rows[name].numpy()[piece].reshape(-1).data)
            archive.writestr(_MANIFEST, json.dumps(manifest, separators=(",", ":")))
        self._chain = (self._chain if follows else {}) | {path: _stamp(path)}
        self._id, self._known = manifest["id"], known
        return Written(path.name, self._id, not follows)

    def _can_follow(self, saves: Sequence[Save], size: int) -> bool:
        chain = self._chain
        if not saves or not 0 < len(chain) < _MOST_SAVES or list(chain)[-1] != saves[-1].path:
            return False
        if any(_stamp(path) != stamp for path, stamp in chain.items()):
            return False
        first, *changes = (stamp[0] for stamp in chain.values())
        return sum(changes) + size <= _MOST_CHANGES * first

    def manifest_of(self, save: Save) -> Manifest:
        with _opened(save.path) as archive:
            return _manifest_in(archive)

    def chain_of(self, save: Save) -> dict[Path, Manifest]:
        """Return the manifests of the files that a save needs, from the whole one on."""
        chain: dict[Path, Manifest] = {}
        path, wanted = save.path, None
        while True:
            with _opened(path) as archive:
                chain[path] = manifest = _manifest_in(archive)
                if wanted not in (None, manifest["id"]):
                    raise Error(f"it is not the save that '{save.path.name}' was made from")
                if manifest["parent"] is None:
                    return dict(reversed(chain.items()))
                name, wanted = manifest["parent"]["file"], manifest["parent"]["id"]
                if not _NAME.fullmatch(name) or self.folder / name in chain:
                    raise ValueError(f"it cannot follow '{name}'")
            path = self.folder / name

    def verified(self, save: Save) -> dict[Path, Manifest]:
        """Return `chain_of(save)` once every byte of it has been found sound."""
        chain, parent = self.chain_of(save), None
        for path, manifest in chain.items():
            with _opened(path) as archive:
                _check(archive, manifest, parent)
            parent = manifest
        return chain

    def read(self, chain: Mapping[Path, Manifest], targets: Mapping[str, Any]) -> None:
        """Fill tensors, which are contiguous and on the CPU, with their values in the last save."""
        manifests = list(chain.values())
        for name, entry, stream, chosen in _members(chain, targets):
            _fill(stream, _as_rows(targets[name])[: math.prod(entry["shape"][:1])], chosen)
        known = self._known if self._id == manifests[-1]["id"] else {}
        self._known = known | {name: _know(x, _as_rows(x)) for name, x in targets.items()}
        self._chain, self._id = {path: _stamp(path) for path in chain}, manifests[-1]["id"]

    def scatter(self, chain: Mapping[Path, Manifest], targets: Mapping[str, Any]) -> None:
        """Fill some rows of tensors, a block at a time. Each target is (tensor, places).

        `places` maps the numbers of saved rows to the tensor's. Those out of range are left out.
        """
        for name, entry, stream, chosen in _members(chain, targets):
            rows, places = _as_rows(targets[name][0]).numpy(), targets[name][1]
            count = entry["shape"][0] if chosen is None else len(chosen)
            most = _BLOCK // (rows.shape[1] + 64) + 1  # A row's number takes memory too.
            for first in range(0, count, most):
                numbers = np.arange(first, min(first + most, count))
                data = np.frombuffer(stream.read(len(numbers) * rows.shape[1]), np.uint8)
                found = places(numbers if chosen is None else chosen[numbers])
                kept = (found >= 0) & (found < len(rows))
                rows[found[kept]] = data.reshape(len(numbers), rows.shape[1])[kept]

    def retain(self, kept: Sequence[Save]) -> None:
        """Remove the files that none of these saves needs."""
        saves, needed = self.listed(), set[Path]()
        try:
            for save in reversed(kept):
                needed.update(() if save.path in needed else self._files_of(save))
        except Error:  # What a damaged save needs is unknown. It will be pruned in its turn.
            return
        for save in reversed(saves):  # If this is cut short, the saves that are left still load.
            if save.path not in needed:
                save.path.unlink(missing_ok=True)

    def _files_of(self, save: Save) -> list[Path]:
        known = list(self._chain)
        return known if save.path in known else list(self.chain_of(save))
