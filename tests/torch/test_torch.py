"""opreg.torch, against PyTorch's own optimizers."""

import copy
import io
import weakref

import pytest

import opreg

torch = pytest.importorskip("torch")
optim = pytest.importorskip("opreg.torch")

SHARED = [
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "eps": 0.1, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1, "eps": 0.1, "weight_decay": 0.3}),
    ("RAdam", {"lr": 0.1, "eps": 0.1, "weight_decay": 0.1}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("AdamW", {"amsgrad": False, "foreach": False}),
    ("RMSprop", {"centered": False}),
    ("RMSprop", {"alpha": 0.5, "eps": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
]


def random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameters(dtype=torch.float32):
    filters = random(4, 3, 2, 5, seed=1).to(memory_format=torch.channels_last)
    values = [random(7, 19, seed=0), filters, random(3, 5, seed=2).T, random(seed=3)]
    return [torch.nn.Parameter(value.to(dtype)) for value in values]


def train(optimizer, steps, scheduler=None):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        for param in params:
            param.grad = random(*param.shape, seed=100 + step).to(param.dtype)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return params


@pytest.mark.parametrize(("name", "args"), SHARED)
def test_groups_and_schedulers_give_pytorchs_results(name, args):
    def run(module):
        params = parameters()
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.03}]
        optimizer = getattr(module, name)(groups, **args)
        return train(optimizer, range(12), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))

    torch.testing.assert_close(run(optim), run(torch.optim), rtol=1e-5, atol=1e-5)


def test_a_scheduler_may_cycle_the_momentum():
    def run(module):
        optimizer = module.Adam(parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        return train(optimizer, range(9), cycle)

    torch.testing.assert_close(run(optim), run(torch.optim), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("name", "args"), SHARED)
def test_training_goes_on_from_pytorchs_state(name, args):
    theirs = getattr(torch.optim, name)(parameters(), **args)
    ours = getattr(optim, name)(copy.deepcopy(train(theirs, range(3))))
    ours.load_state_dict(theirs.state_dict())
    results = [train(each, range(3, 6)) for each in (ours, theirs)]
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", optim.__all__)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_saved_state_resumes_bit_for_bit(name, dtype):
    first = getattr(optim, name)(parameters(dtype), stochastic_rounding=True)
    second = getattr(optim, name)(copy.deepcopy(train(first, range(3))))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    third = copy.deepcopy(first)
    expected = train(first, range(3, 6))
    for other in (second, third):
        torch.testing.assert_close(train(other, range(3, 6)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", optim.__all__)
def test_sparse_gradients_update_only_their_rows_as_dense_ones_would(name):
    start, ids = random(9, 5, seed=0), torch.tensor([2, 0, 2, 1, 2])
    tables = []
    for rows, sparse in ((9, True), (3, False)):
        table = torch.nn.Embedding.from_pretrained(start[:rows].clone(), False, sparse=sparse)
        address = table.weight.data_ptr()
        optimizer = getattr(optim, name)(table.parameters(), lr=0.1, weight_decay=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            table(ids).sin().sum().backward()
            optimizer.step()
        assert table.weight.data_ptr() == address
        tables.append(table.weight.detach())
    assert not torch.equal(tables[1], start[:3])
    torch.testing.assert_close(tables[0], torch.cat([tables[1], start[3:]]))


def test_duplicates_may_apply_in_order():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1), False, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    optim.Adagrad(table.parameters(), lr=1, coalesce=False).step()
    assert table.weight.flatten().tolist() == pytest.approx([0, -1 - 0.5**0.5])


@pytest.mark.parametrize(("state_dtype", "expected"), [(torch.float32,) * 2, (None, torch.float16)])
def test_float16_adam_survives_a_zero_gradient(state_dtype, expected):
    param = torch.nn.Parameter(torch.ones(3, dtype=torch.float16))
    param.grad = torch.zeros_like(param)
    optimizer = optim.Adam([param], state_dtype=state_dtype)
    optimizer.step()
    assert param.tolist() == [1, 1, 1]
    assert optimizer.state[param]["exp_avg"].dtype == expected


def test_a_step_runs_the_closure_and_holds_on_to_no_gradient():
    param = torch.nn.Parameter(torch.ones(3))
    optimizer = optim.SGD([param], lr=0.25)
    assert optimizer.step(lambda: ((loss := (param * param).sum()).backward(), loss)[1]) == 3
    assert param.tolist() == [0.5] * 3
    storage = weakref.ref(param.grad.untyped_storage())
    optimizer.zero_grad()
    assert storage() is None


def test_autograd_notices_the_update():
    param = torch.nn.Parameter(torch.ones(3))
    loss = (param * param).sum()
    loss.backward(retain_graph=True)
    optim.SGD([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_mistakes_are_refused():
    with pytest.raises(ValueError, match="lr must be at least 0"):
        optim.Adadelta(parameters(), lr=-1)
    with pytest.raises(TypeError, match="takes no argument 'beta'"):
        optim.Adam(parameters(), beta=0.5)
    with pytest.raises(ValueError, match="does not support amsgrad"):
        optim.Adam(parameters(), amsgrad=True)
    with pytest.raises(ValueError, match="does not support amsgrad"):
        state = torch.optim.Adam(parameters(), amsgrad=True).state_dict()
        optim.Adam(parameters()).load_state_dict(state)
    with pytest.raises(ValueError, match="initial_accumulator_value must be at least 0"):
        optim.Adagrad(parameters(), initial_accumulator_value=-1)
    with pytest.raises(ValueError, match="state_dtype must be"):
        optim.Adam(parameters(), state_dtype="float16")


def test_a_refused_step_changes_nothing():
    mixed = optim.Adam([*parameters(), *parameters(torch.float64)])
    with pytest.raises(opreg.Error, match=r"got torch\.float64"):
        train(mixed, range(1))
    torch.testing.assert_close(mixed.param_groups[0]["params"][:4], parameters(), rtol=0, atol=0)

    retried = optim.Adam(parameters(), loss_scale=0)
    with pytest.raises(opreg.Error, match="loss_scale"):
        train(retried, range(1))
    retried.param_groups[0]["loss_scale"] = 1
    torch.testing.assert_close(train(retried, range(2)), train(optim.Adam(parameters()), range(2)))


def test_pytorchs_half_state_is_widened():
    theirs = torch.optim.Adam(parameters(torch.bfloat16))
    ours = optim.Adam(train(theirs, range(1)))
    ours.load_state_dict(theirs.state_dict())
    assert {ours.state[p]["exp_avg_sq"].dtype for p in train(ours, range(1))} == {torch.float32}


@pytest.mark.parametrize("default", [torch.float16, torch.bfloat16])
def test_pytorchs_defaults_do_not_round_the_rate(default):
    param = torch.nn.Parameter(torch.zeros(1))
    param.grad = torch.ones(1)
    torch.set_default_dtype(default)
    try:
        with torch.device("meta"):
            optim.SGD([param], lr=1e-8).step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert param.item() == pytest.approx(-1e-8, rel=1e-6, abs=0)


def test_a_lazily_negated_gradient_keeps_its_sign():
    param = torch.nn.Parameter(torch.zeros(1))
    param.grad = torch.tensor([2j]).conj().imag
    optim.SGD([param], lr=1).step()
    assert param.item() == 2
