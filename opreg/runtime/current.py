"""Named workspaces, and the one that each thread is using."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from opreg.errors import Error
from opreg.runtime.workspace import CreatedNet, Workspace


@dataclass
class Slot:
    workspace: Workspace = field(default_factory=Workspace)
    root_folder: str = "."  # Where relative database paths start.


class _Choice(threading.local):
    name = "default"


slots = {"default": Slot()}
_choice = _Choice()


def current_name() -> str:
    return _choice.name


def current_workspace() -> Workspace:
    return slots[_choice.name].workspace


def created_net(name: str) -> CreatedNet:
    net = current_workspace().nets.get(name)
    if net is None:
        raise Error(f"the workspace has no net '{name}'; call CreateNet first, or use RunNetOnce")
    return net


def reset(root_folder: str | None = None) -> None:
    """Replace the current workspace with an empty one."""
    slots[_choice.name] = Slot(root_folder=root_folder or slots[_choice.name].root_folder)


def switch(name: str, create_if_missing: bool = False) -> None:
    """Make this thread use the named workspace. A new thread uses "default"."""
    if name not in slots:
        if not create_if_missing:
            raise Error(f"no workspace is named '{name}'; pass create_if_missing=True to make it")
        slots.setdefault(name, Slot())
    _choice.name = name


@contextmanager
def using(name: str) -> Iterator[None]:
    """Use the named workspace inside the block, making it if need be."""
    outer = _choice.name
    switch(name, create_if_missing=True)
    try:
        yield
    finally:
        _choice.name = outer
