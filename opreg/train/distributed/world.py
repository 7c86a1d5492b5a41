"""The ranks of a job, and the few MPI calls that everything else is made of.

Every collective opens with the same small exchange, in which each rank says what it is about to
do. A rank that fails or exits takes part in that exchange too, so the others raise and never hang.
"""

import atexit
import contextlib
import functools
import math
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
_FAILED, _EXITED = "failed: ", "exited"


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _message(array: Array, counts: list[int]) -> tuple[Array, list[int]]:
    row_bytes = math.prod(array.shape[1:]) * array.itemsize
    return _bytes(array), [count * row_bytes for count in counts]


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

    # Counts are of rows, for each rank.

    def reduce_scatter(self, array: Array, counts: list[int], result: Array) -> None:
        result[...] = array

    def allgather(self, array: Array, result: Array, counts: list[int]) -> None:
        result[...] = array

    def alltoall(self, array: Array, sent: list[int], result: Array, received: list[int]) -> None:
        result[...] = array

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
        neighbours = self._comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        unset = "OPREG_NUM_THREADS" not in os.environ
        if unset and settings.get_num_threads() == os.cpu_count():
            settings.set_num_threads(max(settings.get_num_threads() // neighbours.Get_size(), 1))
        neighbours.Free()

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
        self._comm.Bcast(_bytes(array), root)
        self.bytes_sent += array.nbytes * (self.size - 1) * (self.rank == root)

    def allreduce(self, array: Array) -> None:
        self._comm.Allreduce(self._mpi.IN_PLACE, array)
        self.bytes_sent += 2 * array.nbytes * (self.size - 1) // self.size  # The least possible.

    def reduce_scatter(self, array: Array, counts: list[int], result: Array) -> None:
        self._comm.Reduce_scatter(array, result, [n * math.prod(array.shape[1:]) for n in counts])
        self.bytes_sent += array.nbytes - result.nbytes

    def allgather(self, array: Array, result: Array, counts: list[int]) -> None:
        self._comm.Allgatherv(_bytes(array), _message(result, counts))
        self.bytes_sent += array.nbytes * (self.size - 1)

    def alltoall(self, array: Array, sent: list[int], result: Array, received: list[int]) -> None:
        outgoing = _message(array, sent)
        self._comm.Alltoallv(outgoing, _message(result, received))
        self.bytes_sent += array.nbytes - outgoing[1][self.rank]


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
