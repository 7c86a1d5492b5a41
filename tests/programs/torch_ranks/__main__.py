"""Runs the checks of this folder on two gloo ranks and then on three, and prints each one's name.

python torch_ranks FOLDER [CHECK ...]
"""

import datetime
import gc
import importlib
import multiprocessing
import sys

import pytest  # noqa: F401  # The ranks are forks, so what they need is imported once.
import torch

import opreg.torch  # noqa: F401


def run(rank, size):
    place, patience = f"file://{sys.argv[1]}/meet{size}", datetime.timedelta(seconds=100)
    torch.distributed.init_process_group("gloo", place, patience, size, rank)
    for module in map(importlib.import_module, ["steps", "placement", "saves", "failures"]):
        for name, check in vars(module).items():
            if name.startswith("check_") and name in (sys.argv[2:] or [name]):
                check()
                if rank == 0:
                    print(name, flush=True)


torch.set_num_threads(1)
gc.freeze()
for size in (2, 3):
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=run, args=(rank, size), name=f"rank {rank}") for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        sys.exit(f"a check failed on {size} ranks")
