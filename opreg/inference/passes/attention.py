"""Folding transposes into the products that read them, and fusing attention."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opreg.graph.ir import Node, Value
from opreg.inference.passes.formulas import number_in
from opreg.inference.passes.graph import Graph
from opreg.inference.passes.sizes import Sizes, axes_of


@dataclass(frozen=True)
class _Operand:
    """A value as its source, transposed by `axes`, then perhaps swapped, and then scaled."""

    source: Value
    axes: list[int] | None = None
    swapped: bool = False  # In the last two axes.
    constants: tuple[Value, ...] = ()
    scale: float = 1.0  # What the constants come to.
    factors: tuple[Value, ...] = ()  # Single numbers that only the run knows.


def _is_moderate(scale: float) -> bool:
    """Whether applying it later than it was written is unlikely to overflow or underflow."""
    return 1e-6 < abs(scale) < 1e6


class _Products:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.makers = graph, graph.makers()
        self.sizes = Sizes(self.makers)
        self.readers = {x: node for node in self.makers.values() for x in node.inputs}
        self.before: dict[Node, list[Node]] = {}  # New nodes, by the one that they precede.

    def maker(self, value: Value, op_type: str, readers: int | None = 1) -> Node | None:
        node = self.makers.get(value)
        if not node or node.type != op_type or readers not in (None, self.graph.uses[value]):
            return None
        return node if bool(node.arg("broadcast")) == (op_type == "BatchMatMul") else None

    def unscaled(self, x: _Operand) -> _Operand | None:
        """Look through one multiplication by a number."""
        if node := self.maker(x.source, "Scale", None):
            return replace(x, source=node.inputs[0], scale=x.scale * node.arg("scale"))
        if not (node := self.maker(x.source, "Mul", None) or self.maker(x.source, "Div", None)):
            return None
        multiplies = node.type == "Mul"
        for a, b in [node.inputs, node.inputs[::-1]] if multiplies else [node.inputs]:
            if number := number_in(b):
                scale = x.scale * number if multiplies else x.scale / number
                if _is_moderate(scale):
                    return replace(x, source=a, scale=scale, constants=(*x.constants, b))
            elif multiplies and self.sizes.is_single(b) and self.sizes.least_rank(a):
                return replace(x, source=a, factors=(*x.factors, b))
        return None

    def unswapped(self, value: Value) -> Value | None:
        """Return the value whose last two axes were swapped to make this one."""
        if node := self.maker(value, "Transpose", None):
            axes = axes_of(node)
            swap = [*range(len(axes) - 2), len(axes) - 1, len(axes) - 2]
            return node.inputs[0] if axes == swap else None
        # PyTorch swaps them without knowing the rank, by way of three axes.
        outer = self.maker(value, "Reshape", None)
        middle = outer and self.maker(outer.inputs[0], "Transpose", None)
        inner = (
            middle
            and axes_of(middle) == [0, 2, 1]
            and self.maker(middle.inputs[0], "Reshape", None)
        )
        return inner.inputs[0] if outer and inner and self.sizes.only_swap(inner, outer) else None

    def operand(self, value: Value, *, scaled: bool, swappable: bool = False) -> _Operand:
        """Look through all that FusedAttention can do to an operand."""
        x = _Operand(value)
        while True:
            if scaled and (inner := self.unscaled(x)):
                x = inner
            elif swappable and x.axes is None and (source := self.unswapped(x.source)):
                x = replace(x, source=source, swapped=not x.swapped)
            elif (node := self.maker(x.source, "Transpose", None)) and (own := axes_of(node)):
                if len(own) != len(x.axes or own):
                    return x
                axes = [own[axis] for axis in x.axes] if x.axes else own
                if len(axes) - 1 not in axes[-1 - swappable :]:
                    return x
                x = replace(x, source=node.inputs[0], axes=axes)
            else:
                return x

    def times(self, x: Value, factors: tuple[Value, ...], reader: Node) -> Value:
        for factor in factors:
            node = Node("Mul", [x, factor], [x := self.graph.new_value(x.hint)], {}, reader.origin)
            self.before.setdefault(reader, []).append(node)
        return x

    def finish(self) -> None:
        nodes = self.graph.nodes
        self.graph.set_nodes(each for node in nodes for each in (*self.before.get(node, ()), node))

    def softmax_of(self, weights: Value) -> tuple[Node | None, bool]:
        """Return the Softmax that makes the weights, and whether its NaNs become zeros."""
        if not (where := self.maker(weights, "Where")):
            return self.maker(weights, "Softmax"), False
        flags, zero, weights = where.inputs
        test = self.maker(flags, "IsNaN")
        if not test or test.inputs[0] is not weights or number_in(zero) != 0:
            return None, False
        self.graph.rely_on(zero)
        return self.maker(weights, "Softmax", readers=2), True

    def product_in(self, scores: Value) -> tuple[Node, _Operand] | None:
        x: _Operand | None = _Operand(scores)
        while x and self.graph.uses[x.source] == 1:
            if product := self.maker(x.source, "BatchMatMul"):
                return None if product.arg("trans_a") else (product, x)
            x = self.unscaled(x)
        return None

    def fuse(self, node: Node) -> None:
        """Make FusedAttention of the product with the values, or of the Transpose after that."""
        softmax, zero_nans = self.softmax_of(node.inputs[0])
        if not softmax or node.arg("trans_a") or node.arg("trans_b"):
            return
        add = self.maker(softmax.inputs[0], "Add")
        orders = [add.inputs, add.inputs[::-1]] if add else [softmax.inputs]
        readings = [(*found, rest) for x, *rest in orders if (found := self.product_in(x))]
        if not readings:
            return
        product, scaling, mask = readings[0]
        operands = [*product.inputs, node.inputs[1]]
        if min(map(self.sizes.least_rank, operands)) < 2:  # Vectors multiply by other rules.
            return
        q = self.operand(operands[0], scaled=True)
        k = self.operand(operands[1], scaled=True, swappable=True)
        v = self.operand(operands[2], scaled=False)
        ranks = [len(x.axes) for x in (q, k) if x.axes]
        if softmax.arg("axis") not in (-1, max(ranks) - 1 if len(ranks) == 2 else -1):
            return
        scale = q.scale * k.scale * scaling.scale
        if not _is_moderate(scale):
            return
        args: dict[str, Any] = {"axes_q": q.axes, "axes_k": k.axes, "axes_v": v.axes}
        args |= {"trans_k": int(k.swapped != bool(product.arg("trans_b"))), "scale": scale}
        args |= {"axis": softmax.arg("axis"), "zero_nans": int(zero_nans)}
        (y,) = node.outputs
        reader = self.readers.get(y) if self.graph.uses[y] == 1 else None
        axes = (
            axes_of(reader) if reader and self.maker(reader.outputs[0], "Transpose", None) else []
        )
        if reader and axes and axes[-1] == len(axes) - 1:
            node, args["axes_y"] = reader, axes
        self.graph.rely_on(*q.constants, *k.constants, *scaling.constants)
        queries = self.times(q.source, q.factors + k.factors + scaling.factors, node)
        node.inputs, node.args = [queries, k.source, v.source, *mask], {}
        node.origin = product.origin
        node.become("FusedAttention", **args)

    def fold(self, node: Node) -> None:
        for i, flag in enumerate(("trans_a", "trans_b")):
            x = _Operand(node.inputs[i])
            # A factor of the keys goes to the queries, which in decoding are far fewer.
            while i and not self.unswapped(x.source) and (inner := self.unscaled(x)):
                x = inner
            # Only a constant shows that the factor is float32.
            if not (source := self.unswapped(x.source)) or (x.scale != 1 and not x.constants):
                continue
            self.graph.rely_on(*x.constants)
            scale = (
                [self.graph.add_constant("scale", np.array(x.scale, "f4"))] if x.constants else []
            )
            node.inputs[0] = self.times(node.inputs[0], (*x.factors, *scale), node)
            node.inputs[i] = source
            node.set_args(**{flag: int(not node.arg(flag))})


def fuse_attention(graph: Graph) -> None:
    """Make FusedAttention of softmax(Q K + mask) V, with the scales and transposes around it."""
    products = _Products(graph)
    for node in graph.nodes:
        if node.type == "BatchMatMul" and products.maker(node.outputs[0], node.type, None):
            products.fuse(node)
    products.finish()


def fold_transposes(graph: Graph) -> None:
    """Have BatchMatMul read a matrix as it lies, where it was given one transposed."""
    products = _Products(graph)
    for node in graph.nodes:
        if node.type == "BatchMatMul" and graph.is_free(node):
            products.fold(node)
    products.finish()
