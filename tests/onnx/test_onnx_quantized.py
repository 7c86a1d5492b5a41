"""The operators of ONNX Runtime's quantizer give here what they give there."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from onnx_models import normal, onnx

import opreg
from opreg.onnx import backend

ort = pytest.importorskip("onnxruntime")

f32, u8, i8 = np.float32, np.uint8, np.int8


def codes(*shape, dtype=u8):
    """Signed ones are narrow, since ONNX Runtime saturates without VNNI."""
    low, high = (0, 256) if dtype == u8 else (-64, 64)
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def coded(*shape):
    return [codes(*shape), f32(0.02), u8(sum(shape) + 100)]


def model_of(op_type, inputs, outputs=1, **attributes):
    """The first input is fed, and the others are weights."""
    helper = onnx.helper
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{j}" for j in range(outputs)]
    kind = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    weights = [(name, np.asarray(x)) for name, x in zip(names, inputs, strict=True) if name]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain="com.microsoft", **attributes)],
        op_type,
        [helper.make_tensor_value_info("x0", kind, inputs[0].shape)],
        [onnx.ValueInfoProto(name="y0")],
        [onnx.numpy_helper.from_array(x, name) for name, x in weights[1:]],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


RESULT = [f32(0.03), u8(120)]
WEIGHTS = [codes(12, 12, dtype=i8), np.linspace(0.002, 0.004, 12, dtype=f32), np.zeros(12, i8)]
(A, A_SCALE, A_ZERO), (B, B_SCALE, B_ZERO) = coded(2, 5, 12), WEIGHTS
BIAS = codes(12, dtype=i8).astype(np.int32) * 99
IDS, MASK = np.int32([[3, 0, 8], [1, 1, 2]]), np.int32([[1, 1, 1, 0, 0], [1] * 5])
TABLES = [coded(9, 8), coded(4, 8), coded(2, 8), coded(8), coded(8)]
CASES = [
    ("QLinearAdd", [*coded(2, 9), *coded(9), *RESULT], {}),
    ("QLinearMul", [*coded(2, 9), *coded(2, 1), *RESULT], {}),
    ("QLinearSigmoid", [*coded(9, 5), f32(1 / 256), u8(0)], {}),
    ("QLinearLeakyRelu", [*coded(9, 5), *RESULT], {"alpha": 0.2}),
    ("QLinearGlobalAveragePool", [*coded(2, 3, 2, 2), *RESULT], {}),
    ("QLinearGlobalAveragePool", [*coded(2, 2, 2, 3), *RESULT], {"channels_last": 1}),
    (
        "QLinearAveragePool",
        [*coded(1, 3, 5, 5), *RESULT],
        {"kernel_shape": [3, 2], "pads": [1] * 4},
    ),
    ("QLinearSoftmax", [*coded(2, 3, 4), f32(1 / 256), u8(0)], {"axis": 1, "opset": 13}),
    ("QLinearSoftmax", [*coded(2, 3, 4), f32(1 / 256), u8(0)], {"axis": 1, "opset": 11}),
    ("QLinearConcat", [np.asarray(f32(0.03)), u8(120), *coded(2, 3), *coded(2, 5)], {"axis": 1}),
    ("QLinearWhere", [codes(2, 9) > 99, *coded(2, 9), *coded(9), *RESULT], {}),
    ("QGemm", [*coded(5, 12), *WEIGHTS, BIAS, *RESULT], {"transB": 1}),
    ("QGemm", [*coded(5, 12), *WEIGHTS, BIAS], {"alpha": 0.5}),
    ("DynamicQuantizeMatMul", [normal(2, 5, 12), *WEIGHTS, normal(12)], {}),
    ("MatMulIntegerToFloat", [A, B, A_SCALE, B_SCALE, A_ZERO, B_ZERO, normal(12)], {}),
    ("QAttention", [A, B, normal(12), A_SCALE, B_SCALE, MASK, A_ZERO, B_ZERO], {"num_heads": 2}),
    (
        "QEmbedLayerNormalization",
        [IDS, IDS % 2, *(t[0] for t in TABLES), None, *(t[i] for i in (1, 2) for t in TABLES)],
        {"outputs": 2},
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), CASES, ids=[c[0] for c in CASES])
def test_operator(op_type, inputs, attributes):
    model, feed = model_of(op_type, inputs, **attributes), {"x0": inputs[0]}
    (expected,) = ort.InferenceSession(model.SerializeToString()).run(None, feed)
    prepared = backend.prepare(model)
    (y,) = prepared.run(feed)
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    assert_allclose(y.astype(float), expected, rtol=0, atol=1 if y.dtype == u8 else 1e-5)
    has_product = any(x is B for x in inputs)
    assert has_product == any(op.type == "FusedIntegerFC" for op in prepared.predictor.net.op)


@pytest.mark.parametrize(("rows", "outputs"), [((), 1), ((12,), 3)])
def test_a_dynamically_quantized_lstm(rows, outputs):
    scale = np.linspace(0.004, 0.008, 2 * max(rows, default=1), dtype=f32).reshape(2, *rows)
    inputs = [normal(4, 2, 5), codes(2, 5, 12, dtype=i8), codes(2, 3, 12, dtype=i8), normal(2, 24)]
    inputs += [np.int32([4, 2]), None, None, None, *[scale, np.zeros_like(scale, i8)] * 2]
    attributes = {"direction": "bidirectional", "hidden_size": 3}
    model = model_of("DynamicQuantizeLSTM", inputs, outputs, **attributes)
    (expected,) = ort.InferenceSession(model.SerializeToString()).run(None, {"x0": inputs[0]})
    (y,) = backend.prepare(model).run(inputs[0])
    assert_allclose(y, expected, atol=0.01)  # ONNX Runtime rounds the input and states to 8 bits.


def test_an_operand_without_its_zero_point_is_refused():
    model = model_of("QLinearConcat", [np.asarray(f32(1)), u8(0), *coded(2, 3)[:2]], axis=1)
    with pytest.raises(opreg.Error, match="its scale and its zero point"):
        backend.prepare(model)
