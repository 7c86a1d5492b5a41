"""The operators of ONNX Runtime's optimizers, against ONNX Runtime itself."""

import numpy as np
import pytest
from onnx_models import normal

import opreg

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from opreg.onnx import InferenceSession, backend  # noqa: E402

X, ROW, SHIFT = normal(2, 5, 8), normal(8), normal(9)[:8]
QKV, BIAS = normal(8, 24) / 3, normal(24)
IDS = np.int32([[1, 4, 2, 0, 3], [2, 2, 5, 0, 0]])
MASK = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
TABLES = normal(6, 8), normal(7, 8), normal(2, 8)
OTHER, PAST = normal(2, 3, 8), normal(2, 2, 2, 3, 4)
HEADS = {"num_heads": 2}

# The operator, its inputs, which of its outputs to compare, and its attributes.
CASES = [
    ("Gelu", [X], "y", {}),
    ("BiasGelu", [X, ROW], "y", {}),
    ("FastGelu", [X, ROW], "y", {}),
    ("FastGelu", [X], "y", {}),
    ("QuickGelu", [X], "y", {}),
    ("FusedMatMul", [X, OTHER], "y", {"transB": 1, "alpha": 0.5}),
    ("FusedMatMul", [normal(5, 2, 8), X], "y", {"transBatchA": 1, "transA": 1}),
    ("FusedGemm", [X[0], QKV, BIAS], "y", {"activation": "LeakyRelu", "activation_alpha": 0.3}),
    ("FusedGemm", [X[0], X[1]], "y", {"activation": "Tanh", "transB": 1}),
    (
        "FusedConv",
        [normal(1, 2, 5, 5), normal(8, 2, 3, 3), ROW, normal(1, 8, 5, 5)],
        "y",
        {"activation": "Clip", "activation_params": [0.0, 2.0], "pads": [1] * 4},
    ),
    (".LayerNormalization", [X, ROW, SHIFT], "y", {}),
    (".SimplifiedLayerNormalization", [X, ROW], "y", {"epsilon": 0.1}),
    ("SkipLayerNormalization", [X, X[::-1], ROW, SHIFT, ROW], "y,,,sum", {}),
    ("SkipLayerNormalization", [X, X[0], ROW], "y", {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [X, X[::-1], ROW], "y,,,sum", {"epsilon": 0.1}),
    ("EmbedLayerNormalization", [IDS, IDS % 2, *TABLES, ROW, SHIFT, MASK], "y,lengths,sum", {}),
    ("EmbedLayerNormalization", [IDS, None, *TABLES[:2], None, ROW, SHIFT, None, IDS], "y,n", {}),
    ("Attention", [X, QKV, BIAS], "y", HEADS),
    ("Attention", [X, QKV, BIAS, MASK], "y", HEADS | {"unidirectional": 1, "scale": 0.2}),
    ("Attention", [X, QKV, BIAS, np.int32([5, 2])], "y", HEADS | {"mask_filter_value": -2.0}),
    ("Attention", [X, QKV, BIAS, np.int32([5, 4, 1, 2])], "y", HEADS),
    (
        "Attention",
        [X, QKV, BIAS, np.int32(normal(2, 5, 5) > -1), None, normal(1, 2, 5, 5)],
        "y",
        HEADS,
    ),
    ("Attention", [X, QKV, BIAS], "y", HEADS | {"qkv_hidden_sizes": [6, 6, 12]}),
    ("Attention", [X, QKV, BIAS, None, PAST], "y,present", HEADS | {"unidirectional": 1}),
    ("MultiHeadAttention", [X, OTHER, -OTHER, BIAS, MASK[:, 2:]], "y", HEADS),
    ("MultiHeadAttention", [X, *PAST], "y", HEADS),
    ("MultiHeadAttention", [X, X, -X, None, None, None, *PAST], "y,k,v", HEADS),
]


def model_of(op_type, inputs, outputs, attributes):
    """Its first input is fed, and the others are weights."""
    helper, domain = onnx.helper, "" if op_type[0] == "." else "com.microsoft"
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    node = helper.make_node(
        op_type.strip("."), names, outputs.split(","), domain=domain, **attributes
    )
    kind = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
    graph = helper.make_graph(
        [node],
        "net",
        [helper.make_tensor_value_info("x0", kind, inputs[0].shape)],
        [onnx.ValueInfoProto(name=name) for name in node.output if name],
        [
            onnx.numpy_helper.from_array(x, n)
            for n, x in zip(names[1:], inputs[1:], strict=True)
            if n
        ],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_an_operator_agrees_with_onnx_runtime(case):
    model, feed = model_of(*case), {"x0": case[1][0]}
    expected = onnxruntime.InferenceSession(model).run(None, feed)
    for y, wanted in zip(InferenceSession(model).run(None, feed), expected, strict=True):
        np.testing.assert_allclose(y, wanted, atol=2e-5, strict=True)


def test_attention_runs_fused():
    prepared = backend.prepare(model_of("Attention", [X, QKV, BIAS, MASK], "y", HEADS))
    types = [op.type for op in prepared.predictor.net.op]
    assert types.count("FusedFC") == 3 and "FusedAttention" in types and "Transpose" not in types


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({}, "num_heads must be positive"), (HEADS | {"do_rotary": 1}, r"Attention \(do_rotary\)")],
)
def test_attention_that_cannot_run_is_refused(attributes, message):
    with pytest.raises(opreg.Error, match=message):
        backend.prepare(model_of("Attention", [X, QKV, BIAS], "y", attributes))
