"""Gradients of the pooling family."""

from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient


@gradient("MaxPoolGradient", "MaxPool1DGradient", "MaxPool2DGradient", "MaxPool3DGradient")
def max_pool_gradient(g: Builder, op: Op) -> Gradients:
    return [None, None, g.MaxPoolGradientGradient(*op.inputs[:2], op.grad(), **op.args)]


@gradient(
    SumPoolGradient="SumPool",
    AveragePoolGradient="AveragePool",
    AveragePool1DGradient="AveragePool1D",
    AveragePool2DGradient="AveragePool2D",
    AveragePool3DGradient="AveragePool3D",
)
def linear_pool_gradient(g: Builder, op: Op) -> Gradients:
    return [None, None, g.call(op.partner, op.grad(), **op.args)]


def _odd_power(g: Builder, x: Value, exponent: float) -> Value:
    """Return sign(x) |x|^exponent. Where x is 0, it and all but a linear one's slope are 0."""
    if exponent == 1:
        return x
    sign = g.Sign(x)
    return sign * g.Pow(g.Abs(x) + (1 - sign * sign), exponent=exponent)


@decomposition("LpPoolGradient")
def lp_pool_gradient(g: Builder, op: Op) -> Outputs:
    x, y, dy = op.inputs
    p = float(op.arg("p"))
    shares = dy * _odd_power(g, y, 1 - p)
    return [_odd_power(g, x, p - 1) * g.SumPoolGradient(x, y, shares, **op.args_for("SumPool"))]


def _channel_sums(g: Builder, op: Op, x: Value, auto_pad: str) -> Value:
    """Sum over LRN's windows, by making the channels the width of a 1-D image."""
    if op.node.is_channels_last:
        image, order = g.ExpandDims(g.Flatten(x, axis=-1), dims=[1]), "NCHW"
    else:
        image, order = g.Reshape(x, shape=[0, 0, -1]), "NHWC"
    return g.ResizeLike(g.SumPool(image, kernel=op.arg("size"), auto_pad=auto_pad, order=order), x)


@decomposition("LRNGradient")
def lrn_gradient(g: Builder, op: Op) -> Outputs:
    x, y, dy = op.inputs
    alpha, beta = op.arg("alpha") / op.arg("size"), float(op.arg("beta"))
    scale = _channel_sums(g, op, x * x, "SAME_UPPER") * alpha + op.arg("bias")
    shared = _channel_sums(g, op, dy * y / scale, "SAME_LOWER")
    return [dy * g.Pow(scale, exponent=-beta) - x * shared * (2 * alpha * beta)]
