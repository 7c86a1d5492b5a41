"""The ways in which one operator can run: on each instruction set, thread count and device."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from opreg import _native
from opreg.errors import OpregWarning
from opreg.graph import devices
from opreg.runtime import settings


@contextmanager
def quiet_fallback() -> Iterator[None]:
    """A check means to try what runs on the CPU in place of CUDA too."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\w+ has no CUDA kernel", OpregWarning)
        yield


class Backend(NamedTuple):
    """None leaves a setting as it is. `device` is "cpu" or "cuda"."""

    instruction_set: str | None = None
    threads: int | None = None
    device: str = "cpu"

    def __str__(self) -> str:
        threads = self.threads and f"{self.threads}_threads"
        return "_".join(str(part) for part in (self.device, self.instruction_set, threads) if part)

    @property
    def available(self) -> bool:
        has_device = self.device == "cpu" or (self.device == "cuda" and has_cuda())
        return has_device and self.instruction_set in (None, *settings.instruction_sets())

    @contextmanager
    def active(self) -> Iterator[None]:
        """With more than one thread, even the smallest loops are split.

        On CUDA, the operators and fed arrays that name no device go to the first one.
        """
        on_cuda = self.device == "cuda"
        before = settings.get_instruction_set(), settings.get_num_threads()
        settings.set_instruction_set(self.instruction_set or before[0])
        settings.set_num_threads(self.threads or before[1])
        _native.set_eager_splitting((self.threads or 1) > 1)
        try:
            with (
                devices.default_device(0 if on_cuda else devices.CPU),
                quiet_fallback() if on_cuda else nullcontext(),
            ):
                yield
        finally:
            _native.set_eager_splitting(False)
            settings.set_instruction_set(before[0])
            settings.set_num_threads(before[1])


def has_cuda() -> bool:
    return devices.cuda().device_count > 0


def other_instruction_sets() -> list[Backend]:
    current = settings.get_instruction_set()
    return [Backend(name) for name in settings.instruction_sets() if name != current]


ONE_THREAD = Backend(threads=1)
SEVERAL_THREADS = Backend(threads=3)
CUDA = Backend(device="cuda")


def all_backends() -> list[Backend]:
    """Return each instruction set on one thread, the one in use on several, and any GPU."""
    cpus = [*(Backend(name, 1) for name in settings.instruction_sets()), SEVERAL_THREADS]
    return [*cpus, CUDA] if has_cuda() else cpus
