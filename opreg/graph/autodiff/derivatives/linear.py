"""Gradients of matrix products. Each is linear in each factor, so they are products too."""

from typing import Any

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.derivatives._multilinear import Multilinear
from opreg.graph.autodiff.table import Gradients, Op, gradient

gradient("FFT")(lambda g, op: [g.FFT(op.grad(), inverse=not op.arg("inverse"))])

_LAYER = ("X", "W"), ("W", "bias", "X")
_BATCHED = Multilinear(
    "BatchMatMul", "BatchMatMulGradient", ("A", "B"), ("A", "B"), args={"broadcast": 1}
)

for _form in (
    Multilinear("FC", "FCGradient", *_LAYER),
    Multilinear("FCTransposed", "FCTransposedGradient", *_LAYER),
    _BATCHED,
):
    gradient(_form.backward)(_form.through_gradient)


@gradient(FC="FCGradient", FCTransposed="FCTransposedGradient")
def fc(g: Builder, op: Op) -> Gradients:
    # Caffe2 has no way to leave out dW or db.
    count = 3 if op.needs(0) else 2
    dw, db, *dx = g.call(op.partner, *op.inputs[:2], op.grad(), outputs=count, **op.args)
    return [dx[0] if dx else None, dw, db][: len(op.inputs)]


@gradient("MatMul")
def matmul(g: Builder, op: Op) -> Gradients:
    a, b, *like = op.inputs
    dy = op.grad()
    if like and like[0] is not None:
        dy = g.ResizeLike(dy, g.MatMul(a, b, **op.args))

    def product(left: tuple[Any, ...], right: tuple[Any, ...], shaped: Value, flip: bool) -> Any:
        """Multiply two (value, axis, transposed) factors, into the transpose if `flip`."""
        (p, axis_p, trans_p), (q, axis_q, trans_q) = (right, left) if flip else (left, right)
        return g.MatMul(
            p,
            q,
            shaped,
            axis_a=axis_p,
            axis_b=axis_q,
            trans_a=trans_p ^ flip,
            trans_b=trans_q ^ flip,
        )

    trans_a, trans_b = bool(op.arg("trans_a")), bool(op.arg("trans_b"))
    return [
        product((dy, 1, False), (b, op.arg("axis_b"), not trans_b), a, trans_a),
        product((a, op.arg("axis_a"), not trans_a), (dy, 1, False), b, trans_b),
    ]


@gradient("BatchMatMul")
def batch_matmul(g: Builder, op: Op) -> Gradients:
    if op.arg("broadcast"):
        return _BATCHED.through_forward(g, op)
    (a, b), dy = op.inputs, op.grad()

    # These are the nets that Caffe2 can run too. They would be wrong for vectors.
    def product(p: Value, q: Value, trans_p: bool, trans_q: bool) -> Any:
        return g.BatchMatMul(p, q, trans_a=trans_p, trans_b=trans_q, matrices_only=1)

    trans_a, trans_b = bool(op.arg("trans_a")), bool(op.arg("trans_b"))
    return [
        product(b, dy, trans_b, True) if trans_a else product(dy, b, False, not trans_b),
        product(dy, a, True, trans_a) if trans_b else product(a, dy, not trans_a, False),
    ]


@gradient("BatchInverse")
def batch_inverse(g: Builder, op: Op) -> Gradients:
    y = op.outputs[0]
    return [-g.BatchMatMul(g.BatchMatMul(y, op.grad(), trans_a=1), y, trans_b=1)]


@gradient("BatchDeterminant")
def batch_determinant(g: Builder, op: Op) -> Gradients:
    inverse = g.BatchInverse(op.inputs[0])
    factors = g.ExpandDims(op.grad() * op.outputs[0], dims=[-2, -1])
    # The rank is not known here, so a product with the identity does the transposing.
    steps = g.Range(g.Shape(inverse, axes=[-1]))
    identity = g.CastLike(g.EQ(steps, g.ExpandDims(steps, dims=[1])), inverse)
    return [g.BatchMatMul(inverse, factors * identity, trans_a=1)]
