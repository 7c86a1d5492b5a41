"""Training across processes and machines, over MPI. See docs/distributed.md."""

from opreg.train.distributed.checkpoints import merge
from opreg.train.distributed.job import Job, parallelize
from opreg.train.distributed.world import world

__all__ = ["Job", "bytes_sent", "merge", "parallelize", "rank", "size"]


def rank() -> int:
    """Return this process's number, from 0."""
    return world().rank


def size() -> int:
    """Return the number of ranks: 1, unless an MPI launcher started this process."""
    return world().size


def bytes_sent() -> int:
    """Return how many bytes of tensors this rank's collectives have sent to other ranks."""
    return world().bytes_sent
