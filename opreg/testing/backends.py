"""The ways in which one operator can run: on each instruction set, and on one or more threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from opreg import _native
from opreg.runtime import settings


class Backend(NamedTuple):
    """None leaves a setting as it is."""

    instruction_set: str | None = None
    threads: int | None = None
    device: str = "cpu"

    def __str__(self) -> str:
        threads = self.threads and f"{self.threads}_threads"
        return "_".join(str(part) for part in (self.device, self.instruction_set, threads) if part)

    @property
    def available(self) -> bool:
        return self.device == "cpu" and self.instruction_set in (None, *settings.instruction_sets())

    @contextmanager
    def active(self) -> Iterator[None]:
        """With more than one thread, even the smallest loops are split."""
        before = settings.get_instruction_set(), settings.get_num_threads()
        settings.set_instruction_set(self.instruction_set or before[0])
        settings.set_num_threads(self.threads or before[1])
        _native.set_eager_splitting((self.threads or 1) > 1)
        try:
            yield
        finally:
            _native.set_eager_splitting(False)
            settings.set_instruction_set(before[0])
            settings.set_num_threads(before[1])


def other_instruction_sets() -> list[Backend]:
    current = settings.get_instruction_set()
    return [Backend(name) for name in settings.instruction_sets() if name != current]


ONE_THREAD = Backend(threads=1)
SEVERAL_THREADS = Backend(threads=3)


def all_backends() -> list[Backend]:
    """Return each instruction set on one thread, and the one in use on several."""
    return [*(Backend(name, 1) for name in settings.instruction_sets()), SEVERAL_THREADS]
