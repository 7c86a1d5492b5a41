"""Locks and lazy loading that hold up under threads, `fork` and Ctrl-C."""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def new_lock() -> "threading.RLock":
    """Return a recursive lock. A forked child, where its holder is gone, finds it free."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _free_orphaned_locks() -> None:
    for lock in _locks:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_free_orphaned_locks)


def imports_once(load: Callable[[], None]) -> Callable[[], None]:
    """Wrap a function that imports modules, to be called until one call has finished.

    Each thread that comes before then calls it too, and so waits on Python's import locks. A lock
    of our own could deadlock with those. A fork waits likewise, since the child could never finish
    another thread's import.
    """
    loading: set[int] = set()
    finished = False

    @functools.wraps(load)
    def ensure() -> None:
        nonlocal finished
        if finished or (thread := threading.get_ident()) in loading:
            return
        try:
            loading.add(thread)
            load()
            finished = True
        finally:
            loading.discard(thread)

    os.register_at_fork(before=lambda: loading and ensure())
    return ensure
