"""opreg.torch, against PyTorch's own optimizers."""

import copy
import inspect
import io
import pickle
import random as randoms
import weakref

import pytest
import torch
from paths import DATA

import opreg
import opreg.torch as optim

CLASSES = [
    name
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)
]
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


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_saved_state_resumes_bit_for_bit(name, dtype):
    first = getattr(optim, name)(parameters(dtype), seed=5)
    second = getattr(optim, name)(copy.deepcopy(train(first, range(3))))
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    third = copy.deepcopy(first)
    expected = train(first, range(3, 6))
    for other in (second, third):
        torch.testing.assert_close(train(other, range(3, 6)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CLASSES)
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


@pytest.mark.parametrize(
    ("state_dtype", "expected"), [(torch.float32,) * 2, (None, torch.bfloat16)]
)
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


def random_calls(name, seed):
    """Yield a seeded sequence of what a training script may do to its optimizer."""
    draw = randoms.Random(seed)
    options = {
        "lr": [0.1, 0.01, torch.tensor(0.05)],
        "weight_decay": [0, 0.2],
        "maximize": [True, False],
    }
    options |= {
        "SGD": {"momentum": [0, 0.5, 0.9], "dampening": [0, 0.3]},
        "Adadelta": {"rho": [0.5, 0.9], "eps": [1e-6, 0.1]},
        "Adagrad": {"lr_decay": [0, 0.1], "eps": [1e-10, 0.1]},
        "RMSprop": {"alpha": [0.5, 0.99], "momentum": [0, 0.5], "eps": [0.01, 0.1]},
    }.get(name, {"betas": [(0.9, 0.999), (0.5, 0.9)], "eps": [1e-8, 0.1]})
    if name in ("Adam", "RAdam"):
        options["decoupled_weight_decay"] = [True, False]
    for number in range(40):
        call = draw.choice(["step"] * 4 + ["set", "set", "reload", "swap", "copy", "add", "forget"])
        key = draw.choice(sorted(options))
        yield call, number, draw.randrange(100), key, draw.choice(options[key])


def make_call(optimizer, module, other, call, number, pick, key, value):
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"]]
    if call == "step":
        for k, param in enumerate(params):
            param.grad = None if (pick + k) % 4 == 0 else random(*param.shape, seed=number)
            # In PyTorch 2.10, only the constructor makes Adagrad's state.
            if type(optimizer) is torch.optim.Adagrad and not optimizer.state.get(param):
                optimizer.state[param] = {"step": torch.tensor(0.0), "sum": torch.zeros_like(param)}
        optimizer.step()
    elif call == "set":
        groups[pick % len(groups)][key] = value
        # PyTorch's RMSprop cannot start a momentum that it has no buffer for.
        if module is torch.optim and key == "momentum" and "alpha" in groups[0] and value:
            for param in groups[pick % len(groups)]["params"]:
                if optimizer.state.get(param):
                    optimizer.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
    elif call in ("reload", "swap"):
        optimizer.load_state_dict(
            copy.deepcopy(other if call == "swap" else optimizer.state_dict())
        )
    elif call == "copy":
        return pickle.loads(pickle.dumps(optimizer))
    elif call == "add":
        optimizer.add_param_group({"params": [torch.nn.Parameter(random(5, seed=number))]})
    elif call == "forget":
        optimizer.state.pop(params[pick % len(params)], None)
    return optimizer


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", sorted({name for name, _ in SHARED}))
def test_any_sequence_of_calls_gives_pytorchs_parameters(name, seed):
    ours, theirs = (getattr(module, name)(parameters()) for module in (optim, torch.optim))
    for call in random_calls(name, seed):
        saved = [copy.deepcopy(each.state_dict()) for each in (ours, theirs)]
        ours = make_call(ours, optim, saved[1], *call)
        theirs = make_call(theirs, torch.optim, saved[1], *call)
        found, wanted = ([g["params"] for g in each.param_groups] for each in (ours, theirs))
        torch.testing.assert_close(found, wanted, rtol=2e-4, atol=2e-4)


def test_hooks_run_as_pytorchs_do():
    def run(module):
        params, seen = parameters(torch.bfloat16)[::3], []
        optimizer = module.Adam(params)
        optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
        optimizer.register_step_post_hook(lambda *_: seen.append("after"))
        train(optimizer, range(1))
        saved = optimizer.state_dict()
        zeroed = {0: saved["state"][0] | {"exp_avg": torch.zeros(7, 19)}}
        optimizer.register_load_state_dict_pre_hook(lambda _, given: given | {"state": zeroed})
        optimizer.register_load_state_dict_post_hook(
            lambda loaded: loaded.state[params[0]]["exp_avg"].add_(2)
        )
        optimizer.load_state_dict(saved)
        return seen, len(optimizer.state), optimizer.state[params[0]]["exp_avg"].unique().tolist()

    assert run(optim) == run(torch.optim) == (["before", "after"], 1, [2])


def test_a_state_of_the_wrong_shape_is_refused_whole():
    other = optim.Adam(parameters()[::-1], lr=0.5)
    train(other, range(1))
    optimizer = optim.Adam(parameters())
    with pytest.raises(ValueError, match=r"'exp_avg' of parameter 0 must have shape \(7, 19\)"):
        optimizer.load_state_dict(other.state_dict())
    assert not optimizer.state and optimizer.param_groups[0]["lr"] == 1e-3


def test_an_option_that_is_not_supported_is_refused_mid_run():
    optimizer = optim.Adam(parameters())
    optimizer.param_groups[0]["amsgrad"] = True
    with pytest.raises(ValueError, match="does not support amsgrad"):
        train(optimizer, range(1))


@pytest.mark.parametrize("version", [1, 2])
def test_the_state_of_each_version_loads(version):
    param = torch.nn.Parameter(torch.ones(3, 2, dtype=torch.float16))
    optimizer = optim.Adagrad([param])
    optimizer.load_state_dict(torch.load(DATA / f"torch_state_v{version}.pt", weights_only=True))
    param.grad = torch.full_like(param, 300)
    optimizer.step()
    assert optimizer.state[param]["sum"].unique().tolist() == [90_004]
    group = optimizer.param_groups[0]
    assert (group["lr"], group["stochastic_rounding"], group["seed"]) == (
        0.5,
        True,
        7 * (version - 1),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_repeated_ids_are_summed_in_float32(dtype):
    table = torch.nn.Embedding.from_pretrained(torch.zeros(2, 1, dtype=dtype), False, sparse=True)
    table(torch.zeros(5000, dtype=torch.long)).sum().backward()
    optim.SGD(table.parameters(), lr=1e-3).step()
    assert table.weight[0].item() == pytest.approx(-5, rel=0.01)


def test_rounding_follows_the_seed_option_and_not_pytorchs():
    def weights(torch_seed, **options):
        torch.manual_seed(torch_seed)
        param = torch.nn.Parameter(torch.ones(256, dtype=torch.bfloat16))
        param.grad, sgd = torch.ones_like(param), optim.SGD([param], lr=1e-3, **options)
        for _ in range(100):
            sgd.step()
        return param.detach()

    assert weights(0).float().mean().item() == pytest.approx(0.9, abs=0.01)
    assert torch.equal(weights(0), weights(1)) and not torch.equal(weights(0), weights(0, seed=1))


def test_state_that_would_drift_is_refused():
    with pytest.raises(ValueError, match="float32 or bfloat16, got float16"):
        optim.Adagrad(parameters(), state_dtype=torch.float16)
    with pytest.raises(ValueError, match="drifts in bfloat16"):
        optim.Ftrl(parameters(), state_dtype=torch.bfloat16)


def test_sparse_adam_gives_pytorchs_results():
    def run(module):
        table = torch.nn.Embedding.from_pretrained(random(9, 5, seed=0), False, sparse=True)
        optimizer = module.SparseAdam(table.parameters(), 0.1, (0.8, 0.9), 0.1, True)
        for step in range(5):
            optimizer.zero_grad()
            table(torch.tensor([step, 2, 2, 8])).sin().sum().backward()
            optimizer.step()
        return table.weight

    torch.testing.assert_close(run(optim), run(torch.optim))


def test_parameters_that_share_memory_are_updated_in_turn():
    memory = torch.zeros(1 << 18)
    params = [torch.nn.Parameter(memory) for _ in range(8)]
    for param in params:
        param.grad = torch.ones_like(memory)
    optim.SGD(params, lr=1).step()
    assert memory.unique().tolist() == [-8]


def test_a_bad_id_in_one_gradient_leaves_every_parameter_alone():
    params = [torch.nn.Parameter(torch.zeros(3, 2)) for _ in range(2)]
    params[0].grad = torch.ones(3, 2)
    params[1].grad = torch.sparse_coo_tensor(
        [[5]], torch.ones(1, 2), (3, 2), check_invariants=False
    )
    with pytest.raises(IndexError, match="id 5"):
        optim.SGD(params).step()
    assert not params[0].any()


def test_a_class_made_from_a_declaration_has_its_arguments():
    made = optim.optimizer_for("SparseAdadelta")(parameters(), lr=0.5, decay=0.8, epsilon=0.1)
    made = pickle.loads(pickle.dumps(made))
    expected = train(torch.optim.Adadelta(parameters(), lr=0.5, rho=0.8, eps=0.1), range(3))
    params = train(made, range(3))
    torch.testing.assert_close(params, expected)
    assert made.state[params[0]].keys() == {"moment", "moment_delta", "step"}


def test_a_step_can_be_compiled():
    optimizer = optim.SGD([param := torch.nn.Parameter(torch.zeros(2))], lr=0.5)
    param.grad = torch.ones(2)
    torch.compile(optimizer.step, backend="aot_eager")()
    assert param.tolist() == [-0.5, -0.5]


@pytest.mark.parametrize("name", sorted(set(CLASSES) & set(dir(torch.optim))))
def test_options_have_pytorchs_order_and_defaults(name):
    ours, theirs = (
        list(inspect.signature(getattr(m, name)).parameters.values()) for m in (optim, torch.optim)
    )
    for own, other in zip(ours[:-1], theirs, strict=False):
        assert (own.name, own.default) == (other.name, other.default)
