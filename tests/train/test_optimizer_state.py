"""Which optimizer a parameter gets, and what scripts fetch and save of it."""

import numpy as np
import pytest

import opreg
from opreg import brew, optimizer
from opreg.model_helper import ModelHelper
from opreg.train.optimizer_context import UseOptimizer

FEEDS = {"x": np.float32([[3, 4]])}


def layer(**options):
    model = ModelHelper("model", **options)
    model.AddGradientOperators([brew.fc(model, "x", "y", 2, 1)])
    return model


def stepped(model):
    ws = opreg.Workspace(FEEDS)
    ws.run(model.param_init_net)
    ws.run(model.net)
    return ws


@pytest.mark.parametrize(
    ("name", "options", "of_model", "is_listed"),
    [
        ("adagrad", {}, {}, False),
        ("sgd", {"momentum": 0.9}, {}, False),
        ("adam", {}, {}, True),
        ("sgd", {"policy": "inv", "gamma": 0.5, "power": 1.0}, {}, True),
        ("adagrad", {"state_dtype": "bfloat16"}, {}, True),
        ("adagrad", {}, {"dtype": np.float16}, True),
    ],
)
def test_the_auxiliary_parameters_are_what_resuming_needs(name, options, of_model, is_listed):
    model = ModelHelper("model", **of_model)
    x = model.Cast("x", "cast", to=model.data_type or 1)
    model.AddGradientOperators([brew.fc(model, x, "y", 2, 16)])
    built = getattr(optimizer, f"build_{name}")(model, 0.01, **options)
    local, shared = built.get_auxiliary_parameters()
    assert shared == ["optimizer_iteration"] * is_listed

    whole = stepped(model)
    resumed = opreg.Workspace(FEEDS | {x: whole[x] for x in (*model.params, *local, *shared)})
    for ws in (whole, resumed):
        ws.create_net(model.net).run(5)
    np.testing.assert_array_equal(whole["y_w"], resumed["y_w"])


def test_the_counter_is_listed_if_it_may_matter():
    unknown_types, read_by_the_script = layer(init_params=False), layer()
    built = [optimizer.build_adagrad(each, 0.1) for each in (unknown_types, read_by_the_script)]
    read_by_the_script.Copy("optimizer_iteration", "step")
    assert [each.get_auxiliary_parameters().shared for each in built] == [
        ["optimizer_iteration"]
    ] * 2


def test_the_gradients_norm_can_be_logged():
    model = layer()
    optimizer.build_sgd(model, 0.1, max_gradient_norm=1)
    ws = stepped(model)
    assert ws["norm_clipped_grad_update/global_norm"] == pytest.approx(26**0.5)
    assert ws["norm_clipped_grad_update/norm_ratio"] == pytest.approx(26**-0.5)


def test_a_block_chooses_the_optimizers_of_its_parameters():
    model, zeros = ModelHelper("model"), ("ConstantFill", {})

    def add(name):
        return brew.fc(model, "x", name, 2, 1, weight_init=zeros)

    with UseOptimizer(optimizer.SgdOptimizer(2)):
        with UseOptimizer({"BIAS": optimizer.SgdOptimizer(3)}):
            inner = add("inner")
        outer = add("outer")
    model.AddGradientOperators([inner, outer, add("plain")])
    optimizer.build_sgd(model, 1)
    ws = stepped(model)
    assert [ws[f"{name}_b"].item() for name in ("inner", "outer", "plain")] == [-3, -2, -1]
    assert ws["inner_w"].tolist() == [[-6, -8]]
