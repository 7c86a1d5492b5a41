"""Named workspaces, and the one that each thread is using."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from opreg.errors import Error
from opreg.runtime.workspace import CreatedNet, Workspace


class _Choice(threading.local):
    name = "default"


workspaces = {"default": Workspace()}
_choice = _Choice()


def current_name() -> str:
    """Return the name of this thread's current workspace."""
    return _choice.name


def current_workspace() -> Workspace:
    return workspaces[_choice.name]


def created_net(name: str) -> CreatedNet:
    net = current_workspace().nets.get(name)
    if net is None:
        raise Error(f"the workspace has no net '{name}'; call CreateNet first, or use RunNetOnce")
    return net


def reset(root_folder: str | None = None) -> None:
    """Replace the current workspace with an empty one."""
    empty = Workspace()
    empty.root_folder = root_folder or current_workspace().root_folder
    workspaces[_choice.name] = empty


def switch(name: str, create_if_missing: bool = False) -> None:
    """Make this thread use the named workspace. A new thread uses "default"."""
    if name not in workspaces:
        if not create_if_missing:
            raise Error(f"no workspace is named '{name}'; pass create_if_missing=True to make it")
        workspaces.setdefault(name, Workspace())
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
