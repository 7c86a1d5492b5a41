"""Fusing into each integer layer what follows it: scaling, a clamp, quantizing, a residual sum."""

import numpy as np

from opreg.graph.ir import Node, Value
from opreg.graph.tensors import Array, DType, data_type_of, numpy_dtype
from opreg.inference.passes.affine import Channels, affine_map, arithmetic_of, per_channel_operand
from opreg.inference.passes.fusion import clamp_of
from opreg.inference.passes.graph import Graph
from opreg.inference.passes.quantization import Coding, coding_of, dynamic_scales
from opreg.inference.passes.simplify import drop_dead

_LAYERS = "FusedIntegerConv", "FusedIntegerFC"
_X_SCALE, _SCALE, _BIAS, _RESIDUAL = 1, 4, 5, 6  # Among their inputs.


def _dtype(layer: Node) -> DType:
    return numpy_dtype(layer.arg("dtype"))


def _channels(layer: Node) -> Channels:
    if layer.type == "FusedIntegerConv":
        rank = len(layer.arg("filter_shape"))
        return Channels(rank, rank - 1 if layer.is_channels_last else 1)
    axis = layer.arg("axis")
    return Channels(axis + 1, axis) if axis >= 0 else Channels(1, -1)


def _is_sum(node: Node) -> bool:
    return arithmetic_of(node) == "+" and not node.arg("broadcast")


def _takes_residual(layer: Node) -> bool:
    """A convolution waits until it is channels-last, with the residual."""
    return not layer.input(_RESIDUAL) and (layer.type == "FusedIntegerFC" or layer.is_channels_last)


def _set_input(layer: Node, i: int, value: Value) -> None:
    layer.inputs += [None] * (i + 1 - len(layer.inputs))
    layer.inputs[i] = value


def _set_coding(layer: Node, name: str, coding: Coding) -> None:
    layer.set_args(**{f"{name}_scale": coding.scale, f"{name}_zero_point": coding.zero})


class _Epilogues:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.makers, self.dynamic = graph, graph.makers(), dynamic_scales(graph)
        self.layers: dict[Value, Node] = {}  # By output, where that has a single reader.

    def _rescale(self, layer: Node, scale: Array, shift: Array | None = None) -> bool:
        old_scale, bias = layer.inputs[_SCALE], layer.input(_BIAS)
        if old_scale.array is None or (bias and (bias.array is None or bias.dtype != np.float32)):
            return False
        self.graph.rely_on(*filter(None, (old_scale, bias)))
        new = {_SCALE: old_scale.array * scale}
        if bias or (shift is not None and shift.any()):
            new[_BIAS] = (bias.array * scale if bias else 0) + (0 if shift is None else shift)
        new = {i: array.astype(np.float32) for i, array in new.items()}
        if not all(np.isfinite(array).all() for array in new.values()):
            return False
        for i, array in new.items():
            _set_input(layer, i, self.graph.add_constant("scale", array))
        return True

    def _absorb_affine(self, layer: Node, node: Node) -> bool:
        like_weights = np.empty(layer.arg("filter_shape")[0], np.float32)
        (y,) = layer.outputs
        affine = affine_map(node, y, _channels(layer), like_weights)
        if affine is None or not self._rescale(layer, *affine):
            return False
        self.graph.rely_on(*(x for x in node.inputs if x is not y))
        return True

    def _absorb_dynamic_scale(self, layer: Node, node: Node) -> bool:
        """Take `y * (x_scale * w_scale)`, which is how dynamic quantization scales its sums."""
        factor = next((self.makers.get(x) for x in node.inputs if x not in layer.outputs), None)
        if not factor or any(arithmetic_of(n) != "*" or n.arg("broadcast") for n in (node, factor)):
            return False
        x_scale, old = next(filter(self.dynamic.__contains__, factor.inputs), None), layer.inputs[1]
        if not x_scale or layer.input(_BIAS) or old.array is None:
            return False
        if (i := per_channel_operand(factor, x_scale, _channels(layer))) is None:
            return False
        w_scale = factor.inputs[i].array.ravel()
        if w_scale.dtype != np.float32 or len(w_scale) not in (1, layer.arg("filter_shape")[0]):
            return False
        if not self._rescale(layer, w_scale * old.array.item()):
            return False
        self.graph.rely_on(factor.inputs[i], old)
        layer.inputs[_X_SCALE] = x_scale
        return True

    def _absorb(self, layer: Node, node: Node) -> bool:
        """Make a layer that gives sums or floats compute `node` too, if it can."""
        if _dtype(layer) == np.int32:
            is_plain = all(np.all(layer.inputs[i].array == 1) for i in (_X_SCALE, _SCALE))
            if not is_plain or node.type != "Cast" or node.arg("to") != data_type_of(np.float32):
                return False
            layer.set_args(dtype=None)
            return True
        if _dtype(layer) != np.float32:
            return False
        has_residual = bool(layer.input(_RESIDUAL))
        if not has_residual and (coding := coding_of(self.graph, node, "QuantizeLinear")):
            layer.set_args(dtype=data_type_of(coding.dtype))
            _set_coding(layer, "Y", coding)
            return True
        if "min" in layer.args or "max" in layer.args:
            return False
        if clamp := clamp_of(node):
            layer.set_args(min=clamp[0], max=clamp[1])
            return True
        if has_residual:
            return False
        if self._absorb_affine(layer, node) or self._absorb_dynamic_scale(layer, node):
            return True
        if _is_sum(node) and _takes_residual(layer):
            _set_input(layer, _RESIDUAL, next(x for x in node.inputs if x not in layer.outputs))
            return True
        return False

    def _only_maker(self, value: Value) -> Node | None:
        return self.makers.get(value) if self.graph.uses[value] == 1 else None

    def _absorb_sum_of_codes(self, node: Node) -> Node | None:
        """Return a layer that now quantizes the sum of its codes and others, as `node` did."""
        if not (coding := coding_of(self.graph, node, "QuantizeLinear")):
            return None
        add = self._only_maker(node.inputs[0])
        clamp = add and clamp_of(add)
        if add and clamp:
            add = self._only_maker(add.inputs[0])
        if not add or not _is_sum(add):
            return None
        for own, other in (add.inputs, add.inputs[::-1]):
            sources = self._only_maker(own), self.makers.get(other)
            codings = [coding_of(self.graph, each, "DequantizeLinear") for each in sources]
            if not (sources[0] and sources[1] and codings[1]):
                continue
            layer = self.layers.get(sources[0].input(0))
            if not layer or not _takes_residual(layer):
                continue
            written = Coding(_dtype(layer), layer.arg("Y_scale"), layer.arg("Y_zero_point"))
            if written == codings[0] and written.dtype == codings[1].dtype == coding.dtype:
                _set_input(layer, _RESIDUAL, sources[1].inputs[0])
                _set_coding(layer, "residual", codings[1])
                _set_coding(layer, "sum", coding)
                if clamp:
                    layer.set_args(sum_min=clamp[0], sum_max=clamp[1])
                return layer
        return None

    def visit(self, node: Node) -> Node:
        """Return the node, or the layer that has taken it over."""
        if not self.graph.is_free(node):
            return node
        candidates = [self.layers[x] for x in node.inputs if x in self.layers]
        layer = next((each for each in candidates if self._absorb(each, node)), None)
        layer = layer or self._absorb_sum_of_codes(node) or node
        layer.outputs = node.outputs
        if layer.type in _LAYERS and self.graph.uses[layer.outputs[0]] == 1:
            self.layers[layer.outputs[0]] = layer
        return layer


def fuse_integer_epilogues(graph: Graph) -> None:
    """Fuse what follows each FusedIntegerConv and FusedIntegerFC, as far as its kernel can."""
    if not any(node.type in _LAYERS for node in graph.nodes):
        return
    epilogues = _Epilogues(graph)
    nodes: dict[Node, None] = {}  # In order. A layer moves to the place of what it absorbed.
    with np.errstate(all="ignore"):
        for node in map(epilogues.visit, graph.nodes):
            nodes.pop(node, None)
            nodes[node] = None
    graph.set_nodes(nodes)
    drop_dead(graph)
