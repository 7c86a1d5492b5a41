"""The fused operators that ONNX Runtime's optimizers write.

They are taken apart here, so that they can be differentiated, and the passes fuse them again.
"""

import functools
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.onnx.importer.builder import END, Builder
from opreg.onnx.importer.table import Node, Results, extension, lower_as
from opreg.onnx.tensors import Unsupported

_RECTIFIERS = "Relu", "LeakyRelu", "ThresholdedRelu", "Elu", "Selu", "Softplus"
_SQUASHES = "Sigmoid", "HardSigmoid", "Tanh", "Softsign"


def _like(x: Value, y: Value, same_sizes: bool = True) -> Value:
    """ONNX cannot infer the types of operators that it does not know."""
    y.dtype, y.shape = x.dtype, x.shape if same_sizes else x.shape and (None,) * len(x.shape)
    return y


def _plus(x: Value, bias: Value | None) -> Value:
    return _like(x, x + bias) if bias else x


@extension("com.microsoft.Gelu", "X")
@extension("com.microsoft.BiasGelu", "A B")
@extension("com.microsoft.FastGelu", "X bias?")
def gelu(g: Builder, n: Node) -> Value:
    x = _plus(*n.inputs) if len(n.inputs) == 2 else n.inputs[0]
    return _like(x, g.Gelu(x, fast_gelu=n.type == "FastGelu"))


@extension("com.microsoft.QuickGelu", "X", alpha=1.702)
def quick_gelu(g: Builder, n: Node) -> Value:
    (x,) = n.inputs
    return _like(x, g.Swish(x) if n["alpha"] == 1 else x * g.Sigmoid(x * n["alpha"]))


@extension(
    "com.microsoft.FusedMatMul", "A B", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0
)
def fused_matmul(g: Builder, n: Node) -> Value:
    def operand(i: int) -> Value:
        if not n[f"transBatch{'AB'[i]}"]:
            return n.inputs[i]
        return g.Transpose(n.inputs[i], axes=[*range(1, n.rank(i) - 1), 0, n.rank(i) - 1])

    transposes = {"trans_a": n["transA"], "trans_b": n["transB"]}
    y = g.BatchMatMul(operand(0), operand(1), broadcast=1, scalar_dot=1, **transposes)
    y = y if n["alpha"] == 1 else g.Scale(y, scale=n["alpha"])
    y.dtype, ranks = n.inputs[0].dtype, [x.rank or 0 for x in n.inputs]
    y.shape = (None,) * max(ranks) if min(ranks) >= 2 else None
    return y


def _activated(g: Builder, n: Node, y: Value, parameters: list[float | None]) -> Value:
    kind, named = n["activation"], dict(zip(("alpha", "beta", "gamma"), parameters, strict=False))
    y.dtype = n.inputs[0].dtype
    if kind == "Clip" and len(parameters) == 2:
        y = g.Clip(y, min=parameters[0], max=parameters[1])
    elif kind in _RECTIFIERS + _SQUASHES:
        y = lower_as(g, kind, [y], {name: x for name, x in named.items() if x is not None})
    elif kind:
        raise Unsupported(f"activation={kind}")
    return _like(n.inputs[0], y, same_sizes=False)


@extension(
    "com.microsoft.FusedGemm",
    "A B C?",
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
    activation="",
    activation_alpha=float,
    activation_beta=float,
    activation_gamma=float,
)
def fused_gemm(g: Builder, n: Node) -> Value:
    parameters = [n[f"activation_{name}"] for name in ("alpha", "beta", "gamma")]
    return _activated(g, n, lower_as(g, "Gemm", n.inputs, n.attributes), parameters)


@extension(
    "com.microsoft.FusedConv",
    "X W B? Z?",
    activation="",
    activation_params=list[float],
    auto_pad="NOTSET",
    group=1,
    **dict.fromkeys(("dilations", "kernel_shape", "pads", "strides"), list[int]),
)
def fused_conv(g: Builder, n: Node) -> Value:
    *inputs, residual = n.inputs
    y = lower_as(g, "Conv", inputs, n.attributes)
    return _activated(g, n, y + residual if residual else y, n["activation_params"] or [])


@extension(
    "LayerNormalization", "X Scale B?", "Y Mean? InvStdDev?", axis=-1, epsilon=1e-5, stash_type=1
)
@extension(
    "SimplifiedLayerNormalization", "X scale", "Y inv_std_var?", axis=-1, epsilon=1e-5, stash_type=1
)
def layer_normalization(g: Builder, n: Node) -> Results:
    """These are in ONNX's own domain, in opsets that do not define them."""
    x = n.inputs[0]
    if n.type == "SimplifiedLayerNormalization":
        return _like(x, g.RMSNorm(*n.inputs, axis=n["axis"], eps=n["epsilon"]))
    results = lower_as(g, n.type, n.inputs, n.attributes, n.outputs)
    y, *statistics = [results] if isinstance(results, Value) else results
    return [_like(x, y), *statistics]


def _normalized(g: Builder, n: Node, x: Value, scale: Value, bias: Value | None) -> Value:
    bias = bias or g.fill(scale, 0)
    return _like(
        x, g.LayerNorm(x, scale, bias, axis=-1, epsilon=n["epsilon"], elementwise_affine=1)
    )


_SKIP_OUTPUTS = "output mean? inv_std_var? input_skip_bias_sum?"


@extension(
    "com.microsoft.SkipLayerNormalization",
    "input skip gamma beta? bias?",
    _SKIP_OUTPUTS,
    epsilon=1e-12,
)
@extension(
    "com.microsoft.SkipSimplifiedLayerNormalization",
    "input skip gamma bias?",
    _SKIP_OUTPUTS,
    epsilon=1e-12,
)
def skip_layer_normalization(g: Builder, n: Node) -> Results:
    x, skip, scale, *shift, bias = n.inputs
    total = _plus(_plus(x, bias), skip)  # In the order that folds into the product before it.
    if shift:
        return _normalized(g, n, total, scale, shift[0]), None, None, total
    return _like(x, g.RMSNorm(total, scale, axis=-1, eps=n["epsilon"])), None, None, total


@extension(
    "com.microsoft.EmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? "
    "position_ids?",
    "output mask_index? embedding_sum?",
    epsilon=1e-12,
    mask_index_type=int,
)
def embed_layer_normalization(g: Builder, n: Node) -> Results:
    ids, segment_ids, words, positions, segments, scale, bias, mask, position_ids = n.inputs
    places = position_ids or g.arange(g.dim(ids, 1))
    total = g.Gather(words, ids, wrap_indices=0) + g.Gather(positions, places, wrap_indices=0)
    if segment_ids and segments:
        total = total + g.Gather(segments, segment_ids, wrap_indices=0)
    total.dtype, total.shape = words.dtype, (None,) * 3
    ones = g.cast(g.EQ(mask, g.scalar(1, mask)) if mask else g.fill(ids, 0), np.int32)
    lengths = g.ReduceSum(ones, axes=[1], keepdims=0)
    lengths.dtype, lengths.shape = np.dtype(np.int32), (None,)
    return _normalized(g, n, total, scale, bias), lengths, total


# Attention. Its operands are [batch, heads, tokens, features].


def _heads(g: Builder, n: Node, x: Value) -> Value:
    if (n["num_heads"] or 0) < 1:
        raise Error(f"num_heads must be positive, got {n['num_heads']}")
    return g.Transpose(g.Reshape(x, shape=[0, 0, n["num_heads"], -1]), axes=[0, 2, 1, 3])


def _width(g: Builder, x: Value) -> Value:
    return g.constant([x.shape[-1]]) if x.shape and x.shape[-1] else g.dim(x, -1)


def _visible_keys(g: Builder, mask: Value, batch: Value, keys: Value) -> Value:
    """Read a mask of ones, or each example's end, followed perhaps by each one's start."""
    if mask.rank not in (1, 2, 3):
        raise Unsupported(
            f"a mask of {'unknown rank' if mask.rank is None else f'rank {mask.rank}'}"
        )
    if mask.rank > 1:
        return g.ExpandDims(mask > 0, dims=range(1, 5 - mask.rank))
    bounds = g.Concat(g.cast(mask, np.int64), g.Expand(g.constant(0), batch), axis=0)
    ends, starts = (
        g.ExpandDims(g.slice(bounds, first, g.Add(first, batch)), dims=[1, 2, 3])
        for first in (g.constant([0]), batch)
    )
    return g.And(g.arange(keys) >= starts, g.arange(keys) < ends)


def attend(
    g: Builder, n: Node, operands: list[Value], past: list[Value], mask: Any, bias: Any
) -> tuple[Value, Value, Value]:
    """Return the result, and the keys and values that it came from.

    The query is [batch, tokens, features], as are keys and values unless they have heads already.
    Sizes are read before any transpose, so that all of those can be fused.
    """
    x = n.inputs[0]
    q, k, v = (each if each.rank == 4 else _heads(g, n, each) for each in operands)
    queries, keys = g.dim(operands[0], 1), g.dim(operands[1], -2)
    if past:
        k, v = (g.Concat(old, new, axis=2) for old, new in zip(past, (k, v), strict=True))
        keys = g.dim(k, 2)
    zero, terms = g.scalar(0, x), [bias] if bias else []
    if mask:
        visible = _visible_keys(g, mask, g.dim(x, 0), keys)
        terms.append(g.Where(visible, zero, g.scalar(n["mask_filter_value"], x)))
    if n["unidirectional"]:
        earlier = g.arange(keys) <= g.arange(queries, trailing=1) + g.Sub(keys, queries)
        terms.append(g.Where(earlier, zero, g.scalar(float(np.finfo(np.float32).min), x)))
    if not (scale := n["scale"]):
        depth = g.Div(_width(g, operands[0]), n["num_heads"])
        scale = g.Squeeze(g.Rsqrt(g.cast_like(depth, x)))
    scores = g.BatchMatMul(q, k, trans_b=1, broadcast=1)
    scores = g.Mul(scores, scale if isinstance(scale, Value) else g.scalar(scale, x))
    scores = scores + functools.reduce(g.Add, terms) if terms else scores
    y = g.BatchMatMul(g.Softmax(scores, axis=-1), v, broadcast=1)
    y = g.Reshape(g.Transpose(y, axes=[0, 2, 1, 3]), shape=[0, 0, -1])
    for result, rank in (y, 3), (k, 4), (v, 4):
        result.dtype, result.shape = x.dtype, (None,) * rank
    return y, k, v


def _part(g: Builder, weights: Value, sizes: list[int], i: int) -> Value:
    """Return the columns for the queries, the keys or the values."""
    return g.slice(weights, sum(sizes[:i]), sum(sizes[: i + 1]), axis=-1)


ATTENTION = {"num_heads": int, "unidirectional": 0, "mask_filter_value": -1e4, "scale": float}


@extension(
    "com.microsoft.Attention",
    "input weights bias? mask_index? past? attention_bias? past_sequence_length?",
    "output present?",
    qkv_hidden_sizes=list[int],
    past_present_share_buffer=0,
    do_rotary=0,
    rotary_embedding_dim=int,
    **ATTENTION,
)
def attention(g: Builder, n: Node) -> Results:
    x, weights, bias, mask, past, score_bias, _ = n.inputs
    for name in "do_rotary", "past_present_share_buffer":
        if n[name]:
            raise Unsupported(name)
    width = weights.shape and weights.shape[-1]
    if not (n["qkv_hidden_sizes"] or width):
        raise Unsupported("weights of unknown shape")
    sizes, operands = n.ints("qkv_hidden_sizes", 3, (width or 0) // 3), []
    for i, size in enumerate(sizes):
        y = g.BatchMatMul(x, _part(g, weights, sizes, i), broadcast=1)
        operands.append(y + _part(g, bias, sizes, i) if bias else y)
        operands[-1].shape = (None, None, size)
    earlier = [g.Gather(past, 0), g.Gather(past, 1)] if past else []
    y, *present = attend(g, n, operands, earlier, mask, score_bias)
    if not n.wants(1):
        return y
    both = g.Concat(*present, axis=0, add_axis=1)
    both.dtype, both.shape = x.dtype, (None,) * 5
    return y, both


@extension(
    "com.microsoft.MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
    "past_sequence_length? cache_indirection?",
    "output present_key? present_value? qk?",
    **ATTENTION,
)
def multi_head_attention(g: Builder, n: Node) -> Results:
    q, k, v, bias, mask, score_bias, past_k, past_v, past_length, _ = n.inputs
    if not (k and v) or past_length:
        raise Unsupported("past_sequence_length" if past_length else "packed operands")
    if bias and k.rank == 4:  # Such keys and values have had their biases.
        q = _plus(q, g.slice(bias, 0, _width(g, q)))
    elif bias:
        end = _width(g, q)
        bounds: list[Any] = [0, end, g.Add(end, end), END]
        q, k, v = (_plus(x, g.slice(bias, *bounds[i : i + 2])) for i, x in enumerate((q, k, v)))
    return attend(g, n, [q, k, v], [past_k, past_v] if past_k and past_v else [], mask, score_bias)
