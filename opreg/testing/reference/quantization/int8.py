"""Each of Caffe2's Int8 operators is a float one on real values, rounded to the nearest code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array
from opreg.runtime.int8 import Int8Tensor
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Draw
from opreg.testing.records import records_of, scenario
from opreg.testing.reference.quantization.codes import draw_codes

Example = tuple[list[Any], dict[str, Any]]  # Inputs and arguments.
_NHWC: dict[str, Any] = {"order": "NHWC"}


def _coded(d: Draw, *shape: int) -> Int8Tensor:
    return Int8Tensor(draw_codes(d, shape, np.uint8), d.real(0.005, 0.02), d.integer(0, 255))


def _image(d: Draw) -> Int8Tensor:
    return _coded(d, d.size(0, 2), d.size(3, 6), d.size(3, 6), 2 * d.width(1))


def _bias(d: Draw, x: Int8Tensor, w: Int8Tensor, count: int) -> Int8Tensor:
    return Int8Tensor(d.tensor(count, -999, 999, np.int32), x.scale * w.scale, 0)


def _conv(d: Draw) -> Example:
    x = _image(d)
    channels, kernel = x.data.shape[-1], d.choice(3, 1)
    group, outputs = d.choice((1, d.width(1)), (2, 6), (channels, channels))
    w = _coded(d, outputs, kernel, kernel, channels // group)
    args = {"kernel": kernel, "group": group, "pad": d.integer(0, 1), "stride": d.integer(1, 2)}
    return [x, w, _bias(d, x, w, outputs)], _NHWC | args


def _transposed(d: Draw) -> Example:
    x = _image(d)
    w = _coded(d, x.data.shape[-1], 2, 2, 3)
    return [x, w, _bias(d, x, w, 3)], _NHWC | {"kernel": 2, "stride": d.integer(1, 2)}


def _fc(d: Draw) -> Example:
    x = _coded(d, d.size(), 2, d.width(1))
    w = _coded(d, d.width(1), 2 * x.data.shape[-1])
    return [x, w, _bias(d, x, w, len(w.data))], {}


def _pair(d: Draw, **args: Any) -> Example:
    x = _image(d)
    return [x, _coded(d, *x.data.shape)], args


def _unary(**args: Any) -> Callable[[Draw], Example]:
    return lambda d: ([_image(d)], args)


def _regions(d: Draw) -> Example:
    inputs = [_coded(d, 1, 6, 6, 3), np.array([[0, 1, 0.5, 4, 5]], np.float32)]
    bins = {"pooled_h": 2, "pooled_w": 3, "sampling_ratio": 2}
    return inputs, _NHWC | bins | {"spatial_scale": 1.0, "aligned": d.integer(0, 1)}


_POOL = _unary(kernel=3, pad=1, stride=2, **_NHWC)
Examples = dict[str, Callable[[Draw], Example]]
_WITH_RELU: Examples = {
    "Conv": _conv,
    "Add": _pair,
    "Sum": _pair,
    "MaxPool": _POOL,
    "AveragePool": _POOL,
}
_EXAMPLES: Examples = _WITH_RELU | {
    "FC": _fc,
    "ConvTranspose": _transposed,
    "Relu": _unary(),
    "LeakyRelu": _unary(alpha=0.25),
    "Sigmoid": _unary(),
    "Softmax": _unary(),
    "Flatten": _unary(axis=2),
    "Transpose": _unary(axes=[0, 3, 1, 2]),
    "ChannelShuffle": _unary(group=2, **_NHWC),
    "Reshape": lambda d: ([_coded(d, 2, 6)], {"shape": [-1, 4]}),
    "Slice": _unary(starts=[0, 1, 0, 1], ends=[-1, 3, -1, -1]),
    "Concat": partial(_pair, **_NHWC),
    "ResizeNearest": _unary(height_scale=2.0, width_scale=1.5, **_NHWC),
    "RoIAlign": _regions,
}


def _assert_nearest(y: Int8Tensor, real: Array) -> None:
    units = np.clip(real / y.scale + y.zero_point, 0, 255)
    assert (y.data.dtype, y.data.shape) == (np.dtype(np.uint8), real.shape)
    np.testing.assert_allclose(y.data, units, rtol=0, atol=0.501)


def _check(name: str, relu: str, d: Draw, workspace: Workspace) -> None:
    inputs, args = _EXAMPLES[name](d)
    reals = [(x.dequantized() if isinstance(x, Int8Tensor) else x).astype(float) for x in inputs]
    implied = {"count_include_pad": 1} if name == "AveragePool" else {}
    real = records_of(name)[0].function(*reals, **args, **implied)
    real = real[0] if isinstance(real, tuple) else real
    scale, zero = float(np.float32(np.abs(real).max(initial=0.1) / 150)), d.integer(0, 255)
    workspace.update({f"x{i}": x for i, x in enumerate(inputs)})
    names, args = [f"x{i}" for i in range(len(inputs))], args | {"Y_scale": scale}
    workspace.run(CreateOperator(f"Int8{name}{relu}", names, "y", Y_zero_point=zero, **args))
    assert workspace["y"][1:] == (scale, zero)
    _assert_nearest(workspace["y"], np.maximum(real, 0) if relu else real)


for _name in _EXAMPLES:
    for _relu in ("", "Relu") if _name in _WITH_RELU else ("",):
        scenario(f"Int8{_name}{_relu}")(partial(_check, _name, _relu))


@scenario(["Int8Quantize", "Int8Dequantize"])
def round_trip(d: Draw, workspace: Workspace) -> None:
    x = workspace["x"] = d.tensor()
    workspace.run(CreateOperator("Int8Quantize", "x", "q", Y_scale=0.01, Y_zero_point=99))
    workspace.run(CreateOperator("Int8Dequantize", "q", "y"))
    _assert_nearest(workspace["q"], x)
    np.testing.assert_array_equal(workspace["y"], workspace["q"].dequantized(), strict=True)


def _fill(op_type: str, d: Draw, workspace: Workspace) -> None:
    codes = draw_codes(d, d.shape(1, low=1))
    values = codes.tobytes() if d.dtype == np.uint8 else codes
    args: dict[str, Any] = {"shape": codes.shape, "Y_scale": 0.5, "Y_zero_point": 3}
    workspace.run(CreateOperator(op_type, [], "y", values=values, **args))
    np.testing.assert_array_equal(workspace["y"].data, codes, strict=True)
    assert workspace["y"][1:] == (0.5, 3)


scenario("Int8GivenTensorFill", dtypes=[np.uint8])(partial(_fill, "Int8GivenTensorFill"))
scenario("Int8GivenIntTensorFill", dtypes=[np.int32])(partial(_fill, "Int8GivenIntTensorFill"))
