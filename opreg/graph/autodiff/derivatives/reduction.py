"""Gradients of the reduction family."""

from collections.abc import Sequence
from typing import Any

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient

gradient("ReduceSumGradient")(lambda g, op: [g.ReduceSum(op.grad(), *op.inputs[3:], **op.args)])
gradient("ReduceTailSum")(lambda g, op: [g.BroadcastLike(op.grad(), op.inputs[0], axis=0)])


class _Axes:
    """The dimensions of `x` that an operator reduces, for applying others to the same ones."""

    def __init__(self, g: Builder, op: Op, x: Value, axes_input: Sequence[Value]) -> None:
        self._g, self._x, self._axes, self._args = g, x, axes_input, op.args_for("ReduceSum")

    def spread(self, y: Value, by: str = "ReduceSumGradient") -> Any:
        """Repeat `y`, or share it out, over the elements that were reduced."""
        return self._g.call(by, y, self._x, y, *self._axes, **self._args)

    def reduce(self, terms: Value, by: str = "ReduceSum") -> Any:
        return self._g.call(by, terms, *self._axes, **self._args)


# A mean is a weighted sum here, because over no elements its adjoint is 0 and not NaN.
@gradient("ReduceMeanGradient", "ReduceMaxGradient", "ReduceMinGradient", "ReduceL1Gradient")
def piecewise_linear_gradient(g: Builder, op: Op) -> Gradients:
    dy, x, y, *axes = op.inputs
    slopes = g.call(op.type, g.fill(dy, 1), x, y, *axes, **op.args)
    return [_Axes(g, op, x, axes).reduce(op.grad() * slopes)]


@decomposition("ReduceL2Gradient")
def l2_gradient(g: Builder, op: Op) -> Outputs:
    dy, x, y, *axes = op.inputs
    zeros = g.fill(y, 0)
    at_origin = g.EQ(y, zeros)
    factor = g.Where(at_origin, zeros, dy) / g.Where(at_origin, g.fill(y, 1), y)
    return [x * _Axes(g, op, x, axes).spread(factor)]


@gradient("ReduceProd")
def product(g: Builder, op: Op) -> Gradients:
    """Each slope is the product of the others: of those that are not zero, times those that are.

    A lone zero among the others stays in as a factor, so that second derivatives are right too.
    """
    x = op.inputs[0]
    axes = _Axes(g, op, x, op.inputs[1:])
    zeros, ones = g.fill(x, 0), g.fill(x, 1)
    is_zero = g.EQ(x, zeros)

    def over_other_zeros(terms: Value) -> Any:
        own = g.Where(is_zero, terms, zeros)
        return axes.spread(axes.reduce(own)) - own

    count = over_other_zeros(ones)
    lone = g.Where(g.EQ(count, ones), over_other_zeros(x), zeros)
    nonzero = g.Where(is_zero, ones, x)
    rest = axes.spread(op.grad() * axes.reduce(nonzero, "ReduceProd")) / nonzero
    return [rest * g.Where(g.EQ(count, zeros), ones, lone)]


@gradient("ReduceLogSumExp", "Mellowmax")
def soft_maximum(g: Builder, op: Op) -> Gradients:
    """The slopes are a softmax. It is taken from X, since Exp would magnify Y's rounding."""
    x = op.inputs[0]
    axes = _Axes(g, op, x, op.inputs[1:])
    omega = op.arg("omega") if op.type == "Mellowmax" else 1
    peak = g.StopGradient(axes.reduce(x, "ReduceMax" if omega > 0 else "ReduceMin"))
    excess = x - axes.spread(peak)
    weights = g.Exp(excess if omega == 1 else excess * omega)
    return [axes.spread(op.grad()) * (weights / axes.spread(axes.reduce(weights)))]


@decomposition("MomentsGradient")
def moments_gradient(g: Builder, op: Op) -> Outputs:
    dmean, dvariance, x, mean, *axes_input = op.inputs
    axes = _Axes(g, op, x, axes_input)
    centred = x - axes.spread(mean)
    to_mean, to_variance = (axes.spread(d, "ReduceMeanGradient") for d in (dmean, dvariance))
    return [to_mean + 2 * centred * to_variance]


@gradient(ReduceFrontSumGradient="ReduceFrontSum", ReduceBackSumGradient="ReduceBackSum")
def end_sum_gradient(g: Builder, op: Op) -> Gradients:
    return [g.call(op.partner, op.grad(), *op.inputs[2:], **op.args)]


@gradient(
    ReduceFrontMeanGradient="ReduceFrontSum",
    ReduceFrontMaxGradient="ReduceFrontSum",
    ReduceBackMeanGradient="ReduceBackSum",
    ReduceBackMaxGradient="ReduceBackSum",
)
def end_weighted_gradient(g: Builder, op: Op) -> Gradients:
    dy, *others = op.inputs
    slopes = g.call(op.type, g.fill(dy, 1), *others, **op.args)
    return [g.call(op.partner, op.grad() * slopes, **op.args)]


@gradient("ColwiseMaxGradient", "RowwiseMaxGradient")
def matrix_max_gradient(g: Builder, op: Op) -> Gradients:
    x, y, dy = op.inputs
    slopes = g.call(op.type, x, y, g.fill(dy, 1))
    axis = 1 if op.type == "ColwiseMaxGradient" else 2
    return [None, None, g.ReduceSum(op.grad() * slopes, axes=[axis], keepdims=0)]


@gradient("SumReduceLike")
def sum_reduce_like(g: Builder, op: Op) -> Gradients:
    return [g.Add(g.fill(op.inputs[0], 0), op.grad(), broadcast=1, **op.args)]


@gradient("SumElementsGradient")
def sum_elements_gradient(g: Builder, op: Op) -> Gradients:
    return [None, g.ResizeLike(g.SumElements(op.grad(), **op.args), op.inputs[1])]


@decomposition("LpNormGradient")
def lp_norm_gradient(g: Builder, op: Op) -> Outputs:
    x, dy = op.inputs
    slopes = g.Sign(x) if op.arg("p") == 1 else 2 * x
    return [slopes * g.SumElementsGradient(x, dy, average=op.arg("average"))]


@gradient("TopKGradient")
def top_k_gradient(g: Builder, op: Op) -> Gradients:
    positions = op.inputs[1]
    picked = g.GatherElements(op.grad(), g.Relu(positions), axis=op.arg("axis"))
    return [g.Where(g.EQ(positions, g.Relu(positions)), picked, g.fill(picked, 0))]


def _backward(op: Op) -> dict[str, Any]:
    return {"axis": op.arg("axis"), "reverse": int(not op.arg("reverse"))}


@gradient("CumSum")
def cum_sum(g: Builder, op: Op) -> Gradients:
    return [g.CumSum(op.grad(), *op.inputs[1:], exclusive=op.arg("exclusive"), **_backward(op))]


@gradient("CumProd")
def cum_prod(g: Builder, op: Op) -> Gradients:
    x, *axis = op.inputs
    dy = op.grad()
    if op.arg("exclusive"):
        return [op.outputs[0] * g.LinearRecurrence(x, dy, *axis, **_backward(op))]
    before = g.CumProd(x, *axis, **{**op.args, "exclusive": 1})
    return [before * (dy + g.LinearRecurrence(x, dy * x, *axis, **_backward(op)))]


@gradient("LinearRecurrence")
def linear_recurrence(g: Builder, op: Op) -> Gradients:
    a, _, *axis = op.inputs
    dx = g.LinearRecurrence(a, op.grad(), *axis, **_backward(op))
    return [dx * op.outputs[0], dx]
