"""Sharded models on real gloo ranks, which start once for all the checks of torch_ranks.py."""

import os
import re
import subprocess
import sys

import pytest
import torch
from paths import PROGRAMS

import opreg.torch as ours
from opreg.errors import Error
from opreg.torch._host import host
from opreg.train.distributed.tables import Table

PROGRAM = PROGRAMS / "torch_ranks.py"
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def test_checks_on_two_and_three_ranks(tmp_path):
    command = [sys.executable, PROGRAM, tmp_path]
    run = subprocess.run(command, env=LOOPBACK, text=True, capture_output=True, timeout=600)
    checks = re.findall(r"^def check_(\w+)", PROGRAM.read_text(), re.M)
    expected = [f"{check} {size}" for check in checks for size in (2, 2, 3, 3, 3)]
    assert sorted(re.findall(r"passed (\w+ \d)", run.stdout)) == sorted(expected), run.stderr


def test_a_process_group_is_needed():
    with pytest.raises(Error, match="init_process_group"):
        ours.shard(torch.nn.Linear(1, 1))


def owners(ids, ranks, first, rows):
    return torch.from_dlpack(host.owners(ids, ranks, first, rows))


@pytest.mark.parametrize("rows", [1000, 2**31 - 1, 2**40])
@pytest.mark.parametrize("ranks", [1, 2, 7, 64])
def test_rows_are_placed_as_for_nets(rows, ranks):
    ids = [*range(100), *range(rows - 100, rows)]
    found = owners(torch.tensor(ids), ranks, 9, rows).tolist()
    assert all(x in Table(rows, 9).share(rank, ranks) for x, rank in zip(ids, found, strict=True))


@pytest.mark.parametrize("stride", [1, -8, 3 * 2**32])
def test_raw_ids_in_strides_are_spread_evenly(stride):
    counts = owners(torch.arange(60_000) * stride, 6, 0, -1).bincount()
    assert len(counts) == 6 and counts.min() > 9500
