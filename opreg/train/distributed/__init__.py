"""Training on several processes, over MPI."""

import importlib

from opreg.graph.schema import lazy_sources


def _register_operators() -> None:
    importlib.import_module("opreg.train.distributed.collectives")


lazy_sources.append(_register_operators)
