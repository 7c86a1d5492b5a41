"""Making integer layers of those that read dequantized codes, and of ONNX's integer operators.

`fuse_integer_epilogues` later gives each layer the arithmetic that follows it.
"""

from typing import NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Node, Value
from opreg.graph.tensors import Array, DType, data_type_of
from opreg.inference.passes.graph import Graph
from opreg.inference.passes.simplify import drop_dead, fold_constants
from opreg.runtime.eager import apply

_BYTES = np.uint8, np.int8
_INTEGER_LAYERS = "MatMulInteger", "ConvInteger"
# These move or pick elements of input 0, so they give the same whether it is dequantized or not.
_MOVES = {
    *("Reshape", "Flatten", "Squeeze", "ExpandDims", "Transpose"),
    *("Gather", "StridedSlice", "ChannelShuffle", "MaxPool"),
}


class Coding(NamedTuple):
    """What all of a tensor's codes stand for: `(code - zero) * scale`."""

    dtype: DType
    scale: float
    zero: int

    @property
    def parameters(self) -> tuple[Array, Array]:
        return np.array(self.scale, np.float32), np.array(self.zero, self.dtype)


def coding_of(graph: Graph, node: Node | None, op_type: str) -> Coding | None:
    """Return that of a QuantizeLinear or a DequantizeLinear, if it is fixed, and of bytes."""
    if node is None or node.type != op_type:
        return None
    scale, zero = (x.array for x in node.inputs[1:])
    if scale is None or zero is None or (scale.size, zero.size, scale.dtype) != (1, 1, np.float32):
        return None
    if zero.dtype not in _BYTES or not 0 < scale.item() < np.inf:
        return None
    graph.rely_on(*node.inputs[1:])
    return Coding(zero.dtype, scale.item(), zero.item())


def dynamic_scales(graph: Graph) -> set[Value]:
    """Return values that change from run to run, but are known to be float32 scalars."""
    return {node.outputs[1] for node in graph.nodes if node.type == "DynamicQuantizeLinear"}


def _moved_axis(graph: Graph, source: Node, node: Node) -> int | None:
    """Return the `axis` of a DequantizeLinear that changes places with `node`, if one can."""
    if coding_of(graph, source, "DequantizeLinear"):
        return 1
    rank, axis = source.inputs[0].rank, source.arg("axis")
    if node.type != "Transpose" or rank is None or not -rank <= axis < rank:
        return None
    axes = list(node.arg("axes") or reversed(range(rank)))
    return axes.index(axis % rank) if sorted(axes) == list(range(rank)) else None


def _keep_codes(graph: Graph) -> None:
    """Move and pool codes before they are dequantized, and quantize nothing a second time."""
    sources: dict[Value, Node] = {}
    originals: dict[Value, Value] = {}
    quantized: dict[tuple[Value, Coding], Value] = {}
    nodes = []
    for node in graph.nodes:
        node.inputs = [originals.get(x, x) for x in node.inputs]
        nodes.append(node)
        if not graph.is_free(node):
            continue
        source, y = sources.get(node.input(0)), node.outputs[0]
        if node.type == "DequantizeLinear":
            sources[y] = node
        elif source and node.type in _MOVES:
            if (axis := _moved_axis(graph, source, node)) is not None:
                node.inputs[0], node.outputs[0] = source.inputs[0], graph.new_value(y.name)
                inputs = [node.outputs[0], *source.inputs[1:]]
                sources[y] = Node(source.type, inputs, [y], {"axis": axis}, source.origin)
                nodes.append(sources[y])
        elif y not in graph.keep and (coding := coding_of(graph, node, "QuantizeLinear")):
            if source and coding == coding_of(graph, source, "DequantizeLinear"):
                originals[y] = source.inputs[0]
            elif (first := quantized.setdefault((node.inputs[0], coding), y)) is not y:
                originals[y] = first
    graph.set_nodes(nodes)
    drop_dead(graph)


def _output_axis(node: Node, rank: int) -> int | None:
    """Return the axis of a layer's weights that its output channels lie along."""
    if node.has("convolution") or node.type == "ConvInteger":
        return 0 if 3 <= rank <= 5 else None
    if rank != 2 or node.arg("trans_a") or node.arg("axis_w") not in (None, 1):
        return None
    if node.type == "BatchMatMul" and node.arg("broadcast"):
        return 0 if node.arg("trans_b") else 1
    return {"FC": 0, "FCTransposed": 1, "MatMulInteger": 1}.get(node.type)


class _Layers:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.dynamic = graph, dynamic_scales(graph)
        self.sources = {y: n for y, n in graph.makers().items() if n.type == "DequantizeLinear"}
        self._packed: dict[tuple[object, ...], Value] = {}

    def _make(self, node: Node, x: list[Value], w: Value, zero: Value | None, scale: Array) -> bool:
        """Turn `node` into a fused layer, without a bias."""
        graph, is_matrix = self.graph, w.rank == 2
        assert w.array is not None
        if is_matrix:
            rows = w.array.T if _output_axis(node, 2) else w.array
        else:
            rows = w.array if node.is_channels_last else np.moveaxis(w.array, 1, -1)
        key = w, zero, rows.strides, node.arg("group")
        if key not in self._packed:
            try:
                packed = apply("PackIntegerFilter", rows, zero and zero.array, group=key[-1])
            except Error:  # Floats do not overflow, and a mistake is reported when the net runs.
                return False
            self._packed[key] = graph.add_constant(w.name, packed)
        graph.rely_on(*filter(None, (w, zero)))
        node.inputs = [*x, self._packed[key], graph.add_constant("scale", scale)]
        if is_matrix:
            axis = node.arg("axis")
            node.become("FusedIntegerFC", axis=-1 if axis is None else axis)
        else:
            node.become("FusedIntegerConv")
        node.set_args(filter_shape=list(rows.shape))
        return True

    def from_integers(self, node: Node) -> None:
        x, w, x_zero, w_zero = map(node.input, range(4))
        if not x_zero or any(each and each.array is None for each in (w, w_zero)):
            return
        if _output_axis(node, w.rank) is not None:
            one = np.ones((), np.float32)
            if self._make(node, [x, self.graph.add_constant("one", one), x_zero], w, w_zero, one):
                node.set_args(dtype=data_type_of(np.int32))

    def _bias(self, b: Value, x_scale: Value, w_scale: Array, depth: int) -> Array | None:
        """Return int32s if they are in the sum's units and leave it room, or else floats."""
        if b.array is not None:
            self.graph.rely_on(b)
            return b.array if b.dtype == np.float32 else None
        source = self.sources.get(b)
        if source is None or any(x.array is None for x in source.inputs):
            return None
        codes, scale, zero = (x.array for x in source.inputs)
        if codes.ndim != 1 or scale.dtype != np.float32 or scale.size not in (1, len(codes)):
            return None
        if zero.shape != scale.shape and (zero.size, scale.size) != (1, 1):
            return None
        self.graph.rely_on(*source.inputs)
        centred = codes.astype(np.int64) - zero
        is_alike = x_scale.array is not None and w_scale.size in (1, len(codes))
        has_room = np.abs(centred).max(initial=0) + depth * 255**2 < 2**31
        if is_alike and has_room and np.allclose(scale, x_scale.array * w_scale, 1e-6, 0):
            return centred.astype(np.int32)
        return centred.astype(np.float32) * scale

    def from_floats(self, node: Node) -> None:
        x, w = (self.sources.get(node.input(i)) for i in (0, 1))
        if not x or not w or any(each.array is None for each in w.inputs):
            return
        if not coding_of(self.graph, x, x.type) and x.inputs[1] not in self.dynamic:
            return
        codes, scale, zero = w.inputs
        axis = _output_axis(node, codes.rank)
        if axis is None or codes.dtype not in _BYTES or scale.dtype != np.float32:
            return
        outputs = codes.shape[axis]
        is_along = w.arg("axis") in (axis, axis - codes.rank) and scale.shape == (outputs,)
        if not outputs or not (is_along or scale.shape in ((), (1,))):
            return
        bias = None
        if b := node.input(2):
            bias = self._bias(b, x.inputs[1], scale.array, codes.array.size // outputs)
            if bias is None or bias.shape != (outputs,):
                return
        if self._make(node, x.inputs, codes, zero, scale.array):
            self.graph.rely_on(scale)
            node.inputs += [] if bias is None else [self.graph.add_constant(b.name, bias)]


def make_integer_layers(graph: Graph) -> None:
    """Make FusedIntegerConv and FusedIntegerFC, before folding makes floats of their weights."""
    if not any(node.type in ("DequantizeLinear", *_INTEGER_LAYERS) for node in graph.nodes):
        return
    # Weights may be quantized by the net itself, and transposed after they are dequantized.
    fold_constants(graph, spared="DequantizeLinear")
    _keep_codes(graph)
    fold_constants(graph, spared="DequantizeLinear")
    layers = _Layers(graph)
    for node in filter(graph.is_free, graph.nodes):
        layers.from_integers(node) if node.type in _INTEGER_LAYERS else layers.from_floats(node)
    graph.set_nodes(graph.nodes)
    drop_dead(graph)
