"""ModelHelper, initializers and the optimizer builders."""

import runpy

import ml_dtypes
import numpy as np
import pytest
from paths import ROOT

import opreg
from opreg import core, initializers, optimizer
from opreg.initializers import Initializer
from opreg.model_helper import ExtractPredictorNet, ModelHelper

rng = np.random.default_rng(0)
START = {
    name: rng.normal(size=shape).astype(np.float16).astype(np.float32)
    for name, shape in {"table": (5, 3), "w": (2, 3), "b": (2,)}.items()
}
BATCH = {
    "ids": np.array([1, 2, 1, 4, 0, 3]),
    "lengths": np.array([4, 2], np.int32),
    "weights": rng.random(6, np.float32),
}
BUILDERS = ["sgd", "lars", "adagrad", "wngrad", "storm", "adadelta", "adam", "adamw"]
BUILDERS += ["decay_adagrad", "rms_prop", "ftrl"]


def make_model(reducer="Sum", dense=False, table=Initializer, half=False, loss_scale=1.0):
    model = ModelHelper("model")
    for name, values in START.items():
        kind = table if name == "table" else Initializer
        fill = kind("GivenTensorFill", values=values)
        model.create_param(name, values.shape, fill, "BIAS" if name == "b" else "WEIGHT")
    if half:
        model.param_init_net.FloatToHalf("table", "table")
    if dense:
        rows = model.Gather(["table", "ids"], dense_gradient=1)
        pooled = model.LengthsSum([rows, "lengths"], "pooled")
    else:
        inputs = ["table", *["weights"] * (reducer == "WeightedSum"), "ids", "lengths"]
        pooled = model.net.add_operator(f"SparseLengths{reducer}", inputs, "pooled")
    loss = model.SumElements(model.Sqr(model.FC([pooled, "w", "b"], "y")), "loss", average=1)
    model.AddGradientOperators([loss], loss_scale=loss_scale)
    return model


def build(model, name, **options):
    builder = getattr(optimizer, f"build_{name}")
    return (
        builder(model, alpha=0.05, **options) if name == "ftrl" else builder(model, 0.05, **options)
    )


def run(model, steps=3):
    ws = opreg.Workspace(BATCH, seed=0)
    ws.run(model.param_init_net)
    ws.create_net(model.net).run(steps)
    return ws


def trained(name, model=None, steps=3, **options):
    model = model or make_model()
    build(model, name, **options)
    return run(model, steps)


def assert_same_parameters(actual, expected, tolerance=1e-5):
    for name in START:
        np.testing.assert_allclose(actual[name], expected[name], rtol=tolerance, atol=tolerance)


def op_types(model):
    return [op.type for op in model.Proto().op]


def is_fused(model):
    return any("FusedWith" in op_type for op_type in op_types(model))


@pytest.mark.parametrize("reducer", ["Sum", "Mean", "WeightedSum"])
@pytest.mark.parametrize("name", BUILDERS)
def test_the_fused_update_equals_the_sparse_one(name, reducer):
    fused, plain = make_model(reducer), make_model(reducer)
    result = trained(name, fused)
    assert_same_parameters(result, trained(name, plain, fuse=False))
    assert is_fused(fused) and not is_fused(plain)
    assert not any("IndicesInGradient" in op_type for op_type in op_types(fused))
    assert all(not np.array_equal(result[param], START[param]) for param in START)


@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"sparse_dedup_aggregator": "sum"}])
@pytest.mark.parametrize("name", BUILDERS)
def test_repeated_ids_take_the_dense_step(name, options):
    summed = trained(name, weight_decay=0.1, **options)
    assert_same_parameters(summed, trained(name, make_model(dense=True), weight_decay=0.1))


def test_an_adapted_rate_sees_the_summed_gradient():
    options = {"use_lr_adaption": True, "lr_alpha": 0.5}
    sparse, dense = (make_model(dense=dense) for dense in (False, True))
    rates = [
        build(model, "adam", **options).make_unique_blob_name("lr") for model in (sparse, dense)
    ]
    assert run(sparse)[rates[0]] == pytest.approx(run(dense)[rates[1]], rel=1e-5)


def test_averaging_duplicates():
    step = START["table"] - trained("sgd", steps=1, sparse_dedup_aggregator="mean")["table"]
    summed = START["table"] - trained("sgd", steps=1)["table"]
    np.testing.assert_allclose(step * np.bincount(BATCH["ids"])[:, None], summed, atol=1e-6)


@pytest.mark.parametrize("name", BUILDERS)
def test_loss_scaling_changes_nothing(name):
    def result(scale):
        model = make_model(loss_scale=scale)
        optimizer.add_weight_decay(model, 0.1)
        optimizer.clip_gradients(model, max_norm=3, max_value=2)
        return trained(
            name, model, **({} if name == "ftrl" else {"max_gradient_norm": 1, "lars": 0.5})
        )

    assert_same_parameters(result(1024), result(1))


class Subtraction(optimizer.Optimizer):
    def _run(self, net, param_init_net, info):
        net.Sub([info.blob, net.Scale(info.grad, scale=0.05)], info.blob)


@pytest.mark.parametrize("kind", [optimizer.SgdOptimizer, optimizer.GFtrlOptimizer, Subtraction])
def test_any_optimizer_follows_each_models_loss_scale(kind):
    shared, models = kind(), [make_model(dense=True, loss_scale=scale) for scale in (1024, 1)]
    for model in models:
        optimizer.build(model, shared)
    assert_same_parameters(*map(run, models))


def test_clipping_and_decay_warn_once_the_update_is_built():
    model, plain = make_model(), make_model()
    for each in (model, plain):
        build(each, "sgd", parameters="table")
    with pytest.warns(opreg.OpregWarning, match=r"clip_gradients has no effect on \['table'\]"):
        optimizer.clip_gradients(model, max_norm=0.1)
    with pytest.warns(opreg.OpregWarning, match="add_weight_decay has no effect"):
        optimizer.add_weight_decay(model, 0.1)
    assert_same_parameters(run(model), run(plain))


@pytest.mark.parametrize("dense", [False, True])
def test_sgd_with_clipping_and_decay_follows_the_formulas(dense):
    gradients = run(make_model(dense=True), 1)
    clipped = {name: gradients[f"{name}_grad"].clip(-1, 1) for name in START}
    norm = np.sqrt(sum((each**2).sum() for each in clipped.values()))
    model = make_model(dense=dense)
    norm_blob = optimizer.clip_gradients(model, max_norm=0.5, max_value=1)
    optimizer.add_weight_decay(model, 0.2)
    ws = trained("sgd", model, steps=1)
    decay = {"table": 0.2, "w": 0.2, "b": 0}
    expected = {k: v - 0.05 * (clipped[k] * 0.5 / norm + decay[k] * v) for k, v in START.items()}
    assert_same_parameters(ws, expected)
    assert ws[norm_blob] == pytest.approx(norm, rel=1e-5)


def test_max_gradient_norm_holds_for_one_call_of_build():
    shared, reused, fresh = optimizer.SgdOptimizer(0.05), make_model(), make_model()
    optimizer.build(make_model(), shared, max_gradient_norm=0.01)
    for name, norm in {"table": None, "w": 0.1, "b": 0.02}.items():
        optimizer.build(reused, shared, name, max_gradient_norm=norm)
        build(fresh, "sgd", parameters=name, max_gradient_norm=norm)
    assert_same_parameters(run(reused), run(fresh))


def test_a_gradient_that_something_reads_is_not_fused_away():
    model = make_model()
    model.Copy(model.param_to_grad["table"].values, "watched")
    assert trained("adagrad", model)["watched"].shape == (6, 3)
    assert not is_fused(model)


def test_parameters_that_share_a_gradient_blob():
    model = ModelHelper()
    a, b = (
        model.create_param(x, [2], Initializer("ConstantFill", value=1.0), "WEIGHT") for x in "ab"
    )
    model.AddGradientOperators([model.SumElements(model.Sum([a, b]))])
    optimizer.add_weight_decay(model, 1.0)
    ws = trained("sgd", model, steps=1, momentum=0.5, nesterov=False)
    np.testing.assert_allclose([ws["a"], ws["b"]], 0.9)


@pytest.mark.parametrize(
    ("name", "options", "state_dtype"),
    [
        ("adadelta", {}, np.float32),
        ("adadelta", {"state_dtype": "bfloat16"}, ml_dtypes.bfloat16),
        ("adagrad", {"rowWise": True, "counter_halflife": 2, "weight_decay": 0.1}, np.float32),
        ("adam", {}, np.float32),
        ("adam", {"use_smart_decay": True}, np.float32),
        ("adam", {"rowWise": True, "stochastic_rounding": False}, np.float32),
    ],
)
def test_half_tables(name, options, state_dtype):
    model = make_model(half=True)
    state = build(model, name, **options).get_auxiliary_parameters().local[0]
    ws = run(model)
    assert (ws["table"].dtype, ws[state].dtype, is_fused(model)) == (np.float16, state_dtype, True)
    assert_same_parameters(ws, trained(name, **options), 1e-2)


def test_a_master_copy_takes_the_update():
    ws = trained("sgd", make_model(table=initializers.PseudoFP16Initializer), steps=1)
    np.testing.assert_allclose(ws["table_fp32"], trained("sgd", steps=1)["table"], atol=1e-6)
    np.testing.assert_array_equal(ws["table"], ws["table_fp32"].astype(np.float16))


def test_two_optimizers_share_the_step_counter_and_the_injected_rate():
    model = make_model()
    model.get_param_info("table").optimizer = optimizer.AdagradOptimizer(0.1, rowWise=True)
    optimizer.build_adam(model, 0.1, allow_lr_injection=True, policy="step", stepsize=1, gamma=0.5)
    ws = run(model)
    assert ws["optimizer_iteration"] == 3
    assert {"table_avg_squared_sum", "w_first_moment"} <= set(ws)
    before = {name: ws[name] for name in START}
    ws["lr_injection"] = np.float32([0])
    ws.run(model.net)
    assert_same_parameters(ws, before, 0)


def test_builders_refuse_mistakes():
    with pytest.raises(opreg.Error, match="AddGradientOperators first"):
        optimizer.build_sgd(ModelHelper(), 0.1)
    with pytest.raises(opreg.Error, match="must not be negative"):
        optimizer.build_sgd(make_model(), -0.1)
    with pytest.raises(opreg.Error, match="'sum' or 'mean'"):
        optimizer.build_sgd(make_model(), 0.1, sparse_dedup_aggregator="max")
    with pytest.raises(opreg.Error, match="gradient is sparse"):
        optimizer.build_gftrl(make_model())
    with pytest.raises(opreg.Error, match="max_gradient_norm must be positive"):
        optimizer.build_sgd(make_model(), 0.1, max_gradient_norm=-1)
    with pytest.raises(opreg.Error, match="row-wise Adagrad has no decay"):
        optimizer.build_adagrad(make_model(), 0.1, rowWise=True, decay=0.9)
    with pytest.raises(opreg.Error, match="loss_scale must be a positive"):
        make_model(loss_scale=-2)


def test_parameters_are_scoped_tagged_and_shared():
    model, fill = ModelHelper(), Initializer("ConstantFill")
    with core.NameScope("tower"):
        w = model.create_param("w", [2], fill, "WEIGHT")
        model.create_param("mean", [2], fill, ["COMPUTED_PARAM"])
        assert model.create_param("w", [2], fill) == w == "tower/w"
        with pytest.raises(opreg.Error, match=r"shape \[2\]"):
            model.create_param("w", [3], fill)
    assert (model.params, model.weights, model.GetParams("tow")) == ([w], [w], [])
    assert model.GetAllParams("tower") == ["tower/w", "tower/mean"]
    assert len(model.InitProto().op) == 2


@pytest.mark.parametrize(
    ("name", "variance"),
    [
        ("Xavier", 1 / 180),
        ("LeCun", 1 / 180),
        ("Glorot", 2 / 720),
        ("He", 2 / 180),
        ("MSRA", 2 / 540),
    ],
)
def test_initializers_have_their_variance(name, variance):
    model = ModelHelper()
    model.create_param("w", [60, 20, 3, 3], getattr(initializers, name)(gain=2, dtype="float16"))
    ws = opreg.Workspace(seed=0)
    ws.run(model.param_init_net)
    assert ws["w"].dtype == np.float16
    assert ws["w"].var(dtype=float) == pytest.approx(4 * variance, rel=0.05)


def test_extracting_the_predictor_net():
    model = make_model()
    build(model, "sgd")
    net, params = ExtractPredictorNet(model.Proto(), ["pooled"], ["y"], renames={"pooled": "x"})
    assert [(op.type, op.input[0]) for op in net.Proto().op] == [("FC", "x")]
    assert params == ["w", "b"]


def test_the_dlrm_example_learns():
    example = runpy.run_path(str(ROOT / "examples" / "dlrm.py"))
    assert example["main"](["--steps", "150", "--rows", "1000"]) > 0.72


@pytest.mark.parametrize(
    "table", [initializers.PseudoFP16Initializer, initializers.ReversePseudoFP16Initializer]
)
def test_gftrl_keeps_both_copies_of_a_parameter_up_to_date(table):
    model, plain = ModelHelper("model"), ModelHelper("plain")
    for each, kind in (model, table), (plain, Initializer):
        w = each.create_param("w", [2, 3], kind("ConstantFill", value=0.5))
        each.AddGradientOperators([each.SumSqrElements(w)])
        optimizer.build_gftrl(each, alpha=0.05)
    ws, right = run(model), run(plain)["w"]
    for blob in ["w", *model.get_param_info("w").blob_copy.values()]:
        np.testing.assert_allclose(ws[blob], right, atol=2e-3)


def test_max_gradient_norm_allows_for_the_builders_own_loss_scale():
    model, plain = make_model(loss_scale=64), make_model()
    with pytest.raises(opreg.Error, match="loss_scale is 8, but the model's is 64"):
        build(make_model(loss_scale=64), "sgd", loss_scale=8)
    model.loss_scale = 1  # As if the program had scaled its loss itself.
    build(model, "sgd", max_gradient_norm=0.01, loss_scale=64)
    build(plain, "sgd", max_gradient_norm=0.01)
    assert_same_parameters(run(model), run(plain))


@pytest.mark.parametrize("kind", [optimizer.FtrlOptimizer, optimizer.GFtrlOptimizer])
@pytest.mark.parametrize("option", ["allow_lr_injection", "max_gradient_norm"])
def test_a_fixed_rate_refuses_a_multiplier(kind, option):
    with pytest.raises(opreg.Error, match="has a fixed rate"):
        optimizer.build(make_model(dense=True), kind(), **{option: 1})


def test_a_second_optimizer_cannot_redefine_the_counter_or_the_rate():
    model = make_model()
    build(model, "sgd", parameters="w", iter_val=3, learning_rate_blob="rate")
    build(model, "adam", parameters="b", iter_val=3, learning_rate_blob="rate")
    with pytest.raises(opreg.Error, match="iter_val is 5"):
        build(model, "sgd", parameters="table", iter_val=5)
    with pytest.raises(opreg.Error, match="the rate 'rate' is"):  # Momentum's has the other sign.
        build(model, "sgd", parameters="table", momentum=0.9, learning_rate_blob="rate")


def test_the_classes_have_caffe2s_positional_arguments_and_attributes():
    sgd = optimizer.SgdOptimizer(0.5, "exp", 0.9, gamma=0.1, seed=3)
    sgd.scale_learning_rate(2)
    assert (sgd.base_learning_rate, sgd.policy, sgd.momentum, sgd.nesterov) == (1, "exp", 0.9, True)
    assert (sgd.init_kwargs, sgd.seed) == ({"gamma": 0.1}, 3)
    assert optimizer.SgdOptimizer().base_learning_rate == 0.01
    for args, keywords in [([0.1] * 7, {}), ([0.1], {"base_learning_rate": 0.2})]:
        with pytest.raises(TypeError, match="each at most once"):
            optimizer.SgdOptimizer(*args, **keywords)
