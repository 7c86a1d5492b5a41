"""Folding a scale and a shift of each channel into the Conv or FC before them."""

from typing import NamedTuple

import numpy as np

from opreg.graph.ir import Node, Value
from opreg.graph.tensors import Array
from opreg.inference.passes.graph import Graph


class Channels(NamedTuple):
    """Where a value's channels are. With `axis` -1, `rank` may be less than the true one."""

    rank: int
    axis: int


def has_constant_weights(graph: Graph, node: Node) -> bool:
    """Whether this is a Conv or FC whose weights are known, and fit each other."""
    if not (node.has("convolution") or node.type == "FC") or not graph.is_free(node):
        return False
    w, b = node.inputs[1].array, node.input(2)
    if w is None or w.size == 0 or w.dtype not in (np.float32, np.float64):
        return False
    if node.type == "FC":
        fits = w.ndim >= 2 and node.arg("axis_w") == 1
    else:
        groups = node.arg("group")
        fits = w.ndim >= 3 and groups > 0 and len(w) % groups == 0
    if b is None:
        return bool(fits)
    return bool(fits and b.array is not None and (b.dtype, b.shape) == (w.dtype, w.shape[:1]))


def arithmetic_of(node: Node) -> str:
    """Return "+", "-", "*" or "/" for a node that does that to two inputs, or else nothing."""
    return node.schema.traits.get("elementwise", "") if len(node.inputs) == 2 else ""


def per_channel_operand(node: Node, x: Value, channels: Channels) -> int | None:
    """Return which input of a binary operator on `x` is a constant that varies only by channel."""
    i = 1 - node.inputs.index(x)
    constant = node.inputs[i].array
    if constant is None or constant.size == 0 or constant.ndim > channels.rank:
        return None
    first = channels.rank - constant.ndim
    if node.arg("broadcast"):  # Caffe2's older rule, in which `axis` aligns the second input.
        if i == 0 or node.arg("axis_str"):
            return None
        if node.arg("axis") not in (None, -1):
            first = node.arg("axis")
            if channels.axis < 0 or not 0 <= first <= channels.rank - constant.ndim:
                return None
    varying = {axis for axis, size in enumerate(constant.shape, first) if size != 1}
    return i if varying <= {channels.axis % channels.rank} else None


def _channels(node: Node, w: Array) -> Channels:
    if node.type != "FC":
        return Channels(w.ndim, w.ndim - 1 if node.is_channels_last else 1)
    axis = node.arg("axis")
    return Channels(axis + 1, axis) if axis >= 0 else Channels(1, -1)


def affine_map(node: Node, x: Value, channels: Channels, w: Array) -> Array | None:
    """Return the rows [scale, shift] that `node` applies to `x`, if that is all it does."""
    others = [each and each.array for each in node.inputs if each is not x]
    values = [v.astype(np.float64).ravel() for v in others if v is not None and v.dtype == w.dtype]
    if len(values) != len(others) or len(node.outputs) != 1:
        return None
    scale: Array | float
    shift: Array | float
    if node.type == "Scale":
        scale, shift = node.arg("scale"), 0
    elif sign := arithmetic_of(node):
        i = per_channel_operand(node, x, channels)
        if i is None or values[0].size not in (1, len(w)) or (sign, i) == ("/", 0):
            return None
        (c,) = values
        if sign == "-":
            scale, shift = (1, -c) if i == 1 else (-1, c)
        else:
            scale, shift = (1, c) if sign == "+" else (c if sign == "*" else 1 / c, 0)
    elif node.type == "AffineChannel" or (node.type == "SpatialBN" and node.arg("is_test")):
        axis = channels.rank - 1 if node.is_channels_last else 1
        shapes = {v.shape for v in others if v is not None}
        if (
            node.inputs[0] is not x
            or node.arg("axes")
            or axis != channels.axis
            or shapes != {(len(w),)}
        ):
            return None
        scale, shift = values[:2]
        if node.type == "SpatialBN":
            scale = scale / np.sqrt(values[3] + node.arg("epsilon"))
            shift = shift - values[2] * scale
    else:
        return None
    return np.stack([np.broadcast_to(each, len(w)) for each in (scale, shift)])


def _fold(graph: Graph, layer: Node, node: Node) -> bool:
    x, w, b = layer.outputs[0], layer.inputs[1].array, layer.input(2)
    with np.errstate(all="ignore"):
        if (affine := affine_map(node, x, _channels(layer, w), w)) is None:
            return False
        scale, shift = affine
        new_w = w * scale.astype(w.dtype).reshape(-1, *[1] * (w.ndim - 1))
        new_b = ((b.array if b else 0) * scale + shift).astype(w.dtype)
    # An infinite weight would turn sums that were infinite, or even finite, into NaN.
    if not (np.isfinite(new_w).all() and np.isfinite(new_b).all()):
        return False
    for constant in (*layer.inputs[1:], *node.inputs):
        if constant is not x:
            graph.bake(constant)
    layer.inputs[1:] = map(graph.add_constant, (layer.inputs[1].name, "bias"), (new_w, new_b))
    layer.outputs = node.outputs
    return True


def fold_affine(graph: Graph) -> None:
    """Fold test-time SpatialBN, AffineChannel, Scale, and arithmetic with per-channel constants."""
    layers: dict[Value, Node] = {}  # By output, where that has a single reader.
    nodes = []
    for node in graph.nodes:
        layer = next((layers[x] for x in node.inputs if x in layers), None)
        if not (layer and graph.is_free(node) and _fold(graph, layer, node)):
            nodes.append(node)
            layer = node if has_constant_weights(graph, node) else None
        if layer and graph.uses[layer.outputs[0]] == 1:
            layers[layer.outputs[0]] = layer
    graph.set_nodes(nodes)
