"""Folding a scale and a shift of each channel into the Conv or FC before them."""

from typing import NamedTuple

import numpy as np

from opreg.graph.tensors import Array
from opreg.inference.passes.graph import Graph, Node

CONVOLUTIONS = ("Conv", "Conv1D", "Conv2D", "Conv3D")
ARITHMETIC = ("Add", "Sub", "Mul", "Div")


class Channels(NamedTuple):
    """Where a value's channels are. With `axis` -1, `rank` may be less than the true one."""

    rank: int
    axis: int


def has_constant_weights(graph: Graph, node: Node) -> bool:
    """Whether this is a Conv or FC whose weights are known, and fit each other."""
    if node.type not in (*CONVOLUTIONS, "FC") or not graph.is_free(node):
        return False
    w, b = graph.constants.get(node.inputs[1]), graph.constants.get(node.input(2))
    if w is None or w.size == 0 or w.dtype not in (np.float32, np.float64):
        return False
    if node.type == "FC":
        fits = w.ndim >= 2 and node.arg("axis_w") == 1
    else:
        groups = node.arg("group")
        fits = w.ndim >= 3 and groups > 0 and len(w) % groups == 0
    if b is None:
        return fits and not node.input(2)
    return bool(fits and b.dtype == w.dtype and b.shape == w.shape[:1])


def per_channel_operand(graph: Graph, node: Node, x: str, channels: Channels) -> int | None:
    """Return which input of a binary operator on `x` is a constant that varies only by channel."""
    i = 1 - node.inputs.index(x)
    constant = graph.constants.get(node.inputs[i])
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
        return Channels(w.ndim, w.ndim - 1 if node.channels_last else 1)
    axis = node.arg("axis")
    return Channels(axis + 1, axis) if axis >= 0 else Channels(1, -1)


def _affine_map(graph: Graph, node: Node, x: str, channels: Channels, w: Array) -> Array | None:
    """Return the rows [scale, shift] that `node` applies to `x`, if that is all it does."""
    others = [graph.constants.get(name) for name in node.inputs if name != x]
    values = [v.astype(np.float64).ravel() for v in others if v is not None and v.dtype == w.dtype]
    if len(values) != len(others) or len(node.outputs) != 1:
        return None
    scale: Array | float
    shift: Array | float
    if node.type == "Scale":
        scale, shift = node.arg("scale"), 0
    elif node.type in ARITHMETIC:
        i = per_channel_operand(graph, node, x, channels)
        if i is None or values[0].size not in (1, len(w)) or (node.type, i) == ("Div", 0):
            return None
        (c,) = values
        if node.type == "Sub":
            scale, shift = (1, -c) if i == 1 else (-1, c)
        else:
            scale, shift = (1, c) if node.type == "Add" else (c if node.type == "Mul" else 1 / c, 0)
    elif node.type == "AffineChannel" or (node.type == "SpatialBN" and node.arg("is_test")):
        axis = channels.rank - 1 if node.channels_last else 1
        shapes = {v.shape for v in others if v is not None}
        if (
            node.inputs[0] != x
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
    x, w = layer.outputs[0], graph.constants[layer.inputs[1]]
    with np.errstate(all="ignore"):
        if (affine := _affine_map(graph, node, x, _channels(layer, w), w)) is None:
            return False
        scale, shift = affine
        new_w = w * scale.astype(w.dtype).reshape(-1, *[1] * (w.ndim - 1))
        new_b = (graph.constants.get(layer.input(2), 0) * scale + shift).astype(w.dtype)
    # An infinite weight would turn sums that were infinite, or even finite, into NaN.
    if not (np.isfinite(new_w).all() and np.isfinite(new_b).all()):
        return False
    for name in (*layer.inputs[1:], *node.inputs):
        if name not in ("", x):
            graph.bake(name)
    layer.inputs[1:] = graph.add_constant(layer.inputs[1], new_w), graph.add_constant("bias", new_b)
    layer.outputs = node.outputs
    return True


def fold_affine(graph: Graph) -> None:
    """Fold test-time SpatialBN, AffineChannel, Scale, and arithmetic with per-channel constants."""
    layers: dict[str, Node] = {}  # By output, where that has a single reader.
    nodes = []
    for node in graph.nodes:
        layer = next((layers[name] for name in node.inputs if name in layers), None)
        if not (layer and graph.is_free(node) and _fold(graph, layer, node)):
            nodes.append(node)
            layer = node if has_constant_weights(graph, node) else None
        if layer and graph.uses[layer.outputs[0]] == 1:
            layers[layer.outputs[0]] = layer
    graph.set_nodes(nodes)
