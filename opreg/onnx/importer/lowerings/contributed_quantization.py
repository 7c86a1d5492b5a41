"""The operators that ONNX Runtime's quantizer writes where ONNX has no QLinear form."""

from dataclasses import replace

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.lowerings.contributed import ATTENTION, attend, embed_layer_normalization
from opreg.onnx.importer.lowerings.quantization import dequantized, dequantized_bias, quantized
from opreg.onnx.importer.table import Node, Results, extension, lower_as
from opreg.onnx.tensors import Unsupported

_UNARY = "X X_scale X_zero_point? Y_scale Y_zero_point?"
_BINARY = "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?"


def _operands(g: Builder, triples: list[Value]) -> list[Value]:
    if len(triples) % 3:
        raise Error("each operand must come with its scale and its zero point")
    return [dequantized(g, *triples[i : i + 3]) for i in range(0, len(triples), 3)]


def _with_rank_of(y: Value, *operands: Value) -> Value:
    """ONNX cannot infer the types of operators that it does not know."""
    ranks = [x.rank for x in operands if x.rank is not None]
    y.dtype = np.dtype(np.float32)
    y.shape = (None,) * max(ranks) if len(ranks) == len(operands) else None
    return y


@extension("com.microsoft.QLinearAdd", _BINARY)
@extension("com.microsoft.QLinearMul", _BINARY)
@extension("com.microsoft.QLinearSigmoid", _UNARY)
@extension("com.microsoft.QLinearLeakyRelu", _UNARY, alpha=0.01)
@extension("com.microsoft.QLinearGlobalAveragePool", _UNARY, channels_last=0)
@extension(
    "com.microsoft.QLinearAveragePool",
    _UNARY,
    channels_last=0,
    auto_pad="NOTSET",
    ceil_mode=0,
    count_include_pad=0,
    **dict.fromkeys(("kernel_shape", "pads", "strides"), list[int]),
)
def qlinear(g: Builder, n: Node) -> Value:
    operands = _operands(g, n.inputs[:-2])
    inputs = [g.NHWC2NCHW(*operands)] if n["channels_last"] else operands
    y = lower_as(g, n.type.removeprefix("QLinear"), inputs, n.attributes)
    y = _with_rank_of(g.NCHW2NHWC(y) if n["channels_last"] else y, *operands)
    return quantized(g, y, n.inputs[-2], n.inputs[-1], n.dtype(0))


@extension("com.microsoft.QLinearSoftmax", _UNARY, axis=-1, opset=13)
def softmax(g: Builder, n: Node) -> Value:
    (x,) = _operands(g, n.inputs[:3])
    y = _with_rank_of(g.Softmax(x, axis=n["axis"], single_axis=n["opset"] >= 13), x)
    return quantized(g, y, n.inputs[3], n.inputs[4], n.dtype(0))


@extension("com.microsoft.QLinearConcat", "Y_scale Y_zero_point inputs...", axis=int)
def concat(g: Builder, n: Node) -> Value:
    if n["axis"] is None:
        raise Error("the attribute 'axis' is required")
    parts = _operands(g, n.inputs[2:])
    y = _with_rank_of(g.Concat(*parts, axis=n["axis"]), *parts)
    return quantized(g, y, n.inputs[0], n.inputs[1], n.dtype(1))


@extension(
    "com.microsoft.QLinearWhere",
    "condition X X_scale X_zero_point Y Y_scale Y_zero_point Z_scale Z_zero_point",
    "Z",
)
def where(g: Builder, n: Node) -> Value:
    inputs = [n.inputs[0], *_operands(g, n.inputs[1:7])]
    y = _with_rank_of(lower_as(g, "Where", inputs, {}), *inputs)
    return quantized(g, y, n.inputs[7], n.inputs[8], n.dtype(8))


@extension(
    "com.microsoft.QGemm",
    "A A_scale A_zero_point B B_scale B_zero_point C? Y_scale? Y_zero_point?",
    alpha=1.0,
    transA=0,
    transB=0,
)
def gemm(g: Builder, n: Node) -> Value:
    a, b = dequantized(g, *n.inputs[:3]), dequantized(g, *n.inputs[3:6], axis=1 - bool(n["transB"]))
    c, scale, zero = n.inputs[6:]
    c = c and dequantized_bias(g, c, n.inputs[1], n.inputs[4])
    y = lower_as(g, "Gemm", [a, b, c], n.attributes | {"beta": n["alpha"]})
    y = _with_rank_of(y, a, b)
    return quantized(g, y, scale, zero, n.dtype(8) if zero else n.dtype(0)) if scale else y


def _float_product(g: Builder, a: Value, b: Value, bias: Value | None) -> Value:
    y = g.BatchMatMul(a, b, broadcast=1, scalar_dot=1)
    return _with_rank_of(y + bias if bias else y, a, b)


@extension("com.microsoft.DynamicQuantizeMatMul", "A B B_scale B_zero_point? bias?")
def dynamic_matmul(g: Builder, n: Node) -> Value:
    a, b, scale, zero, bias = n.inputs
    codes, a_scale, a_zero = g.DynamicQuantizeLinear(a, outputs=3)
    codes.dtype, codes.shape, a_scale.shape, a_zero.shape = np.dtype(np.uint8), a.shape, (), ()
    operands = dequantized(g, codes, a_scale, a_zero), dequantized(g, b, scale, zero, axis=-1)
    return _float_product(g, *operands, bias)


@extension(
    "com.microsoft.MatMulIntegerToFloat", "A B A_scale B_scale A_zero_point? B_zero_point? bias?"
)
def matmul_to_float(g: Builder, n: Node) -> Value:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = n.inputs
    a, b = dequantized(g, a, a_scale, a_zero, axis=-1), dequantized(g, b, b_scale, b_zero, axis=-1)
    return _float_product(g, a, b, bias)


@extension(
    "com.microsoft.QAttention",
    "input weight bias input_scale weight_scale mask_index? input_zero_point? weight_zero_point? "
    "past?",
    "output present?",
    **ATTENTION,
)
def attention(g: Builder, n: Node) -> Value:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = n.inputs
    if past:
        raise Unsupported("past")
    if not (w.shape and w.shape[-1]):
        raise Unsupported("weights of unknown shape")
    x, width = dequantized(g, x, x_scale, x_zero), w.shape[-1] // 3
    joined = _float_product(g, x, dequantized(g, w, w_scale, w_zero, axis=-1), bias)
    operands = [g.slice(joined, i * width, (i + 1) * width, axis=-1) for i in range(3)]
    for each in operands:
        each.shape = (None, None, width)
    return attend(g, replace(n, inputs=[x]), operands, [], mask, None)[0]


@extension(
    "com.microsoft.DynamicQuantizeLSTM",
    "X W R B? sequence_lens? initial_h? initial_c? P? W_scale W_zero_point R_scale R_zero_point",
    "Y? Y_h? Y_c?",
    activations=list[str],
    clip=float,
    direction="forward",
    hidden_size=int,
    input_forget=0,
    **dict.fromkeys(("activation_alpha", "activation_beta"), list[float]),
)
def lstm(g: Builder, n: Node) -> Results:
    """It runs in floats, so its input and states escape the rounding that ONNX Runtime adds."""

    def restored(codes: Value, scale: Value, zero: Value) -> Value:
        """The codes are transposed, and scaled for each direction or for each of its rows."""
        scale, zero = (g.Reshape(x, shape=[0, -1, 1]) for x in (scale, zero))
        return (
            g.cast(g.Transpose(codes, axes=[0, 2, 1]), np.float32) - g.cast(zero, np.float32)
        ) * scale

    x, w, r, *others = n.inputs[:8]
    inputs = [x, restored(w, *n.inputs[8:10]), restored(r, *n.inputs[10:]), *others]
    results = lower_as(g, "LSTM", inputs, n.attributes, n.outputs)
    results = results if isinstance(results, list) else [results]
    for y, rank in zip(results, (4, 3, 3), strict=False):
        y.dtype, y.shape = np.dtype(np.float32), (None,) * rank
    return results


_EMBEDDINGS = "word", "position", "segment?", "gamma", "beta"


@extension(
    "com.microsoft.QEmbedLayerNormalization",
    "input_ids segment_ids? word position segment? gamma beta mask? "
    + " ".join(f"{part}_of_{name}" for part in ("scale", "zero_point") for name in _EMBEDDINGS),
    "output mask_index",
    epsilon=1e-12,
)
def embedding(g: Builder, n: Node) -> Results:
    triples = zip(n.inputs[2:7], n.inputs[8:13], n.inputs[13:], strict=True)
    weights = [x and scale and dequantized(g, x, scale, zero) for x, scale, zero in triples]
    inputs = [*n.inputs[:2], *weights, n.inputs[7], None]
    return embed_layer_normalization(g, replace(n, inputs=inputs))
