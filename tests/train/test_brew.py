"""Layers: their parameters, their defaults, and what the composite ones compute."""

import threading

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import brew, core
from opreg.cnn import CNNModelHelper
from opreg.graph.arguments import argument_values
from opreg.io.db.records import write_records
from opreg.model_helper import ExtractPredictorNet, ModelHelper
from opreg.proto.caffe2_pb2 import TensorProto, TensorProtos
from opreg.testing.gradients import Function, Pullback, check_pullback
from opreg.train.initializers import He, PseudoFP16Initializer


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def run(model, **feeds):
    ws = opreg.Workspace(feeds, seed=0)
    ws.run(model.param_init_net)
    ws.run(model.net)
    return ws


def last_args(model):
    return argument_values(model.Proto().op[-1].arg)


NORM = {"y_s": (4,), "y_b": (4,)}
LAYERS = [
    ("fc", (144, 5), {}, {"y_w": (5, 144), "y_b": (5,)}, (2, 5)),
    ("drop_connect", (144, 5), {}, {"y_w": (5, 144), "y_b": (5,)}, (2, 5)),
    ("elementwise_linear", (6,), {"axis": 3}, {"y_w": (6,), "y_b": (6,)}, (2, 4, 6, 6)),
    ("conv", (4, 5, 3), {"pad": 1}, {"y_w": (5, 4, 3, 3), "y_b": (5,)}, (2, 5, 6, 6)),
    ("conv", (6, 5, [2, 3]), {"order": "NHWC", "no_bias": 1}, {"y_w": (5, 2, 3, 6)}, (2, 3, 4, 5)),
    ("conv_nd", (4, 5, [1, 6]), {}, {"y_w": (5, 4, 1, 6), "y_b": (5,)}, (2, 5, 6, 1)),
    ("group_conv", (4, 6, 3), {"group": 2}, {"y_w": (6, 2, 3, 3), "y_b": (6,)}, (2, 6, 4, 4)),
    ("conv_transpose", (4, 6, 2), {"group": 2}, {"y_w": (4, 3, 2, 2), "y_b": (6,)}, (2, 6, 7, 7)),
    ("max_pool", (), {"kernel": 2, "stride": 2}, {}, (2, 4, 3, 3)),
    ("max_pool_with_index", (), {"kernel": 2}, {}, (2, 4, 5, 5)),
    ("average_pool", (), {"global_pooling": True}, {}, (2, 4, 1, 1)),
    ("unpool", (), {"kernel": 2, "stride": 2}, {}, (2, 4, 12, 12)),
    ("spatial_bn", (4,), {}, NORM, (2, 4, 6, 6)),
    ("spatial_gn", (4,), {"group": 2}, NORM, (2, 4, 6, 6)),
    ("instance_norm", (4,), {}, NORM, (2, 4, 6, 6)),
    ("layer_norm", ([6, 6], 2), {}, {"y_scale": (6, 6), "y_bias": (6, 6)}, (2, 4, 6, 6)),
    ("lrn", (), {"size": 3, "alpha": 0.1, "beta": 0.75}, {}, (2, 4, 6, 6)),
    ("prelu", (4,), {}, {"y_slope": (4,)}, (2, 4, 6, 6)),
    ("rrelu", (), {"lower": 0.2}, {}, (2, 4, 6, 6)),
    ("maxout", (2,), {}, {}, (2, 2, 6, 6)),
    ("transpose", (), {}, {}, (6, 6, 4, 2)),
    *[(name, (), {}, {}, (2, 4, 6, 6)) for name in ("relu", "tanh", "softmax", "dropout", "sum")],
]


@pytest.mark.parametrize(("name", "sizes", "args", "params", "shape"), LAYERS)
def test_a_layer_has_its_parameters_and_their_gradients(name, sizes, args, params, shape):
    model = ModelHelper(arg_scope={"use_cudnn": False, "ws_nbytes_limit": 9})
    getattr(brew, name)(model, "x", "y", *sizes, **args)
    gradients = model.AddGradientOperators(["y"])
    ws = run(model, x=normal(2, 4, 6, 6))
    assert ws["y"].shape == shape
    assert {str(param): ws[param].shape for param in model.params} == params
    for blob in ["x", *model.params]:
        assert ws[gradients[blob]].shape == ws[blob].shape


def test_batch_normalization_learns_statistics_that_a_test_model_uses():
    train, test = ModelHelper(), ModelHelper(init_params=False)
    brew.spatial_bn(train, "x", "y", 3, momentum=0.0)
    brew.spatial_bn(test, "x", "y", 3, is_test=True)
    assert (train.weights, train.biases) == (["y_s"], ["y_b"])
    assert train.GetComputedParams() == ["y_rm", "y_riv"] and not test.InitProto().op
    ws = run(train, x=normal(500, 3, 2, 2) * 3 + 7)
    trained = ws["y"]
    ws.run(test.net)
    np.testing.assert_allclose(ws["y"], trained, atol=0.01)


def test_each_form_of_initializer():
    model = ModelHelper()
    brew.fc(model, "x", "a", 50, 400, He(), ("ConstantFill", {"value": 2.0}))
    brew.fc(model, "x", "b", 50, 3, WeightInitializer=PseudoFP16Initializer)
    ws = opreg.Workspace(seed=0)
    ws.run(model.param_init_net)
    assert ws["a_w"].std() == pytest.approx(0.2, rel=0.03)
    assert (ws["a_b"] == 2).all() and ws["b_w"].dtype == np.float16


def test_name_scopes_apply_once():
    model = ModelHelper()
    with core.NameScope("tower"):
        y = brew.fc(model, "x", core.ScopedBlobReference("y"), 2, 2)
        brew.dropout(model, y, "z")
    assert model.params == ["tower/y_w", "tower/y_b"]
    assert model.Proto().op[1].output == ["tower/z", "tower/_z_mask"]


def test_the_nearest_default_wins():
    model = ModelHelper(arg_scope={"order": "NHWC", "pad": 1, "stride": 1, "kernel": 1})
    with brew.arg_scope([brew.conv, brew.max_pool], pad=2, stride=2):
        with brew.arg_scope(brew.conv, pad=3):
            brew.conv(model, "x", "a", 1, 1, 5)
            assert last_args(model) == {"order": "NHWC", "pad": 3, "stride": 2, "kernel": 5}
        brew.max_pool(model, "x", "b", stride=4)
        assert last_args(model) == {"order": "NHWC", "pad": 2, "stride": 4, "kernel": 1}
    brew.max_pool(model, "x", "c")
    assert last_args(model)["pad"] == 1
    brew.relu(model, "x", "d")
    assert last_args(model) == {}


def test_a_scope_belongs_to_its_thread():
    model = ModelHelper()
    with brew.arg_scope([brew.softmax], axis=2):
        other = threading.Thread(target=brew.softmax, args=(model, "x", "y"))
        other.start()
        other.join()
    assert last_args(model) == {}


def test_a_misspelt_argument_still_warns():
    model = ModelHelper()
    brew.dropout(model, "x", "y", ration=0.1)
    with pytest.warns(opreg.OpregWarning, match="ration.*ratio"):
        run(model, x=normal(2))


def test_register(monkeypatch):
    def scaled(model, blob_in, blob_out, factor=1.0):
        return model.Scale(blob_in, blob_out, scale=factor)

    monkeypatch.setattr(brew, "_registered", {})
    assert not brew.has_helper("scaled") and not hasattr(brew, "scaled")
    brew.Register(scaled)
    model = ModelHelper()
    with brew.arg_scope([brew.scaled], factor=3.0):
        brew.scaled(model, "x", "y")
    assert brew.has_helper(scaled) and run(model, x=np.float32([2]))["y"] == 6
    with pytest.raises(AttributeError, match="already"):
        brew.Register(scaled)


def test_a_group_must_divide_the_channels():
    with pytest.raises(opreg.Error, match="group 3 must divide"):
        brew.conv(ModelHelper(), "x", "y", 4, 6, 3, group=3)


def test_concat_follows_the_order_unless_given_an_axis():
    model = ModelHelper(arg_scope={"order": "NHWC"})
    brew.concat(model, ["x", "x"], "channels")
    brew.depth_concat(model, ["x", "x"], "batch", axis=0)
    ws = run(model, x=normal(1, 2, 2, 3))
    assert (ws["channels"].shape, ws["batch"].shape) == ((1, 2, 2, 6), (2, 2, 2, 3))


def test_iter_and_accuracy():
    model = ModelHelper()
    brew.iter(model, "step")
    brew.accuracy(model, ["scores", "labels"], "share")
    ws = run(model, scores=np.float32([[0, 1], [0, 1]]), labels=np.array([1, 0]))
    ws.run(model.net)
    assert (ws["step"].tolist(), ws["share"]) == ([2], 0.5)


def test_db_input_reads_batches(tmp_path):
    path = str(tmp_path / "rows.db")
    rows = [TensorProtos(protos=[TensorProto(dims=[1], float_data=[i])]) for i in range(4)]
    write_records(path, "minidb", [(b"row", [row.SerializeToString()]) for row in rows])
    model = ModelHelper()
    brew.db_input(model, ["x"], 2, path, "minidb")
    ws = run(model)
    ws.run(model.net)
    assert ws["x"].tolist() == [[2], [3]]


def test_weight_decay_leaves_biases_alone():
    model = ModelHelper()
    model.AddGradientOperators([brew.fc(model, "x", "y", 3, 2)])
    brew.add_weight_decay(model, 0.5)
    ws = run(model, x=np.ones((1, 3), np.float32))
    np.testing.assert_allclose(ws[model.param_to_grad["y_w"]], 1 + 0.5 * ws["y_w"], 1e-6)
    assert ws[model.param_to_grad["y_b"]].tolist() == [1, 1]


def test_relu_then_dropout_in_place_has_a_gradient():
    model, x = ModelHelper(), normal(6, 5)
    y = brew.relu(model, model.Copy("x", "y"), "y")
    gradients = model.AddGradientOperators([brew.dropout(model, y, y, ratio=0.5)])
    ws = run(model, x=x)
    np.testing.assert_array_equal(ws[gradients["x"]], 2.0 * ws["_y_mask"] * (x > 0))


def check_two_orders(model, **inputs):
    """Compare the first and second gradients of "y" with finite differences."""
    wide = {name: x.astype(np.float64) for name, x in inputs.items()}
    pullback = Pullback.seeded_at_random(Function(model.Proto().op[:], wide, ["y"]), list(wide))
    check_pullback(pullback)
    check_pullback(pullback.second_order())


@pytest.mark.parametrize("axis", [1, -1])
def test_maxout(axis):
    model, x = ModelHelper(), normal(2, 6, 6)
    brew.maxout(model, "x", "y", 3, axis)
    expected = x.reshape(2, 2, 3, 6).max(2) if axis == 1 else x.reshape(2, 6, 2, 3).max(3)
    np.testing.assert_array_equal(run(model, x=x)["y"], expected)
    check_two_orders(model, x=x)
    with pytest.raises(opreg.Error, match="shape"):
        run(model, x=normal(2, 4, 4))


@pytest.mark.parametrize("per_example", [True, False])
def test_drop_connect(per_example):
    train, test, x = ModelHelper(), ModelHelper(init_params=False), normal(4, 2, 3)
    brew.drop_connect(train, "x", "y", 6, 5, bias_init=He(), ratio=0.5, per_example=per_example)
    brew.drop_connect(test, "x", "y", 6, 5, is_test=True)
    ws = run(train, x=x)
    w, b, mask, rows = ws["y_w"], ws["y_b"], ws["__y_kept_mask"], x.reshape(4, 1, 6)
    assert mask.shape == ((4, 5, 6) if per_example else (5, 6)) and 0.2 < mask.mean() < 0.8
    np.testing.assert_allclose(ws["y"], (rows * 2 * mask * w).sum(2) + b, atol=1e-5)
    ws.run(test.net)
    np.testing.assert_allclose(ws["y"], (rows * w).sum(2) + b, atol=1e-5)
    train.net.set_rand_seed()
    check_two_orders(train, x=x, y_w=w, y_b=b)


def test_a_deformable_convolution_starts_as_a_plain_one_and_learns_offsets():
    model = ModelHelper()
    y = brew.deform_conv(model, "x", "y", 4, 6, 3, pad=1, group=2, deformable_group=2)
    model.Conv(["x", "y_w", "y_b"], "plain", kernel=3, pad=1, group=2)
    model.AddGradientOperators([y])
    ws = run(model, x=normal(2, 4, 5, 5))
    np.testing.assert_allclose(ws["y"], ws["plain"], atol=1e-5)
    assert ws[model.param_to_grad["y_offset_w"]].any()


def test_a_spatial_transformer_mirrors():
    model, x = ModelHelper(), normal(1, 2, 4, 5)
    brew.spatial_transformer(model, "x", "y", "theta", [4, 5])
    ws = run(model, x=x, theta=np.float32([[[-1, 0, 0], [0, 1, 0]]]))
    np.testing.assert_allclose(ws["y"], x[..., ::-1], atol=1e-5)


def test_cond_inside_loop():
    """Count the steps of Collatz's sequence from 6."""
    model, test, body, even, odd = (ModelHelper() for _ in range(5))
    test.GT(["n", "one"], "more")
    even.Div(["n", "two"], "n")
    odd.Sum(["n", "n", "n", "one"], "n")
    body.EQ([body.Mod(["n", "two"]), "one"], "is_odd")
    brew.cond(body, "is_odd", ["n"], odd, even)
    body.Add(["steps", "one"], "steps")
    brew.loop(model, "more", ["n", "steps"], body, test)
    ws = run(model, n=np.array(6), one=np.array(1), two=np.array(2), steps=np.array(0))
    assert (ws["n"], ws["steps"]) == (1, 8)


def test_cnn_model_helper():
    model = CNNModelHelper("NHWC")
    x = model.Conv("x", "conv", 3, 4, 3, model.MSRAInit, model.ConstantInit(1))
    x = model.MaxPool(model.Relu(x, x), "pool", kernel=2, stride=2)
    model.Sigmoid(model.FC(x, "scores", 16, 5, model.ZeroInit), "y")
    ws = run(model, x=normal(2, 6, 6, 3))
    assert ws["conv_w"].shape == (4, 3, 3, 3) and (ws["conv_b"] == 1).all()
    np.testing.assert_array_equal(ws["y"], np.full((2, 5), 0.5))


TYPED_LAYERS = [
    *[(name, (2, 4, 6, 6), sizes, args) for name, sizes, args, _, _ in LAYERS if name != "softmax"],
    ("softmax", (2, 4), (), {}),  # Over many classes, its second gradient underflows in float16.
    ("batch_renorm", (2, 4, 3), (4,), {}),
    ("spatial_bn", (2, 4, 3), (8,), {"axes": [2]}),
    ("deform_conv", (1, 2, 4, 4), (2, 2, 3), {}),
    *[
        (name, (1, 2, 2, 2, 2, 2, 2), sizes, {"order": order, **args})
        for order in ("NCHW", "NHWC")
        for name, sizes, args in [
            ("conv", (2, 3, [2, 1, 2, 2, 1]), {}),
            ("conv_transpose", (2, 3, [2, 1, 2, 2, 1]), {"stride": 2}),
            ("max_pool", (), {"kernel": 2, "stride": 2, "pad": 1, "cover_all": True}),
            ("unpool", (), {"kernel": 2, "stride": 2, "cover_all": True}),
        ]
    ],
    ("negative_sampling", (2, 4), ("ints", 4, [1, 2, 3]), {"weight_init": He()}),
    *[
        (name, (3, 2, 4), (4, 3), {"num_layers": 2, "lengths": "ints"})
        for name in ("rnn", "gru", "lstm")
    ],
]


@pytest.mark.parametrize(("name", "shape", "sizes", "args"), TYPED_LAYERS)
def test_layers_have_second_gradients_in_every_float_type(name, shape, sizes, args):
    def second_gradient(dtype):
        model = ModelHelper("typed", dtype=dtype)
        getattr(brew, name)(model, "x", "y", *sizes, **args)
        first = model.net.AddGradientOperators([model.Sin("y")])["x"]
        second = model.net.AddGradientOperators([model.Sqr(first)])["x"]
        # Distinct values that every type holds, so that no maximum changes its place.
        x = np.random.default_rng(0).permutation(np.arange(-144, 144) / 128)[: np.prod(shape)]
        ws = run(model, x=x.reshape(shape).astype(dtype), ints=[2, 1])
        assert {ws[blob].dtype for blob in ["y", second, *model.params]} == {np.dtype(dtype)}
        return ws[second].astype(float)

    exact = second_gradient(np.float64)
    for dtype in (np.float32, np.float16, ml_dtypes.bfloat16):
        error = np.linalg.norm(second_gradient(dtype) - exact) / np.linalg.norm(exact)
        assert error < 16 * float(ml_dtypes.finfo(dtype).eps)


def test_rrelu_in_a_predictor_and_without_its_slopes():
    model = ModelHelper("leaky")
    brew.rrelu(model, "x", "y", lower=0.25, upper=0.75)
    ws = opreg.Workspace({"x": np.float32([-2, 3])})
    ws.run(ExtractPredictorNet(model.Proto(), ["x"], ["y"])[0])
    assert ws["y"].tolist() == [-1, 3]
    with pytest.raises(opreg.Error, match="second output"):
        model.AddGradientOperators([model.RReLU("x", "z")])
