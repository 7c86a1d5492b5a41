"""What imported models compute, beyond ONNX's suite: whole nets, gradients and corner cases."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import model_of, normal, residual_network, run

from opreg import Workspace, core
from opreg.graph.dataflow import all_operators
from opreg.testing.tolerances import assert_same

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402

from opreg.onnx import backend, import_model  # noqa: E402


def test_a_cnn_is_fused_and_takes_any_size():
    model = residual_network()
    prepared = backend.prepare(model)
    types = [op.type for op in prepared.predictor.net.op]
    assert [each for each in types if each.startswith("Fused")] == ["FusedConv"] * 2 + ["FusedFC"]
    assert {"SpatialBN", "Relu", "Sum", "Add", "Clip"}.isdisjoint(types)
    for x in (normal(1, 4, 5, 7), normal(3, 4, 9, 2)):
        (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
        assert_allclose(prepared.run({"x": x})["y"], expected, rtol=1e-4, atol=1e-4)


def test_max_roi_pool():
    model = model_of("""g (float[1, 1, 4, 4] x, float[1, 5] rois) => (float[1, 1, 1, 2] y) {
        y = MaxRoiPool <pooled_shape = [1, 2], spatial_scale = 0.5> (x, rois)
    }""")
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    assert run(model, x, np.float32([[0, 0, 0, 6, 2]]))[0].tolist() == [[[[5, 7]]]]


def test_pools_over_four_axes():
    model = model_of("""g (float[1, 2, 4, 3, 5, 4] x)
        => (float[1, 2, 2, 2, 2, 3] y, float[1, 2, 1, 1, 1, 1] mean, float[1, 2, 4, 3, 5, 4] back) {
        y, i = MaxPool <kernel_shape = [2, 2, 3, 2], strides = [2, 1, 2, 1]> (x)
        mean = GlobalAveragePool (y)
        shape = Shape (x)
        back = MaxUnpool <kernel_shape = [2, 2, 3, 2], strides = [2, 1, 2, 1]> (y, i, shape)
    }""")
    x = normal(1, 2, 4, 3, 5, 4)
    y, mean, back = run(model, x)
    windows = np.lib.stride_tricks.sliding_window_view(x, (1, 1, 2, 2, 3, 2))[:, :, ::2, :, ::2]
    assert_array_equal(y, windows.max(tuple(range(6, 12))))
    assert_allclose(mean, y.mean((2, 3, 4, 5), keepdims=True), rtol=1e-5)
    assert_array_equal(back, np.where(np.isin(x, y), x, 0))


def test_nearest_upsampling_stays_channels_last():
    text = """net (float[1, 2, 3, 5] x) => (float[1, 2, 6, 20] y) {
        a = Conv (x, w)
        b = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> (a, , s)
        y = Conv (b, w)
    }"""
    model, x = model_of(text, w=normal(2, 2, 1, 1), s=np.float32([1, 1, 2, 4])), normal(1, 2, 3, 5)
    prepared = backend.prepare(model)
    assert [op.type for op in prepared.predictor.net.op].count("NCHW2NHWC") == 1
    assert_allclose(prepared.run(x), ReferenceEvaluator(model).run(None, {"x": x}), atol=1e-5)


def test_the_nets_declare_their_inputs_and_outputs():
    _, net = import_model(residual_network().SerializeToString())
    assert (net.external_input[0], net.external_output) == ("x", ["y"])
    assert [(t.name, t.data_type, t.dims) for t in net.arg[0].tensors] == [
        ("x", 1, [-1, 4, -1, -1])
    ]


def test_operators_keep_the_names_of_their_nodes():
    model = model_of("""net (float[2] x, bool c) => (float[2] y) {
        [shrink] a = Shrink (x)
        [choice] y = If (c) <
            then_branch = t () => (u) { [negate] u = Neg (a) },
            else_branch = e () => (v) { v = Abs (a) }>
    }""")
    *expanded, choice = import_model(model).predict_net.op
    assert {op.name for op in expanded} == {"shrink"}
    names = {op.type: op.name for op in all_operators([choice])}
    assert names == {"If": "choice", "Negative": "negate", "Abs": "choice", "Copy": "choice"}


def gated_halves():
    text = """net (double[n, 4] x) => (double[n, 6] y) {
        h = MatMul (x, w)
        two = Constant <value_int = 2> ()
        one = Constant <value_int = 1> ()
        halves = SplitToSequence <axis = 1> (h, two)
        second = SequenceAt (halves, one)
        gate = Tanh (second)
        all = SequenceInsert (halves, gate, one)
        y = ConcatFromSequence <axis = 1> (all)
    }"""
    return model_of(text, w=normal(4, 4, dtype=np.float64))


def attention():
    text = """net (double[n, 3, 4] x) => (double[n, 3, 4] y) {
        normed = LayerNormalization (x, scale, bias)
        q = Einsum <equation = "bti,ij->btj"> (normed, w)
        mixed = Attention <q_num_heads = 2, kv_num_heads = 2, is_causal = 1> (q, normed, x)
        sizes = Shape <start = 1> (x)
        remainders = Mod (sizes, sizes)
        offsets = CastLike (remainders, x)
        offset = ReduceSum (offsets)
        y = Add (mixed, offset)
    }"""
    scale, bias = normal(2, 4, dtype=np.float64)
    return model_of(text, 23, scale=scale, bias=bias, w=normal(4, 4, dtype=np.float64))


@pytest.mark.parametrize(
    ("model", "shape", "weights"),
    [
        (residual_network(np.float64), (2, 4, 3, 3), "w1 scale bias w2 w3 b3"),
        (gated_halves(), (3, 4), "w"),
        (attention(), (2, 3, 4), "scale bias w"),
    ],
    ids=["cnn", "sequence", "attention"],
)
def test_gradients_match_differences(model, shape, weights):
    init_net, predict_net = import_model(model)
    net = core.Net(predict_net)
    gradients = net.AddGradientOperators([net.SumSqrElements("y", "loss")])
    workspace = Workspace({"x": normal(*shape, dtype=np.float64)})
    workspace.run(init_net)
    for name in weights.split():
        value, losses = workspace[name], []
        direction = normal(*value.shape, dtype=np.float64)
        for step in (1e-6, -1e-6, 0):
            workspace[name] = value + step * direction
            workspace.run(net)
            losses.append(workspace["loss"])
        slope = np.sum(workspace[gradients[name]] * direction)
        assert_allclose(slope, (losses[0] - losses[1]) / 2e-6, rtol=1e-5)


def test_opset_10_rounds_up_where_nearest_resizing_shrinks():
    text = "net (float[1, 1, 1, 4] x) => (float[1, 1, 2, 2] y) { y = Resize (x, scales) }"
    model = model_of(text, 10, scales=np.float32([1, 1, 2, 0.6]))
    assert run(model, np.float32([[[[1, 2, 3, 4]]]]))[0].tolist() == [[[[1, 3], [1, 3]]]]


def test_a_backward_slice_starts_no_earlier_than_the_first_element():
    node = onnx.helper.make_node("Slice", ["x", "starts", "ends", "", "steps"], ["y"])
    for start, expected in (-2, [8, 7]), (-5, [7]):
        bounds = np.int32([[start], [-9], [-1]])
        assert backend.run_node(node, [np.int64([7, 8, 9]), *bounds]).y.tolist() == expected


def test_functions_take_attributes_defaults_and_absent_inputs():
    model = model_of("""net (float[n] x) => (float[n] y) {
            half = own.Leak (x)
            y = own.Leak <slope = 0.25> (half)
        }
        <domain: "own", opset_import: ["" : 21]>
        Leak <slope: float = 0.5> (x, least) => (y) {
            leaked = LeakyRelu <alpha: float = @slope> (x)
            y = Clip (leaked, least)
        }""")
    assert run(model, np.float32([-8, 8]))[0].tolist() == [-1, 8]


def test_softmax_follows_the_opset():
    text = "net (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = Softmax <axis = 1> (x) }"
    x = np.zeros((1, 2, 2), np.float32)
    assert [run(model_of(text, opset), x)[0].max() for opset in (11, 13)] == [0.25, 0.5]


def test_outputs_may_be_inputs_weights_or_copies():
    w = normal(2)
    outputs = run(model_of("net (float[2] x) => (float[2] x, float[2] w) {}", w=w), -w)
    assert_array_equal(outputs, [-w, w])
    text = "net (float[2] x) => (float[2] a, float[2] b) { a = Neg (x)  b = Identity (a) }"
    assert_array_equal(run(model_of(text), w), [-w, -w])


def test_sparse_initializers():
    model = model_of("net (float[2, 2] x) => (float[2, 2] y) { y = Add (x, w) }")
    values = onnx.numpy_helper.from_array(np.float32([5]), "w")
    indices = onnx.numpy_helper.from_array(np.int64([[1, 0]]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 2]))
    assert run(model, np.zeros((2, 2), np.float32))[0].tolist() == [[0, 0], [5, 0]]


def test_run_node_and_devices():
    node = onnx.helper.make_node("Clip", ["x", "", "most"], ["y"])
    assert backend.run_node(node, [np.int32([1, 9]), np.int32(4)]).y.tolist() == [1, 4]
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA:0")


def test_multinomial_follows_its_logits():
    node = onnx.helper.make_node("Multinomial", ["x"], ["y"], sample_size=4000, seed=1.0)
    (samples,) = backend.run_node(node, [np.log(np.float32([[1, 3]]))])
    assert samples.dtype == np.int32 and abs(samples.mean() - 0.75) < 0.03


def test_bernoulli_gives_one_with_the_given_probability():
    node = onnx.helper.make_node("Bernoulli", ["p"], ["y"], seed=1.0)
    (samples,) = backend.run_node(node, [np.tile(np.float32([0, 0.9, 1]), (4000, 1))])
    assert samples.dtype == np.float32
    assert_allclose(samples.mean(0), [0, 0.9, 1], rtol=0.03)


def test_dropout_in_training_scales_what_it_keeps():
    node = onnx.helper.make_node("Dropout", ["x", "ratio", "training"], ["y", "mask"], seed=1)
    y, mask = backend.run_node(node, [np.ones(4000), np.float32(0.75), np.bool_(True)])
    assert abs(mask.mean() - 0.25) < 0.03
    assert_array_equal(y, 4 * mask)


def test_stft_takes_a_real_signal_without_its_last_axis():
    """As PyTorch exports it."""
    text = """net (float[n, samples] x) => (float[n, frames, 5, 2] y) {
        step = Constant <value_int = 4> ()
        y = STFT (x, step, window)
    }"""
    x, window = normal(2, 20), normal(8)
    spectra = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 8, 1)[:, ::4] * window)
    (y,) = run(model_of(text, window=window), x)
    assert_allclose(y, np.stack([spectra.real, spectra.imag], -1), atol=1e-5)


def test_an_integer_product_is_exact_beyond_float32():
    text = """net (uint8[n, k] x) => (int32[n, 16] y) { y = MatMulInteger (x, w, , zero) }"""
    model = model_of(text, w=np.full((259, 16), 127, np.int8), zero=np.int8(-128))
    (y,) = run(model, np.full((2, 259), 255, np.uint8))
    assert_same(y, np.full((2, 16), 259 * 255**2, np.int32), "y")
