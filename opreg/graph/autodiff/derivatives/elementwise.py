"""Gradients of the elementwise family."""

import math
from collections.abc import Callable
from typing import Any

from opreg.errors import Error
from opreg.graph.autodiff.builder import Builder, Value
from opreg.graph.autodiff.table import Gradients, Op, Outputs, decomposition, gradient
from opreg.graph.tensors import is_float, numpy_dtype

gradient("Sum")(lambda g, op: [op.raw_grad()] * len(op.inputs))
gradient("Mean")(lambda g, op: list(g.MeanGradient(op.grad(), outputs=len(op.inputs))))
gradient("MeanGradient")(lambda g, op: [g.Mean(*(op.grad(j) for j in range(len(op.outputs))))])

# Functions of one tensor that have no gradient operator: dX from (g, x, y, dy).
_COMPOSED: dict[str, Callable[[Builder, Value, Value, Value], Value]] = {
    "Negative": lambda g, x, y, dy: -dy,
    "NegateGradient": lambda g, x, y, dy: -dy,
    "Sqr": lambda g, x, y, dy: dy * x * 2,
    "Sqrt": lambda g, x, y, dy: dy * 0.5 / y,
    "Exp": lambda g, x, y, dy: dy * y,
    "Expm1": lambda g, x, y, dy: dy * g.Exp(x),
    "Log": lambda g, x, y, dy: dy / x,
    "Asinh": lambda g, x, y, dy: dy / g.Cosh(y),
    "Acosh": lambda g, x, y, dy: dy / g.Sinh(y),
    "Atanh": lambda g, x, y, dy: dy / ((1 - x) * (1 + x)),
    "ReplaceNaN": lambda g, x, y, dy: g.Where(g.IsNaN(x), g.fill(dy, 0), dy),
}


@gradient(*_COMPOSED)
def composed(g: Builder, op: Op) -> Gradients:
    return [_COMPOSED[op.type](g, op.inputs[0], op.outputs[0], op.grad())]


def _masked(g: Builder, condition: Value, value: Value) -> Any:
    return g.Where(condition, value, g.fill(value, 0))


def _positive(g: Builder, x: Value) -> Any:
    return g.GT(x, g.fill(x, 0))


def _elu_slope(g: Builder, y: Value, alpha: float, scale: float = 1) -> Any:
    return g.Where(_positive(g, y), g.fill(y, scale), y + scale * alpha)


def _logit_slope(g: Builder, x: Value, eps: float) -> Any:
    p = g.Clip(x, min=eps, max=1 - eps)
    return _masked(g, g.EQ(p, x), 1 / (p * (1 - p)))


def _swish_slope(g: Builder, x: Value) -> Any:
    gate = g.Sigmoid(x)
    return gate + x * gate * (1 - gate)


def _mish_slope(g: Builder, x: Value) -> Any:
    gate = g.Tanh(g.Softplus(x))
    return gate + x * g.Sigmoid(x) * (1 - gate * gate)


def _gelu_slope(g: Builder, x: Value, fast_gelu: int) -> Any:
    if not fast_gelu:
        density = g.Exp(x * x * -0.5) / math.sqrt(2 * math.pi)
        return 0.5 + 0.5 * g.Erf(x / math.sqrt(2)) + x * density
    x = g.Clip(x, min=-10.0, max=10.0)  # The slope is constant beyond, where halves overflow.
    linear, cubic = math.sqrt(8 / math.pi), x * x * (math.sqrt(8 / math.pi) * 0.044715)
    gate = g.Sigmoid(x * (linear + cubic))
    return gate + x * gate * (1 - gate) * (linear + 3 * cubic)


# What each gradient operator multiplies dY by, from its first other input and its arguments.
_SLOPES: dict[str, Callable[..., Value]] = {
    "CubeGradient": lambda g, x: 3 * x * x,
    "RsqrtGradient": lambda g, y: -0.5 * g.Cube(y),
    "CbrtGradient": lambda g, y: 1 / (3 * y * y),
    "ReciprocalGradient": lambda g, y: -(y * y),
    "Log1pGradient": lambda g, x: 1 / (1 + x),
    "ErfGradient": lambda g, x: 2 / math.sqrt(math.pi) * g.Exp(-(x * x)),
    "SinGradient": lambda g, x: g.Cos(x),
    "CosGradient": lambda g, x: -g.Sin(x),
    "TanGradient": lambda g, x: 1 + g.Sqr(g.Tan(x)),
    "AsinGradient": lambda g, x: g.Rsqrt((1 - x) * (1 + x)),
    "AcosGradient": lambda g, x: -g.Rsqrt((1 - x) * (1 + x)),
    "AtanGradient": lambda g, x: 1 / (1 + x * x),
    "SinhGradient": lambda g, x: g.Cosh(x),
    "CoshGradient": lambda g, x: g.Sinh(x),
    "TanhGradient": lambda g, y: 1 - y * y,
    "SigmoidGradient": lambda g, y: y * (1 - y),
    "SoftplusGradient": lambda g, y: -g.Expm1(-y),
    "SoftsignGradient": lambda g, x: 1 / g.Sqr(1 + g.Abs(x)),
    "EluGradient": _elu_slope,
    "SeluGradient": _elu_slope,
    "LogitGradient": _logit_slope,
    "SwishGradient": _swish_slope,
    "MishGradient": _mish_slope,
    "GeluGradient": _gelu_slope,
}


@decomposition(*_SLOPES)
def smooth_gradient(g: Builder, op: Op) -> Outputs:
    ports = op.node.ports()
    dy = ports.pop("dY")
    args = {name: op.arg(name) for name in op.schema.parameters}
    return [dy * _SLOPES[op.type](g, next(iter(ports.values())), **args)]


@gradient(
    "AbsGradient",
    "ClipGradient",
    "HardSigmoidGradient",
    "LeakyReluGradient",
    "ReluGradient",
    "ReluNGradient",
    "ThresholdedReluGradient",
)
def piecewise_linear_gradient(g: Builder, op: Op) -> Gradients:
    return [None, g.call(op.type, op.inputs[0], op.grad(), **op.args)]


@gradient("Scale", "ScaleBlobs")
def scale(g: Builder, op: Op) -> Gradients:
    positions = range(len(op.inputs))
    return [op.grad(j) * op.arg("scale") if op.has_grad(j) else None for j in positions]


def _is_float_type(code_or_name: int | str) -> bool:
    if isinstance(code_or_name, str):
        return "float" in code_or_name.lower() or code_or_name.lower() == "double"
    return is_float(numpy_dtype(code_or_name))


@gradient("Cast")
def cast(g: Builder, op: Op) -> Gradients:
    if not _is_float_type(op.arg("to") or "float"):
        op.raw_grad()  # Whole numbers are piecewise constant in X.
        return [None]
    if op.arg("from_type") is None:
        return [g.CastLike(op.grad(), op.inputs[0])]
    return [g.Cast(op.grad(), to=op.arg("from_type"), from_type=op.arg("to") or "float")]


@gradient("RReLU")
def rrelu(g: Builder, op: Op) -> Gradients:
    if len(op.outputs) < 2:
        raise Error(f"RReLU to {op.outputs[0].name!r} needs a second output, for its slopes")
    op.raw_grad(1)  # The slopes are piecewise constant in X.
    return [op.grad() * op.outputs[1]]


@gradient("PReluGradient")
def prelu_gradient(g: Builder, op: Op) -> Gradients:
    y, dy, x, slope = op.inputs
    ddx, ddslope = op.grad(0), op.grad(1)

    def backward(dy: Value, x: Value, slope: Value) -> Any:
        return g.PReluGradient(y, dy, x, slope, outputs=2, **op.args)

    negative_part, sloped = g.Clip(x, max=0.0), g.Not(_positive(g, x))
    return [
        None,
        backward(ddx, x, slope)[0] + g.PRelu(negative_part, ddslope, **op.args),
        _masked(g, sloped, backward(dy, x, ddslope)[0]),
        -backward(dy * ddx, _masked(g, sloped, g.fill(x, -1)), slope)[1],
    ]


@gradient("Glu")
def glu(g: Builder, op: Op) -> Gradients:
    _, gates = g.Split(op.inputs[0], axis=op.arg("dim"), outputs=2)
    dy, opening = op.grad(), g.Sigmoid(gates)
    dvalues = dy * opening
    dgates = (dy - dvalues) * op.outputs[0]
    return [g.Concat(dvalues, dgates, axis=op.arg("dim"), outputs=2)[0]]


def _sum_to_second(g: Builder, op: Op, terms: Value, b: Value) -> Any:
    """Undo the broadcasting of a second operand, by whichever rule `op` follows."""
    if op.arg("broadcast"):
        return g.SumReduceLike(terms, b, **op.args_for("SumReduceLike"))
    return g.ExpandGradient(terms, b)  # SumToShape, under a name that Caffe2 knows.


@decomposition("AddGradient", "SubGradient")
def sum_gradient(g: Builder, op: Op) -> Outputs:
    dc, a, b = op.inputs
    db = _sum_to_second(g, op, dc, b)
    return [g.SumToShape(dc, a), db if op.type == "AddGradient" else -db]


@decomposition("MulGradient")
def mul_gradient(g: Builder, op: Op) -> Outputs:
    dc, a, b = op.inputs
    return [g.SumToShape(g.Mul(dc, b, **op.args), a), _sum_to_second(g, op, dc * a, b)]


@decomposition("DivGradient")
def div_gradient(g: Builder, op: Op) -> Outputs:
    if len(op.inputs) == 3:
        b, c, dc = op.inputs
        a = c
    else:
        dc, a, b, c = op.inputs
    quotient = g.Div(dc, b, **op.args)
    return [g.SumToShape(quotient, a), -_sum_to_second(g, op, quotient * c, b)]


def _ones(g: Builder, x: Value) -> Any:
    """Ones of the type of `x`, which Caffe2's ConstantFill cannot give."""
    return g.Pow(x, exponent=0.0)


@gradient("Pow")
def power(g: Builder, op: Op) -> Gradients:
    a, dc = op.inputs[0], op.grad()
    if (exponent := op.arg("exponent")) is not None:
        return [dc * g.Pow(a, exponent=exponent - 1.0) * exponent if exponent else g.fill(a, 0)]
    b = op.inputs[1]
    # A base of 0 becomes 1 wherever it would make a slope of 0 into 0 times infinity.
    a_is_zero, b_is_zero = (_ones(g, x) - g.Abs(g.Sign(x)) for x in (a, b))
    base = a + g.Mul(a_is_zero, b_is_zero, **op.args)
    lowered = g.Pow(base, b - _ones(g, b), **op.args)
    da = g.ExpandGradient(g.Mul(dc * lowered, b, **op.args), a)
    return [da, _sum_to_second(g, op, dc * op.outputs[0] * g.Log(a + a_is_zero), b)]


@gradient("RowMul")
def row_mul(g: Builder, op: Op) -> Gradients:
    x, weights = op.inputs
    return [g.RowMul(op.grad(), weights), g.ResizeLike(g.ReduceTailSum(op.grad() * x), weights)]


@gradient(Max="MaxGradient", Min="MinGradient")
def extremum(g: Builder, op: Op) -> Gradients:
    inputs = [op.outputs[0], op.grad(), *op.inputs]
    return list(g.call(op.partner, *inputs, outputs=len(op.inputs)))


@decomposition("MaxGradient", "MinGradient")
def extremum_gradient(g: Builder, op: Op) -> Outputs:
    y, dy, *operands = op.inputs
    return [g.SumToShape(_masked(g, g.EQ(x, y), dy), x) for x in operands]


@gradient("Where")
def where(g: Builder, op: Op) -> Gradients:
    condition, a, b = op.inputs
    dc, zeros = op.grad(), g.fill(op.grad(), 0)
    return [
        None,
        g.SumToShape(g.Where(condition, dc, zeros, **op.args), a),
        g.SumToShape(g.Where(condition, zeros, dc, **op.args), b),
    ]


@gradient("LinearInterpolate")
def linear_interpolate(g: Builder, op: Op) -> Gradients:
    p, a, b = op.inputs
    dc = op.grad()
    return [g.SumToShape(dc * (a - b), p), g.SumToShape(dc * p, a), g.SumToShape(dc * (1 - p), b)]
