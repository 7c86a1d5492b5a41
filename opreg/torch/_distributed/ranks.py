"""The ranks that share a model, and the collectives that everything else is made of.

Every exchange opens with a message of a fixed size, in which each rank says what it is about to
do. A rank that fails takes part too, so the others raise, and all can go on with the next batch.
"""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed

from opreg.errors import Error

_MOST_NUMBERS = 127  # That go in the opening message.
_FAILED = -1  # In place of the code of an intent.
_KINDS = (IndexError, KeyError, OSError, TypeError, ValueError)  # Others arrive as Error.


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str


class Ranks:
    def __init__(self, group: Any) -> None:
        self.group = distributed.group.WORLD if group is None else group
        self.rank, self.size = distributed.get_rank(group), distributed.get_world_size(group)
        if self.rank < 0:
            raise Error("this process is not in the group")
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        self._lost = ""  # Why no more collectives are possible.
        self._failures = 0  # That every rank has heard of.

    def __reduce__(self) -> Any:
        raise TypeError("a sharded model cannot be copied or pickled: save it with Checkpoints")

    def _call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._lost:
            try:
                return function(*args, **kwargs)
            except RuntimeError as error:
                self._lost = f"rank {self.rank} has lost contact with another: {error}"
        raise Error(self._lost)

    # Agreeing

    def meet(self, intent: str, numbers: Any = None) -> Any:
        """Check that all ranks have one intent. Sends each its row of int32, and returns theirs."""
        numbers = np.asarray([()] * self.size if numbers is None else numbers, np.int32)
        code = zlib.crc32(f"{intent} {numbers.shape}".encode()) >> 1
        codes, heard = self._open(code, numbers[:, :_MOST_NUMBERS])
        if codes != {code}:
            self._failures += 1
            raise _explained(self.gather(intent))
        return heard if heard.shape == numbers.shape else self._swap(numbers)

    def stack(self, intent: str, values: Any) -> Any:
        """Meet, and return every rank's array of a few float64, along a new first axis."""
        own = np.array(values, np.float64)
        heard = self.meet(intent, [own.ravel().view(np.int32)] * self.size)
        return heard.copy().view(np.float64).reshape(self.size, *own.shape)

    def join_norms(self, parts: list[Any], order: float = 2) -> list[Any]:
        """Return the norm of each whole, given this rank's part of it."""
        own = [float(torch.linalg.vector_norm(x, order)) if x.numel() else 0 for x in parts]
        norms = torch.from_numpy(self.stack("clipping", own))
        return list(torch.linalg.vector_norm(norms, order, dim=0).float())

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Make an error within raise on the other ranks too, when they next meet."""
        heard = self._failures
        try:
            yield
        except Exception as error:
            if self._failures == heard:
                self._failures += 1
                with contextlib.suppress(Error):
                    self._open(_FAILED, np.zeros((self.size, 0)))
                    self.gather(_failure(error))
            raise

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """Within this the other ranks expect data, and would take word of an error for that."""
        try:
            yield
        except BaseException as error:
            self._lost = self._lost or f"rank {self.rank} has left an exchange, with {error!r}"
            raise

    def _open(self, code: int, numbers: Any) -> tuple[set[int], Any]:
        said, end = np.zeros((self.size, 1 + _MOST_NUMBERS), np.int32), 1 + numbers.shape[1]
        said[:, 0], said[:, 1:end] = code, numbers
        heard = self._swap(said)
        return set(heard[:, 0].tolist()), heard[:, 1:end]

    def _swap(self, rows: Any) -> Any:
        heard = np.empty_like(rows)
        tensors = torch.from_numpy(heard), torch.from_numpy(rows)
        self._call(distributed.all_to_all_single, *tensors, group=self.group)
        return heard

    # Moving data, once the ranks have met

    def exchange(
        self, outgoing: Any, sent: Sequence[int], incoming: Any, received: Sequence[int]
    ) -> Any:
        """Start to send the other ranks their pieces of a vector, which has none for this one."""
        sizes = [[*each[: self.rank], 0, *each[self.rank + 1 :]] for each in (received, sent)]
        tensors = incoming[: sum(sizes[0])], outgoing[: sum(sizes[1])]
        return self._call(distributed.all_to_all_single, *tensors, *sizes, self.group, True)

    def add_up(self, tensor: Any) -> Any:
        """Start to sum a tensor over the ranks, in place."""
        return self._call(distributed.all_reduce, tensor, group=self.group, async_op=True)

    def wait(self, *started: Any) -> None:
        for work in started:
            self._call(work.wait)

    def broadcast(self, tensors: list[Any]) -> None:
        """Give every rank the values of rank 0, in messages of a bounded size."""
        if tensors:
            self._call(distributed._broadcast_coalesced, self.group, tensors, 1 << 26)

    def gather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        self._call(distributed.all_gather_object, values, value, self.group)
        return values


class Alone:
    """Stands for the ranks of a model that is not sharded."""

    rank, size = 0, 1
    sharing_errors = contextlib.nullcontext

    def meet(self, intent: str) -> None:
        pass

    def gather(self, value: Any) -> list[Any]:
        return [value]


def ranks_of(model: Any) -> Ranks | Alone:
    modules = model.modules()
    return next((each._sharding.ranks for each in modules if hasattr(each, "_sharding")), Alone())


def _failure(error: Exception) -> _Failure:
    kind = next((each for each in _KINDS if isinstance(error, each)), Error)
    return _Failure(kind, str(error.args[0] if len(error.args) == 1 else error))


def _explained(said: list[Any]) -> Exception:
    for rank, each in enumerate(said):
        if isinstance(each, _Failure):
            return each.kind(f"rank {rank} failed: {each.message}")
    other = next((rank for rank, each in enumerate(said) if each != said[0]), 1)
    return Error(f"the ranks disagree: rank 0 is at {said[0]}, and rank {other} at {said[other]}")
