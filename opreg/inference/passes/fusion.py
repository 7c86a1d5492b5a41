"""Replacing Conv and FC by fused operators, which then take over the operators after them."""

import functools
import math

import numpy as np

from opreg.graph.ir import Node, Value
from opreg.graph.schema import schema_of
from opreg.graph.tensors import Array, data_type_of
from opreg.inference.passes.affine import arithmetic_of, has_constant_weights
from opreg.inference.passes.graph import Graph
from opreg.inference.passes.layout import is_packable_conv
from opreg.runtime.eager import apply

BLOCK = int(schema_of("FusedConv").traits["packed_layer"])
_PRODUCTS = "FC", "FCTransposed", "MatMul", "BatchMatMul"
_HALVES = "float16", "bfloat16"


def widen_half_products(graph: Graph) -> None:
    """Compute in float32 each product with a constant matrix of halves, as its kernel would."""
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        if node.type not in _PRODUCTS or not graph.is_free(node):
            continue
        x, *weights = node.inputs
        dtype = weights[0].dtype
        if weights[0].rank != 2 or dtype.name not in _HALVES:
            continue
        if all(w.array is not None and w.dtype == dtype for w in weights):
            (y,), wide_x = node.outputs, graph.new_value(x.name)
            node.inputs = [wide_x, *(graph.derive(w, "float32", _widened) for w in weights)]
            node.outputs = [graph.new_value(y.name)]
            nodes[-1:] = [
                Node("Cast", [x], [wide_x], {"to": data_type_of(np.float32)}, node.origin),
                node,
                Node("Cast", node.outputs, [y], {"to": data_type_of(dtype)}, node.origin),
            ]
    graph.set_nodes(nodes)


def _converted(w: Array, dtype: str) -> Array:
    """NumPy takes ten times as long."""
    converted: Array = apply("Cast", w, to=data_type_of(dtype))
    return converted


def _widened(w: Array) -> Array:
    return _converted(w, "float32")


def _narrowest(w: Array) -> Array:
    """Return float32 weights as halves, if that changes none of them."""
    bits = np.bitwise_or.reduce(w.view(np.uint32), axis=None)
    if not bits & 0x1FFF:
        half = _converted(w, "float16" if bits & 0xFFFF else "bfloat16")
        if np.array_equal(_widened(half), w):
            return half
    return w


def products_to_fc(graph: Graph) -> None:
    """Spell each product with a constant float32 matrix as FC, which later passes know."""
    for node in graph.nodes:
        if node.type == "FCTransposed" and node.arg("axis_w") == 1:
            axis, transposed = node.arg("axis"), True
        elif node.type == "MatMul" and node.arg("axis_b") == 1 and not node.input(2):
            axis, transposed = 1 if node.arg("axis_a") == 1 else None, not node.arg("trans_b")
        elif node.type == "BatchMatMul" and node.arg("broadcast"):
            axis, transposed = -1, not node.arg("trans_b")
        else:
            continue
        w = node.inputs[1].array
        if axis is None or node.arg("trans_a") or w is None or not graph.is_free(node):
            continue
        if w.ndim == 2 and w.dtype == np.float32:
            how = np.transpose if transposed else np.asarray
            node.inputs[1] = graph.derive(node.inputs[1], how.__name__, how)
            node.become("FC", axis=axis)
    graph.set_nodes(graph.nodes)


def pack_filter(w: Array, groups: int) -> Array:
    """Turn [output, height, width, input] into [group, block, height, width, input, BLOCK]."""
    w = w[:, None] if w.ndim == 3 else w  # A 1-D filter has the height 1.
    if len(w) == groups and w.shape[3] == 1:  # Depthwise.
        groups = 1
    grouped = w.reshape(groups, -1, *w.shape[1:])
    if missing := -grouped.shape[1] % BLOCK:
        grouped = np.pad(grouped, [(0, 0), (0, missing), (0, 0), (0, 0), (0, 0)])
    return np.moveaxis(grouped.reshape(groups, -1, BLOCK, *w.shape[1:]), 2, -1)


def _pack_matrix(w: Array) -> Array:
    return pack_filter(_narrowest(w).reshape(len(w), 1, 1, -1), groups=1)


def pack_weights(graph: Graph) -> None:
    """Make FusedConv of each channels-last Conv, and FusedFC of each FC."""
    for node in graph.nodes:
        if not has_constant_weights(graph, node):
            continue
        (x, w), b = node.inputs[:2], node.input(2)
        outputs, dtype, is_finite = w.shape[0], w.dtype, bool(np.isfinite(w.array).all())
        if node.is_channels_last and is_packable_conv(graph, node):
            groups = node.arg("group")
            w = graph.derive(w, f"{groups} groups", functools.partial(pack_filter, groups=groups))
            node.become("FusedConv", winograd=None if graph.winograd else 0)
        # With few outputs most of a block would be padding, and FC's dot products are faster.
        elif node.type == "FC" and dtype == np.float32 and outputs >= BLOCK // 2:
            w = graph.derive(w, "matrix", _pack_matrix)
            node.become("FusedFC")
        else:
            continue
        bias = graph.bake(b) if b else np.zeros(outputs, dtype)
        node.inputs = [x, w, graph.add_constant(b.name if b else "bias", bias)]
        node.set_args(finite_weights=is_finite)
    graph.set_nodes(graph.nodes)


def clamp_of(node: Node) -> tuple[float, float] | None:
    if node.type == "Relu":
        return 0.0, math.inf
    if node.type == "ReluN" and node.arg("n") > 0:
        return 0.0, float(node.arg("n"))
    if node.type == "Clip" and node.arg("min") <= node.arg("max"):
        return float(node.arg("min")), float(node.arg("max"))
    return None


def _absorb(layer: Node, node: Node) -> bool:
    """Make `layer` compute `node` too, if its epilogue can: first a sum, then a clamp."""
    if "min" in layer.args or "max" in layer.args:
        return False
    if (clamp := clamp_of(node)) is not None:
        layer.set_args(min=clamp[0], max=clamp[1])
    elif arithmetic_of(node) == "+" and len(layer.inputs) == 3:
        if node.arg("broadcast"):
            return False
        layer.inputs += [x for x in node.inputs if x is not layer.outputs[0]]
    else:
        return False
    layer.outputs = node.outputs
    return True


def fuse_epilogues(graph: Graph) -> None:
    """Fuse a residual Sum or Add, and Relu, ReluN or Clip, into the fused layer before them."""
    nodes: dict[Node, None] = {}  # In order.
    layers: dict[Value, Node] = {}  # By output, where that has a single reader.
    for node in graph.nodes:
        candidates = [layers[x] for x in node.inputs if x in layers]
        is_free = bool(candidates) and graph.is_free(node)
        layer = next((each for each in candidates if is_free and _absorb(each, node)), node)
        # The layer moves to the place of what it absorbed, by when a residual has been computed.
        nodes.pop(layer, None)
        nodes[layer] = None
        if layer.has("packed_layer") and graph.is_free(layer) and graph.uses[layer.outputs[0]] == 1:
            layers[layer.outputs[0]] = layer
    graph.set_nodes(nodes)


def _is_plain_conv(graph: Graph, node: Node) -> bool:
    return (
        node.type == "FusedConv"
        and len(node.inputs) == 3
        and graph.is_free(node)
        and all(x.array is not None for x in node.inputs[1:])
    )


def _is_pointwise(node: Node) -> bool:
    window = {"kernel": 1, "stride": 1, "pad": 0}
    return (
        node.arg("group") == 1
        and node.inputs[1].shape[2:4] == (1, 1)
        and all(
            np.all(np.equal(node.arg(name), value))
            for name in node.args
            for prefix, value in window.items()
            if name.startswith(prefix)
        )
    )


def fuse_depthwise(graph: Graph) -> None:
    """Join a 1 x 1 convolution to a depthwise one that is its only reader."""
    nodes: dict[Node, None] = {}
    expansions: dict[Value, Node] = {}
    for node in graph.nodes:
        nodes[node] = None
        if not _is_plain_conv(graph, node):
            continue
        if _is_pointwise(node) and graph.uses[node.outputs[0]] == 1:
            expansions[node.outputs[0]] = node
        elif expand := expansions.get(node.inputs[0]):
            channels = {each.inputs[2].array.size for each in (expand, node)}
            if channels == {node.arg("group")}:
                del nodes[expand]
                node.inputs = [expand.inputs[0], *node.inputs[1:], *expand.inputs[1:]]
                clamp = {f"expand_{name}": float(expand.arg(name)) for name in ("min", "max")}
                node.become("FusedExpandDepthwise", **clamp)
    graph.set_nodes(nodes)
