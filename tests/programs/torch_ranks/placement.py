"""What each rank holds, and what it sends."""

import contextlib
import functools
import gc
import weakref
from unittest import mock

import pytest
import torch
from models import (
    ROW_NUMBERS,
    Ranker,
    assert_alike,
    bags,
    compare,
    folder,
    loss_of,
    pair,
    rank,
    size,
    split_names,
    train,
)
from torch import distributed, nn

import opreg.torch as ours
from opreg.errors import Error
from opreg.torch import EmbeddingBagCollection, EmbeddingBagConfig
from opreg.torch._memory import folder_of
from opreg.train.distributed.tables import Table


def check_placement():
    model, whole = pair(Ranker)
    names = [f"tables.embedding_bags.{name}.weight" for name in "ab"]
    assert split_names(model) == names
    for first, name in enumerate(names):
        rows = whole.get_parameter(name)
        mine = Table(len(rows), first).as_slice(rank, size)
        assert torch.equal(model.get_parameter(name), rows[mine])
    assert split_names(ours.shard(Ranker(), min_rows=1300)) == names[:1]
    assert split_names(ours.shard(Ranker(), replicate=["tables.embedding_bags.a"])) == names[1:]
    compare(Ranker, lambda _: bags(12), min_rows=10**6)
    compare(lambda: nn.Embedding(1, 3), lambda _: torch.zeros(4, dtype=torch.long), min_rows=0)
    with mock.patch("opreg.torch._distributed.sharding._MESSAGE_BYTES", 1000):
        assert_alike(*pair(Ranker), tolerance=0)


def check_the_meta_device():
    torch.manual_seed(0)
    with torch.device("meta"):
        model = nn.ModuleList([Ranker(storage=torch.float16), nn.Embedding(6000, 4, padding_idx=1)])
    optimizer = ours.Adam(model.parameters())
    ours.shard(model)
    rows = model[1](torch.arange(6000))
    assert len(model[1].weight) == 6000 // size and len(rows.unique(dim=0)) == 6000
    assert abs(rows.std() - 1) < 0.05 and (rows == 0).all(1).nonzero().tolist() == [[1]]
    before = model[0].tables.embedding_bags["a"].weight.detach().clone()
    assert before.dtype is torch.float16 and 0.9 < before.max() * 1500**0.5 < 1.001
    train(model[0], optimizer, [bags(8)])
    assert not torch.equal(before, model[0].tables.embedding_bags["a"].weight)
    assert_alike(model[0].top, model[0].top)

    # Only rank 0 need load a trained table.
    assert_alike(
        ours.shard(nn.Embedding(1000, 2, _weight=ROW_NUMBERS.to("meta" if rank else "cpu"))),
        nn.Embedding(1000, 2, _weight=ROW_NUMBERS),
    )
    with pytest.raises(Error, match="'' is on the meta device, and has no reset_parameters"):
        ours.shard(nn.ParameterList([torch.empty(1, device="meta")]))


def check_ids_beyond_32_bits():
    rows = 2**33
    table = ours.shard(nn.EmbeddingBag(rows, 0, device="meta"))
    ids = torch.tensor([[rows - 1, 2**32 + 1, 5]])
    assert len(table.weight) in (rows // size, rows // size + 1) and table(ids).shape == (1, 0)
    with pytest.raises(IndexError, match=f"id {rows}"):
        table(ids + 1)


def check_tables_in_folders():
    place = folder / f"mapped{size}"
    compare(lambda: Ranker(folder=place), lambda _: bags(12))
    model = ours.convert(ours.shard(Ranker(device="meta")), torch.float16, place)
    weight = model.tables.embedding_bags["a"].weight
    assert weight.dtype is torch.float16 and folder_of(weight) == str(place)
    assert folder_of(ours.shard(ours.Embedding(1000, 2, folder=place)).weight) == str(place)
    train(model, ours.Adam(model.parameters()), [bags(4)])


def check_a_group_of_some_ranks():
    members = [size - 2, size - 1]
    group, alone = distributed.new_group(members), distributed.new_group([0])
    make = functools.partial(nn.Embedding, 1000, 2, _weight=ROW_NUMBERS + rank)
    if rank in members:
        table = ours.shard(make(), group=group)
        assert len(table.weight) == 500
        assert torch.equal(table(torch.arange(1000)), ROW_NUMBERS + members[0])
    if rank == 0:
        assert type(ours.shard(make(), group=alone)) is ours.Embedding
    else:
        with pytest.raises(Error, match="not in the group"):
            ours.shard(make(), group=alone)


def check_a_dropped_model_is_freed():
    model = ours.shard(Ranker())
    loss_of(model(bags(4))).backward()
    params = [weakref.ref(param) for param in model.parameters()]
    del model
    gc.collect()
    assert [param() for param in params] == [None] * len(params)


@contextlib.contextmanager
def counting():
    """Give a list of the bytes that each exchange sends."""
    sent, exchange = [], distributed.all_to_all_single

    def counted(incoming, outgoing, *args, **kwargs):
        sent.append(outgoing.nbytes)
        return exchange(incoming, outgoing, *args, **kwargs)

    with mock.patch.object(distributed, "all_to_all_single", counted):
        yield sent


def check_what_is_sent():
    configs = [EmbeddingBagConfig(6000, 16, name) for name in "abcde"]
    tables, header = ours.shard(EmbeddingBagCollection(configs)), 512 * size
    remote = 5 * (size - 1)
    for ids, words, vectors in (
        (torch.arange(6).repeat(1000), 6 // size, 6 // size),  # Each distinct id, and its row.
        (torch.arange(6000), 6000 // size + 100, 100),  # Each part of a bag, and its sum.
    ):
        with counting() as sent:
            tables(dict.fromkeys("abcde", (ids, torch.arange(100) * 60))).values().sum().backward()
        rows = remote * vectors * 16 * 4
        assert sent == [header, remote * words * 4, rows, header, rows]
