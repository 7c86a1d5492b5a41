"""Models in the styles that Caffe2's tools saved, from their files to their results."""

import numpy as np
import pytest

from opreg.cli import main
from opreg.core import CreateOperator as Op
from opreg.io import save_net
from opreg.proto.caffe2_pb2 import NetDef

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def correlate(x, kernels):
    windows = np.lib.stride_tricks.sliding_window_view(x, kernels.shape[2:], (2, 3))
    return np.einsum("nchwij,mcij->nmhw", windows, kernels)


def classifier():
    """As brew wrote it: cuDNN's hints, work in place, and a placeholder for the input."""
    x, k, c, w, b = normal(2, 1, 6, 6), normal(3, 1, 3, 3), normal(3), normal(4, 12), normal(4)
    hints = {"order": "NCHW", "use_cudnn": 1}
    ops = [
        Op("Conv", ["data", "k", "c"], "conv", kernel=3, exhaustive_search=0, **hints),
        Op("MaxPool", "conv", "pool", kernel=2, stride=2, cudnn_exhaustive_search=0, **hints),
        Op("Relu", "pool", "pool", **hints),
        Op("FC", ["pool", "w", "b"], "scores", use_cudnn=1, order="NCHW"),
        Op("Softmax", "scores", "y", **hints),
    ]
    pooled = (correlate(x, k) + c[:, None, None]).reshape(2, 3, 2, 2, 2, 2).max((3, 5))
    powers = np.exp(np.maximum(pooled, 0).reshape(2, 12) @ w.T + b)
    weights = {"k": k, "c": c, "w": w, "b": b, "data": np.zeros(1, "f4")}
    return weights, ops, {"data": x}, powers / powers.sum(1, keepdims=True)


def traced_upsampler():
    """As PyTorch exported it: numbers for names, biases added by axis, and unused outputs."""
    x, k, c = normal(1, 2, 3, 3), normal(4, 2, 3, 3), normal(4)
    window = {"kernels": [3, 3], "pads": [1] * 4, "strides": [1, 1], "dilations": [1, 1]}
    ops = [
        Op("Conv", ["1", "2"], "4", group=1, **window),
        Op("Add", ["4", "3"], "5", broadcast=1, axis=1),
        Op("Reshape", "5", ["6", "unused_0"], shape=[1, 1, 2, 2, 3, 3]),
        Op("Transpose", "6", "7", axes=[0, 1, 4, 2, 5, 3]),
        Op("Reshape", "7", ["y", "unused_1"], shape=[1, 1, 6, 6]),
    ]
    planes = correlate(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), k)[0] + c[:, None, None]
    y = np.empty((1, 1, 6, 6), "f4")
    for i, plane in enumerate(planes):
        y[0, 0, i // 2 :: 2, i % 2 :: 2] = plane
    return {"2": k, "3": c}, ops, {"1": x}, y


def written_out_slope():
    """Two inputs in name scopes, shared weights, and a derivative that is spelt out by hand."""
    x, seed, w, b = normal(5, 2), normal(5, 3), normal(3, 2), normal(3)
    ops = [
        Op("FC", ["in/x", "layer/w", "layer/b"], "layer/sum"),
        Op("Tanh", "layer/sum", "layer/h"),
        Op("ConstantFill", "layer/h", "ones", value=1.0, dtype=1),
        Op("Mul", ["layer/h", "layer/h"], "square"),
        Op("Sub", ["ones", "square"], "slope"),
        Op("Mul", ["slope", "in/seed"], "slope"),
        Op("MatMul", ["slope", "layer/w"], "y", trans_b=0),
    ]
    y = ((1 - np.tanh(x @ w.T + b) ** 2) * seed) @ w
    return {"layer/w": w, "layer/b": b}, ops, {"in/x": x, "in/seed": seed}, y


@pytest.fixture(params=[classifier, traced_upsampler, written_out_slope])
def saved(request, tmp_path, monkeypatch):
    """Give the command line that names a model and its inputs, those inputs, and the result."""
    monkeypatch.chdir(tmp_path)
    weights, ops, inputs, expected = request.param()
    fills = [Op("GivenTensorFill", [], k, shape=v.shape, values=v) for k, v in weights.items()]
    net = NetDef(op=ops, external_input=[*inputs, *weights], external_output=ops[-1].output)
    save_net(NetDef(op=fills), "init_net.pb")
    save_net(net, path := "net.pbtxt" if request.param is classifier else "net.pb")
    arguments = ["init_net.pb", path, "--output", "y"]
    for i, (name, value) in enumerate(inputs.items()):
        np.save(f"{i}.npy", value)
        arguments += ["--input", f"{name}={i}.npy"]
    return arguments, inputs, expected


def test_run(saved):
    arguments, _, expected = saved
    assert main(["run", *arguments, "-o", "results.npz"]) == 0
    np.testing.assert_allclose(np.load("results.npz")["y"], expected, 1e-4, 1e-5)


def test_convert_to_onnx(saved):
    runtime = pytest.importorskip("onnxruntime")
    arguments, inputs, expected = saved
    assert main(["convert", *arguments, "-o", "model.onnx"]) == 0
    (y,) = runtime.InferenceSession("model.onnx").run(["y"], inputs)
    np.testing.assert_allclose(y, expected, 1e-4, 1e-5)
