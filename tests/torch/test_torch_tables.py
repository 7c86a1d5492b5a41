"""opreg's tables, against PyTorch's with dense gradients."""

import itertools

import pytest
import torch
from torch import nn

import opreg.torch as ours

ROWS = 11
IDS = torch.tensor([3, 0, 3, 10, 7, 3, 1, 0])
OFFSETS = torch.tensor([0, 3, 3, 7])
HALVES = [torch.float16, torch.bfloat16]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def pair(kind, width=19, storage=None, **options):
    start = random(ROWS, width).to(storage).float()
    mine = getattr(ours, kind).from_pretrained(start.clone(), False, storage=storage, **options)
    return mine, getattr(nn, kind).from_pretrained(start, False, **options)


def assert_alike(tables, loss, sparse=True, **tolerance):
    """`loss(table)` returns a result, all of which is differentiated."""
    results = [loss(table) for table in tables]
    torch.testing.assert_close(*results, **tolerance)
    for result in results:
        (result * random(*result.shape, seed=1)).sum().backward()
    mine, theirs = (table.weight.grad for table in tables)
    assert mine.is_sparse == sparse
    torch.testing.assert_close(mine.to_dense(), theirs, **tolerance)


@pytest.mark.parametrize("storage", [None, *HALVES])
@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": 3}, {"padding_idx": -1}, {"scale_grad_by_freq": True}]
)
@pytest.mark.parametrize("ids", [IDS, IDS.int().view(2, 2, 2), IDS.view(2, 4).T, IDS[0], IDS[:0]])
def test_embedding(ids, options, storage):
    assert_alike(pair("Embedding", storage=storage, **options), lambda table: table(ids))


@pytest.mark.parametrize("storage", [None, *HALVES])
@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("inputs", "last"),
    [
        ((IDS, OFFSETS), False),
        ((IDS.int(), OFFSETS.int()), False),
        ((IDS, torch.tensor([0, 1, 1, 8])), True),
        ((IDS.view(4, 2),), False),
        ((IDS.view(2, 4).T,), True),
        ((IDS[:0], torch.tensor([0, 0])), False),
    ],
)
def test_bags(inputs, last, mode, padding_idx, storage):
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": last}
    assert_alike(pair("EmbeddingBag", storage=storage, **options), lambda table: table(*inputs))


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("trained", [False, True])
def test_weighted_bags(trained, padding_idx):
    tables = pair("EmbeddingBag", mode="sum", padding_idx=padding_idx)
    weights = {table: random(8, seed=2).requires_grad_(trained) for table in tables}
    assert_alike(tables, lambda table: table(IDS, OFFSETS, weights[table]))
    torch.testing.assert_close(*(each.grad for each in weights.values()))


def test_bags_scale_each_row_by_its_frequency():
    scaled, plain = pair("EmbeddingBag", mode="sum")
    scaled.scale_grad_by_freq = True
    for table in (scaled, plain):
        table(IDS, OFFSETS).sin().sum().backward()
    counts = IDS.bincount().clamp(min=1)[:, None]
    torch.testing.assert_close(scaled.weight.grad.to_dense(), plain.weight.grad / counts)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_negative_padding_that_is_set_later(mode):
    tables = pair("EmbeddingBag", mode=mode)
    for table in tables:
        table.padding_idx = -1
    assert_alike(tables, lambda table: table(IDS, OFFSETS))


def test_nested_ids():
    ids = torch.nested.nested_tensor_from_jagged(IDS, torch.tensor([0, 3, 8]))
    assert_alike(pair("EmbeddingBag"), lambda table: table(ids))


@pytest.mark.parametrize("storage", [None, torch.float16])
@pytest.mark.parametrize("kind", ["Embedding", "EmbeddingBag"])
def test_max_norm(kind, storage):
    tables = pair(kind, storage=storage, max_norm=0.5, norm_type=1.5)
    assert_alike(tables, lambda table: table(IDS.view(2, 4)), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(tables[0].weight.float(), tables[1].weight, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("width", [1, 16, 100])
def test_large_batches_give_the_same_bits_on_any_threads(width, threads, instruction_set):
    ids = (torch.rand(20_000, generator=torch.Generator().manual_seed(0)) ** 4 * 3000).long()
    before, grads = torch.get_num_threads(), []
    for count in (1, 3):
        threads(count)
        torch.set_num_threads(count)
        table = ours.EmbeddingBag.from_pretrained(random(3000, width), False)
        table(ids.view(-1, 10)).sin().sum().backward()
        grads.append((table.weight.grad._indices(), table.weight.grad._values()))
    torch.set_num_threads(before)
    torch.testing.assert_close(*grads, rtol=0, atol=0)
    plain = nn.EmbeddingBag.from_pretrained(random(3000, width).double(), False)
    plain(ids.view(-1, 10)).sin().sum().backward()
    torch.testing.assert_close(
        table.weight.grad.to_dense().double(), plain.weight.grad, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
def test_without_storage_a_table_keeps_its_type(dtype):
    mine, theirs = (table.to(dtype) for table in pair("EmbeddingBag", mode="sum"))
    assert_alike([mine, theirs], lambda table: table(IDS, OFFSETS), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("storage", HALVES)
def test_a_half_table_keeps_tiny_gradients(storage, sparse):
    table = ours.Embedding(5, 4, storage=storage)
    table.sparse = sparse
    (table(IDS[:3]) * 1e-9).sum().backward()
    assert table.weight.dtype == storage
    assert table.weight.grad.to_dense()[3].tolist() == pytest.approx([2e-9] * 4, rel=1e-6, abs=0)


def test_other_devices_use_pytorchs_lookup():
    for storage in (None, torch.float16):
        table = ours.Embedding(5, 4, device="meta", storage=storage)
        rows = table(torch.zeros(2, 3, dtype=torch.long, device="meta"))
        assert (rows.shape, rows.dtype, rows.is_meta) == ((2, 3, 4), torch.float32, True)


def test_rows_with_gaps_take_the_route_of_other_devices():
    mine, theirs = pair("EmbeddingBag", storage=torch.float16, padding_idx=3)
    mine.weight.data = mine.weight.data.T.contiguous().T
    assert_alike([mine, theirs], lambda table: table(IDS, OFFSETS))


# Ordinary autograd


def tied(storage=None):
    """Return, for opreg and for PyTorch, a pooled and an unpooled table with one weight."""
    models = []
    for bag in pair("EmbeddingBag", storage=storage):
        kind = ours if isinstance(bag, ours.EmbeddingBag) else nn
        bag.single = kind.Embedding(ROWS, 19, **({"storage": storage} if kind is ours else {}))
        bag.single.weight = bag.weight
        models.append(bag)
    return models


@pytest.mark.parametrize("storage", [None, torch.bfloat16])
def test_a_table_used_many_ways(storage):
    def loss(table):
        table(IDS, OFFSETS)  # A result that is dropped.
        table.unused = table(IDS, OFFSETS)
        return table(IDS, OFFSETS) * table.single(IDS[4:]) + table(IDS.view(4, 2))

    assert_alike(tied(storage), loss)


def test_a_weight_that_is_also_in_a_product():
    assert_alike(pair("Embedding"), lambda table: table(IDS) @ table.weight.T, sparse=False)


def test_weights_that_come_from_the_same_table():
    def loss(table):
        table.mode = "sum"
        return table(IDS, OFFSETS, table.single(IDS.flip(0)).sum(1))

    assert_alike(tied(), loss, rtol=1e-4, atol=1e-4)


def test_several_losses_accumulate_and_backward_changes_no_weight():
    models = tied()
    for table in models:
        first, second = table(IDS, OFFSETS).sin().sum(), table.single(IDS).cos().sum()
        first.backward(retain_graph=True)
        (first + 2 * second).backward(retain_graph=True)
        second.backward()
        table(IDS[:2], OFFSETS[:1]).backward(torch.ones(1, 19))
    assert torch.equal(models[0].weight, models[1].weight)
    torch.testing.assert_close(models[0].weight.grad.to_dense(), models[1].weight.grad)


def test_autograd_grad_leaves_the_weight_alone():
    models = tied()
    losses = [(table(IDS, OFFSETS) * table.single(IDS[:4])).sum() for table in models]
    grads = [torch.autograd.grad(x, t.weight)[0] for x, t in zip(losses, models, strict=True)]
    torch.testing.assert_close(grads[0].to_dense(), grads[1])
    assert models[0].weight.grad is None


def test_a_penalty_on_the_gradient():
    tables = pair("Embedding", padding_idx=0)
    for table in tables:
        loss = (table(IDS).sin() * table(IDS.flip(0))).sum()
        (grad,) = torch.autograd.grad(loss, table.weight, create_graph=True)
        grad.to_dense().square().sum().backward()
    torch.testing.assert_close(tables[0].weight.grad.to_dense(), tables[1].weight.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def loss(table):
        def inner(x):
            return x * table(IDS[:4])

        return torch.utils.checkpoint.checkpoint(inner, table(IDS[4:]), use_reentrant=reentrant)

    assert_alike(pair("Embedding"), loss)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_overwriting_the_inputs_is_harmless(mode):
    mine, theirs = pair("EmbeddingBag", mode=mode)
    ids, offsets = IDS.clone(), OFFSETS.clone()
    result = mine(ids, offsets)
    ids.fill_(99), offsets.fill_(-1)
    result.sum().backward()
    theirs(IDS, OFFSETS).sum().backward()
    torch.testing.assert_close(mine.weight.grad.to_dense(), theirs.weight.grad)


def assign(table):
    ones = torch.ones(ROWS, 19)
    table.weight.grad.data = ones.to_sparse(1) if table.weight.grad.is_sparse else ones


def clip_and_halve(table):
    ours.clip_grad_norm_(table.weight, 0.5)
    table.weight.grad.data.mul_(0.5)


CHANGES = {
    "data.zero_": lambda table: table.weight.grad.data.zero_(),
    "data.mul_": lambda table: table.weight.grad.data.mul_(0.5),
    "detach.add_": lambda table: table.weight.grad.detach().add_(table.weight.grad * 2),
    "assign": assign,
    "clip_and_halve": clip_and_halve,
    "clip_grad_norm_": lambda table: nn.utils.clip_grad_norm_(table.weight, 0.5),
    "clip_grad_norm_ inf": lambda table: nn.utils.clip_grad_norm_(table.weight, 0.5, "inf"),
    "clip_grad_value_": lambda table: nn.utils.clip_grad_value_(table.weight, 0.5),
    "share_memory": lambda table: table.share_memory(),
}


@pytest.mark.parametrize("before", ["nothing", "zero", "repeat"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_gradient_reaches_the_step(change, before):
    tables = pair("Embedding")
    for table in tables:
        table(IDS).sin().sum().backward()
        if before == "zero":
            table.zero_grad(set_to_none=False)
        elif before == "repeat":
            table.weight.grad.add_(table.weight.grad.clone())
        CHANGES[change](table)
        table(IDS[:3]).sum().backward()
        ours.SGD(table.parameters(), lr=1).step()
    torch.testing.assert_close(*(table.weight for table in tables))


def test_zeroed_gradients_share_nothing():
    tables = [ours.Embedding(ROWS, 2) for _ in range(2)]
    for table in tables:
        table(IDS).sum().backward()
        table.zero_grad(set_to_none=False)
    tables[0].weight.grad.add_(torch.ones(ROWS, 2).to_sparse(1))
    assert tables[1].weight.grad._values().shape == (0, 2)


@pytest.mark.parametrize("read", [False, True])
def test_a_gradient_that_nobody_clears_stays_bounded(read):
    tables = pair("Embedding")
    for table, k in itertools.product(tables, range(200)):
        table(IDS.roll(k)[:3]).sum().backward()
        if read:
            table.weight.grad.mul_(1)
    mine, theirs = (table.weight.grad for table in tables)
    assert len(mine.uses or ()) <= 64 and mine._nnz() == 5
    torch.testing.assert_close(mine.to_dense(), theirs)


def test_a_table_frozen_before_backward_gets_no_gradient():
    table = ours.Embedding(ROWS, 2)
    loss = table(IDS).sum()
    table.requires_grad_(False)
    loss.backward()
    assert table.weight.grad is None


def test_a_gradient_that_is_kept_outlives_later_steps():
    table, _ = pair("EmbeddingBag")
    kept = []
    for scale in (1, 2, 3):
        table.zero_grad()
        (scale * table(IDS, OFFSETS)).sum().backward()
        kept.append(table.weight.grad)
    torch.testing.assert_close(kept[2].to_dense(), 3 * kept[0].to_dense())


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("storage", [None, torch.float16])
def test_training_with_a_scaler_and_clipping(storage, set_to_none):
    tables = pair("EmbeddingBag", storage=storage)
    norms = []
    for table, module in zip(tables, (ours, torch.optim), strict=True):
        table.bias = nn.Parameter(torch.ones(19))
        optimizer, scaler = module.Adagrad(table.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for factor in (1, float("inf"), 1):
            (table if factor == 1 else optimizer).zero_grad(set_to_none)
            for _ in range(2):
                scaler.scale(factor * (table(IDS, OFFSETS) + table.bias).square().sum()).backward()
            scaler.unscale_(optimizer)
            norm = (ours if module is ours else nn.utils).clip_grad_norm_(table.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        norms.append(norm)
    tolerance = 1e-5 if storage is None else 5e-3
    torch.testing.assert_close(*norms, rtol=tolerance, atol=0)
    torch.testing.assert_close(tables[0].weight.float(), tables[1].weight, rtol=0, atol=tolerance)


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_clipping_sums_pytorchs_repeated_ids(norm_type, dtype):
    sparse, dense = (
        nn.Embedding.from_pretrained(random(ROWS, 3).to(dtype), False, sparse=s)
        for s in (True, False)
    )
    norms = []
    for table, module in ((sparse, ours), (dense, nn.utils)):
        table(IDS).sin().sum().backward()
        norms.append(module.clip_grad_norm_(table.weight, 0.1, norm_type))
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(sparse.weight.grad.to_dense(), dense.weight.grad)


@pytest.mark.parametrize("storage", [None, torch.float16])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam", "Adam", "RMSprop"])
def test_pytorchs_optimizers_train_the_table_or_raise(name, storage):
    table, _ = pair("EmbeddingBag", storage=storage)
    before = table.weight.detach().clone()
    table(IDS, OFFSETS).sum().backward()
    try:
        getattr(torch.optim, name)(table.parameters(), lr=0.5).step()
    except RuntimeError:
        assert name in ("Adam", "RMSprop") or storage is not None
    else:
        assert (table.weight != before).any(1).nonzero().flatten().tolist() == [0, 1, 3, 7, 10]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((torch.tensor([[1, 11]]),), IndexError, "id 11, at position 1, is not in a table of 11"),
        ((torch.tensor([[-4]]),), IndexError, "id -4"),
        ((IDS, torch.tensor([0, 5, 2])), RuntimeError, "offset 2 must be from 5"),
        ((IDS, torch.tensor([0, 9])), RuntimeError, "to 8, the number of ids, got 9"),
        ((IDS, torch.tensor([1, 2])), RuntimeError, "first offset must be 0"),
        ((IDS.float(), OFFSETS), RuntimeError, "int32 or int64, got float32"),
        ((IDS,), ValueError, "1-D ids with 1-D offsets"),
        ((IDS, OFFSETS, torch.ones(3)), ValueError, "shape of the ids"),
        ((IDS, OFFSETS, torch.ones(8)), NotImplementedError, "need mode='sum'"),
    ],
)
def test_mistakes_are_named(inputs, error, message):
    with pytest.raises(error, match=message):
        ours.EmbeddingBag(ROWS, 4)(*inputs)


# Collections


class Jagged:
    def __init__(self, features):
        self._features = features

    def keys(self):
        return list(self._features)

    def values(self):
        return torch.cat([each[0] for each in self._features.values()])

    def weights(self):
        return torch.cat([each[2] for each in self._features.values()])

    def lengths(self):
        bags = self._features.values()
        return torch.cat([each[1].diff(append=torch.tensor([len(each[0])])) for each in bags]).int()


def collection(pooling="mean", **options):
    return ours.EmbeddingBagCollection(
        tables=[
            ours.EmbeddingBagConfig(
                name="a", num_embeddings=ROWS, embedding_dim=5, feature_names=["y", "x"]
            ),
            ours.EmbeddingBagConfig(ROWS + 1, 33, "b", ["z", "x"], pooling=pooling),
        ],
        **options,
    )


FEATURES = {"x": (IDS, OFFSETS), "z": (IDS[:0], OFFSETS * 0), "y": (IDS[:4], torch.arange(4))}


@pytest.mark.parametrize(
    ("form", "weighted", "storage"),
    list(itertools.product([dict, Jagged], [0, 1, 2], [None, torch.float16])),
)
def test_a_collection_pools_each_feature_in_its_table(form, weighted, storage):
    pooling = ours.PoolingType.SUM if weighted else "mean"
    tables = collection(pooling, is_weighted=bool(weighted), storage=storage)
    assert list(tables.state_dict()) == ["embedding_bags.a.weight", "embedding_bags.b.weight"]
    features = {
        key: (*bags, random(len(bags[0])).requires_grad_(weighted == 2))[: 2 + bool(weighted)]
        for key, bags in FEATURES.items()
    }
    a, b = (
        nn.EmbeddingBag.from_pretrained(each.weight.detach().float(), False, mode=each.mode)
        for each in tables.embedding_bags.values()
    )
    wanted = {"y": a(*features["y"]), "x@a": a(*features["x"])}
    wanted |= {"z": b(*features["z"]), "x@b": b(*features["x"])}
    result = tables(form(features))
    assert (result.keys(), result.length_per_key()) == (list(wanted), [5, 5, 33, 33])
    torch.testing.assert_close(result.to_dict(), wanted)
    torch.testing.assert_close(result.values(), torch.cat(list(wanted.values()), 1))
    for each in (result, wanted):
        (each["y"].sin().sum() + each["x@a"].sum() + each["x@b"].exp().sum()).backward()
    grads = [param.grad.to_dense() for param in tables.parameters()]
    torch.testing.assert_close(grads, [a.weight.grad, b.weight.grad])


def test_a_collection_names_the_feature_at_fault():
    with pytest.raises(IndexError, match="feature 'y': id 11"):
        collection()(FEATURES | {"y": (IDS[:4] + 1, torch.arange(4))})
    with pytest.raises(KeyError, match="no feature 'z'"):
        collection()({"x": FEATURES["x"], "y": FEATURES["y"]})
    with pytest.raises(ValueError, match="'z' has 2 bags, but 'y' has 4"):
        collection()(FEATURES | {"z": (IDS, OFFSETS[:2])})
    with pytest.raises(ValueError, match="must pool by sum or mean"):
        collection("max")


def test_a_table_may_be_named_items():
    tables = ours.EmbeddingBagCollection([ours.EmbeddingBagConfig(ROWS, 2, "items")])
    tables.load_state_dict({"embedding_bags.items.weight": torch.ones(ROWS, 2)})
    for each in tables, ours.quantize(tables):
        assert each({"items": (IDS, OFFSETS)})["items"][:, 0].tolist() == [3, 0, 4, 1]
