"""Keeping images channels-last, from each convolution on through whatever can follow."""

import numpy as np

from opreg.graph.ir import Node, Value
from opreg.inference.passes.affine import (
    Channels,
    arithmetic_of,
    has_constant_weights,
    per_channel_operand,
)
from opreg.inference.passes.graph import Graph


def _moved(axis: int, rank: int) -> int:
    """Return where an axis of NCHW is in NHWC."""
    return (0, rank - 1, *range(1, rank - 1))[axis]


def is_packable_conv(graph: Graph, node: Node) -> bool:
    if not node.has("convolution") or not has_constant_weights(graph, node):
        return False
    w: Value = node.inputs[1]
    return w.rank in (3, 4) and w.dtype == np.float32


class _Layout:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.twins: dict[Value, Value] = {}  # The channels-last form of a value.
        self.ranks: dict[Value, int] = {}  # Of the twins.
        self.born_last: set[Value] = set()  # The values whose twin came first.

    def visit(self, node: Node) -> None:
        if not self.graph.is_free(node) or not (self._convolve(node) or self._follow(node)):
            self.nodes.append(node)
            return
        # Each result is also converted back. Where nothing reads that, it is dead code.
        plain = node.outputs[0]
        node.outputs[0] = self.twins[plain] = self.graph.new_value(plain.name)
        self.ranks[node.outputs[0]] = next(filter(None, map(self.ranks.get, node.inputs)))
        self.born_last.add(plain)
        self.nodes += [node, Node("NHWC2NCHW", node.outputs[:1], [plain], {}, node.origin)]

    def _convolve(self, node: Node) -> bool:
        is_packed = node.type == "FusedIntegerConv" and not node.input(6)
        if node.arg("order") != "NCHW" or not (is_packed or is_packable_conv(self.graph, node)):
            return False
        x, w = node.inputs[:2]
        if x not in self.twins:
            self.twins[x] = self.graph.new_value(x.name)
            self.ranks[self.twins[x]] = len(node.arg("filter_shape")) if is_packed else w.rank
            self.nodes.append(Node("NCHW2NHWC", [x], [self.twins[x]], {}, node.origin))
        if is_packed:
            node.inputs[0] = self.twins[x]
            node.set_args(order="NHWC")
        else:
            self._move_image_and_filter(node)
        return True

    def _move_image_and_filter(self, node: Node) -> None:
        x, w = node.inputs[:2]
        moved = self.graph.derive(w, "channels last", lambda w: np.moveaxis(w, 1, -1))
        node.inputs[:2] = self.twins[x], moved
        node.set_args(order="NHWC")

    def _follow(self, node: Node) -> bool:
        """Convert an operator that reads a channels-last value, if it has such a form."""
        if self.born_last.isdisjoint(node.inputs):
            return False
        if node.type == "ConvTranspose":
            return self._follow_transposed(node)
        if node.type in ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"):
            return self._follow_coding(node)
        if node.has("ordered"):
            return self._follow_ordered(node)
        if arithmetic_of(node) and self._follow_constant(node):
            return True
        if not all(x in self.twins for x in node.inputs):
            return False
        rank, *others = {self.ranks[self.twins[x]] for x in node.inputs}
        if others:
            return False
        if node.type == "Concat":
            axis = node.arg("axis") if "axis" in node.args else 3 if node.is_channels_last else 1
            if node.arg("add_axis") or not -rank <= axis < rank:
                return False
            node.set_args(axis=_moved(axis, rank), order=None)
        elif node.type == "ReduceMean":
            axes = node.arg("axes")
            if not (axes and node.arg("keepdims") and all(-rank <= axis < rank for axis in axes)):
                return False
            node.set_args(axes=sorted(_moved(axis, rank) for axis in axes))
        elif node.has("elementwise"):
            if node.arg("broadcast"):
                return False
        elif not node.has("pointwise") or len(node.inputs) != 1:
            return False
        node.inputs = [self.twins[x] for x in node.inputs]
        return True

    def _follow_transposed(self, node: Node) -> bool:
        x, w = node.inputs[0], node.inputs[1].array
        if node.arg("order") != "NCHW" or x not in self.born_last or w is None:
            return False
        if w.ndim != self.ranks[self.twins[x]]:
            return False
        self._move_image_and_filter(node)
        return True

    def _follow_coding(self, node: Node) -> bool:
        if any(x.array is None or x.array.size != 1 for x in node.inputs[1:]):
            return False
        node.inputs[0] = self.twins[node.inputs[0]]
        return True

    def _follow_ordered(self, node: Node) -> bool:
        others = [x and x.array for x in node.inputs[1:]]
        if (
            node.arg("order") != "NCHW"
            or node.arg("axes")
            or any(value is None or value.ndim > 1 for value in others)
            or any(self.graph.uses[y] for y in node.outputs[1:])
        ):
            return False
        node.inputs[0] = self.twins[node.inputs[0]]
        node.set_args(order="NHWC")
        return True

    def _follow_constant(self, node: Node) -> bool:
        x = next(x for x in node.inputs if x in self.born_last)
        channels = Channels(self.ranks[self.twins[x]], 1)
        if (i := per_channel_operand(node, x, channels)) is None:
            return False
        shape = (*[1] * (channels.rank - 1), -1)
        node.inputs[i] = self.graph.derive(node.inputs[i], str(shape), lambda c: c.reshape(shape))
        node.inputs[1 - i] = self.twins[x]
        node.set_args(broadcast=None, axis=None)
        return True


def move_channels_last(graph: Graph) -> None:
    """Run convolutions with packed filters in NHWC, and convert back only where NCHW is needed."""
    layout = _Layout(graph)
    for node in graph.nodes:
        layout.visit(node)
    graph.set_nodes(layout.nodes)
