"""What ONNX's suite leaves out: whole models, control flow, files, gradients and errors."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opreg
from opreg import Workspace, core
from opreg.testing.tolerances import assert_same

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402

from opreg.onnx import backend, import_model  # noqa: E402


def model_of(text, opset=21, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "own" : 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def run(model, *inputs):
    return backend.run_model(model, inputs)


def residual_network(dtype=np.float32):
    text = """net (T[n, 4, h, w] x) => (T[n, 8] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, w1)
        bn = BatchNormalization (c, scale, bias, mean, var)
        r = Relu (bn)
        c2 = Conv (r, w2)
        s = Sum (c2, r)
        zero = Constant <value = T {0}> ()
        six = Constant <value = T {6}> ()
        clipped = Clip (s, zero, six)
        pooled = GlobalAveragePool (clipped)
        batch = Shape <end = 1> (pooled)
        rest = Constant <value_ints = [-1]> ()
        shape = Concat <axis = 0> (batch, rest)
        flat = Reshape (pooled, shape)
        kept = Dropout (flat)
        y = Gemm <transB = 1> (kept, w3, b3)
    }""".replace("T", "float" if dtype == np.float32 else "double")
    shapes = {"w1": (6, 4, 3, 3), "w2": (6, 6, 1, 1), "w3": (8, 6), "b3": (8,)}
    weights = {name: normal(*shape, dtype=dtype) for name, shape in shapes.items()}
    statistics = np.abs(normal(4, 6, dtype=dtype)) + 0.5
    names = ("scale", "bias", "mean", "var")
    return model_of(text, **weights, **dict(zip(names, statistics, strict=True)))


def test_a_cnn_is_fused_and_takes_any_size():
    model = residual_network()
    prepared = backend.prepare(model)
    types = [op.type for op in prepared.predictor.net.op]
    assert [each for each in types if each.startswith("Fused")] == ["FusedConv"] * 2 + ["FusedFC"]
    assert {"SpatialBN", "Relu", "Sum", "Add", "Clip"}.isdisjoint(types)
    for x in (normal(1, 4, 5, 7), normal(3, 4, 9, 2)):
        (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
        assert_allclose(prepared.run({"x": x})["y"], expected, rtol=1e-4, atol=1e-4)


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


FIBONACCI = """net (int64 count, float limit) => (float a, float[n, 1] history) {
    one = Constant <value_float = 1.0> ()
    yes = Constant <value = bool {1}> ()
    a, b, history = Loop (count, yes, one, one) <
        body = step (i, on, p, q) => (more, q, sum, float[1] row) {
        sum = Add (p, q)
        more = Less (sum, limit)
        axes = Constant <value_ints = [0]> ()
        row = Unsqueeze (p, axes)
    }>
}"""


@pytest.mark.parametrize("first_condition", ["yes", '""'])
def test_a_loop_stops_at_its_count_or_its_condition(first_condition):
    prepared = backend.prepare(model_of(FIBONACCI.replace("yes,", f"{first_condition},")))
    for count, limit, steps in [(9, 1e9, 9), (0, 1e9, 0), (99, 10, 5), (1, 1e9, 1)]:
        numbers = np.float32([1, 1, 2, 3, 5, 8, 13, 21, 34, 55])
        last, history = prepared.run([np.int64(count), np.float32(limit)])
        assert last == numbers[steps]
        assert_same(history, numbers[:steps, None], "the result")


def test_a_loop_swaps_and_grows_states_and_holds_an_if():
    model = model_of("""net (int64 count, float[n] x, float[m] y) => (float[p] u, float[q] v) {
        u, v = Loop (count, "", x, y) <body = step (i, on, a, b) => (on, b, next) {
            two = Constant <value_int = 2> ()
            parity = Mod (i, two)
            odd = Cast <to = 9> (parity)
            next = If (odd) <
                then_branch = t () => (longer) { longer = Concat <axis = 0> (a, x) },
                else_branch = e () => (same) { same = Identity (a) }>
        }>
    }""")
    u, v = run(model, np.int64(4), np.float32([1]), np.float32([2, 3]))
    assert (u.tolist(), v.tolist()) == ([1], [2, 3, 1, 1])


def test_scan_follows_axes_and_directions():
    model = model_of("""net (float[2] first, float[2, n] x) => (float[2] total, float[2, n] sums) {
        total, sums = Scan (first, x) <
            num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (before, column) => (after, after) { after = Add (before, column) }>
    }""")
    x = normal(2, 37)
    total, sums = run(model, np.zeros(2, np.float32), x)
    assert_allclose(sums, x[:, ::-1].cumsum(1)[:, ::-1], rtol=1e-6)
    assert_array_equal(total, sums[:, 0])


def test_an_embedding_bag_gathers_a_sequence_in_a_loop():
    """As PyTorch writes it."""
    text = """net (int64[n] ids, int64[m] offsets) => (float[p, 3] y) {
        one = Constant <value_ints = [1]> ()
        zero = Constant <value_ints = [0]> ()
        rows = Gather (table, ids)
        bounds = Shape (offsets)
        count = Sub (bounds, one)
        none = SequenceEmpty ()
        bags = Loop (count, "", none) <body = step (i, on, before) => (on, after) {
            at = Reshape (i, one)
            next = Add (at, one)
            start = Gather (offsets, at)
            end = Gather (offsets, next)
            mine = Slice (rows, start, end)
            bag = ReduceSum (mine, zero)
            after = SequenceInsert (before, bag)
        }>
        y = ConcatFromSequence <axis = 0> (bags)
    }"""
    prepared, ids = backend.prepare(model_of(text, table=normal(9, 3))), np.int64([4, 1, 1, 8, 0])
    for offsets in [0, 2, 2, 5], [0, 5]:
        bags = [normal(9, 3)[each].sum(0) for each in np.split(ids, offsets[1:-1])]
        assert_allclose(prepared.run([ids, np.int64(offsets)]).y, bags, atol=1e-6)
    with pytest.raises(opreg.Error, match="the sequence is empty"):
        prepared.run([ids, np.int64([0])])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("split", [np.int64(2), np.int32([1, 0, 4])], ids=["size", "sizes"])
def test_a_sequence_is_split_edited_and_joined(axis, split):
    text = f"""net (float[a, b, c] x, int64 at) => (float[d, e, f] y, float[g, h, i] item) {{
        parts = SplitToSequence <axis = {axis}> (x, split)
        item = SequenceAt (parts, at)
        others = SequenceErase (parts, at)
        front = Constant <value_int = 0> ()
        moved = SequenceInsert (others, item, front)
        y = ConcatFromSequence <axis = {axis}> (moved)
    }}"""
    prepared = backend.prepare(model_of(text, split=split))
    x = np.moveaxis(normal(5, 2, 3), 0, axis)
    for at in 0, 1, -1:
        parts = np.split(x, [1, 1] if split.ndim else [2, 4], axis)
        item = parts.pop(at)
        y, got = prepared.run([x, np.int64(at)])
        assert_same(got, item, "the result")
        assert_same(y, np.concatenate([item, *parts], axis), "the result")
    with pytest.raises(opreg.Error, match="SequenceAt: the position is out of range"):
        prepared.run([x, np.int64(3)])


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
def test_a_sequence_is_mapped_chosen_and_stacked(axis):
    text = f"""net (double[a, b, c] x, bool negate) => (double[d, e, f] y) {{
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)
        chosen = If (negate) <
            then_branch = t () => (negated) {{
                negated = SequenceMap (parts) <body = each (double[a, c] p) => (double[a, c] q) {{
                    q = Neg (p)
                }}>
            }},
            else_branch = e () => (same) {{ same = Identity (parts) }}>
        y = ConcatFromSequence <axis = {axis}, new_axis = 1> (chosen)
    }}"""
    prepared, x = backend.prepare(model_of(text)), normal(2, 3, 4, dtype=np.float64)
    for negate in True, False:
        expected = np.moveaxis(-x if negate else x, 1, axis)
        assert_same(prepared.run([x, np.bool_(negate)]).y, expected, "the result")


def test_only_what_follows_a_loop_can_be_trained():
    text = """net (float[2] x, int64 count) => (float[2] y) {
        looped = Loop (count, "", x) <body = step (i, on, a) => (on, b) { b = Add (a, a) }>
        y = Mul (looped, w)
    }"""
    init_net, predict_net = import_model(model_of(text, w=normal(2)))
    with pytest.raises(opreg.Error, match=r"While has no gradient .*'looped'"):
        core.Net(predict_net).AddGradientOperators(["y"])
    net, after = core.Net(predict_net), [op.type for op in predict_net.op].index("While") + 1
    gradient = net.AddGradientOperators(["y"], skip=after)["w"]
    workspace = Workspace({"x": np.float32([1, 3]), "count": np.int64(2)})
    workspace.run([*init_net.op, *net.Proto().op])
    assert workspace[gradient].tolist() == [4, 12]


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


def test_an_initializer_may_be_a_default():
    text = "net (float[2] x, int64[1] shape) => (float[n] y) { y = Expand (x, shape) }"
    model, x = model_of(text, shape=np.int64([1])), normal(1)
    assert run(model, x)[0].shape == (1,)
    assert backend.prepare(model, inputs=["x", "shape"]).run([x, np.int64([3])])[0].shape == (3,)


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


def save_with_external_weight(folder, **entries):
    model = model_of("net (float[2] x) => (float[2] y) { y = Add (x, w) }")
    weight = model.graph.initializer.add(name="w", dims=[2], data_type=1, data_location="EXTERNAL")
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.fixture
def folder(tmp_path):
    """A model's folder, with the same data within it and beside it."""
    (tmp_path / "model").mkdir()
    for path in ("outside.bin", "model/inside.bin"):
        np.float32([1, 2, 3]).tofile(tmp_path / path)
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    (tmp_path / "model/up").symlink_to(tmp_path)
    return tmp_path / "model"


def test_external_data(folder):
    path = save_with_external_weight(folder, location="inside.bin", offset=4, length=8)
    assert run(path, np.zeros(2, np.float32))[0].tolist() == [2, 3]
    with pytest.raises(opreg.Error, match="import the model by its path"):
        import_model(path.read_bytes())


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("../outside.bin", {}, "outside the model's folder"),
        ("{}/outside.bin", {}, "outside the model's folder"),
        ("link.bin", {}, "outside the model's folder"),
        ("up/outside.bin", {}, "outside the model's folder"),
        ("missing.bin", {}, "not a file"),
        ("inside.bin", {"offset": 8}, "does not have 8 bytes at offset 8"),
        ("inside.bin", {"offset": -4}, "does not have 8 bytes at offset -4"),
        ("inside.bin", {"length": 12}, "needs 8 bytes, but its length is 12"),
    ],
)
def test_bad_external_data(folder, location, entries, message):
    path = save_with_external_weight(folder, location=location.format(folder.parent), **entries)
    with pytest.raises(opreg.Error, match=rf"model\.onnx: cannot read the tensor 'w'.*{message}"):
        import_model(path)


def test_unsupported_operators_are_listed_together():
    model = model_of("""net (float[1, 1, 1] x, bool c) => (float[n] y) {
        a = own.Mystery (x)
        b = TensorScatter (a, a, a)
        r = RNN <clip = 1.0> (x, x, x)
        y = If (c) <
            then_branch = t () => (u) { u = StringConcat (b, b) },
            else_branch = e () => (v) { v = Cast <to = 17> (r) }>
    }""", 24)  # fmt: skip
    with pytest.raises(opreg.Error) as caught:
        import_model(model)
    assert str(caught.value).endswith(
        ": own.Mystery, RNN (clip), StringConcat, Cast (float8e4m3fn tensors)"
    )
    assert not backend.is_compatible(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu (z)", r"Relu \(computing \['y'\]\): 'z' is read, but"),
        ("y = Add (x)", "number of inputs must be at least 2, got 1"),
        ("y = Concat (x, x)", "the attribute 'axis' is required"),
        ("y = Softmax <axis = 1.5> (x)", "'axis' must be of type INT"),
        ("y = Relu <slope = 1> (x)", "has no attribute 'slope'"),
        ("y = Relu (x)  y = Neg (x)", "defines 'y' more than once"),
        ('y = Einsum <equation = "i->j"> (x)', "labels of the result"),
        ("y = OneHot <axis = -99> (x, x, x)", "axis -99 is out of range"),
        ("y = own.Forever (x)", "nest more than 48 deep"),
        ("i = Constant <value = int64[1, 1] {2}> ()  y = GatherND (x, i)", "out of range"),
        ("y = ConcatFromSequence <axis = 0> (x)", "expected a sequence, got a tensor"),
        ("s = SequenceConstruct (x)  y = Relu (s)", "expected a tensor, got a sequence"),
        ("y = SequenceConstruct (x)", "does not support: sequence values as outputs"),
        (
            "t = Concat <axis = 0> (x, x)  s = SequenceConstruct (x, t)"
            "y = ConcatFromSequence <axis = 0, new_axis = 1> (s)",
            "its tensors differ in shape",
        ),
        ("k = Constant <value_ints = [3]> ()  y, i = TopK (x, k)", "k exceeds"),
    ],
)
def test_invalid_models(body, message):
    model = model_of(f"""net (float[2] x) => (float[2] y) {{ {body} }}
        <domain: "own", opset_import: ["own" : 1]> Forever (x) => (y) {{ y = own.Forever (x) }}""")
    with pytest.raises(opreg.Error, match=message):
        run(model, normal(2))


def test_invalid_files_and_inputs(tmp_path):
    with pytest.raises(opreg.Error, match="not an ONNX model"):
        import_model(b"\xff" * 9)
    with pytest.raises(opreg.Error, match=r"absent\.onnx: No such file"):
        import_model(tmp_path / "absent.onnx")
    prepared = backend.prepare(residual_network())
    with pytest.raises(opreg.Error, match="'x' must be float32, got float64"):
        prepared.run([np.zeros((1, 4, 3, 3))])
    with pytest.raises(opreg.Error, match="'x' must have 4 dimensions"):
        prepared.run([normal(4, 3, 3)])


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


@pytest.mark.parametrize(("depth", "product"), [(257, "FusedFC"), (259, "BatchMatMul")])
def test_an_integer_product_is_in_float32_only_while_that_is_exact(depth, product):
    text = """net (uint8[n, k] x) => (int32[n, 16] y) { y = MatMulInteger (x, w, , zero) }"""
    weights = {"w": np.full((depth, 16), 127, np.int8), "zero": np.int8(-128)}
    prepared = backend.prepare(model_of(text, **weights))
    assert_same(
        prepared.run([np.full((2, depth), 255, np.uint8)])[0],
        np.full((2, 16), depth * 255**2, np.int32),
        "y",
    )
    assert product in [op.type for op in prepared.predictor.net.op]
