"""Sharded models on real gloo ranks, which start once for all the checks of torch_ranks."""

import os
import subprocess
import sys
from subprocess import PIPE

import pytest
import torch
from paths import PROGRAMS, ROOT

import opreg.torch as ours
from opreg.errors import Error
from opreg.torch._host import host
from opreg.train.distributed.tables import Table

PROGRAM = PROGRAMS / "torch_ranks"
LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def test_checks_on_two_and_three_ranks(tmp_path):
    command = [sys.executable, PROGRAM, tmp_path]
    run = subprocess.run(command, env=LOOPBACK, text=True, capture_output=True, timeout=600)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("check_a_rank_that_dies") == 2  # The last.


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


def test_the_example_learns_on_two_ranks_and_resumes_on_one(tmp_path):
    def run(ranks, steps):
        script = [sys.executable, ROOT / "examples/sharded_tables.py", f"--steps={steps}"]
        meet = f"--rendezvous=file://{tmp_path}/meet{ranks}?world_size={ranks}&rank="
        options = {"env": LOOPBACK | {"OMP_NUM_THREADS": "1"}, "cwd": tmp_path, "text": True}
        processes = [
            subprocess.Popen([*script, "--items=5000", f"{meet}{k}"], stdout=PIPE, **options)
            for k in range(ranks)
        ]
        outputs = [each.communicate(timeout=300)[0] for each in processes]
        assert [each.returncode for each in processes] == [0] * ranks
        return outputs[0]

    assert "from step 0, with 2500 of the 5000 items" in run(2, 40)
    resumed = run(1, 41)
    assert "from step 40, with 5000" in resumed and float(resumed.split()[-1]) > 0.7
