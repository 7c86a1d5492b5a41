"""Growing tables, against fixed ones that are given row numbers."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import opreg.torch as ours
from opreg import Error
from opreg.torch._gradients import no_rows

EXTREMES = [0, 1, -1, 2**63 - 1, -(2**63), 2**32, 2**32 + 1]
OPTIMIZERS = {
    name: kind
    for name, kind in vars(ours).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and name != "Lars"
} | {
    "momentum": lambda params: ours.SGD(params, 0.1, momentum=0.9),
    "started": lambda params: ours.Adagrad(params, initial_accumulator_value=0.5),
    "torch.SGD": lambda params: torch.optim.SGD(params, 0.1),
    "torch.SparseAdam": torch.optim.SparseAdam,
    "torch.Adagrad": lambda params: torch.optim.Adagrad(params, initial_accumulator_value=0.5),
}


def ids(*values):
    return torch.tensor(values, dtype=torch.int64)


def raw(numbers):
    return torch.as_tensor(numbers) * -7046029254386353131


def read(table, keys):
    with torch.no_grad():
        rows = table.eval()(keys)
    table.train()
    return rows


def train(table, optimizer, *batches):
    for batch in batches:
        optimizer.zero_grad()
        (table(batch) - 1).square().sum().backward()
        optimizer.step()


def batches(count, size=12, most=40):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(8 + most * k // count, [size], generator=generator) for k in range(count)]


def held(table):
    return sorted(table.ids().tolist())


def test_any_id_has_a_row_of_its_own():
    table = ours.GrowingEmbedding(8)
    rows = table(ids(*EXTREMES, *EXTREMES).view(2, -1))
    assert len(table) == len(rows[0].unique(dim=0)) == len(EXTREMES)
    assert torch.equal(*rows) and held(table) == sorted(EXTREMES)
    assert torch.equal(table(ids(-1).int())[0], rows[0, 2])


@pytest.mark.parametrize("stride", [1, 2**20, 2**32, 2**44, 1_000_003])
def test_ids_in_strides_grow_the_table_in_place(stride):
    table = ours.convert(ours.GrowingEmbedding(4), torch.float16 if stride == 1 else None)
    keys = torch.arange(-60_000, 60_000) * stride
    address = table.weight.data_ptr()
    rows = torch.cat([table(part).detach() for part in keys.split(7_001)])
    assert table.weight.data_ptr() == address and torch.equal(table.ids(), keys)
    assert torch.equal(read(table, keys), rows)


def test_growing_leaves_nothing_behind_for_each_size():
    table = ours.GrowingEmbedding(2)
    train(table, ours.SGD(table.parameters()), *torch.arange(9).split(1))
    assert no_rows.cache_info().currsize == 1


@pytest.mark.parametrize("init", [None, nn.init.xavier_uniform_, nn.init.trunc_normal_])
def test_first_values_depend_on_the_seed_and_the_id_alone(init):
    keys, before = raw(range(50)), torch.get_rng_state()
    first, second, other = (ours.GrowingEmbedding(5, init=init, seed=seed) for seed in (3, 3, 4))
    second(keys.flip(0)[:17])
    assert torch.equal(first(keys), second(keys)) and not torch.equal(first(keys), other(keys))
    assert torch.equal(torch.get_rng_state(), before)


def test_init_gives_the_distribution():
    rows = ours.GrowingEmbedding(16, init=lambda x: x.normal_(2, 3))(torch.arange(4000))
    assert abs(rows.mean() - 2) < 0.06 and abs(rows.std() - 3) < 0.06
    assert (torch.corrcoef(rows.T) - torch.eye(16)).abs().max() < 0.07
    assert (ours.GrowingEmbedding(3, init=torch.ones_like)(ids(5)) == 1).all()


def test_an_id_is_admitted_the_nth_time_it_comes():
    table = ours.GrowingEmbedding(2, admit_after=3, init=nn.init.ones_)
    assert table(ids(5, 6, 6))[:, 0].tolist() == [0, 0, 0]
    read(table, ids(5, 5, 5))
    assert table(ids(5, 7, 6, 7, 7))[:, 0].tolist() == [0, 1, 1, 1, 1]
    assert held(table) == [6, 7] and table(ids(5)).all()


def test_counts_are_bounded_and_admit_no_id_early():
    table = ours.GrowingEmbedding(1, admit_after=2)
    for first in range(0, 6_000_000, 500_000):
        table(torch.arange(first, first + 500_000))
    assert len(table) == 0 and table.state_dict()["counts"].nbytes == 32 << 20
    table(torch.arange(5_990_000, 6_000_000))
    assert len(table) == 10_000


@pytest.mark.parametrize("stop", [nn.Module.eval, lambda table: table.requires_grad_(False)])
def test_unknown_ids_read_zeros_and_add_nothing(stop):
    table = ours.GrowingEmbedding(2)
    table(ids(1))
    nn.init.ones_(table.weight)
    assert stop(table)(ids(1, 2)).tolist() == [[1, 1], [0, 0]] and held(table) == [1]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("storage", [None, torch.bfloat16])
def test_bags_count_unknown_ids_as_zeros(mode, storage):
    table = ours.GrowingEmbeddingBag(5, mode=mode, admit_after=2, storage=storage)
    numbers, offsets = ids(1, 9, 1, 2, 8, 2, 1, 7), ids(0, 3, 3, 7)
    pooled = table(raw(numbers), offsets)
    plain = nn.EmbeddingBag.from_pretrained(table.weight.detach().float(), False, mode=mode)
    expected = plain(numbers * (numbers < 3), offsets)
    torch.testing.assert_close(pooled, expected)
    (pooled + expected).mul(torch.arange(20.0).view(4, 5)).sum().backward()
    grad = table.weight.grad.to_dense()
    torch.testing.assert_close(grad[1:], plain.weight.grad[1:])
    assert not grad[0].any()


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_every_optimizer_trains_it_as_a_fixed_table(make):
    table, keys = ours.GrowingEmbedding(6), raw(range(48))
    fixed = ours.Embedding.from_pretrained(ours.GrowingEmbedding(6)(keys).detach(), False)
    train(table, make(table.parameters()), *map(raw, batches(9)))
    train(fixed, make(fixed.parameters()), *batches(9))
    seen = torch.cat(batches(9)).unique()
    torch.testing.assert_close(read(table, keys[seen]), fixed.weight[seen])


@pytest.mark.parametrize("name", ["RMSprop", "RowWiseAdagrad", "Ftrl", "started", "torch.Adagrad"])
@pytest.mark.parametrize("closure", [False, True])
def test_a_reused_row_starts_with_fresh_state(name, closure):
    used, new = (ours.GrowingEmbedding(4, max_rows=2) for _ in range(2))
    optimizer = OPTIMIZERS[name](used.parameters())
    train(used, optimizer, *[ids(1, 2)] * 3)
    optimizer.zero_grad()
    if closure:
        optimizer.step(lambda: (used(ids(3, 4)) - 1).square().sum().backward())
    else:
        train(used, optimizer, ids(3, 4))
    train(new, OPTIMIZERS[name](new.parameters()), ids(3, 4))
    assert torch.equal(used.weight, new.weight)


def test_the_longest_unused_rows_make_room():
    table, order = ours.GrowingEmbedding(1, max_rows=100), []
    for key in torch.randint(160, [1500], generator=torch.Generator().manual_seed(0)).tolist():
        result = table(ids(key))  # The one before is still alive.
        order = [*(other for other in order if other != key), key][-100:]
    assert held(table) == sorted(order) and len(table.weight) == 101 and result.any()


@pytest.mark.parametrize("between", [lambda x: x, lambda x: x.sum().backward()])
def test_rows_that_the_step_needs_stay(between):
    table = ours.GrowingEmbedding(2, max_rows=4)
    optimizer = ours.SGD(table.parameters())
    train(table, optimizer, ids(1, 2))
    optimizer.zero_grad()
    kept = between(table(ids(3, 4, 5)))
    with pytest.raises(Error, match="needs 5 rows at once, and max_rows is 4"):
        table(ids(6, 7, 3))
    assert held(table) == [2, 3, 4, 5]
    table(ids(6, 3))
    assert held(table) == [3, 4, 5, 6], kept
    optimizer.step()
    train(table, optimizer, ids(7, 8, 9, 10))


def test_a_late_backward_pass_never_trains_another_ids_row():
    table = ours.GrowingEmbedding(2, max_rows=2)
    late = table(ids(1, 2))
    train(table, ours.SGD(table.parameters()), ids(1), ids(3, 4))
    with pytest.raises(Error, match="evicted before its backward pass"):
        late.sum().backward()


def test_evict_counts_steps_and_not_lookups():
    table = ours.GrowingEmbedding(2)
    optimizer = ours.Adam(table.parameters())
    for step in range(5):
        (table(ids(step)) + table(ids(10 + step))).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert table.evict(idle_steps=2) == 6 and held(table) == [3, 4, 13, 14]
    assert not read(table, ids(0)).any()
    train(table, optimizer, ids(20, 21))
    assert len(table.weight) == 11


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("together", [False, True])
def test_gradients_accumulate_while_it_grows(hooked, together):
    table, losses = ours.GrowingEmbedding(2), []
    if hooked:
        table.weight.register_hook(lambda grad: grad * 1)
    for batch in ids(1, 2), ids(2, 3), ids(4, 1, 1):
        losses.append(table(batch).sum())
        if not together:
            losses.pop().backward()
            ours.clip_grad_norm_(table.parameters(), 100)
    (sum(losses) + table.weight.sum() * 0).backward()
    assert table.weight.grad.to_dense()[:, 0].tolist() == [0, 3, 2, 1, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_lookup_is_not_counted_again(reentrant):
    plain, table = (ours.GrowingEmbedding(3, admit_after=2, max_rows=12) for _ in range(2))
    zero = torch.zeros(1, requires_grad=True)

    def recomputed(batch):
        return checkpoint(lambda x: (table(batch) + x).exp(), zero, use_reentrant=reentrant)

    train(lambda batch: plain(batch).exp(), ours.Adam(plain.parameters()), *batches(9))
    train(recomputed, ours.Adam(table.parameters()), *batches(9))
    assert torch.equal(table.ids(), plain.ids()) and torch.equal(table.weight, plain.weight)


def test_a_gradient_from_eval_mode_never_trains_another_ids_row():
    table = ours.GrowingEmbedding(2, max_rows=2)
    optimizer = ours.SGD(table.parameters())
    train(table, optimizer, ids(1, 2))
    optimizer.zero_grad()
    used, late = table.eval()(ids(1, 9)), table(ids(2))
    used.sum().backward()
    table.train()(ids(3))
    assert held(table) == [1, 3]
    with pytest.raises(Error, match="evicted before its backward pass"):
        late.sum().backward()


def test_threads_grow_it_together():
    table, keys = ours.GrowingEmbedding(4), torch.arange(30_000)
    expected = ours.GrowingEmbedding(4)(keys)

    def use(batch):
        (rows := table(batch)).sum().backward()
        return torch.equal(rows, expected[batch])

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(use, keys.unfold(0, 300, 100)))
    assert table.weight.grad.sum() == keys.unfold(0, 300, 100).numel() * 4


@pytest.mark.parametrize("training", [False, True])
def test_autograd_grad_is_right_or_refused(training):
    table = ours.GrowingEmbedding(2)
    (grad,) = torch.autograd.grad(table(ids(7, 7)).sum(), table.weight)
    assert grad.to_dense()[1].tolist() == [2, 2]
    loss = table.train(training)(ids(7)).sum() + table.train()(ids(2)).sum()
    with pytest.raises(Error, match="grew between two lookups"):
        torch.autograd.grad(loss, table.weight)


def through_state_dicts(table, optimizer):
    stream = io.BytesIO()
    torch.save([table.state_dict(), optimizer.state_dict()], stream)
    weights, state = torch.load(io.BytesIO(stream.getvalue()))
    table = ours.GrowingEmbedding(4, admit_after=2, max_rows=14, storage=torch.float16)
    optimizer = ours.Adam(table.parameters())
    optimizer.load_state_dict(state)
    table.load_state_dict(weights)
    return table, optimizer


@pytest.mark.parametrize(
    "resume",
    [through_state_dicts, lambda *x: copy.deepcopy(x), lambda *x: pickle.loads(pickle.dumps(x))],
)
def test_training_resumes_bit_for_bit(resume):
    table = ours.GrowingEmbedding(4, admit_after=2, max_rows=14, seed=5, storage=torch.float16)
    optimizer, stream = ours.Adam(table.parameters()), list(map(raw, batches(20)))
    train(table, optimizer, *stream[:10])
    table(ids(1, 1, 2, 2))  # Rows are reused, and no step has reset their state yet.
    resumed = resume(table, optimizer)
    for pair in (table, optimizer), resumed:
        train(*pair, *stream[10:])
        pair[0].evict(idle_steps=2)
    torch.testing.assert_close(resumed[0].state_dict(), table.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("row_ids", torch.zeros_like, "is repeated"),
        ("weight", lambda x: x[:2], "must have shape"),
        ("last_used", lambda x: -x, "damaged"),
        ("counts", lambda x: x.flatten()[:3], "damaged"),
        ("reused", lambda x: ids(9), "damaged"),
        ("clock", lambda x: x.float(), "must be int64"),
    ],
)
def test_a_bad_state_is_refused_and_changes_nothing(key, spoil, message):
    source, table = ours.GrowingEmbedding(2), ours.GrowingEmbedding(2)
    source(ids(1, 2, 3))
    row, state = table(ids(9)), source.state_dict()
    with pytest.raises(RuntimeError, match=message):
        table.load_state_dict(state | {key: spoil(state[key])})
    assert held(table) == [9] and torch.equal(table(ids(9)), row)


class Scaled(ours.GrowingEmbedding):
    def __init__(self):
        super().__init__(4)
        self.gain, self.norm = nn.Parameter(torch.rand(4)), nn.LayerNorm(4)

    def forward(self, keys):
        return self.norm(super().forward(keys)) * self.gain


@pytest.mark.parametrize("assign", [False, True])
def test_a_subclass_keeps_its_own_state_and_forward(assign):
    table, other = Scaled(), Scaled()
    rows, state = table(ids(1, 2)), table.state_dict()
    assert other.load_state_dict(state | {"x": 0}, False, assign) == ([], ["x"])
    assert Scaled().load_state_dict({}, strict=False).missing_keys.count("weight") == 1
    assert torch.equal(ours.quantize(other.eval())(ids(1, 2)), rows)


def test_a_collection_mixes_growing_and_fixed_tables():
    configs = [
        ours.EmbeddingBagConfig(None, 3, "users", ["user", "friend"], "mean", admit_after=2),
        ours.EmbeddingBagConfig(10, 2, "days"),
    ]
    tables = ours.EmbeddingBagCollection(configs)
    twin, offsets = copy.deepcopy(tables).embedding_bags, ids(0, 2)
    batch = {"user": raw([1, 1, 2]), "friend": raw([2, 3, 1]), "days": ids(1, 2, 3)}
    pooled = tables({key: (value, offsets) for key, value in batch.items()}).values()
    each = [twin["days" if key == "days" else "users"](x, offsets) for key, x in batch.items()]
    torch.testing.assert_close(pooled, torch.cat(each, 1))
    (pooled + torch.cat(each, 1)).sum().backward()
    grads = [x["users"].weight.grad.to_dense() for x in (tables.embedding_bags, twin)]
    torch.testing.assert_close(*grads)


def test_it_trains_between_compiled_graphs():
    model = nn.Sequential(ours.GrowingEmbeddingBag(4), nn.Linear(4, 1))
    twin = copy.deepcopy(model)
    for each in torch.compile(model, backend="eager"), twin:
        train(each, ours.Adam(each.parameters()), *(x.view(3, 4) for x in batches(3)))
    assert torch.equal(model[0].weight, twin[0].weight)


def with_weight(table, weight):
    table.weight = weight
    return table


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda table: table(torch.ones(2)), "int32 or int64"),
        (lambda table: table.double()(ids(1)), "float64 on cpu"),
        (lambda table: table.share_memory()(ids(1)), "cannot share"),
        (lambda table: torch.jit.trace(table, ids(1)), "cannot be traced"),
        (lambda table: torch.export.export(table, (ids(1),)), "cannot be traced"),
        (lambda table: with_weight(table, nn.Parameter(torch.ones(9, 2)))(ids(1)), "resized"),
        (lambda table: with_weight(ours.GrowingEmbedding(2), table.weight)(ids(1)), "tied"),
        (lambda table: functional_call(table, {"weight": table.weight * 1}, ids(1)), "own weight"),
        (lambda table: table.evict(-1), "idle_steps must be at least 0"),
        (lambda _: ours.GrowingEmbedding(2, max_rows=1e6), "max_rows must be an integer"),
        (lambda _: ours.GrowingEmbedding(2, admit_after=0), "admit_after must be"),
        (lambda _: ours.GrowingEmbedding(2, max_rows=0), "max_rows must be"),
        (lambda _: ours.GrowingEmbeddingBag(2, mode="median"), "mode must be"),
    ],
)
def test_refusals(use, message):
    with pytest.raises((Error, TypeError, ValueError), match=message):
        use(ours.GrowingEmbedding(2))
