"""What the records of the integer operators do not reach: extreme values, and many tiles."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opreg
from opreg import core, ops, workspace
from opreg.cli import main
from opreg.io import save_net
from opreg.testing.backends import all_backends
from opreg.testing.reference.quantization.codes import conv_integer

CPUS = [backend for backend in all_backends() if backend.device == "cpu"]


def codes(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8).view(dtype)


@pytest.mark.parametrize(
    "pair", [(127, 127), (-128, -128), (64, 65), (64, 64), (-128, 0), (127, -128)]
)
def test_sums_never_saturate(instruction_set, pair):
    w = np.tile(np.int8(pair)[:, None], (2048, 19))
    y = ops.MatMulInteger(np.full((7, 4096), 255, np.uint8), w)
    assert_array_equal(y, np.full((7, 19), 2048 * 255 * sum(pair)))


@pytest.mark.parametrize(
    ("image", "filters", "args"),
    [
        ((2, 13, 11, 64), (150, 1, 1, 64), {}),
        ((1, 23, 23, 3), (64, 7, 7, 3), {"stride": 2, "pad": 3}),
        ((3, 9, 9, 520), (130, 3, 3, 520), {"pad": 1}),
        ((1, 12, 12, 16), (160, 3, 3, 8), {"group": 2, "dilation": 2, "pad": 2}),
        ((2, 9, 9, 150), (150, 3, 3, 1), {"group": 150, "pad": 1}),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_layers_of_many_bands_and_panels(image, filters, args, dtype):
    inputs = codes(*image, dtype=dtype), codes(*filters), dtype(77), codes(filters[0])
    expected = conv_integer(*inputs, order="NHWC", **args)
    for backend in CPUS:
        with backend.active():
            assert_array_equal(
                ops.ConvInteger(*inputs, order="NHWC", **args), expected, str(backend)
            )


def test_weights_whose_sums_could_overflow_are_refused():
    ops.PackIntegerFilter(np.full((1, 65793), -128, np.int8))
    with pytest.raises(opreg.Error, match="overflows 32 bits"):
        ops.PackIntegerFilter(np.full((1, 65794), -128, np.int8))


def test_halves_round_to_even_before_the_zero_point_is_added(instruction_set):
    x = np.float32([0.25, 0.75, 1.25, -0.25, -0.75, np.inf, -np.inf, 1e30, np.nan])
    y = ops.QuantizeLinear(x, np.float32(0.5), np.int8(3))
    assert y.tolist() == [3, 5, 5, 3, 1, 127, -128, 127, -128]


@pytest.mark.parametrize("odd", [np.nan, -np.nan, np.inf])
def test_dynamic_quantization_hides_no_nan_or_infinity(instruction_set, odd):
    x = np.ones(70, np.float32)
    x[37] = odd
    assert np.isnan(ops.DequantizeLinear(*ops.DynamicQuantizeLinear(x))[0])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_max_pooling_of_codes(instruction_set, dtype):
    x, args = codes(2, 7, 9, 70, dtype=dtype), {"kernel": 3, "stride": 2, "pad": 1, "order": "NHWC"}
    assert_array_equal(ops.MaxPool(x, **args), ops.MaxPool(x.astype(np.float32), **args))


def int8_model():
    init, net = core.Net("init"), core.Net("predict")
    weights = {"shape": [1, 1, 1, 2], "values": bytes([12, 9]), "Y_zero_point": 10}
    init.Int8GivenTensorFill([], "w", Y_scale=0.5, **weights)
    init.Int8GivenIntTensorFill([], "b", shape=[1], values=[4], Y_scale=0.25)
    net.Int8Quantize("x", "q", Y_scale=0.5)
    net.Int8Conv(["q", "w", "b"], "q", kernel=1, order="NHWC", Y_scale=0.25, Y_zero_point=8)
    net.Int8Relu("q", "q")
    net.Int8Dequantize("q", "y")
    return init, net


def test_a_predictor_runs_an_int8_net_on_any_shape():
    predictor = opreg.Predictor(*int8_model())
    for batch in 1, 3:
        x = np.tile(np.float32([[4, 2], [1, 6]]), (batch, 1, 1, 1))
        assert predictor.run([x])[0].ravel().tolist() == [4, 0] * batch


def test_the_command_line_gives_the_real_values_of_an_int8_output(in_a_temporary_folder):
    for net, name in zip(int8_model(), ["init.pb", "net.pb"], strict=True):
        save_net(net.Proto(), name)
    np.save("x.npy", np.float32([[[[4, 2]]]]))
    main(["run", "init.pb", "net.pb", "--input", "x=x.npy", "--output", "q", "-o", "q.npy"])
    assert np.load("q.npy").item() == 4


def test_exporting_an_int8_net_names_its_operators():
    exporting = pytest.importorskip("opreg.onnx")
    init, net = (each.Proto() for each in int8_model())
    with pytest.raises(opreg.Error, match="cannot be exported: Int8Conv, Int8Dequantize, Int8Q"):
        exporting.export_model(init, net, {"x": np.ones((1, 1, 1, 2), np.float32)})


def test_int8_tensors_are_fetched_fed_and_serialized():
    workspace.RunNetOnce(int8_model()[0])
    assert workspace.FetchInt8BlobRealVal("w").ravel().tolist() == [1, -0.5]
    for name in "w", "b":
        workspace.DeserializeBlob("loaded", workspace.SerializeBlob(name))
        workspace.FeedBlob("fed", workspace.FetchInt8Blob("loaded"))
        data, *coding = workspace.FetchBlob("fed")
        assert_array_equal(data, workspace.FetchBlob(name).data, strict=True)
        assert coding == ([0.5, 10] if name == "w" else [0.25, 0])
    workspace.FeedBlob("x", np.ones(2))
    with pytest.raises(opreg.Error, match="not an Int8 tensor"):
        workspace.FetchInt8Blob("x")
