"""The fused kernels at sizes that reach every path, `optimize`, and Predictor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opreg
from opreg import core

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _same_numbers_in_any_order():
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def uniform(*shape):
    return rng.uniform(-1, 1, shape).astype(np.float32)


def types(net):
    return [op.type for op in net.op]


def run(net, blobs, **options):
    """Return y, of the optimized net if there are options for that."""
    ws = opreg.Workspace(blobs)
    ws.run(opreg.optimize(net, ws, inputs=["x"], **options) if options else net)
    return ws["y"]


# X, the filter, and arguments.
CONVOLUTIONS = {
    "rows of taps": ((1, 3, 37, 41), (40, 3, 7, 7), {"stride": 2, "pad": 3}),
    "pointwise": ((2, 70, 9, 11), (150, 70, 1, 1), {}),
    "strided pointwise": ((2, 32, 9, 20), (48, 32, 1, 1), {"stride": 2}),
    "a run in several slabs": ((1, 1100, 4, 5), (90, 1100, 1, 2), {}),
    "taps in several slabs": ((1, 130, 9, 20), (80, 130, 3, 3), {"stride": 2, "pad": 1}),
    "many taps": ((1, 16, 9, 15), (5, 16, 7, 7), {"pad": 2}),
    "dilated groups": ((1, 18, 12, 23), (51, 6, 3, 3), {"group": 3, "dilation": 2, "pad": 1}),
    "windows in the padding": ((1, 4, 2, 3), (9, 4, 2, 2), {"pads": [3, 0, 1, 4]}),
    "negative padding": ((1, 4, 12, 24), (9, 4, 1, 1), {"stride": 4, "legacy_pad": 2}),
    "depthwise": ((2, 83, 9, 17), (83, 1, 3, 3), {"group": 83, "pad": 1}),
    "wide depthwise": ((1, 40, 3, 30), (40, 1, 5, 5), {"group": 40, "stride": 2, "pad": 5}),
    "winograd": ((2, 70, 22, 27), (83, 70, 3, 3), {"pad": 1}),
    "winograd without padding": ((1, 32, 18, 13), (32, 32, 3, 3), {}),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_fused_convolution(instruction_set, threads, name):
    x, w, args = CONVOLUTIONS[name]
    blobs = {"x": uniform(*x), "w": uniform(*w), "w2": uniform(*w), "b": uniform(w[0])}
    net = core.Net("net")
    both = net.Sum([net.Conv(["x", "w", "b"], **args), net.Conv(["x", "w2"], **args)])
    net.Clip(both, "y", min=-2.0, max=30.0)
    expected = run(net, {key: value.astype(np.float64) for key, value in blobs.items()})
    results = []
    for count in (1, 3):
        threads(count)
        results.append(run(net, blobs, keep=["y"]))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=2e-5 * np.sqrt(np.prod(w[1:])))


RECTIFIED = {
    "pointwise": ((2, 70, 9, 11), (150, 70, 1, 1), {}),
    "a run in several slabs": ((1, 1100, 9, 11), (90, 1100, 1, 2), {}),
    "taps in several slabs": ((3, 130, 9, 12), (200, 130, 3, 3), {"stride": 2, "pad": 1}),
    "short chunks": ((1, 65, 9, 15), (64, 65, 4, 5), {"pad": 2}),
    "dilated groups": ((2, 128, 8, 7), (134, 64, 3, 3), {"group": 2, "dilation": 2, "pad": 5}),
}


@pytest.mark.parametrize("name", RECTIFIED)
def test_skipping_zeros_changes_no_bit(instruction_set, threads, name):
    x, w, args = RECTIFIED[name]
    ws = opreg.Workspace({"x": np.maximum(uniform(*x) - 0.5, 0), "b": uniform(w[0])})
    ws.update(w=uniform(*w), w2=uniform(*w))
    net = core.Net("net")
    both = net.Sum([net.Conv(["x", "w", "b"], **args), net.Conv(["x", "w2"], **args)])
    net.Clip(both, "y", min=-2.0, max=3.0)
    fused = opreg.optimize(net, ws, inputs=["x"])
    promises = [arg for op in fused.op for arg in op.arg if arg.name == "finite_weights"]
    assert [arg.i for arg in promises] == [1, 1]
    results = set()
    for promised, count in [(1, 1), (1, 3), (0, 1)]:
        threads(count)
        for arg in promises:
            arg.i = promised
        ws.run(fused)
        results.add(ws["y"].tobytes())
    assert len(results) == 1


def test_zero_times_an_infinite_weight_is_still_nan():
    net = core.Net("net")
    net.FC(["x", "w"], "y")
    blobs = {"x": np.zeros((64, 64), np.float32), "w": uniform(64, 64)}
    blobs["w"][5, 7] = np.inf
    assert (np.isnan(run(net, blobs, keep=["y"])) == (np.arange(64) == 5)).all()


@pytest.mark.parametrize(
    "window",
    [{"pad": 1}, {"stride": 2, "pads": [0, 0, 1, 1]}, {"dilation": 2, "pad": 30}, {"stride": 5}],
)
def test_expansion_by_strips_changes_no_bit(threads, window):
    blobs = {"x": uniform(2, 5, 47, 60), "w": uniform(83, 5, 1, 1), "dw": uniform(83, 1, 3, 3)}
    net = core.Net("net")
    net.Conv([net.Relu(net.Conv(["x", "w"]), "wide"), "dw"], "y", group=83, **window)
    assert "FusedExpandDepthwise" in types(
        opreg.optimize(net, opreg.Workspace(blobs), inputs=["x"])
    )
    apart = run(net, blobs, keep=["wide", "y"])
    for count in (1, 3, 8):
        threads(count)
        np.testing.assert_array_equal(run(net, blobs, keep=["y"]), apart)


@pytest.mark.parametrize("channels", [16, 256])
def test_winograd_keeps_its_error_bound_and_can_be_turned_off(channels):
    blobs = {
        "x": rng.integers(-99, 100, (1, channels, 16, 16)),
        "w": rng.integers(-9, 10, (32, channels, 3, 3)),
    }
    blobs = {name: value.astype(np.float32) for name, value in blobs.items()}
    net = core.Net("net")
    net.Conv(["x", "w"], "y", pad=1)
    exact = run(net, blobs)  # Sums of small whole numbers.
    np.testing.assert_array_equal(run(net, blobs, winograd=False), exact)
    assert 0 < np.abs(run(net, blobs, winograd=True) - exact).max() < 1e-5 * np.abs(exact).max()


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -1e9, 3e38])
@pytest.mark.parametrize("places", [[(0, 0)], [(13, 11), (13, 15), (29, 26)], "everywhere"])
def test_an_outlier_spoils_only_the_outputs_that_read_it(outlier, places):
    blobs = {"x": uniform(2, 35, 30, 27), "w": uniform(35, 35, 3, 3) / 2}
    places = np.argwhere(rng.random((30, 27)) < 0.03) if places == "everywhere" else places
    for row, column in places:
        blobs["x"][1, 33, row, column] = outlier
    net = core.Net("net")
    net.Add([net.Conv(["x", "w"], "conv", pad=1), net.Relu("x", "residual")], "y")
    direct = run(net, blobs, winograd=False)
    np.testing.assert_allclose(run(net, blobs, winograd=True), direct, rtol=1e-5, atol=1e-4)


def test_small_weights_are_gathered_into_one_block():
    net, blobs, y = core.Net("net"), {"x": uniform(2, 401)}, "x"
    for i in range(4):
        blobs[f"w{i}"], blobs[f"b{i}"] = uniform(401, 401) / 10, uniform(401)
        y = net.FC([y, f"w{i}", f"b{i}"], "y" if i == 3 else f"h{i}")
    ws = opreg.Workspace(blobs)
    fused = opreg.optimize(net, ws)
    ws.run(fused)
    np.testing.assert_allclose(ws["y"], run(net, blobs), atol=1e-4)
    weights = [ws.view(name) for op in fused.op for name in op.input[1:]]
    starts = [w.ctypes.data for w in weights]
    assert all(start % 64 == 0 for start in starts)
    assert max(starts) - min(starts) < sum(w.nbytes for w in weights)


def test_nan_passes_through_a_fused_relu():
    net = core.Net("net")
    net.Relu(net.FC(["x", "w"]), "y")
    blobs = {"x": np.float32([[np.nan, 1], [1, 1]]), "w": uniform(20, 2)}
    np.testing.assert_allclose(run(net, blobs, keep=["y"]), run(net, blobs), atol=1e-6)


def block():
    """Return a residual block with a classifier, and its weights."""
    net = core.Net("block")
    y = net.Conv(["x", "w"], "conv", pad=1)
    y = net.Relu(net.SpatialBN([y, "gain", "shift", "mean", "variance"], "bn", is_test=1), "bn")
    y = net.Add([net.Conv([y, "w"], "conv2", pad=1), "x"], "sum")
    y = net.MaxPool(net.Relu(y, y), "pool", global_pooling=1)
    net.AddExternalOutput(net.FC([y, "fc_w", "fc_b"], "y"))
    weights = {name: uniform(8) + 2 for name in ("gain", "shift", "mean", "variance")}
    return net, {**weights, "w": uniform(8, 8, 3, 3), "fc_w": uniform(10, 8), "fc_b": uniform(10)}


def test_a_block_is_fused_and_converted_once_each_way():
    net, weights = block()
    fused = opreg.optimize(net, opreg.Workspace(weights))
    assert types(fused) == [
        "NCHW2NHWC",
        "FusedConv",
        "FusedConv",
        "MaxPool",
        "NHWC2NCHW",
        "FusedFC",
    ]
    assert fused.op[2].output[0] == fused.op[2].input[3]
    assert fused.external_input[0] == "x"
    assert list(fused.external_output) == ["y"]


def test_a_blob_that_was_optimized_away_is_never_stale():
    net, weights = block()
    ws = opreg.Workspace({**weights, "x": uniform(1, 8, 5, 5)})
    ws.run(net)
    ws.run(opreg.optimize(net, ws, keep=["y", "bn"]))
    assert ws["bn"].shape == (1, 8, 5, 5)
    with pytest.raises(opreg.Error, match="no blob 'conv'"):
        ws["conv"]


def test_a_change_to_a_baked_weight_is_refused():
    net, weights = block()
    ws = opreg.Workspace({**weights, "x": uniform(1, 8, 5, 5)})
    fused = ws.create_net(opreg.optimize(net, ws))
    with pytest.raises(opreg.Error, match="'mean' is frozen"):
        ws["mean"] = uniform(8)
    with pytest.raises(opreg.Error, match="'w' is frozen"):
        ws.run(core.CreateOperator("Relu", ["w"], ["w"]))
    with pytest.raises(ValueError, match="read-only"):
        ws.view("w")[...] = 0
    np.testing.assert_array_equal(ws["w"], weights["w"])

    del ws["w"]
    ws["w"] = weights["w"] = uniform(8, 8, 3, 3)
    with pytest.raises(opreg.Error, match="no value"):
        fused.run()
    ws.run(opreg.optimize(net, ws))
    np.testing.assert_allclose(ws["y"], run(net, {**weights, "x": ws["x"]}), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("how", ["shared", "viewed", "aliased"])
def test_a_change_through_shared_memory_takes_effect(how):
    net, weights = block()
    ws, w = opreg.Workspace({**weights, "x": uniform(1, 8, 5, 5)}), weights["w"]
    if how == "shared":
        ws.share("w", w)
    elif how == "aliased":
        ws.run(core.CreateOperator("Alias", "w", "other"))
    else:
        w = ws.view("w")
    fast = ws.create_net(opreg.optimize(net, ws, inputs=["x"]))
    (ws.view("other") if how == "aliased" else w)[...] = weights["w"] = uniform(8, 8, 3, 3)
    fast.run()
    np.testing.assert_allclose(ws["y"], run(net, {**weights, "x": ws["x"]}), rtol=1e-4, atol=1e-3)


def test_a_read_only_shared_weight_is_packed():
    net, weights = block()
    ws = opreg.Workspace({**weights, "x": uniform(1, 8, 5, 5)})
    weights["w"].flags.writeable = False
    ws.share("w", weights["w"])
    assert "FusedConv" in [op.type for op in opreg.optimize(net, ws).op]


def test_strings_are_folded_too():
    net = core.Net("net")
    net.Gather([net.Const([b"a\0", b"b"]), "x"], "y")
    (y,) = opreg.Predictor(core.Net("init"), net).run([np.array([0])])
    assert y.tolist() == [b"a\0"]


def test_a_change_to_any_other_weight_takes_effect():
    net = core.Net("net")
    net.Mul(["x", "w"], "y")
    ws = opreg.Workspace({"x": np.float32([2]), "w": np.float32([3])})
    optimized = opreg.optimize(net, ws)
    ws["w"] = np.float32([5])
    ws.run(optimized)
    assert ws["y"] == 10


def test_a_net_that_may_touch_any_blob_is_left_alone():
    net, weights = block()
    net.Python(lambda inputs, outputs: None)(["y"], [])
    assert opreg.optimize(net, opreg.Workspace(weights)) == net.Proto()


def test_names_that_the_net_lacks_are_refused():
    net, weights = block()
    with pytest.raises(opreg.Error, match="no input 'image'"):
        opreg.optimize(net, opreg.Workspace(weights), inputs=["image"])
    with pytest.raises(opreg.Error, match="neither reads nor writes 'z'"):
        opreg.optimize(net, opreg.Workspace(weights), keep=["z"])


def predictor_of(net, weights, **options):
    init = core.Net("init")
    for name, value in weights.items():
        init.GivenTensorFill([], name, shape=value.shape, values=value)
    return opreg.Predictor(init, net, **options)


def test_one_predictor_serves_threads_and_shapes():
    net, weights = block()
    predictor = predictor_of(net, weights)
    images = [uniform(n % 3, 8, 3 + n, 20 - n) for n in range(12)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: predictor.run([x])[0], images * 3))
    assert "FusedConv" in types(predictor.net)
    for x, y in zip(images * 3, results, strict=True):
        np.testing.assert_allclose(y, run(net, {**weights, "x": x}), rtol=1e-4, atol=1e-2)


def test_placeholders_are_not_taken_for_weights():
    net = core.Net("net")
    net.Add([net.Negative("a"), net.Negative("b")], "y")
    one = np.ones(1, np.float32)
    assert predictor_of(net, {"a": one, "b": one}).run([2 * one, 3 * one]) == [-5]

    predictor = predictor_of(net, {"a": one, "b": one})
    assert predictor.run([2 * one]) == [-3]
    with pytest.raises(opreg.Error, match=r"cannot feed 'b'.*`inputs`"):
        predictor.run([2 * one, 3 * one])

    predictor = predictor_of(net, {"a": one, "b": one}, inputs=["a", "b"])
    assert predictor.run({"b": 3 * one}) == [-4]
    assert predictor.run({"a": 2 * one}) == [-3]


def test_a_predictor_reports_errors_in_terms_of_the_net_as_written():
    predictor = predictor_of(*block())
    with pytest.raises(opreg.Error, match=r"^Conv \(operator 0 of net 'block.*'x'"):
        predictor.run([uniform(1, 7, 5, 5)])
    with pytest.raises(opreg.Error, match="'x' is missing"):
        predictor.run({})


def test_an_error_in_the_data_says_that_the_net_was_optimized():
    net = core.Net("net")
    net.Gather(["table", net.Add(["x", "x"], "twice")], "y")
    with pytest.raises(opreg.Error, match=r"(?s)has 14 .* This is the optimized net"):
        predictor_of(net, {"table": uniform(9)}).run([np.int64([7])])


def test_a_bare_array_is_not_taken_for_a_list_of_inputs():
    net = core.Net("net")
    net.Relu("x", "y")
    with pytest.raises(opreg.Error, match="in a list or a dict, got ndarray"):
        predictor_of(net, {}).run(uniform(1, 3))


def test_one_name_needs_no_list():
    net = core.Net("net")
    net.Relu(net.Negative("image", "negated"), "y")
    assert predictor_of(net, {}, inputs="image", outputs="negated").run([np.ones(1)]) == [-1]
    assert types(opreg.optimize(net, opreg.Workspace(), inputs="image", keep="negated")) == [
        "Negative"
    ]


def test_optimizing_can_be_turned_off():
    net, weights = block()
    predictor = predictor_of(net, weights, optimize=False)
    x = uniform(1, 8, 5, 5)
    np.testing.assert_array_equal(predictor.run([x])[0], run(net, {**weights, "x": x}))
    assert len(predictor.profile([x])) == len(net.Proto().op)
