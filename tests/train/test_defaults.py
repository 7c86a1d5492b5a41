"""With default settings, the builders train in half precision what they train in float32."""

import runpy

import ml_dtypes
import numpy as np
import pytest
from paths import DATA, ROOT

import opreg
from opreg import core, optimizer
from opreg.cli import demo
from opreg.initializers import ExternalInitializer, Initializer
from opreg.model_helper import ModelHelper

HALVES = [np.float16, ml_dtypes.bfloat16]
HALF_STATE = runpy.run_path(str(ROOT / "benchmarks/half_state.py"))


def build(model, name, rate, **options):
    builder = getattr(optimizer, f"build_{name}")
    return (
        builder(model, alpha=rate, **options) if "ftrl" in name else builder(model, rate, **options)
    )


def pushed(name, rate, dtype, grad, *, start=0.0, repeats=1, **options):
    """Return a workspace and a net that gives one row a constant gradient."""
    model = ModelHelper("model")
    table = model.create_param("table", [1, 64], ExternalInitializer())
    lookup = model.Copy(table) if name == "gftrl" else model.SparseLengthsSum([table, "ids", "n"])
    model.AddGradientOperators({lookup: "grad"})
    optimizer.reset_optimizer_instance_count()
    build(model, name, rate, **options)
    ws = opreg.Workspace({"ids": np.zeros(repeats, int), "n": [repeats]})
    ws.update(table=np.full((1, 64), start, dtype), grad=np.full((1, 64), grad, np.float32))
    ws.run(model.param_init_net)
    return ws, model.net


def position(steps, *args, **options):
    ws, net = pushed(*args, **options)
    ws.create_net(net).run(steps)
    return ws["table"].astype(float).mean()


@pytest.fixture(scope="module")
def census():
    return demo.load_people()


def held_out_loss(census, name, rate, dtype):
    """Train a logistic regression, in which one id comes hundreds of times in each batch."""
    ids, labels, vocabulary = census
    model = ModelHelper("model")
    table = model.create_param("table", [len(vocabulary) + 1, 1], ExternalInitializer())
    logits = model.SparseLengthsSum([table, "ids", "lengths"])
    model.AddGradientOperators(
        [model.AveragedLoss(model.SigmoidCrossEntropyWithLogits([logits, "y"]))]
    )
    build(model, name, rate)
    ws = opreg.Workspace({"table": np.zeros((len(vocabulary) + 1, 1), dtype)})
    ws.run(model.param_init_net)
    for batch in np.random.default_rng(0).integers(0, demo.TRAINING_ROWS, (300, 1024)):
        ws.update(demo.as_bags(ids[batch]), y=labels[batch])
        ws.run(model.net)
    scores = ws["table"].astype(float)[ids[demo.TRAINING_ROWS :], 0].sum(1)
    return np.logaddexp(0, scores * (1 - 2 * labels[demo.TRAINING_ROWS :, 0])).mean()


@pytest.mark.parametrize(
    ("name", "rate"),
    [
        ("sgd", 0.5),
        ("adagrad", 0.3),
        ("adam", 0.02),
        ("ftrl", 0.3),
        ("rms_prop", 0.01),
        ("adadelta", 1),
    ],
)
def test_half_tables_learn_the_census_as_float32_does(census, name, rate):
    right = held_out_loss(census, name, rate, np.float32)
    assert right < 0.35  # Guessing from the share of positives gives 0.55.
    for dtype in HALVES:
        assert held_out_loss(census, name, rate, dtype) < 1.01 * right


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("grad", [1e-4, 300])
@pytest.mark.parametrize(
    "name", ["adagrad", "decay_adagrad", "rms_prop", "adadelta", "adam", "ftrl", "gftrl"]
)
def test_tiny_and_huge_gradients_move_a_half_table_as_far(name, grad, dtype):
    right = position(100, name, 0.01, np.float32, grad)
    assert position(100, name, 0.01, dtype, grad) == pytest.approx(right, rel=0.03)


@pytest.mark.parametrize("dtype", HALVES)
def test_steps_below_the_spacing_of_a_half_add_up(dtype):
    assert position(1000, "sgd", 1e-4, dtype, 1, start=1) == pytest.approx(0.9, abs=0.01)
    assert position(1000, "sgd", 1e-4, dtype, 1, start=1, stochastic_rounding=False) == 1


def test_an_id_that_comes_a_thousand_times_takes_one_step():
    once = position(1, "adagrad", 0.1, np.float32, 1, repeats=1000)
    assert once == pytest.approx(-0.1)
    each = position(1, "adagrad", 0.1, np.float32, 1, repeats=1000, sparse_dedup_aggregator=None)
    assert each == pytest.approx(-0.1 * (np.arange(1, 1001) ** -0.5).sum(), rel=1e-3)


def test_millions_of_repeats_are_summed_accurately():
    assert position(1, "sgd", 1, np.float32, 0.1, repeats=3_000_000) == pytest.approx(
        -3e5, rel=1e-4
    )


@pytest.mark.parametrize("options", [{}, {"seed": 7}])
@pytest.mark.parametrize("name", ["adam", "ftrl"])
def test_a_run_resumed_from_its_blobs_repeats(name, options):
    whole, net = pushed(name, 0.01, ml_dtypes.bfloat16, 0.3, start=1, **options)
    whole.create_net(net).run(10)
    resumed = opreg.Workspace({blob: whole[blob] for blob in whole})
    for ws in (whole, resumed):
        ws.create_net(net, overwrite=True).run(10)
    assert len(set(whole["table"][0].tolist())) > 1
    np.testing.assert_array_equal(whole["table"], resumed["table"])


def test_the_seed_alone_decides_the_rounding():
    def end(**options):
        return position(50, "sgd", 1e-3, ml_dtypes.bfloat16, 1, start=1, **options)

    assert end() == end(seed=0) != end(seed=1) == end(seed=1)


@pytest.mark.parametrize("rule", HALF_STATE["RULES"])
def test_bfloat16_state_holds_for_100000_steps_or_is_refused(rule):
    name, options = HALF_STATE["RULES"][rule]
    if HALF_STATE["errors"](rule).max() < 0.03:
        ws, _ = pushed(name, 0.1, np.float16, 1, state_dtype="bfloat16", **options)
        assert any(ws[blob].dtype == ml_dtypes.bfloat16 for blob in ws)
    else:
        with pytest.raises(opreg.Error, match="drifts in bfloat16"):
            pushed(name, 0.1, np.float16, 1, state_dtype="bfloat16", **options)


def test_state_that_would_drift_is_refused():
    with pytest.raises(opreg.Error, match="float32 or bfloat16, got float16"):
        pushed("adagrad", 0.1, np.float16, 1, state_dtype=np.float16)
    with pytest.raises(opreg.Error, match="needs stochastic_rounding"):
        pushed("adagrad", 0.1, np.float16, 1, state_dtype="bfloat16", stochastic_rounding=False)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sgd", {"weight_decy": 0.1}),
        ("sgd", {"decay": 0.5}),
        ("adam", {"gamma": 0.5}),
        ("adam", {"policy": "exp", "gamma": 0.5, "stepsize": 3}),
        ("ftrl", {"policy": "step"}),
        ("ftrl", {"lars": 0.5}),
        ("gftrl", {"weight_decay": 0.1}),
    ],
)
def test_a_keyword_that_nothing_would_read_is_refused(name, options):
    with pytest.raises(TypeError, match=list(options)[-1]):
        pushed(name, 0.1, np.float32, 1, **options)


def test_float16_state_of_version_1_is_widened():
    model, grads = ModelHelper("model"), {}
    for name in ("table", "wide"):
        model.create_param(name, [3, 2], Initializer("ConstantFill"))
        grads[model.SparseLengthsSum([name, "ids", "lengths"])] = "grad"
    model.AddGradientOperators(grads)
    optimizer.build_adagrad(model, 0.5, parameters=["table"])
    optimizer.build_ftrl(model, parameters=["wide"])
    ws = opreg.Workspace({"ids": [0], "lengths": [1], "grad": np.full((1, 2), 300, np.float32)})
    path = str(DATA / "half_state_v1.minidb")
    ws.run(core.CreateOperator("Load", [], [], db=path, absolute_path=1, load_all=1))
    ws.run(model.net)
    assert ws["table_squared_sum"][:, 0].tolist() == [90_004, 0, 4]
    assert ws["wide_ftrl_nz"][:, 0, 0].tolist() == [90_004, 0, 4]


def test_ftrl_runs_from_a_checkpoint_that_has_no_step_counter():
    ws, net = pushed("ftrl", 0.1, np.float32, 1)
    del ws["optimizer_iteration"]
    ws.run(net)
    assert ws["optimizer_iteration"] == 1


@pytest.mark.parametrize("rule", ["Adam", "AdamW", "Ftrl", "MomentumSGDUpdate", "RowWiseAdagrad"])
def test_a_builder_made_from_a_declaration_descends(rule, monkeypatch):
    monkeypatch.setattr(optimizer, "build_made", optimizer.builder_for(rule), raising=False)
    assert position(3, "made", 0.1, np.float16, 1) < -0.05
    with pytest.raises(TypeError, match="does not take beta3"):
        pushed("made", 0.1, np.float32, 1, beta3=0.5)
    with pytest.raises(opreg.Error, match="not an update rule"):
        optimizer.builder_for("Relu")
