"""Small ONNX models for the tests of importing."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from opreg.onnx import backend  # noqa: E402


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
