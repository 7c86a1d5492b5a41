"""References for functions of one tensor."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.graph.tensors import DTYPE_NAMES, Array, data_type_of, is_float, numpy_dtype
from opreg.testing.cases import Case, Draw
from opreg.testing.records import Typed, invariant, record, typed

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def within(
    low: float | None = None, high: float | None = None, **ranges: tuple[float, float]
) -> Callable[[Draw], Case]:
    """Cases of one tensor with values in a range, and of float arguments in theirs."""

    def case(d: Draw) -> Case:
        args: dict[str, Any] = {name: d.maybe(d.real(*span)) for name, span in ranges.items()}
        return Case(d.tensor(low=low, high=high), **args)

    return case


def with_special_values(d: Draw, **args: Any) -> Case:
    x = d.tensor()
    if is_float(x.dtype):
        special = d.rng.choice([np.nan, np.inf, -np.inf], x.shape).astype(x.dtype)
        x = np.where(d.rng.random(x.shape) < 0.5, x, special)
    return Case(x, **args)


MODERATE, POSITIVE, UNIT = within(-4, 4), within(0.2, 4), within(-0.9, 0.9)

record("Abs")(np.abs)
record("Negative")(np.negative)
record("NegateGradient", wrt=[])(lambda x: x)
record("Sign")(np.sign)
record("Floor")(np.floor)
record("Ceil")(np.ceil)
record("Round", lambda d: Case((d.tensor(dtype="int32") / 4).astype(d.dtype)))(np.rint)
record("Scale", within(scale=(-3, 3)))(lambda x, scale=1: x * scale)

record("Sqr")(np.square)
record("Cube", MODERATE)(lambda x: x * x * x)
record("Sqrt", POSITIVE)(np.sqrt)
record("Rsqrt", POSITIVE)(lambda x: x**-0.5)
record("Cbrt", lambda d: Case(d.tensor(low=0.2) * d.dtype.type(d.choice(1, -1))))(np.cbrt)
record("Reciprocal", POSITIVE)(np.reciprocal)

record("Exp", MODERATE)(np.exp)
record("Expm1", MODERATE)(np.expm1)
record("Log", POSITIVE)(np.log)
record("Log1p", within(-0.8, 4))(np.log1p)
record("Erf")(erf)

record("Sin")(np.sin)
record("Cos")(np.cos)
record("Tan", within(-1.3, 1.3))(np.tan)
record("Asin", UNIT)(np.arcsin)
record("Acos", UNIT)(np.arccos)
record("Atan")(np.arctan)
record("Sinh", MODERATE)(np.sinh)
record("Cosh", MODERATE)(np.cosh)
record("Tanh")(np.tanh)
record("Asinh")(np.arcsinh)
record("Acosh", within(1.2, 5))(np.arccosh)
record("Atanh", UNIT)(np.arctanh)

record("Not")(np.logical_not)
record("BitwiseNot")(np.invert)
record("IsNaN", with_special_values)(np.isnan)

record("Relu")(lambda x: np.maximum(x, np.zeros_like(x)))
record("ReluN", within(-4, 8, n=(0.5, 3)))(lambda x, n=6: x.clip(0, n))
record("Sigmoid")(sigmoid)
record("Softplus")(lambda x: np.logaddexp(0, x))
record("Softsign")(lambda x: x / (1 + abs(x)))
record("Swish")(lambda x: x * sigmoid(x))
record("Mish")(lambda x: x * np.tanh(np.logaddexp(0, x)))


@record(
    "IsInf", lambda d: with_special_values(d, detect_negative=d.flag(), detect_positive=d.flag())
)
def is_inf(x: Array, detect_negative: bool, detect_positive: bool) -> Any:
    return (np.isneginf(x) & detect_negative) | (np.isposinf(x) & detect_positive)


def with_nans(d: Draw) -> Case:
    x = d.tensor()
    x[d.rng.random(x.shape) < 0.3] = np.nan
    return Case(x, value=d.maybe(d.real(-2, 2)))


@record("ReplaceNaN", with_nans)
def replace_nan(x: Array, value: float = 0) -> Array:
    return np.where(np.isnan(x), value, x)


# Bounds that halves can hold. The gradient is read from the result, so it is zero for an input
# just inside a bound that rounds onto it.
@record("Clip", within(min=(-2, 0.5), max=(0, 1.25)))
def clip(x: Array, min: float = -np.inf, max: float = np.inf) -> Any:
    return np.minimum(np.maximum(x, min), max)


@record("ThresholdedRelu", within(alpha=(-1, 1.5)))
def thresholded_relu(x: Array, alpha: float = 1) -> Array:
    return np.where(x > alpha, x, 0)


@record("LeakyRelu", within(alpha=(0, 2)))
def leaky_relu(x: Array, alpha: float = 0.01) -> Array:
    return np.where(x > 0, x, alpha * x)


@record("Elu", within(alpha=(0.1, 2)))
def elu(x: Array, alpha: float = 1) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(x))


@record("Selu", within(alpha=(0.1, 2), scale=(1, 2)))
def selu(x: Array, alpha: float = 1.67326324235, scale: float = 1.05070098736) -> Array:
    return scale * elu(x, alpha)


def hard_sigmoid_case(d: Draw) -> Case:
    """Inputs that do not round onto a corner, where the gradient is read from the result."""
    x = (d.tensor(dtype="int32") / 2 + 0.25).astype(d.dtype)
    return Case(x, alpha=d.choice(None, 0.5, -1.0), beta=d.choice(None, 0.0))


@record("HardSigmoid", hard_sigmoid_case)
def hard_sigmoid(x: Array, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return np.clip(alpha * x + beta, 0, 1)


@record("Logit", within(0.02, 0.98, eps=(0.01, 0.3)))
def logit(x: Array, eps: float = 1e-6) -> Any:
    p = np.clip(x, eps, 1 - eps)
    return np.log(p / (1 - p))


@record("Gelu", lambda d: Case(d.tensor(), fast_gelu=d.flag()))
def gelu(x: Array, fast_gelu: bool) -> Any:
    if fast_gelu:
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + erf(x / np.sqrt(2)))


def gated(d: Draw) -> Case:
    shape = list(d.shape(min_rank=1))
    dim = d.maybe(d.axis(len(shape)))
    shape[-1 if dim is None else dim] *= 2
    return Case(d.tensor(shape), dim=dim)


@record("Glu", gated)
def glu(x: Array, dim: int = -1) -> Any:
    values, gates = np.split(x, 2, dim)
    return values * sigmoid(gates)


def channels(d: Draw) -> Case:
    x, order = d.tensor(d.shape(min_rank=2)), d.choice("NCHW", "NHWC")
    per_channel = x.shape[1:2] if order == "NCHW" else x.shape[-d.integer(1, 2) :]
    return Case(x, d.tensor(d.choice(per_channel, (1,)), -1, 1), order=order)


@record("PRelu", channels)
def prelu(x: Array, slope: Array, order: str) -> Array:
    if order == "NCHW":
        slope = slope.reshape(slope.size, *[1] * (x.ndim - 2))
    return np.where(x > 0, x, x * slope)


@invariant("RReLU", lambda d: Case(d.tensor(), lower=0.25, upper=0.5, is_test=d.flag()))
def rrelu(outputs: list[Array], x: Array, lower: float, upper: float, is_test: bool) -> None:
    y, slopes, x = (each.astype(np.float64) for each in (*outputs, x))
    if is_test:
        lower = upper = (lower + upper) / 2
    assert np.where(x > 0, slopes == 1, (lower <= slopes) & (slopes <= upper)).all()
    np.testing.assert_allclose(y, x * slopes, rtol=1e-2, atol=1e-7)


@record("IsMemberOf", lambda d: Case(d.tensor(), value=d.tensor(d.size()).tolist()))
def is_member_of(x: Array, value: list[Any]) -> Array:
    return np.array([each in value for each in x.flat], bool).reshape(x.shape)


def boundaries(d: Draw) -> Case:
    edges = np.sort(d.tensor(d.width(), dtype="int32")) / 4
    return Case((d.tensor(dtype="int32") / 4).astype(d.dtype), boundaries=edges.tolist())


@record("Bucketize", boundaries)
def bucketize(x: Array, boundaries: list[float]) -> Array:
    return np.asarray(np.searchsorted(boundaries, x), np.int32)


_PLAIN = [code for code in DTYPE_NAMES if numpy_dtype(code).kind != "O"]
_PLAIN_DTYPES = [numpy_dtype(code) for code in _PLAIN]


def conversion(d: Draw) -> tuple[Array, int, list[int]]:
    """Return a tensor, a type for it, and the inputs that finite differences can check."""
    to = d.choice(*_PLAIN)
    return d.tensor(low=0, high=9), to, [0] if numpy_dtype(to) == np.float64 else []


def cast_case(d: Draw) -> Case:
    x, to, wrt = conversion(d)
    return Case(x, to=to, wrt=wrt)


def cast_like_case(d: Draw) -> Case:
    x, to, wrt = conversion(d)
    return Case(x, np.zeros(2, numpy_dtype(to)), wrt=wrt)


@record("CastLike", cast_like_case, dtypes=_PLAIN_DTYPES, widen=False)
def cast_like(x: Array, like: Array) -> Typed:
    return typed(x.astype(np.float64).astype(like.dtype), like.dtype)


@record("Cast", cast_case, dtypes=_PLAIN_DTYPES, widen=False)
def cast(x: Array, to: int) -> Typed:
    return cast_like(x, np.zeros((), numpy_dtype(to)))


@record("Widen", dtypes=_PLAIN_DTYPES, widen=False)
def widen(x: Array) -> Typed:
    return cast_like(x, np.zeros((), np.float64 if x.dtype == np.float64 else np.float32))


@record("FloatToHalf", lambda d: Case(d.tensor(low=-1e5, high=1e5), clip=d.flag()), wrt=[])
def float_to_half(x: Array, clip: bool) -> Typed:
    return typed(x.clip(-65504, 65504) if clip else x, np.float16)


record("HalfToFloat", wrt=[])(lambda x: typed(x, np.float32))


def bit_cast_case(d: Draw) -> Case:
    to = d.choice("int", "uint") + str(8 * d.dtype.itemsize)
    return Case(d.tensor(), to=data_type_of(to))


@record("BitCast", bit_cast_case, widen=False)
def bit_cast(x: Array, to: int) -> Array:
    return x.view(numpy_dtype(to))
