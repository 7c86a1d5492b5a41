"""Models and batches, and comparing a sharded model with a whole one."""

import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.testing import assert_close

import opreg.torch as ours
from opreg.torch import EmbeddingBagCollection, EmbeddingBagConfig
from opreg.torch._host import host

rank, size = distributed.get_rank(), distributed.get_world_size()
folder = Path(sys.argv[1])
ROWS = {"a": 1500, "also_a": 1500, "b": 1201, "small": 30}
ROW_NUMBERS = torch.arange(2000.0).view(1000, 2)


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


class Mixed(nn.Module):
    """Fixed, growing, tied and whole tables."""

    def __init__(self, **growth):
        super().__init__()
        self.ranker, self.tied = Ranker(), nn.Embedding(1500, 8)
        self.tied.weight = self.ranker.tables.embedding_bags["a"].weight
        configs = [
            EmbeddingBagConfig(None, 4, "users", ["a", "also_a"], "mean", seed=rank, **growth)
        ]
        self.growing = EmbeddingBagCollection(configs)
        self.users = self.growing.embedding_bags["users"]

    def forward(self, batch):
        users = self.growing({key: (raw(ids), rest) for key, (ids, rest) in batch.items()})
        return self.ranker(batch) + users.values() * self.tied(torch.tensor(3))


def raw(ids):
    return ids * -7046029254386353131


def everyone(value):
    values = [None] * size
    distributed.all_gather_object(values, value)
    return values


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


def assert_same_tables(model, whole, tolerance=2e-5):
    """Compare two models, either of them sharded, by what they hold and give."""
    held = [sorted({*torch.cat(everyone(x.users.ids())).tolist()}) for x in (model, whole)]
    assert held[0] == held[1]
    batch = {key: (torch.arange(1500) % rows, torch.arange(1500)) for key, rows in ROWS.items()}
    with torch.no_grad():
        assert_close(model.eval()(batch), whole.eval()(batch), rtol=tolerance, atol=tolerance)
    model.train(), whole.train()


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


def train_alike(seeds, *jobs):
    """Take steps on each (model, optimizer): on this rank's batch if it is sharded."""
    for seed in seeds:
        batches = everyone_s(lambda _, seed=seed: bags(6, 60 if seed % 2 else 2), seed)
        for model, optimizer in jobs:
            train(model, optimizer, [batches[rank] if split_names(model) else joined(batches)])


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


def one_rank_s_ids(owner, count):
    ids = torch.arange(10**6, 10**6 + 1000)
    return ids[torch.from_dlpack(host.owners(ids, size, 0, -1)) == owner][:count]
