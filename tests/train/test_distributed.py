"""Real ranks on this machine, over shared memory, from a launcher that opens no port."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from paths import DATA, PROGRAMS, ROOT

import opreg
from opreg import distributed, optimizer
from opreg.initializers import Initializer
from opreg.model_helper import ModelHelper

LAUNCHER = shutil.which("mpiexec.gforker", path=os.path.dirname(sys.executable))


def launch(ranks, *arguments, program=PROGRAMS / "ranks.py", succeeds=True):
    if LAUNCHER is None:
        pytest.skip("the mpi extra is not installed")
    result = subprocess.run(
        [LAUNCHER, "-n", str(ranks), sys.executable, program, *map(str, arguments)],
        env=os.environ | {"UCX_TLS": "self,sm", "OPREG_NUM_THREADS": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert succeeds is None or (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("ranks", [2, 3])
def test_collectives(ranks):
    launch(ranks, "collectives")


@pytest.mark.parametrize("ranks", [2, 3])
def test_training_matches_one_process(ranks, tmp_path):
    launch(ranks, "matches_one_process", tmp_path)


def test_the_bytes_sent_follow_the_formula():
    launch(3, "traffic")


def test_a_checkpoint_survives_a_kill_and_loads_at_another_size(tmp_path):
    folder, merged = tmp_path / "checkpoint", tmp_path / "merged.minidb"
    launch(3, "save", folder)
    before = distributed.merge(folder, merged)
    launch(2, "killed_while_saving", folder, succeeds=None)
    assert len(list(folder.glob("save-*"))) == 2
    assert all(
        np.array_equal(value, before[name]) for name, value in distributed.merge(folder).items()
    )
    launch(2, "load", folder, merged)
    launch(2, "save", folder)
    assert len(list(folder.glob("save-*"))) == 1


@pytest.mark.parametrize(
    ("how", "message", "ranks"),
    [("id", "777.*out of the range", "012"), ("exit", "rank 1 exited", "02")],
)
def test_a_failure_on_one_rank_reaches_all(how, message, ranks):
    output = launch(3, "fails", how, succeeds=False)
    assert sorted(re.findall(rf"rank (\d) got: .*{message}", output)) == list(ranks)


def test_the_dlrm_example():
    output = launch(
        2, "--steps=100", "--rows=1000", "--batch=256", program=ROOT / "examples/dlrm.py"
    )
    assert "0.3 MB of tables" in output and float(output.split()[-1]) > 0.7


def test_a_checkpoint_of_format_1_opens_and_damage_is_named(tmp_path):
    folder = shutil.copytree(DATA / "sharded_v1", tmp_path / "copy")
    blobs = distributed.merge(folder)
    assert (blobs["sum"].shape, blobs["optimizer_iteration"]) == ((23, 6), 3)
    first, second = sorted(folder.glob("save-*/*"))
    shutil.copy(first, second)
    with pytest.raises(opreg.Error, match="is not shard 1"):
        distributed.merge(folder)
    (folder / "manifest.json").write_text('{"version": 1, "save": "..", "ranks": 1, "tables": {}}')
    with pytest.raises(opreg.Error, match=r"manifest\.json.*damaged"):
        distributed.merge(folder)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_gradient_norm": 1.0}, "cannot be clipped"),
        ({"sparse_dedup_aggregator": "sum"}, "deduplicated"),
    ],
)
def test_what_would_differ_from_one_process_is_refused(options, cause):
    model = ModelHelper("model")
    table = model.create_param("table", [4, 2], Initializer("UniformFill"))
    model.AddGradientOperators([model.SumElements(model.Gather([table, "ids"]))])
    optimizer.build_adagrad(model, 0.1, **options)
    before = str(model.Proto())
    with pytest.raises(opreg.Error, match=cause):
        distributed.parallelize(model)
    assert str(model.Proto()) == before
