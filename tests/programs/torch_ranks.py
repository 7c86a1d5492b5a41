"""Runs each check on two gloo ranks and on three, and prints a line for each that a rank passes.

python torch_ranks.py FOLDER [CHECK ...]
"""

import contextlib
import copy
import datetime
import functools
import gc
import multiprocessing
import os
import sys
import traceback
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed, nn
from torch.testing import assert_close

import opreg.torch as ours
from opreg.errors import Error, OpregWarning
from opreg.torch import EmbeddingBagCollection, EmbeddingBagConfig
from opreg.train.distributed.tables import Table

rank = size = 0
folder = Path()
ROWS = {"a": 1500, "also_a": 1500, "b": 1201, "small": 30}


class Ranker(nn.Module):
    def __init__(self, small=True, **options):
        super().__init__()
        configs = [
            EmbeddingBagConfig(1500, 8, "a", ["a", "also_a"]),
            EmbeddingBagConfig(1201, 5, "b", pooling="mean"),
            EmbeddingBagConfig(30, 4, "small"),
        ]
        self.tables = EmbeddingBagCollection(configs[: 2 + small], **options)
        self.top = nn.Linear(21 + 4 * small, 1)

    def forward(self, bags):
        return self.top(self.tables(bags).values().tanh())


def everyone_s(make, seed):
    """Return each rank's batch, as every rank draws it."""
    torch.manual_seed(seed)
    return [make(each) for each in range(size)]


def bags(count, longest=40, weighted=False):
    """Long bags of many ids are summed by their owners, and the rest fetched as rows."""
    batch = {}
    for feature, rows in ROWS.items():
        lengths = torch.randint(longest + 1, (count,))
        ids = torch.randint(7 if feature == "also_a" else rows, (int(lengths.sum()),))
        batch[feature] = (ids, lengths.cumsum(0) - lengths, torch.rand(len(ids)))[: 2 + weighted]
    return batch


def joined(batches):
    if torch.is_tensor(batches[0]):
        return torch.cat(batches)
    batch = {}
    for feature in batches[0]:
        ids, offsets, *weights = zip(*(each[feature] for each in batches), strict=True)
        offsets = [x + sum(map(len, ids[:k])) for k, x in enumerate(offsets)]
        batch[feature] = tuple(map(torch.cat, (ids, offsets, *weights)))
    return batch


def pair(make, **options):
    """Return a sharded model, whose ranks started from different values, and a whole one."""
    torch.manual_seed(0)
    whole = ours.convert(make())
    torch.manual_seed(rank)
    return ours.shard(make(), **options), whole


def own_part(whole, param):
    ids = param._shard.ids if hasattr(param, "_shard") else range(len(whole))
    return whole[ids.start :: ids.step]


def assert_alike(model, whole, tolerance=2e-5):
    for (name, param), (whole_name, expected) in zip(
        model.named_parameters(), whole.named_parameters(), strict=True
    ):
        assert name == whole_name
        assert_close(param, own_part(expected, param), rtol=tolerance, atol=tolerance)
        if not hasattr(param, "_shard"):
            first = param.detach().clone()
            distributed.broadcast(first, 0)
            assert torch.equal(first, param), name


def loss_of(result):
    return (result.float() - 1).square().mean()


def train(model, optimizer, batches, clip=None):
    seen = []
    for batch in batches:
        optimizer.zero_grad()
        loss_of(model(batch)).backward()
        seen += [clip(model.parameters())] if clip else []
        optimizer.step()
    return seen


def compare(make, draw, kind=lambda params: ours.Adagrad(params, 0.1, eps=1e-3), **options):
    clip, tolerance = options.pop("clip", None), options.pop("tolerance", 2e-5)
    model, whole = pair(make, **options)
    steps = [everyone_s(draw, seed) for seed in range(3)]
    norms = train(model, kind(model.parameters()), [each[rank] for each in steps], clip)
    expected = train(whole, kind(whole.parameters()), map(joined, steps), clip)
    assert_close(norms, expected, rtol=tolerance, atol=0)
    assert_alike(model, whole, tolerance)
    with torch.inference_mode():
        batch = steps[0][rank]
        assert_close(model(batch), whole(batch), rtol=10 * tolerance, atol=10 * tolerance)
    return model


def split_names(model):
    return [name for name, param in model.named_parameters() if hasattr(param, "_shard")]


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


def check_the_options_of_tables():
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


def check_many_tables_and_parameters():
    def make():
        configs = [EmbeddingBagConfig(1000, 2, f"t{k}") for k in range(50)]
        return nn.Sequential(
            EmbeddingBagCollection(configs), Values(), *map(nn.LayerNorm, [100] * 70)
        )

    def draw(_):
        return {f"t{k}": (torch.randint(1000, (4,)), torch.arange(4)) for k in range(50)}

    compare(make, draw, lambda params: ours.SGD(params, 0.01), tolerance=1e-4)


class Values(nn.Module):
    def forward(self, keyed):
        return keyed.values()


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


ROW_NUMBERS = torch.arange(2000.0).view(1000, 2)


def check_ids_beyond_32_bits():
    rows = 2**33
    table = ours.shard(nn.EmbeddingBag(rows, 0, device="meta"))
    ids = torch.tensor([[rows - 1, 2**32 + 1, 5]])
    assert len(table.weight) in (rows // size, rows // size + 1) and table(ids).shape == (1, 0)
    with pytest.raises(IndexError, match=f"id {rows}"):
        table(ids + 1)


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
    with pytest.raises(Error, match="sharded already"):
        ours.shard(model)
    assert weight.grad is None


def check_state_dicts():
    model, whole = pair(Ranker)
    for param in whole.parameters():
        param.data += 1
    model.load_state_dict(whole.state_dict())
    with pytest.warns(OpregWarning, match="only this rank's rows"):
        saved = [None] * size
        distributed.all_gather_object(saved, model.state_dict())
    model.load_state_dict(saved[rank])
    with pytest.raises(Error, match="saved by another rank"):
        model.load_state_dict(saved[rank - 1])
    assert_alike(model, whole, 0)


def check_compiling():
    model, whole = pair(lambda: nn.Sequential(nn.EmbeddingBag(1000, 4), nn.Linear(4, 1)))
    batches = everyone_s(lambda _: torch.randint(1000, (4, 3)), 0)
    train(torch.compile(model, backend="eager"), ours.SGD(model.parameters(), 1), [batches[rank]])
    train(whole, ours.SGD(whole.parameters(), 1), [joined(batches)])
    assert_alike(model, whole)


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


def check_a_rank_that_dies():
    """This comes last."""
    model = ours.shard(Ranker())
    loss = loss_of(model(bags(4)))
    distributed.barrier()
    if rank == 1:
        print(f"passed a_rank_that_dies {size}", flush=True)
        os._exit(0)
    for step in (loss.backward, lambda: model(bags(4))):
        with pytest.raises(Error, match=f"rank {rank} has lost contact"):
            step()


def run(names, *place):
    global rank, size, folder
    rank, size, folder = place
    patience = datetime.timedelta(seconds=100)
    distributed.init_process_group("gloo", f"file://{folder}/meet{size}", patience, size, rank)
    for name in names:
        try:
            globals()[f"check_{name}"]()
        except BaseException:
            sys.exit(f"rank {rank} of {size} failed {name}:\n{traceback.format_exc()}")
        os.write(1, f"passed {name} {size}\n".encode())


if __name__ == "__main__":
    torch.set_num_threads(1)
    gc.freeze()
    names = sys.argv[2:] or [x[6:] for x in list(globals()) if x.startswith("check_")]
    for count in (2, 3):
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=run, args=(names, k, count, Path(sys.argv[1]))) for k in range(count)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
