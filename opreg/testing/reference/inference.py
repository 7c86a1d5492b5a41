"""References for the fused operators."""

from typing import Any

import numpy as np

from opreg.graph.tensors import Array, data_type_of, numpy_dtype
from opreg.inference.passes.fusion import pack_filter
from opreg.testing.cases import Case, Draw, Shape
from opreg.testing.records import record
from opreg.testing.reference.convolution import conv


def _unpack(w: Array, outputs: int) -> Array:
    """Return the filter as [output, height, width, input]."""
    grouped = np.moveaxis(w, -1, 2).reshape(len(w), -1, *w.shape[2:-1])
    return grouped[:, : outputs // len(w)].reshape(outputs, *w.shape[2:-1])


def _layer(d: Draw, x: Array, w: Array, result: Shape, group: int = 1, **args: object) -> Case:
    residual = d.choice(None, result, tuple(d.choice(size, 1) for size in result), (2, *result))
    return Case(
        x,
        pack_filter(w, group),
        d.tensor(len(w), -1, 1),
        None if residual is None else d.tensor(residual, -1, 1),
        outputs=None,
        wrt=None,
        min=d.maybe(0.0),
        max=d.maybe(1.5),
        finite_weights=d.maybe(1),
        group=group if group > 1 else None,
        **args,
    )


def _finish(y: Array, residual: Array | None, args: dict[str, float]) -> Array:
    y = y if residual is None else y + residual
    return np.clip(y, args.get("min", -np.inf), args.get("max", np.inf))


def _convolution(d: Draw) -> Case:
    group, inputs, outputs = d.choice(
        (1, d.width(1), d.width(1)), (d.width(1), 1, 1), (d.size(1, 3), d.size(1), d.width(1))
    )
    kernel = d.choice((3, 3), (1, 1), (2, 3), (3,), (5,))
    stride, dilation, pad = d.choice(1, 2), d.choice(1, 2), d.integer(0, 2)
    spans = [(k - 1) * dilation + 1 for k in kernel]
    sides = [max(span - 2 * pad, 1) + d.integer(0, 9) for span in spans]
    result = [
        (side + 2 * pad - span) // stride + 1 for side, span in zip(sides, spans, strict=True)
    ]
    x = d.tensor((d.size(0, 2), *sides, group * inputs), -1, 1)
    w = d.tensor((group * outputs, *kernel, inputs), -1 / inputs, 1 / inputs)
    args = {"stride": stride, "dilation": dilation, "pad": pad, "order": "NHWC"}
    return _layer(d, x, w, (len(x), *result, len(w)), group, **args)


@record("FusedConv", _convolution)
def fused_conv(x: Array, w: Array, b: Array, residual: Array | None = None, **args: Any) -> Array:
    w = _unpack(w, len(b))
    return _finish(conv(x, w[:, 0] if x.ndim == 3 else w, b, **args), residual, args)


def _fully_connected(d: Draw) -> Case:
    batch, inputs, outputs = (d.size(0, 9), *d.choice((), (2,), (5,))), d.width(1), d.width(1)
    x, w = d.tensor((*batch, inputs), -1, 1), d.tensor((outputs, 1, 1, inputs), -1, 1)
    w = w.astype(numpy_dtype(data_type_of(d.choice("float32", "float16", "bfloat16"))))
    return _layer(d, x, w, (*batch, outputs), axis=d.choice(-1, len(batch)))


@record("FusedFC", _fully_connected)
def fused_fc(x: Array, w: Array, b: Array, residual: Array | None = None, **args: float) -> Array:
    return _finish(x @ _unpack(w, len(b))[:, 0, 0].T + b, residual, args)


def _pair(d: Draw) -> Case:
    kernel, wide = d.choice((3, 3), (3,)), d.width(1)
    x = d.tensor((d.size(0, 2), *(d.size(1) for _ in kernel), d.size(1)), -1, 1)
    w, expand_w = d.tensor((wide, *kernel, 1), -1, 1), d.tensor((wide, 1, 1, x.shape[-1]), -1, 1)
    weights = pack_filter(w, wide), d.tensor(wide, -1, 1), pack_filter(expand_w, 1)
    return Case(
        x,
        *weights,
        d.tensor(wide, -1, 1),
        stride=d.choice(1, 2),
        pad=d.choice(1, 2),
        order="NHWC",
        max=d.maybe(1.5),
        expand_min=d.maybe(0.0),
    )


@record("FusedExpandDepthwise", _pair)
def fused_expand_depthwise(
    x: Array, w: Array, b: Array, expand_w: Array, expand_b: Array, **args: Any
) -> Array:
    wide = fused_fc(x, expand_w, expand_b, min=args.get("expand_min", -np.inf))
    return fused_conv(wide, w, b, group=len(b), **args)


def _attention(d: Draw) -> Case:
    batch, heads, queries = d.size(0, 2), d.size(1, 3), d.size(0, 9)
    keys, depth, width = d.width(), d.width(), d.width()
    args: dict[str, Any] = {"trans_k": d.flag(), "scale": d.real(0, 0.5), "zero_nans": d.maybe(1)}

    def operand(name: str, rows: int, columns: int, *orders: list[int]) -> Array:
        x = d.tensor((d.choice(batch, 1), d.choice(heads, 1), rows, columns), -1, 1)
        order = args[f"axes_{name}"] = d.choice(None, [0, 2, 1, 3], [2, 0, 1, 3], *orders)
        return x.transpose(np.argsort(order)) if order else x

    q, v = operand("q", d.choice(queries, 1), depth), operand("v", keys, width)
    mask = d.choice(None, (), (keys,), (queries, 1), (batch, 1, queries, keys))
    columns = d.choice(keys, 1) if mask and mask[-1] == keys else keys
    sides = (columns, depth) if args["trans_k"] else (depth, columns)
    k, added = operand("k", *sides, [0, 2, 3, 1]), None if mask is None else d.tensor(mask, -2, 2)
    return Case(q, k, v, added, axes_y=d.choice(None, [0, 2, 1, 3], [1, 2, 0, 3]), **args)


@record("FusedAttention", _attention)
def fused_attention(q: Array, k: Array, v: Array, mask: Any = 0, **args: Any) -> Array:
    def arranged(x: Array, name: str) -> Array:
        return x.transpose(args.get(f"axes_{name}", range(x.ndim)))

    q, k, v = map(arranged, (q, k, v), "qkv")
    scores = q @ (k.swapaxes(-1, -2) if args["trans_k"] else k) * args["scale"] + mask
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    return arranged(weights / weights.sum(-1, keepdims=True) @ v, "y")
