"""What goes wrong on one rank raises on all."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
from models import (
    Ranker,
    assert_alike,
    bags,
    everyone_s,
    folder,
    joined,
    loss_of,
    pair,
    rank,
    size,
    train,
)
from torch import nn

import opreg.torch as ours
from opreg.errors import Error


def check_a_bad_id_raises_on_every_rank():
    for options in ({}, {"min_rows": 10**6}):
        model, whole = pair(Ranker, **options)
        for feature, bad in (("b", 1201), ("a", -1), ("small", 30)):
            batch = bags(4)
            if rank == 1:
                batch[feature][0][-1] = bad
            with pytest.raises(IndexError, match=f"feature '{feature}': id {bad}, "):
                model(batch)
        with pytest.raises(KeyError, match="no feature 'a'"):
            model({} if rank == 0 else bags(4))
        with pytest.raises(Error, match="first offset must be 0"):
            model(bags(1) | ({"a": (torch.tensor([1]), torch.tensor([1]))} if rank else {}))
        batches = everyone_s(lambda _: bags(4), 0)
        train(model, ours.SGD(model.parameters(), 1), [batches[rank]])
        train(whole, ours.SGD(whole.parameters(), 1), [joined(batches)])
        assert_alike(model, whole)
    for rows in (10, 1000):
        for kind in (nn.Embedding, nn.EmbeddingBag):
            with pytest.raises(IndexError, match="rank 0 failed: " * bool(rank) + "id 7777"):
                ours.shard(nn.Sequential(kind(rows, 2)))(torch.tensor([[0 if rank else 7777]]))


def check_ranks_that_disagree():
    with pytest.raises(Error, match=r"rank 0 has 'weight', torch.float32\[1000, 2\], to be split"):
        ours.shard(nn.Embedding(1000 + rank, 2))
    model = ours.shard(nn.ModuleList([nn.Embedding(1000, 2), nn.Embedding(1000, 2)]))
    ids = torch.tensor([1])
    with pytest.raises(Error, match="rank 0 is at a lookup in '0', and rank 1 at a lookup in '1'"):
        model[rank > 0](ids)
    results = [table(ids) for table in model]
    with pytest.raises(Error, match="the ranks disagree: rank 0 is at the end of a backward"):
        results[rank > 0].sum().backward()
    assert all(table.weight.grad is None for table in model)


def check_what_a_shard_cannot_do():
    model, ids = ours.shard(nn.Sequential(nn.Embedding(1000, 2))), torch.tensor([1])
    weight = model[0].weight
    with pytest.raises(Error, match=r"used outside a lookup.*replicate=\['0'\]"):
        (model(ids) @ weight.T).sum().backward()
    with pytest.raises(Error, match=r"needs backward\(\)"):
        torch.autograd.grad(model(ids).sum(), weight)
    with weight.register_post_accumulate_grad_hook(print), pytest.raises(Error, match="a hook"):
        model(ids).sum().backward()
    with pytest.raises(Error, match="cannot be traced"):
        torch.jit.trace(model, ids)
    with pytest.raises(TypeError, match="cannot be copied or pickled"):
        copy.deepcopy(model)
    with pytest.raises(Error, match="cannot be quantized"):
        ours.quantize(model)
    with pytest.raises(Error, match="sharded already"):
        ours.shard(model)
    assert weight.grad is None


def check_a_failed_or_damaged_save():
    place, model = folder / f"failed{size}", ours.shard(nn.Embedding(1000, 2))
    checkpoints = ours.Checkpoints(place, model)
    checkpoints.save(0)
    before = model.weight.detach().clone()
    nn.init.ones_(model.weight)
    full = mock.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    with full if rank == 1 else contextlib.nullcontext(), pytest.raises(Error, match="No space"):
        checkpoints.save(1)
    with pytest.raises(
        Error, match="rank 0 is at a save of step 0, and rank 1 at a save of step 1"
    ):
        checkpoints.save(rank)
    with pytest.raises(Error, match="rank 0 cannot see what rank 1 wrote"):
        ours.Checkpoints(folder / f"apart{size}{rank}", model).save(0)
    assert checkpoints.load() == 0 and torch.equal(model.weight, before)

    nn.init.ones_(model.weight)
    if rank == 0:
        data = bytearray((part := place / "rank-1/00000001-step-0.zip").read_bytes())
        data[1000] ^= 1
        part.write_bytes(data)
    with pytest.raises(Error, match=r"rank-1/00000001-step-0.zip.*damaged"):
        checkpoints.load()
    assert (model.weight == 1).all()


def check_a_rank_that_dies():
    """This comes last. The rank dies in a save."""
    model = ours.shard(Ranker())
    checkpoints = ours.Checkpoints(folder / f"died{size}", model)
    checkpoints.save(1)
    loss = loss_of(model(bags(4)))
    if rank == 1:
        os.fsync = lambda _: os._exit(0)
    for step in (lambda: checkpoints.save(2), loss.backward, lambda: model(bags(4))):
        with pytest.raises(Error, match=f"rank {rank} has lost contact"):
            step()
    assert ours.Checkpoints(folder / f"died{size}", Ranker()).load() == 1
