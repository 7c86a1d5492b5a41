"""The ranks of a job, and the few MPI calls that everything else is made of.

Every collective opens with the same small exchange, in which each rank says what it is about to
do. A rank that fails or exits takes part in that exchange too, so the others raise and never hang.
"""

import atexit
import contextlib
import functools
import os
import sys
import time
import zlib
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.runtime import settings

_LAUNCHER_VARIABLES = ("PMI_", "PMIX_RANK", "OMPI_COMM_WORLD_", "MPI_LOCALNRANKS", "PALS_RANKID")
_PATIENCE = 10  # Seconds that a failed rank waits for the others, before it aborts the job.
MAX_MESSAGE_BYTES = 1 << 30  # Before MPI 4, a count is a signed 32-bit integer.
_FAILED, _EXITED = "failed: ", "exited"


def _pieces(array: Array, dtype: Any = np.uint8) -> list[Array]:
    """Return views of an array's memory that each fit in a message."""
    flat = array.reshape(-1).view(dtype)
    step = MAX_MESSAGE_BYTES // flat.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


class World:
    """One process, which needs no MPI."""

    rank, size = 0, 1
    bytes_sent = 0

    def meet(self, intent: str, numbers: list[int] | int = 0) -> list[int]:
        """Check that all ranks have one intent. Sends each a number, and returns theirs."""
        return numbers if isinstance(numbers, list) else [numbers]

    def broadcast(self, array: Array, root: int) -> None:
        pass

    def allreduce(self, array: Array) -> None:
        """Sum in place."""

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> None:
        """Send an array to each rank, and fill one from each."""
        incoming[0][...] = outgoing[0]

    @contextlib.contextmanager
    def together(self, intent: str) -> Iterator[None]:
        """Leave the block on all ranks at once, and with an error if any of them raises."""
        try:
            yield
        except Exception as error:
            with contextlib.suppress(Error):
                self.meet(f"{_FAILED}{error}")
            raise
        self.meet(intent)


class MpiWorld(World):
    def __init__(self, mpi: Any) -> None:
        self._mpi, self._comm = mpi, mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._comm.Get_rank(), self._comm.Get_size()
        self._said, self._heard = np.zeros((2, self.size, 2), np.int64)
        self._departure = ""  # Why no more collectives are possible.
        self._pid, self._show_exception = os.getpid(), sys.excepthook
        sys.excepthook = self._on_exception
        atexit.register(self._leave, _EXITED, None)
        self._share_cpus()

    def _share_cpus(self) -> None:
        """Divide the usable CPUs among the ranks that compete for them."""
        usable = settings.USABLE_CPUS
        mask = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(usable))
        machine = self._comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        # Ranks that are bound to CPUs of their own still share a container's quota.
        rivals = sum(usable < len(mask) or bool(mask & other) for other in machine.allgather(mask))
        machine.Free()
        if "OPREG_NUM_THREADS" not in os.environ and settings.get_num_threads() == usable:
            settings.set_num_threads(max(usable // rivals, 1))

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        self._show_exception(kind, error, trace)
        self._leave(f"{_FAILED}{error}", _PATIENCE)

    def _leave(self, why: str, patience: float | None) -> None:
        if self._departure or os.getpid() != self._pid or self._mpi.Is_finalized():
            return
        self._departure = f"this rank has {why}"
        request, start = self._say(why, 0, leaving=True), time.monotonic()
        while not request.Test():
            if patience is not None and time.monotonic() > start + patience:
                self._comm.Abort(1)
            time.sleep(0.001)
        with contextlib.suppress(Error):
            self._check_agreement(why)

    def _say(self, intent: str, numbers: Any, leaving: bool = False) -> Any:
        self._said[:, 0] = zlib.crc32(intent.encode(errors="replace")) * 2 + leaving
        self._said[:, 1] = numbers
        return self._comm.Ialltoall(self._said, self._heard)

    def _check_agreement(self, intent: str) -> None:
        codes = self._heard[:, 0].tolist()
        if len(set(codes)) == 1:
            return
        intents = self._comm.allgather(intent)
        stopped = [r for r, each in enumerate(intents) if each.startswith(_FAILED)]
        stopped += [r for r, each in enumerate(intents) if each == _EXITED]
        if stopped:
            message = f"rank {stopped[0]} {intents[stopped[0]]}"
        else:
            other = next(r for r, each in enumerate(intents) if each != intents[0])
            message = f"the ranks disagree: rank 0 is at {intents[0]}, "
            message += f"and rank {other} at {intents[other]}"
        if any(code % 2 for code in codes):
            self._departure = message
        raise Error(message)

    def meet(self, intent: str, numbers: list[int] | int = 0) -> list[int]:
        if self._departure:
            raise Error(self._departure)
        self._say(intent, numbers).Wait()
        self._check_agreement(intent)
        return self._heard[:, 1].tolist()

    def broadcast(self, array: Array, root: int) -> None:
        for piece in _pieces(array):
            self._comm.Bcast(piece, root)
        self.bytes_sent += array.nbytes * (self.size - 1) * (self.rank == root)

    def allreduce(self, array: Array) -> None:
        for piece in _pieces(array, array.dtype):
            self._comm.Allreduce(self._mpi.IN_PLACE, piece)
        self.bytes_sent += 2 * array.nbytes * (self.size - 1) // self.size  # The least possible.

    def exchange(self, outgoing: list[Array], incoming: list[Array]) -> None:
        # In pairs, since no rank knows whether two others have too much for one Alltoallv.
        requests = []
        for start, arrays in (self._comm.Irecv, incoming), (self._comm.Isend, outgoing):
            for rank in (*range(self.rank, self.size), *range(self.rank)):
                requests += [start(piece, rank, 0) for piece in _pieces(arrays[rank])]
        self._mpi.Request.Waitall(requests)
        self.bytes_sent += sum(x.nbytes for x in outgoing) - outgoing[self.rank].nbytes


@functools.cache
def world() -> World:
    """Join the job, if a launcher started this process or it already uses MPI."""
    launched = any(name.startswith(_LAUNCHER_VARIABLES) for name in os.environ)
    if not launched and "mpi4py.MPI" not in sys.modules:
        return World()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Error(f"running under an MPI launcher needs opreg's `mpi` extra: {error}") from None
    return MpiWorld(MPI)
