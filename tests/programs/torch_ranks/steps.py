"""A step on the ranks is one process's step."""

import functools

import pytest
import torch
from models import (
    Mixed,
    Ranker,
    assert_alike,
    assert_same_tables,
    bags,
    compare,
    everyone,
    everyone_s,
    joined,
    loss_of,
    one_rank_s_ids,
    pair,
    rank,
    raw,
    size,
    split_names,
    train,
    train_alike,
)
from torch import nn
from torch.testing import assert_close

import opreg.torch as ours
from opreg.errors import Error
from opreg.torch import EmbeddingBagCollection, EmbeddingBagConfig


def check_every_optimizer():
    kinds = [getattr(ours, name) for name in ours.__all__]
    kinds = [x for x in kinds if isinstance(x, type) and issubclass(x, torch.optim.Optimizer)]
    assert len(kinds) >= 16
    for kind in kinds:
        options = {"lr": 0.05} | ({"eps": 1e-3} if "eps" in kind([torch.ones(1)]).defaults else {})
        optimizer = functools.partial(kind, **options, weight_decay=0.01)
        compare(Ranker, lambda _: bags(12), optimizer)
    compare(Ranker, lambda _: bags(12), lambda params: torch.optim.SGD(params, 0.1))


def check_a_rule_s_norms_when_one_rank_owns_every_id():
    for kind in (ours.Wngrad, ours.Storm, ours.Lars):
        make = functools.partial(nn.Embedding, 1000, 4)
        model, whole = pair(make)
        steps = [everyone_s(lambda _, k=k: torch.tensor([k, k + size]), 0) for k in range(3)]
        train(model, kind(model.parameters()), [each[rank] for each in steps])
        train(whole, kind(whole.parameters()), map(joined, steps))
        assert_alike(model, whole)


def check_clipping():
    for clip in (ours.clip_grad_norm_, nn.utils.clip_grad_norm_):
        for order in (1, 2, "inf"):
            clipping = functools.partial(clip, max_norm=0.01, norm_type=order)
            make = functools.partial(Ranker, small=clip is ours.clip_grad_norm_)
            compare(make, lambda _: bags(12), lambda x: ours.SGD(x, 10), clip=clipping)


def check_the_options_of_tables():
    if size == 2:
        return  # These are many, and three ranks show more.
    few, many = (lambda _, top=top: torch.randint(top, (6, 50)) for top in (9, 1100))
    for options in (
        {},
        {"padding_idx": 4},
        {"scale_grad_by_freq": True, "padding_idx": -1100},
        {"max_norm": 0.5},
    ):
        for draw in (few, many):
            compare(functools.partial(nn.Embedding, 1100, 3, **options), draw)
            for mode in ("sum", "mean", "max"):
                compare(functools.partial(nn.EmbeddingBag, 1100, 3, mode=mode, **options), draw)
    compare(lambda: nn.Embedding(9, 3, max_norm=0.5), few)
    compare(lambda: nn.EmbeddingBag(1100, 3), lambda _: many(_).int()[:, ::2])


def check_collections():
    compare(lambda: Ranker(small=False), lambda _: bags(12))
    compare(lambda: Ranker(small=False), lambda _: bags(12, longest=1))

    def weighted(small):
        model = Ranker(small, is_weighted=True)
        model.tables.embedding_bags["b"].mode = "sum"
        return model

    class Learned(nn.Module):
        def __init__(self):
            super().__init__()
            self.ranker, self.gain = weighted(True), nn.Parameter(torch.ones(1))

        def forward(self, batch):
            ids, offsets, weights = batch["b"]
            return self.ranker(batch | {"b": (ids, offsets, weights * self.gain)})

    for make in (lambda: weighted(False), lambda: weighted(True), Learned):
        compare(make, lambda _: bags(12, weighted=True))


def check_half_tables():
    def nearest(params):
        return ours.SGD(params, 0.5, stochastic_rounding=False)

    for make in (
        lambda: Ranker(storage=torch.float16),
        lambda: ours.convert(Ranker(small=False), torch.bfloat16),
    ):
        compare(make, lambda _: bags(12), nearest, tolerance=1e-3)
    ids = lambda _: torch.randint(1000, (4, 3))  # noqa: E731
    compare(lambda: nn.Embedding(1000, 4).half(), ids, nearest, tolerance=2e-3)


def check_tied_and_frozen_tables():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.history, self.item = nn.EmbeddingBag(1000, 4), nn.Embedding(1000, 4)
            self.words, self.scores = nn.Embedding(1000, 4), nn.Linear(4, 1000)
            self.frozen, self.unused = nn.Embedding(1000, 4).requires_grad_(False), nn.Linear(1, 1)
            self.item.weight, self.scores.weight = self.history.weight, self.words.weight

        def forward(self, ids):
            one = ids[:, 0]
            return self.scores(
                self.history(ids) * self.item(one) + self.words(one) + self.frozen(one)
            )

    model = compare(Tied, lambda _: torch.randint(1000, (8, 30)))
    assert split_names(model) == ["history.weight", "frozen.weight"]
    assert model.unused.weight.grad is None and model.frozen.weight.grad is None


def check_unequal_and_empty_batches():
    for counts in ([5, 17, 2], [0, 9, 3], [4, 0, 0], [0, 0, 0]):
        model, whole = pair(Ranker)
        batches = everyone_s(lambda each, counts=counts: bags(counts[each]), 0)
        train(model, ours.SGD(model.parameters(), 1), [batches[rank]])
        for batch in batches:
            (loss_of(whole(batch)) / size).backward()
        ours.SGD(whole.parameters(), 1).step()
        assert_alike(model, whole)


def check_accumulation_and_layers_that_only_some_ranks_use():
    def make():
        extra = nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 1))
        return nn.ModuleList([Ranker(), extra])

    def losses(model, batch, each):
        loss = loss_of(model[0](batch))
        return loss + model[1](torch.tensor([3, 3, 5])).sum() if each == 1 else loss

    model, whole = pair(make)
    for seed in range(2):
        batches = everyone_s(lambda _: bags(6), seed)
        loss = losses(model, batches[rank], rank)
        for ids, _ in batches[rank].values():
            ids.zero_()
        loss.backward(retain_graph=True)
        loss.backward()
        batches = everyone_s(lambda _: bags(6), seed)
        for each, batch in enumerate(batches):
            (losses(whole, batch, each) * 2 / size).backward()
    for each in (model, whole):
        ours.SGD(each.parameters(), 0.1, weight_decay=0.1).step()
    assert_alike(model, whole)


def check_buffers_follow_rank_0():
    model, whole = pair(lambda: nn.Sequential(nn.Embedding(1000, 4), nn.BatchNorm1d(4)))
    batches = everyone_s(lambda _: torch.randint(1000, (8,)), 0)
    model(batches[rank]).sum().backward()
    whole(batches[0])
    assert_close(dict(model.named_buffers()), dict(whole.named_buffers()))


class Values(nn.Module):
    def forward(self, keyed):
        return keyed.values()


def check_many_tables_and_parameters():
    def make():
        configs = [EmbeddingBagConfig(1000, 2, f"t{k}") for k in range(50)]
        return nn.Sequential(
            EmbeddingBagCollection(configs), Values(), *map(nn.LayerNorm, [100] * 70)
        )

    def draw(_):
        return {f"t{k}": (torch.randint(1000, (4,)), torch.arange(4)) for k in range(50)}

    compare(make, draw, lambda params: ours.SGD(params, 0.01), tolerance=1e-4)


def check_compiling():
    if size == 3:
        return  # Each rank compiles for a second.
    model, whole = pair(lambda: nn.Sequential(nn.EmbeddingBag(1000, 4), nn.Linear(4, 1)))
    batches = everyone_s(lambda _: torch.randint(1000, (4, 3)), 0)
    train(torch.compile(model, backend="eager"), ours.SGD(model.parameters(), 1), [batches[rank]])
    train(whole, ours.SGD(whole.parameters(), 1), [joined(batches)])
    assert_alike(model, whole)


def mixed_pair(**growth):
    torch.manual_seed(0)
    whole = ours.convert(Mixed(**growth))
    model = ours.shard(Mixed(**growth))
    whole.load_state_dict(everyone(whole.state_dict())[0])
    model.load_state_dict(whole.state_dict())
    return model, whole


def check_growing_tables():
    for admit_after, kind in ((1, ours.RowWiseAdam), (3, ours.Wngrad), (9, ours.Adagrad)):
        model, whole = mixed_pair(admit_after=admit_after)
        options = {"lr": 0.1, "eps": 1e-3}
        train_alike(range(4), *((x, kind(x.parameters(), **options)) for x in (model, whole)))
        assert_same_tables(model, whole)
        assert len(model.users) < len(whole.users) == sum(everyone(len(model.users)))
        assert sum(everyone(model.users.evict(1))) == whole.users.evict(1)
        assert_same_tables(model, whole)
    ids = torch.tensor([[-1, 0, 2**63 - 1], [-(2**63), 0, 0]])
    for make in (ours.GrowingEmbedding, functools.partial(ours.GrowingEmbeddingBag, mode="max")):
        model, whole = make(3, seed=rank), make(3)
        model(raw(torch.tensor([[5, 6, 7 + rank]]))), whole(raw(torch.tensor([[5, 6, 7]])))
        ours.shard(model)
        assert sorted(torch.cat(everyone(model.ids())).tolist()) == sorted(whole.ids().tolist())
        for each in (model, whole):
            train(each, ours.SGD(each.parameters(), 1), [ids, ids.int()])
        assert_close(model(ids), whole(ids))
    with pytest.raises(Error, match="'0' grows, so it must be split"):
        ours.shard(nn.Sequential(ours.GrowingEmbedding(2)), replicate=["0"])


def check_a_growing_table_s_limit():
    table = ours.shard(ours.GrowingEmbedding(2, max_rows=61, init=nn.init.zeros_))
    optimizer = ours.Adagrad(table.parameters(), 1)
    for step in range(20):
        ids = torch.arange(4) + 4 * (step * size + rank)
        train(table, optimizer, [ids])
        assert_close(table(ids), torch.ones(4, 2))  # One step from a fresh row and state.
    assert sum(everyone(len(table))) == 61
    with pytest.raises(Error, match="rows at once"):
        table(table.ids()[:0] if rank else one_rank_s_ids(1, 40))
    train(table, optimizer, [torch.tensor([rank])])
