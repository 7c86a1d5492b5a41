"""Saving and loading, at any number of ranks."""

import pytest
import torch
from models import (
    Mixed,
    Ranker,
    assert_alike,
    assert_same_tables,
    bags,
    everyone,
    folder,
    one_rank_s_ids,
    pair,
    rank,
    size,
    train,
    train_alike,
)
from torch import distributed, nn

import opreg.torch as ours
from opreg.errors import Error, OpregWarning


def check_state_dicts():
    model, whole = pair(Ranker)
    for param in whole.parameters():
        param.data += 1
    model.load_state_dict(whole.state_dict())
    with pytest.warns(OpregWarning, match="only this rank's rows"):
        saved = everyone(model.state_dict())
    model.load_state_dict(saved[rank])
    with pytest.raises(Error, match="saved by another rank"):
        model.load_state_dict(saved[rank - 1])
    assert_alike(model, whole, 0)


def job(name, sharded=True, kind=ours.Adam, **options):
    """Return a new model, its optimizer, and their checkpoints."""
    torch.manual_seed(len(name))
    model = Mixed(admit_after=2)
    model = ours.shard(model, **options) if sharded else ours.convert(model)
    optimizer = kind(model.parameters(), 0.05, eps=1e-3)
    return model, optimizer, ours.Checkpoints(folder / name, model, optimizer)


def check_a_resumed_run_repeats_bit_for_bit():
    first, second = job(f"resumed{size}"), job(f"resumed{size}")
    assert first[2].load() is None
    for step in range(3):
        train_alike([step], first[:2])
        first[2].save(step)
    assert second[2].load() == 2
    train_alike([3, 4], first[:2], second[:2])
    assert all(map(torch.equal, first[0].parameters(), second[0].parameters()))


def check_loading_at_any_number_of_ranks():
    """Each loads what the others saved, and goes on as they do. Two ranks come before three."""
    for kind in (ours.RowWiseAdam, ours.Wngrad):
        name = f"{kind.__name__}{size}"
        model, optimizer, checkpoints = job(name, kind=kind)
        for step in range(3):
            train_alike([2 * step], (model, optimizer))
            model(bags(20))  # These rows have no state yet.
            checkpoints.save(step)
        whole, other = job(name, False, kind), job(name, kind=kind, min_rows=1300)
        assert whole[2].load() == other[2].load() == 2
        if rank == 0:
            ours.Checkpoints(folder / f"whole_{name}", *whole[:2]).save(7)
        distributed.barrier()
        again = job(f"whole_{name}", kind=kind)
        assert again[2].load() == 7
        train_alike([5, 6], (model, optimizer), whole[:2], other[:2], again[:2])
        for each in (whole, other, again):
            assert_same_tables(model, each[0])
        if size == 3:
            jobs = [job(f"{kind.__name__}2", sharded, kind) for sharded in (True, False)]
            assert [each[2].load() for each in jobs] == [2, 2]
            train_alike([5, 6], *(each[:2] for each in jobs))
            assert_same_tables(jobs[0][0], jobs[1][0])
            jobs[0][2].save(3)


def check_a_sharded_save_loads_into_plain_pytorch():
    model, plain = ours.shard(nn.Embedding(1001, 2)), nn.Embedding(1001, 2)
    ours.Checkpoints(folder / f"plain{size}", model).save(1)
    assert ours.Checkpoints(folder / f"plain{size}", plain).load() == 1
    assert_alike(model, plain, 0)
    for wrong in (nn.Embedding(1002, 2), ours.shard(nn.Embedding(1002, 2))):
        before = wrong.weight.detach().clone()
        with pytest.raises(Error, match="'weight' has shape"):
            ours.Checkpoints(folder / f"plain{size}", wrong).load()
        assert torch.equal(before, wrong.weight)


def check_a_full_table_fits_other_ranks():
    whole = ours.GrowingEmbedding(2, max_rows=60)
    whole(one_rank_s_ids(0, 40)), whole(one_rank_s_ids(0, 50)[40:])
    table = ours.shard(ours.GrowingEmbedding(2, max_rows=60))
    table.load_state_dict(whole.state_dict())
    assert set(everyone(table.ids())[0].tolist()) == set(whole.ids()[-60 // size :].tolist())
    with pytest.raises(Error, match="had 50 rows, and max_rows is 49"):
        ours.shard(ours.GrowingEmbedding(2, max_rows=49)).load_state_dict(whole.state_dict())


def files_in(place):
    distributed.barrier()
    files = {path: path.stat().st_size for path in place.rglob("*") if path.is_file()}
    distributed.barrier()
    return files


def check_saves_are_incremental_and_pruned():
    place, model = folder / f"small{size}", ours.shard(nn.Embedding(20_000, 32))
    optimizer = ours.SGD(model.parameters())
    checkpoints = ours.Checkpoints(place, model, optimizer)
    checkpoints.save(0)
    first = sum(files_in(place).values())
    train(model, optimizer, [torch.arange(200)])
    checkpoints.save(1)
    assert first < sum(files_in(place).values()) < 1.02 * first
    for step in range(2, 6):
        nn.init.constant_(model.weight, step)
        checkpoints.save(step)
    assert checkpoints.steps() == [4, 5] and len(files_in(place)) == 2 * (size + 1)
    assert checkpoints.load(4) == 4 and (model.weight == 4).all()
    if rank == 0:
        ours.Checkpoints(place, nn.Embedding(1, 1), keep=1).save(6)
        assert [path.name for path in place.iterdir()] == ["00000007-step-6.zip"]
