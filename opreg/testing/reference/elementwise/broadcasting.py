"""References for functions of several tensors."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.graph.tensors import Array, is_float
from opreg.testing.cases import Case, Draw, Shape
from opreg.testing.records import record


def broadcastable(d: Draw, shape: Shape) -> Shape:
    """Return `shape`, or one with fewer leading dimensions and some 1s."""
    if not d.flag() and d.flag():
        return shape
    tail = shape[int(d.rng.integers(0, len(shape) + 1)) // 2 :]
    return tuple(1 if d.rng.random() < 0.4 else dim for dim in tail)


def legacy_part(d: Draw, shape: Shape) -> tuple[Shape, int | None]:
    """Return some neighbouring dimensions of `shape`, and the `axis` argument that places them."""
    first = d.integer(0, len(shape))
    if d.flag():
        return shape[first:], None
    return shape[first : first + d.integer(1, 2)], first


def aligned(b: Array, rank: int, axis: int | None) -> Array:
    return b if axis is None else b.reshape(b.shape + (1,) * (rank - axis - b.ndim))


def pair(d: Draw, low_a: float | None = None, low_b: float | None = None) -> Case:
    shape = d.shape()
    if d.flag():
        part, axis = legacy_part(d, shape)
        return Case(d.tensor(shape, low_a), d.tensor(part, low_b), broadcast=1, axis=axis)
    return Case(d.tensor(broadcastable(d, shape), low_a), d.tensor(broadcastable(d, shape), low_b))


def coarse_pair(d: Draw) -> Case:
    """Few distinct values, so that many are equal."""
    case = pair(d)
    return case.with_inputs([np.rint(x) if is_float(d.dtype) else x for x in case.inputs])


def binary(name: str, function: Callable[..., Any], cases: Callable[[Draw], Case] = pair) -> None:
    @record(name, cases)
    def reference(a: Array, b: Array, broadcast: int = 0, axis: int | None = None) -> Any:
        return function(a, aligned(b, a.ndim, axis))


def divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else np.trunc(a / b).astype(a.dtype)


binary("Add", np.add)
binary("Sub", np.subtract)
binary("Mul", np.multiply, lambda d: pair(d, -2, -2))
binary("Div", divide, lambda d: pair(d, low_b=1))
binary("Pow", np.power, lambda d: pair(d, 0.5, 0))

binary("EQ", np.equal, coarse_pair)
binary("NE", np.not_equal, coarse_pair)
binary("LT", np.less, coarse_pair)
binary("LE", np.less_equal, coarse_pair)
binary("GT", np.greater, coarse_pair)
binary("GE", np.greater_equal, coarse_pair)

binary("And", np.logical_and)
binary("Or", np.logical_or)
binary("Xor", np.logical_xor)
binary("BitwiseAnd", np.bitwise_and)
binary("BitwiseOr", np.bitwise_or)
binary("BitwiseXor", np.bitwise_xor)
binary("LeftShift", np.left_shift)
binary("RightShift", np.right_shift)


def constant_power(d: Draw) -> Case:
    return Case(d.tensor(low=0.5), exponent=d.choice(1.7, 2.0, 3.0, 0.5, -0.5, -1.0, 0.0, 1.0))


record("Pow", constant_power, dtypes=["float32", "float64"])(lambda x, exponent: x**exponent)


def modulus(d: Draw) -> Case:
    shape, signed = d.shape(), d.dtype.kind != "u"
    sign = d.choice(-1, 1) if signed else 1
    if d.flag():
        return Case(d.tensor(shape), divisor=sign * d.integer(1, 5), sign_follow_divisor=d.flag())
    divisors = d.tensor(broadcastable(d, shape), low=1) * d.dtype.type(sign)
    return Case(d.tensor(shape), divisors, sign_follow_divisor=d.flag())


@record("Mod", modulus)
def mod(a: Array, b: Any = None, *, divisor: int = 0, sign_follow_divisor: bool) -> Any:
    return (np.mod if sign_follow_divisor else np.fmod)(
        a, a.dtype.type(divisor) if b is None else b
    )


def by_row(values: Array, x: Array) -> Array:
    return values.reshape(len(x), *[1] * (x.ndim - 1))


def weighted_rows(d: Draw) -> Case:
    x = d.tensor(d.shape(min_rank=1))
    return Case(x, d.tensor(len(x), -2, 2))


record("RowMul", weighted_rows)(lambda x, weights: x * by_row(weights, x))


def counted_rows(d: Draw) -> Case:
    x = d.tensor(d.shape(min_rank=1))
    return Case(x, d.lengths(len(x)).astype(d.choice("int32", "int64", "float32")))


@record("SquareRootDivide", counted_rows, wrt=[0])
def square_root_divide(x: Array, scales: Array) -> Any:
    return x / by_row(np.sqrt(np.where(scales == 0, 1, scales)), x)


def alike(d: Draw) -> Case:
    shape = d.shape()
    return Case(*(d.tensor(shape) for _ in range(d.choice(3, 2, 1, 5))))


def broadcasting(d: Draw, count: int = 0) -> Case:
    shape = d.shape()
    return Case(*(d.tensor(broadcastable(d, shape)) for _ in range(count or d.choice(3, 2, 1))))


record(["Sum", "SumInt"], alike)(lambda *xs: functools.reduce(np.add, xs))
record("Mean", alike)(lambda *xs: np.mean(xs, axis=0))
record("Max", broadcasting)(lambda *xs: functools.reduce(np.maximum, xs))
record("Min", broadcasting)(lambda *xs: functools.reduce(np.minimum, xs))
record("LinearInterpolate", lambda d: broadcasting(d, 3))(lambda p, a, b: p * a + (1 - p) * b)


def blobs(d: Draw) -> Case:
    return Case(*(d.tensor() for _ in range(d.choice(2, 1, 3))), scale=d.real(-2, 2))


record("ScaleBlobs", blobs, gradient_outputs=(0, 2))(lambda *xs, scale: [x * scale for x in xs])


def selection(d: Draw) -> Case:
    shape = d.shape()
    if shape and d.flag():
        rows = d.tensor(shape[0], dtype=bool)
        return Case(rows, d.tensor(shape), d.tensor(shape), broadcast_on_rows=1)
    a, b = (d.tensor(broadcastable(d, shape)) for _ in range(2))
    return Case(d.tensor(broadcastable(d, shape), dtype=bool), a, b)


@record("Where", selection, dtypes=["float16", "float32", "float64", "int8", "object"])
def where(condition: Array, a: Array, b: Array, broadcast_on_rows: int = 0) -> Array:
    return np.where(by_row(condition, a) if broadcast_on_rows else condition, a, b)
