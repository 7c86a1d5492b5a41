"""Rules for the elementwise family."""

import functools
import math

import numpy as np

from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, refuse, rename, rule

for name in (
    *("Abs", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Reciprocal", "Exp", "Log", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh"),
    *("Atanh", "Not", "BitwiseNot", "IsNaN", "Relu", "Sigmoid", "Softplus", "Softsign", "Mish"),
    *("Max", "Min", "Mean"),
):
    rename(name)
for name in ("LeakyRelu", "Elu", "ThresholdedRelu"):
    rename(name, alpha="alpha")
rename("Negative", "Neg")
rename("Selu", alpha="alpha", gamma="scale")
rename("HardSigmoid", alpha="alpha", beta="beta")

rule("Sqr")(lambda g, op, x: x * x)
rule("Cube")(lambda g, op, x: x * x * x)
rule("Rsqrt")(lambda g, op, x: g.Reciprocal(g.Sqrt(x)))
rule("Cbrt")(lambda g, op, x: g.Sign(x) * g.Pow(g.Abs(x), 1 / 3))
rule("Swish")(lambda g, op, x: x * g.Sigmoid(x))
rule("ReluN")(lambda g, op, x: g.Clip(x, 0, op.n))
rule("ReplaceNaN")(lambda g, op, x: g.Where(g.IsNaN(x), op.value, x))
rule("Scale", "ScaleBlobs")(lambda g, op, *xs: [x * op.scale for x in xs])
rule("Sum", "SumInt")(lambda g, op, *xs: functools.reduce(g.Add, xs))
rule("LinearInterpolate")(lambda g, op, p, a, b: p * a + (1 - p) * b)


@rule("WeightedSum")
def weighted_sum(g: Graph, op: Call, *terms: Value) -> Value:
    pairs = zip(terms[::2], terms[1::2], strict=True)
    return functools.reduce(g.Add, (x * g.scalar(g.cast(w, x.dtype)) for x, w in pairs))


@rule("Cast", "CastLike", "FloatToHalf", "HalfToFloat")
def cast(g: Graph, op: Call, x: Value, like: Value | None = None) -> Value:
    return g.cast(g.Clip(x, -65504, 65504) if op.clip else x, op.results[0].dtype)


@rule("IsInf")
def is_inf(g: Graph, op: Call, x: Value) -> Value:
    x = x if x.dtype == np.float64 else g.cast(x, np.float32)
    return g.IsInf(x, detect_negative=op.detect_negative, detect_positive=op.detect_positive)


@rule("Clip")
def clip(g: Graph, op: Call, x: Value) -> Value:
    low, high = op.min, op.max
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype.name)
        low, high = (max(limits.min, min(bound, limits.max)) for bound in (low, high))
    return g.Clip(x, low, high)


@rule("Logit")
def logit(g: Graph, op: Call, x: Value) -> Value:
    p = g.Clip(x, op.eps, 1 - op.eps)
    return g.Log(p / (1 - p))


@rule("Gelu")
def gelu(g: Graph, op: Call, x: Value) -> Value:
    if op.fast_gelu:
        return x * (g.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1) * 0.5
    return x * (g.Erf(x / math.sqrt(2)) + 1) * 0.5


@rule("Glu")
def glu(g: Graph, op: Call, x: Value) -> Value:
    values, gates = g.Split(x, axis=op.dim, num_outputs=2, outputs=2)
    return values * g.Sigmoid(gates)


@rule("PRelu")
def prelu(g: Graph, op: Call, x: Value, slope: Value) -> Value:
    if op.channels_last:
        shape = [-1] if slope.rank > x.rank else None
    else:
        shape = [-1, *[1] * (x.rank - 2)]
    return g.PRelu(x, g.Reshape(slope, shape) if shape else slope)


@rule("Bucketize")
def bucketize(g: Graph, op: Call, x: Value) -> Value:
    x = g.cast(g.Unsqueeze(x, [x.rank]), np.promote_types(x.dtype, np.float32))
    passed = g.Greater(x, np.array(op.boundaries or [np.inf], np.float32).astype(x.dtype))
    return g.reduce("ReduceSum", g.cast(passed, np.int32), [op.results[0].ndim])


def aligned(g: Graph, op: Call, a: Value, b: Value) -> Value:
    """Return B such that NumPy's broadcasting does what the legacy arguments ask for."""
    if not op.broadcast:
        return b
    if b.rank > a.rank:
        return g.scalar(b)
    axis = op.order.index(op.axis_str) if op.axis_str else op.axis
    end = b.rank if axis == -1 else a.rank - axis
    if end < b.rank:
        return g.Squeeze(b, list(range(max(end, 0), b.rank)))
    return g.unsqueeze(b, range(b.rank, end))


_BINARY = {
    **{name: name for name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor")},
    **{name: name for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")},
    **{"EQ": "Equal", "NE": "Equal", "LT": "Less", "LE": "LessOrEqual"},
    **{"GT": "Greater", "GE": "GreaterOrEqual"},
}


@rule(*_BINARY)
def binary(g: Graph, op: Call, a: Value, b: Value) -> Value:
    b = aligned(g, op, a, b)
    if a.dtype == bool and op.type not in ("And", "Or", "Xor"):
        a, b = g.cast(a, np.int32), g.cast(b, np.int32)
    result = g.call(_BINARY[op.type], a, b)
    return g.Not(result) if op.type == "NE" else result


@rule("Pow")
def power(g: Graph, op: Call, a: Value, b: Value | None = None) -> Value:
    return g.Pow(a, np.float32(op.exponent) if b is None else aligned(g, op, a, b))


@rule("Mod")
def mod(g: Graph, op: Call, a: Value, b: Value | None = None) -> Value:
    divisor = b or op.divisor
    if a.dtype.kind in "iu":  # ONNX Runtime's `fmod` goes through doubles, and so rounds large ids.
        return g.Mod(a, divisor) if op.sign_follow_divisor else a - a / divisor * divisor
    refuse(op.sign_follow_divisor, "of floats with sign_follow_divisor")
    return g.Mod(a, divisor, fmod=1)


def by_row(g: Graph, values: Value, rank: int) -> Value:
    return g.Reshape(values, [-1, *[1] * (rank - 1)])


rule("RowMul")(lambda g, op, x, weights: x * by_row(g, weights, x.rank))


@rule("SquareRootDivide")
def square_root_divide(g: Graph, op: Call, x: Value, scales: Value) -> Value:
    scales = g.cast(scales, x.dtype)
    return x / by_row(g, g.Sqrt(g.Where(g.Equal(scales, 0), 1, scales)), x.rank)


@rule("Where")
def where(g: Graph, op: Call, condition: Value, a: Value, b: Value) -> Value:
    return g.Where(by_row(g, condition, a.rank) if op.broadcast_on_rows else condition, a, b)
