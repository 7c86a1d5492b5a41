"""`helpers` and `models.resnet`, and the errors for modules that are left out."""

import importlib
import math

import numpy as np
import pytest

import opreg.compat
from opreg import brew, optimizer
from opreg.compat import resnet
from opreg.compat.modules import HELPERS, LEFT_OUT
from opreg.model_helper import ModelHelper

rng = np.random.default_rng()


@pytest.fixture(autouse=True)
def installed():
    opreg.compat.install()


def test_helpers_are_brews_layers_without_their_defaults():
    for name, layers in HELPERS.items():
        assert [x for x in dir(importlib.import_module(name)) if x[0] != "_"] == layers
    from caffe2.python.helpers.arg_scope import arg_scope, get_current_scope
    from caffe2.python.helpers.conv import conv

    model = ModelHelper("model")
    with arg_scope([conv], no_bias=True):
        assert get_current_scope() == {"conv": {"no_bias": True}}
        conv(model, "x", "direct", 1, 1, 1)
        brew.conv(model, "x", "scoped", 1, 1, 1)
    assert model.params == ["direct_w", "direct_b", "scoped_w"]


@pytest.mark.parametrize("name", LEFT_OUT)
def test_a_module_that_is_left_out_says_what_to_use(name):
    with pytest.raises(ImportError, match=f"{name}: .*not supported yet; "):
        importlib.import_module(name)


def test_resnet50_has_the_published_size_and_caffe2s_names():
    model = ModelHelper("model")
    assert resnet.create_resnet50(model, "x", 3, 1000, "label", no_bias=1) == ("softmax", "loss")
    assert sum(math.prod(model.get_param_info(p).shape) for p in model.params) == 25_557_032
    names = {"comp_15_conv_3_w", "shortcut_projection_13_spatbn_s", "last_out_L1000_b"}
    assert names <= set(model.params)
    with pytest.raises(opreg.Error, match="num_layers must be one of"):
        resnet.create_resnext(model, "x", 3, 10, 51, 1, 64)


@pytest.mark.parametrize(("order", "shape"), [("NCHW", (4, 1, 32, 32)), ("NHWC", (4, 32, 32, 1))])
def test_the_small_resnet_learns(order, shape):
    model = ModelHelper("model", arg_scope={"order": order})
    scores = resnet.create_resnet_32x32(model, "x", 1, num_groups=1, num_labels=2)
    loss = model.AveragedLoss(model.LabelCrossEntropy([scores, "label"]), "loss")
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, 0.05)
    ws = opreg.Workspace({"x": rng.standard_normal(shape, np.float32), "label": [0, 1, 1, 0]})
    ws.run(model.param_init_net)
    ws.run(model.net)
    first = ws["loss"]
    ws.create_net(model.net).run(5)
    assert ws["loss"] < first


def test_the_rest_of_schema_says_that_it_is_not_supported():
    from caffe2.python import schema

    with pytest.raises(AttributeError, match=r"schema\.List is not supported yet"):
        schema.List(schema.Scalar())
