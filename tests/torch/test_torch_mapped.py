"""Tables in mapped files."""

import copy
import gc
import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import opreg.torch as ours
from opreg import Error
from opreg.torch import _memory

KINDS = {
    "fixed": lambda **more: ours.Embedding(100, 16, padding_idx=2, **more),
    "halves": lambda **more: ours.EmbeddingBag(100, 16, storage=torch.float16, **more),
    "pretrained": lambda **more: ours.Embedding.from_pretrained(torch.rand(100, 3), False, **more),
    "converted": lambda **more: ours.convert(nn.Embedding(100, 3), torch.bfloat16, **more),
    "growing": lambda **more: ours.GrowingEmbedding(3, max_rows=20, **more),
}


def train(table, optimizer, steps, rows=100):
    for step in range(steps):
        ids = torch.randint(rows, (4, 3), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_it_trains_as_a_table_in_memory_does(tmp_path, make, monkeypatch):
    monkeypatch.setattr(_memory, "_PART_BYTES", 1024)
    results = []
    for options in {}, {"folder": tmp_path / "new"}:
        torch.manual_seed(0)
        table = make(**options)
        optimizer = ours.Adam(table.parameters())
        train(table, optimizer, 4)
        table.load_state_dict(copy.deepcopy(table.state_dict()))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(table, optimizer, 4)
        results.append(table.weight.detach().clone())
    assert torch.equal(*results)
    gc.collect()
    assert len(os.listdir(tmp_path / "new")) == 3
    del table, optimizer
    gc.collect()
    assert not os.listdir(tmp_path / "new")


def test_saving_small_tables_opens_no_more_files(tmp_path):
    table = ours.Embedding(9, 4, folder=tmp_path / "rows")
    checkpoints = ours.Checkpoints(tmp_path / "saves", table)
    checkpoints.save(0)
    assert len(os.listdir(tmp_path / "rows")) == 1


def test_a_collection_keeps_all_its_tables_there(tmp_path):
    configs = [ours.EmbeddingBagConfig(100, 4, "a"), ours.EmbeddingBagConfig(None, 4, "b")]
    tables = ours.EmbeddingBagCollection(configs, folder=tmp_path)
    assert len(os.listdir(tmp_path)) == 2 and 0 < tables.embedding_bags.a.weight.abs().max() <= 0.1


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps"), reason="it reads Linux's page counts")
def test_resident_memory_follows_the_rows_in_use(tmp_path):
    table = ours.Embedding(100_000, 64, folder=tmp_path)
    optimizer = ours.Adagrad(table.parameters(), initial_accumulator_value=0.1)
    train(table, optimizer, 2, rows=100_000)
    maps = Path("/proc/self/smaps").read_text()
    resident = re.findall(rf"{re.escape(str(tmp_path))}.*?^Rss: +(\d+) kB", maps, re.S | re.M)
    assert len(resident) == 2 and max(map(int, resident)) * 1024 < table.weight.nbytes / 5


def test_files_that_a_killed_process_left_are_removed(tmp_path):
    for name in "opreg-abc123.rows", "opreg-notes.rows", "mine.rows":
        (tmp_path / name).touch()
    table = ours.Embedding(4, 4, folder=tmp_path)
    other = ours.Embedding(4, 4, folder=f"{tmp_path}/.")  # Under this name it is swept again.
    names = os.listdir(tmp_path)
    assert len(names) == 4 and "opreg-abc123.rows" not in names, (table, other)


def test_a_full_disk_is_an_error_that_loses_nothing(tmp_path):
    table = ours.GrowingEmbedding(64, folder=tmp_path)
    rows, limits = table(torch.arange(9)).detach(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(Error, match="cannot make room"):
            table(torch.arange(5000))
        table(torch.arange(10))  # For this there is room.
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    ours.GrowingEmbedding(64).load_state_dict(table.state_dict())
    assert len(table) == 10
    assert torch.equal(table(torch.arange(5000)), ours.GrowingEmbedding(64)(torch.arange(5000)))
    assert torch.equal(table(torch.arange(9)), rows)


def test_a_forked_process_cannot_grow_its_parents_file(tmp_path):
    table = ours.GrowingEmbedding(2, folder=tmp_path)
    if not (child := os.fork()):
        try:
            table(torch.tensor([1]))
        except Error as error:
            os._exit("cannot share" not in str(error))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Error, match=r"cannot make the folder .*file"):
        ours.Embedding(4, 4, folder=tmp_path / "file")
