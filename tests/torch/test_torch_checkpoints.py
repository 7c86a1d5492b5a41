"""Incremental checkpoints."""

import copy
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import opreg.torch as ours
from opreg import Error

STORED = Path(__file__).parent.parent / "data" / "torch_checkpoints_v1"


class Model(nn.Module):
    def __init__(self, rows=300, folder=None, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.fixed = ours.EmbeddingBag(rows, 16, storage=torch.bfloat16, folder=folder)
        self.growing = ours.GrowingEmbeddingBag(16, admit_after=2, max_rows=25, folder=folder)
        self.top = nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 1))

    def forward(self, ids):
        return self.top(self.fixed(ids) + self.growing(ids[:, :3] % 40 << 40))


class Job:
    def __init__(self, saves, keep=2, **options):
        self.model = Model(**options)
        self.optimizer = ours.Adam(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 7])
        self.checkpoints = ours.Checkpoints(
            saves, self.model, self.optimizer, self.schedule, keep=keep
        )

    def run(self, *steps, size=(4, 3)):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            ids = torch.randint(self.model.fixed.num_embeddings, size, generator=generator)
            self.optimizer.zero_grad()
            (self.model(ids) - ids[:, :1] % 2).square().mean().backward()
            self.optimizer.step()
            self.schedule.step()
            self.checkpoints.save(step)
        return self

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("mapped", [False, True])
def test_a_resumed_run_repeats_bit_for_bit(tmp_path, mapped):
    options = {"rows": 3000, "folder": tmp_path / "rows" if mapped else None}
    whole = Job(tmp_path / "whole", rows=3000).run(*range(10))
    Job(tmp_path / "parts", **options).run(*range(5))
    resumed = Job(tmp_path / "parts", seed=1, **options)
    assert resumed.checkpoints.load() == 4
    before = size_of(tmp_path / "parts")
    assert_same(resumed.run(*range(5, 10)).state(), whole.state())
    assert size_of(tmp_path / "parts") < 1.2 * before
    assert resumed.checkpoints.load(3) == 3 and resumed.checkpoints.load() == 9
    assert_same(resumed.state(), whole.state())


def test_an_empty_folder_has_no_step(tmp_path):
    checkpoints = ours.Checkpoints(tmp_path / "new", nn.Linear(1, 1))
    assert checkpoints.load() is None and checkpoints.steps() == []
    with pytest.raises(Error, match="no step 3"):
        checkpoints.load(3)


@pytest.mark.parametrize("width", [2, 32])
def test_touching_one_percent_adds_under_two(tmp_path, width):
    table = ours.Embedding(100_000, width)
    optimizer = ours.RowWiseAdagrad(table.parameters())
    checkpoints, sizes = ours.Checkpoints(tmp_path, table, optimizer), []
    for step in range(3):
        table(torch.randperm(100_000)[:1000]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        checkpoints.save(step)
        sizes.append(size_of(tmp_path))
    assert sizes[0] < sizes[1] < sizes[2] < sizes[1] * 1.02 < sizes[0] * 1.02**2


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.data[7].neg_(),
        lambda x: x.detach().numpy().__setitem__((9, 2), float("nan")),
        lambda x: x.data.__setitem__([1, 2], x.data[[2, 1]]),
        lambda x: x.data.__setitem__((3, slice(0, 4)), x.data[3, [2, 3, 0, 1]]),
        lambda x: setattr(x, "data", x.data.half()),
    ],
)
def test_a_change_from_outside_is_saved(tmp_path, change):
    table, other = nn.Embedding(500, 5), nn.Embedding(500, 5)
    checkpoints = ours.Checkpoints(tmp_path, table)
    checkpoints.save(0)
    change(table.weight)
    checkpoints.save(1)
    assert ours.Checkpoints(tmp_path, other).load() == 1
    torch.testing.assert_close(other.weight, table.weight.float(), rtol=0, atol=0, equal_nan=True)


def test_chains_are_compacted_and_pruned(tmp_path):
    job, states = Job(tmp_path, keep=3, rows=3000).run(0), {}
    first = size_of(tmp_path)
    for step in range(1, 16):
        states[step] = job.run(step, size=(4, 100)).state()
        assert size_of(tmp_path) < 3 * first
    assert 0 not in job.checkpoints.steps()
    for step in 13, 14, 15:
        job.checkpoints.load(step)
        assert_same(job.state(), states[step])


def test_a_table_that_shrank_and_grew_again_is_restored(tmp_path):
    table, padding = ours.GrowingEmbedding(4), nn.Embedding(9000, 4)
    checkpoints = ours.Checkpoints(tmp_path, nn.ModuleList([table, padding]))
    table(torch.arange(5))
    small, states = copy.deepcopy(table.state_dict()), []
    for step, ids in enumerate([torch.arange(20), torch.arange(3), torch.arange(50, 58)]):
        table.load_state_dict(small)
        table(ids)
        checkpoints.save(step)
        states.append(copy.deepcopy(table.state_dict()))
    for step, state in enumerate(states):
        checkpoints.load(step)
        assert_same(table.state_dict(), state)


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_is_cut_short_leaves_the_last_whole(tmp_path, killed):
    job = Job(tmp_path, rows=3000).run(0, 1)
    state, names = job.state(), os.listdir(tmp_path)
    nn.init.ones_(job.model.fixed.weight)
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if killed else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            job.checkpoints.save(2)
        except Error as error:
            os._exit(7 if "too large" in str(error) else 1)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code == (-signal.SIGXFSZ if killed else 7)
    assert len(os.listdir(tmp_path)) == len(names) + killed
    assert job.checkpoints.load() == 1
    assert_same(job.state(), state)
    job.run(2)
    assert all(name.endswith(".zip") for name in os.listdir(tmp_path))


def test_damage_is_named_and_never_loaded(tmp_path):
    table, loaded = ours.Embedding(400, 4), ours.Embedding(400, 4)
    checkpoints = ours.Checkpoints(tmp_path, table)
    for step in range(2):
        table.weight.data[step] = 5
        checkpoints.save(step)
    start = loaded.weight.detach().clone()
    for path in sorted(tmp_path.iterdir()):
        sound = path.read_bytes()
        places = [*range(0, len(sound), 97), *range(len(sound) - 130, len(sound))]
        flipped = [sound[:k] + bytes([sound[k] ^ 1 << k % 8]) + sound[k + 1 :] for k in places]
        for data in [b"", sound[:-1], sound[:100], *flipped]:
            path.write_bytes(data)
            loaded.weight.data.copy_(start)
            try:
                ours.Checkpoints(tmp_path, loaded).load()
                assert torch.equal(loaded.weight, table.weight)  # It hit a field that is unused.
            except Error as error:
                assert path.name in str(error) and torch.equal(loaded.weight, start)
        path.write_bytes(sound)


def test_a_missing_or_foreign_file_is_named_and_not_built_on(tmp_path):
    job = Job(tmp_path / "a", rows=3000).run(0, 1)
    Job(tmp_path / "b", rows=3000).run(0)
    (first,) = (tmp_path / "b").iterdir()
    shutil.copy(first, tmp_path / "a")
    with pytest.raises(Error, match=r"step-0.zip.* is not the save"):
        job.checkpoints.load()
    (tmp_path / "a" / first.name).unlink()
    with pytest.raises(Error, match=r"step-0.zip.*No such file"):
        job.checkpoints.load()
    assert job.run(2).checkpoints.load() == 2


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda model: model.add_module("more", nn.Linear(1, 1)),
            "'more.bias' is only in the model",
        ),
        (lambda model: setattr(model, "fixed", nn.EmbeddingBag(7, 16)), "has shape"),
        (
            lambda model: setattr(model, "growing", ours.GrowingEmbedding(16, max_rows=1)),
            "max_rows",
        ),
        (lambda model: ours.SGD(model.parameters()), "not that of"),
        (lambda model: ours.Adam(model.top.parameters()), "parameter group"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, spoil, message):
    Job(tmp_path).run(*range(4))
    model = Model(seed=1)
    optimizer = spoil(model)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(Error, match=message):
        ours.Checkpoints(tmp_path, model, optimizer).load()
    assert_same(model.state_dict(), before)


def test_plain_pytorch_with_tied_weights_and_sparse_state(tmp_path):
    def make():
        model = nn.ModuleList([nn.Embedding(900, 8, sparse=True) for _ in range(2)])
        model[1].weight = model[0].weight
        return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    (model, optimizer), other = make(), make()
    model[0](torch.tensor([1, 5])).sum().backward()
    optimizer.step()
    ours.Checkpoints(tmp_path, model, optimizer).save(1)
    ours.Checkpoints(tmp_path, *other).load()
    assert size_of(tmp_path) < 1.1 * model[0].weight.nbytes
    assert_same(other[0].state_dict(), model.state_dict())
    assert_same(other[1].state_dict(), optimizer.state_dict())


def test_loaded_state_is_copied_by_the_next_optimizer_to_take_it(tmp_path):
    table = ours.GrowingEmbedding(2)
    first, second = torch.optim.SparseAdam(table.parameters()), ours.SparseAdam(table.parameters())
    table(torch.tensor([1])).sum().backward()
    first.step()
    checkpoints = ours.Checkpoints(tmp_path, table, first)
    checkpoints.save(0)
    checkpoints.load()
    second.load_state_dict(first.state_dict())
    assert len({each.state[table.weight]["exp_avg"].data_ptr() for each in (first, second)}) == 2


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    model = nn.Linear(1, 1)
    optimizer = ours.SGD([{"params": model.parameters(), "owner": object()}])
    with pytest.raises(Error, match="owner', which is a object"):
        ours.Checkpoints(tmp_path, model, optimizer).save(0)
    assert not os.listdir(tmp_path)


def test_a_later_version_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "00000001-step-0.zip", "w") as archive:
        manifest = {"format": "opreg.torch.Checkpoints", "version": 2}
        archive.writestr("manifest.json", json.dumps(manifest))
    with pytest.raises(Error, match=r"version 2 .* reads version 1"):
        ours.Checkpoints(tmp_path, nn.Linear(1, 1)).load()


def test_version_1_still_loads():
    model = nn.ModuleList([ours.GrowingEmbedding(2, admit_after=2), ours.Embedding(3000, 1)])
    optimizer = ours.Adagrad(model.parameters())
    assert ours.Checkpoints(STORED, model, optimizer).load() == 2
    assert model[0].ids().tolist() == [-5, 2**62]
    assert model[0](torch.tensor([-5, 7])).tolist() == [[0.5, 0.5], [1, 1]]
    assert model[1].weight[:4, 0].tolist() == [0, 0.5, 1.5, 3]
    assert optimizer.state[model[1].weight]["sum"][:4, 0].tolist() == [0, 1, 1, 0]


def test_the_streaming_example_resumes_and_beats_hashing():
    example = Path(__file__).parents[2] / "examples/streaming_ids.py"
    printed = subprocess.check_output([sys.executable, example, "--steps=60"], text=True)
    resumed, whole, small, hashed = map(float, re.findall(r"log loss (\S+)", printed))
    assert "signal 9" in printed and "Resumed at step 25" in printed
    assert resumed == whole == pytest.approx(small, abs=0.002) and whole < hashed - 0.02
