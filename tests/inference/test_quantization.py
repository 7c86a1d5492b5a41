"""Quantized models run on the integer kernels, and give what their nodes say."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import model_of, normal

import opreg
from opreg.onnx import backend, export_model, import_model

f32, u8, i8 = np.float32, np.uint8, np.int8


def codes(*shape, dtype=i8):
    return np.random.default_rng(shape).integers(0, 256, shape, u8).view(dtype)


def powers_of_two(count):
    """With such scales floats are exact too, so the two nets must agree even on ties."""
    return f32(2) ** -(8 + np.arange(count, dtype=f32) % 3)


def optimized(model, *inputs):
    """Check against the net as it is written, and return how often each operator is used."""
    prepared, plain = backend.prepare(model), backend.prepare(model, optimize=False)
    for got, expected in zip(prepared.run(inputs), plain.run(inputs), strict=True):
        assert len(np.unique(expected)) > 3
        assert_allclose(got, expected, rtol=1e-6, atol=1e-6, strict=True)
    return Counter(op.type for op in prepared.predictor.net.op)


def round_trip(name, coding="s, z"):
    return f"""{name}q = QuantizeLinear ({name}, {coding})
        {name}d = DequantizeLinear ({name}q, {coding})"""


def residual_block(dtype, skip="pd"):
    text = f"""net (float[n, 3, h, w] x) => (float[n, 10] y) {{
        {round_trip("x")}
        w1d = DequantizeLinear <axis = 0> (w1, ws)
        b1d = DequantizeLinear <axis = 0> (b1, bs)
        c = Conv <pads = [1, 1, 1, 1]> (xd, w1d, b1d)
        r = Relu (c)
        {round_trip("r")}
        twice = QuantizeLinear (r, s, z)
        again = DequantizeLinear (twice, s, z)
        p = MaxPool <kernel_shape = [2, 2]> (rd)
        {round_trip("p")}
        m = GlobalAveragePool (again)
        {round_trip("m")}
        w2d = DequantizeLinear <axis = 0> (w2, ws, wz)
        e = Conv <group = 20, pads = [1, 1, 1, 1]> (pd, w2d, float_bias)
        {round_trip("e", "s2, z2")}
        a = Add (ed, {skip})
        b = Relu (a)
        {round_trip("b", "s2, z")}
        f = Flatten (bd)
        {round_trip("f", "s2, z")}
        w3d = DequantizeLinear (w3, s3)
        y = Gemm <transB = 1> (fd, w3d)
    }}"""
    weights = {"w1": codes(20, 3, 3, 3), "w2": codes(20, 1, 3, 3, dtype=u8), "w3": codes(10, 320)}
    scales = {"s": f32(2**-5), "s2": f32(2**-4), "s3": f32(2**-9), "ws": powers_of_two(20)}
    zeros = {"z": dtype(101), "z2": dtype(64), "wz": codes(20, dtype=u8)}
    biases = {"b1": codes(20).astype(np.int32) * 9, "float_bias": codes(20) / f32(64)}
    return model_of(text, bs=scales["ws"] * scales["s"], **weights, **scales, **zeros, **biases)


@pytest.mark.parametrize("dtype", [u8, i8])
def test_a_qdq_network_stays_in_codes_from_end_to_end(dtype):
    assert optimized(residual_block(dtype), normal(2, 3, 5, 5)) == {
        **dict.fromkeys(["QuantizeLinear", "NCHW2NHWC", "MaxPool", "NHWC2NCHW", "Flatten"], 1),
        "FusedIntegerConv": 2,
        "FusedIntegerFC": 1,
    }


def test_a_fused_sum_of_codes_broadcasts():
    used = optimized(residual_block(u8, skip="md"), normal(2, 3, 5, 5))
    assert (used["Add"], used["QuantizeLinear"]) == (0, 2)  # Of the image and of the means.


def test_a_quantized_model_survives_import_and_export():
    model, x = residual_block(u8), normal(2, 3, 5, 5)
    exported = export_model(*import_model(model), {"x": x})
    assert_array_equal(backend.run_model(exported, [x])[0], backend.run_model(model, [x])[0])


def test_qlinear_operators_are_fused_too():
    text = """net (uint8[n, 4, w] x) => (uint8[n, 6, 3] y) {
        c = QLinearConv <strides = [2]> (x, s, z, w, ws, wz, s2, z, b)
        y = QLinearMatMul (c, s2, z, m, ms, mz, s2, z)
    }"""
    weights = {"w": codes(6, 4, 2), "b": codes(6).astype(np.int32), "m": codes(5, 3, dtype=u8)}
    scales = {"s": f32(0.125), "s2": f32(0.25), "ws": powers_of_two(6), "ms": powers_of_two(3)}
    zeros = {"z": u8(127), "wz": np.zeros(6, i8), "mz": u8([120, 128, 140])}
    used = optimized(model_of(text, **weights, **scales, **zeros), codes(2, 4, 10, dtype=u8))
    assert used == dict.fromkeys(
        ["NCHW2NHWC", "FusedIntegerConv", "NHWC2NCHW", "FusedIntegerFC"], 1
    )


@pytest.mark.parametrize(
    ("product", "shape", "channels", "fused"),
    [
        ("MatMulInteger", (8, 8), (8,), {"FusedIntegerFC"}),
        ("ConvInteger", (8, 8, 1), (8, 1), {"NCHW2NHWC", "FusedIntegerConv", "NHWC2NCHW", "Add"}),
    ],
)
def test_dynamic_quantization(product, shape, channels, fused):
    text = f"""net (float[n, 8, 8] x) => (float[n, 8, 8] y) {{
        q, s, z = DynamicQuantizeLinear (x)
        sums = {product} (q, w, z, wz)
        wide = Cast <to = 1> (sums)
        both = Mul (s, ws)
        scaled = Mul (wide, both)
        biased = Add (b, scaled)
        y = Add (biased, x)
    }}"""
    weights = {"w": codes(*shape), "ws": powers_of_two(8).reshape(channels), "b": normal(*channels)}
    used = optimized(model_of(text, wz=i8(-3), **weights), normal(3, 8, 8))
    assert used == dict.fromkeys({"DynamicQuantizeLinear", *fused}, 1)


def test_weights_that_the_model_quantizes_and_transposes_itself():
    text = f"""net (float[n, 9] x) => (float[n, 4] y) {{
        {round_trip("x")}
        wq = QuantizeLinear <axis = 0> (w, ws, wz)
        wd = DequantizeLinear <axis = 0> (wq, ws, wz)
        t = Transpose (wd)
        y = MatMul (xd, t)
    }}"""
    weights = {"w": normal(4, 9) / 9, "ws": powers_of_two(4), "wz": np.zeros(4, i8)}
    model = model_of(text, s=f32(2**-5), z=i8(0), **weights)
    assert optimized(model, normal(5, 9)) == {"QuantizeLinear": 1, "FusedIntegerFC": 1}


def test_a_table_is_dequantized_after_the_lookup():
    text = """net (int64[n] ids) => (float[n, 6] y) {
        wide = DequantizeLinear (table, s)
        y = Gather (wide, ids)
    }"""
    model = model_of(text, table=codes(50, 6), s=f32(0.5))
    assert list(optimized(model, np.int64([3, 49]))) == ["Gather", "DequantizeLinear"]


@pytest.mark.parametrize("dtype", [u8, i8])
def test_activations_and_concat_work_on_codes(dtype):
    text = f"""net (float[n, 300] x) => (float[n, 900] y) {{
        {round_trip("x")}
        t = Tanh (xd)
        a = LeakyRelu (t)
        {round_trip("a", "s2, z2")}
        c = Concat <axis = 1> (xd, ad, xd)
        cq = QuantizeLinear (c, s, z)
        y = DequantizeLinear (cq, s, z)
    }}"""
    model = model_of(text, s=f32(0.03), z=dtype(90), s2=f32(0.007), z2=dtype(3))
    used = optimized(model, normal(2, 300))
    assert used == {"QuantizeLinear": 1, "Recode": 2, "Concat": 1, "DequantizeLinear": 1}


def product_of(w, ws, axis=1, bias=None):
    text = f"""net (uint8[n, k] x) => (float[n, m] y) {{
        xd = DequantizeLinear (x, one)
        wd = DequantizeLinear <axis = {axis}> (w, ws)
        bd = DequantizeLinear (b, one)
        y = Gemm (xd, wd, bd)
    }}"""
    bias = np.zeros(w.shape[1], np.int32) if bias is None else bias
    return model_of(text, w=w, ws=ws, b=bias, one=f32(1))


def test_scales_along_the_sum_stay_in_floats():
    model = product_of(codes(8, 8), powers_of_two(8), axis=0)
    assert "FusedIntegerFC" not in optimized(model, codes(3, 8, dtype=u8))


@pytest.mark.parametrize(("depth", "bias"), [(70000, 0), (8, 2**31 - 1)])
def test_sums_beyond_32_bits_do_not_wrap(depth, bias):
    model = product_of(np.full((depth, 2), 127, i8), f32(1), bias=np.full(2, bias, np.int32))
    (y,) = backend.run_model(model, [np.full((1, depth), 255, u8)])
    assert_allclose(y, depth * 127 * 255.0 + bias, rtol=1e-4)


def test_weights_stay_in_bytes_and_their_scales_are_frozen():
    init, net = import_model(product_of(codes(256, 64), powers_of_two(64)))
    workspace = opreg.Workspace()
    workspace.run(init)
    fast = opreg.optimize(net, workspace)
    assert sum(workspace[name].nbytes for name in fast.external_input[1:]) < 1.1 * 256 * 64
    for name in "w", "ws":
        with pytest.raises(opreg.Error, match=f"'{name}'"):
            workspace[name] = workspace[name]
