"""Real ranks on this machine, over shared memory, from a launcher that opens no port."""

import cProfile
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from paths import DATA, PROGRAMS, ROOT

import opreg
from opreg import core, distributed, optimizer
from opreg.initializers import Initializer
from opreg.io import save_weights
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


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_loss_takes_the_step_of_one_process_or_is_refused(ranks):
    launch(ranks, program=PROGRAMS / "losses_on_ranks.py")


def test_half_parameters_learn_and_their_replicas_stay_equal():
    launch(2, "halves_round_alike_and_add_up")


def test_a_checkpoint_with_float16_state_trains_on(tmp_path):
    launch(
        3, "resumes_with_half_state", shutil.copytree(DATA / "sharded_half_v1", tmp_path / "copy")
    )


def test_long_messages_are_split():
    launch(3, "split_messages")


def test_ranks_share_the_usable_cpus():
    launch(2, "share_cpus")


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


def with_tables(count, build=optimizer.build_adagrad, **options):
    model, losses = ModelHelper("model"), []
    for t in range(count):
        table = model.create_param(f"table{t}", [4, 2], Initializer("UniformFill"))
        ids = model.Copy(f"ids{t}")  # So that the lookups cannot share their messages.
        pooled = model.SparseLengthsSum([table, ids, "lengths"])
        losses.append(model.AveragedLoss(pooled))
    model.AddGradientOperators([model.Sum(losses)])
    build(model, 0.1, **options)
    return model


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_gradient_norm": 1.0}, "cannot be clipped"),
        ({"sparse_dedup_aggregator": "mean"}, "averaged over repeated ids"),
        ({"build": optimizer.build_wngrad}, "the norm of its whole gradient"),
    ],
)
def test_what_would_differ_from_one_process_is_refused(options, cause):
    model = with_tables(1, **options)
    before = str(model.Proto()), str(model.InitProto())
    with pytest.raises(opreg.Error, match=cause):
        distributed.parallelize(model)
    assert (str(model.Proto()), str(model.InitProto())) == before


def test_misuse_is_named():
    model = with_tables(1)
    with pytest.raises(opreg.Error, match="batch_axes names 'idz'"):
        distributed.parallelize(model, batch_axes={"idz": 0})
    job = distributed.parallelize(model)
    with pytest.raises(opreg.Error, match="distributed already"):
        distributed.parallelize(model)
    other = core.Net("other")
    other.Relu("table0", "y")
    with pytest.raises(opreg.Error, match="cannot shard 'table0', because Relu uses it"):
        job.convert(other)
    with pytest.raises(opreg.Error, match="must have its gradients"):
        distributed.parallelize((core.Net("init"), other))


def test_ten_times_the_tables_take_ten_times_the_calls():
    def calls(count):
        model, profile = with_tables(count), cProfile.Profile()
        profile.runcall(distributed.parallelize, model)
        return sum(entry.callcount for entry in profile.getstats())

    calls(1)  # It fills the caches.
    assert calls(200) < 11 * calls(20)


def test_a_job_loads_an_lmdb(tmp_path):
    job, ws = distributed.parallelize(with_tables(1)), opreg.Workspace()
    save_weights({"table0": np.ones((4, 2), "f4")}, tmp_path / "saved.lmdb")
    job.load(ws, tmp_path / "saved.lmdb")
    assert ws["table0"].tolist() == [[1, 1]] * 4


def test_new_folders_are_synced_before_the_save_is_committed(tmp_path, monkeypatch):
    model, ws, folder, synced = with_tables(1), opreg.Workspace(), tmp_path / "a" / "b", set()
    job = distributed.parallelize(model)
    ws.run(model.param_init_net)

    def note(file):
        if not (folder / "manifest.json").exists():
            synced.add(os.stat(file if isinstance(file, int) else file.fileno()).st_ino)

    monkeypatch.setattr(os, "fsync", note)
    job.save(ws, folder)
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]} <= synced
