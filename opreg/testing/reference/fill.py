"""References for the fill family."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from opreg.graph.tensors import Array, data_type_of, is_float, numpy_dtype
from opreg.testing.cases import Case, Draw, Shape
from opreg.testing.records import Typed, invariant, record, typed

FLOATS = ("float32", "float64", "float16", ml_dtypes.bfloat16)
NUMBERS = (*FLOATS, "int16", "int32", "int64")


def fill(d: Draw, shape: Shape, **args: Any) -> Case:
    """Ask for `shape` in one of the ways that every fill understands."""
    cut = d.integer(0, len(shape))
    extra = list(shape[cut:]) or None
    sizes = np.array(shape[:cut], d.index_dtype())
    return d.choice(
        Case(shape=list(shape), **args),
        Case(np.zeros(shape[:cut], np.float32), extra_shape=extra, **args),
        Case(sizes, input_as_shape=1, extra_shape=extra, **args),
    )


def filled_shape(x: Array | None, args: dict[str, Any]) -> Shape:
    if x is None:
        return tuple(args["shape"])
    return (*(x.tolist() if args.get("input_as_shape") else x.shape), *args.get("extra_shape", ()))


def constants(d: Draw) -> Case:
    if d.flag():
        return fill(d, d.shape(), value=d.maybe(d.choice(3, 2.5)), dtype=data_type_of(d.dtype))
    return d.choice(Case(d.tensor(), value=1.0, like_input=1), Case(d.tensor(), d.tensor(1)))


@record("ConstantFill", constants, dtypes=(*NUMBERS, "uint8", "bool"), widen=False)
def constant_fill(x: Array | None = None, v: Array | None = None, **args: Any) -> Array:
    like = x if v is None else v
    dtype = numpy_dtype(args["dtype"]) if like is None or "dtype" in args else like.dtype
    return np.full(filled_shape(x, args), args.get("value", 0) if v is None else v[0]).astype(dtype)


@record(
    "Float16ConstantFill", lambda d: fill(d, d.shape(), value=d.real(-2, 2)), dtypes=["float16"]
)
def float16_constant_fill(x: Array | None = None, **args: Any) -> Array:
    return np.full(filled_shape(x, args), args["value"], np.float16)


def diagonals(d: Draw) -> Case:
    shape = d.choice((d.size(high=7), d.size()), (d.size(),) * 3)
    return fill(d, shape, value=3, dtype=data_type_of(d.dtype))


@record("DiagonalFill", diagonals, dtypes=NUMBERS, widen=False)
def diagonal_fill(x: Array | None = None, **args: Any) -> Array:
    y = np.zeros(filled_shape(x, args), numpy_dtype(args["dtype"]))
    np.fill_diagonal(y, args["value"], wrap=True)
    return y


def given(d: Draw) -> Case:
    values = d.tensor()
    listed = values.astype(np.float32) if is_float(d.dtype) else values
    return fill(d, values.shape, values=listed.ravel().tolist(), dtype=data_type_of(d.dtype))


def given_tensor_fill(x: Array | None = None, **args: Any) -> Array:
    return np.array(args["values"], numpy_dtype(args["dtype"])).reshape(filled_shape(x, args))


for _kind, _dtypes in {
    "": (*NUMBERS, "bool", "object"),
    "Double": ["float64"],
    "Bool": ["bool"],
    "Int16": ["int16"],
    "Int": ["int32"],
    "Int64": ["int64"],
    "String": ["object"],
}.items():
    record(f"GivenTensor{_kind}Fill", given, dtypes=_dtypes, widen=False)(given_tensor_fill)


def byte_strings(d: Draw) -> Case:
    values = d.tensor(low=0, high=255)
    return fill(d, values.shape, values=[values.tobytes()])


@record("GivenTensorByteStringToUInt8Fill", byte_strings, dtypes=["uint8"])
def given_bytes_fill(x: Array | None = None, **args: Any) -> Array:
    return np.frombuffer(args["values"][0], np.uint8).reshape(filled_shape(x, args))


@record("RangeFill", lambda d: fill(d, d.shape(), dtype=data_type_of(d.dtype)), dtypes=NUMBERS)
def range_fill(x: Array | None = None, **args: Any) -> Typed:
    shape = filled_shape(x, args)
    return typed(np.arange(math.prod(shape)).reshape(shape), numpy_dtype(args["dtype"]))


def progressions(d: Draw) -> Case:
    step = d.choice(2, -3, 0.25 if is_float(d.dtype) else 1)
    bounds = [d.integer(-9, 9), d.integer(-9, 9), step][: d.integer(1, 3)]
    return Case(*(np.array(bound, d.dtype) for bound in bounds))


@record("Range", progressions)
def range_(*bounds: Array) -> Array:
    return np.arange(*(bound.item() for bound in bounds)).astype(bounds[0].dtype)


def hot_indices(d: Draw) -> Case:
    depth = d.size(1)
    return Case(d.indices(d.shape(), depth), np.array(depth), dtype=data_type_of(d.dtype))


@record("OneHot", hot_indices, dtypes=("float32", "float16", "int64", "bool"))
def one_hot(indices: Array, depth: Array, dtype: int) -> Array:
    return (indices[..., None] == np.arange(depth.item())).astype(numpy_dtype(dtype))


def samples(arguments: Callable[[Draw], dict[str, Any]] = lambda d: {}) -> Callable[[Draw], Case]:
    def draw(d: Draw) -> Case:
        shape = (d.size(), 12 * d.size(1), d.width(1))
        return fill(d, shape, dtype=data_type_of(d.dtype), **arguments(d))

    return draw


def drawn(outputs: list[Array], x: Array | None, args: dict[str, Any]) -> Array:
    (y,) = outputs
    assert (y.shape, y.dtype) == (filled_shape(x, args), numpy_dtype(args["dtype"]))
    return y.astype(np.float64)


def assert_moments(y: Array, mean: float, deviation: float) -> None:
    """Allow five standard errors of a normal sample, and the rounding of a half."""
    if y.size:
        assert abs(y.mean() - mean) <= deviation * (5 / math.sqrt(y.size) + 0.01)
        assert abs(np.mean((y - mean) ** 2) / deviation**2 - 1) <= 5 * math.sqrt(2 / y.size) + 0.01


def assert_uniform(y: Array, least: float, most: float) -> None:
    slack = (most - least) / 100
    assert np.all((y >= least - slack) & (y <= most + slack))
    assert_moments(y, (least + most) / 2, (most - least) / math.sqrt(12))


def bounds(d: Draw) -> dict[str, Any]:
    return {"min": d.integer(-3, 0), "max": d.integer(1, 4)}


@invariant(["UniformFill", "Float16UniformFill"], samples(bounds), dtypes=FLOATS)
def uniform_fill(outputs: list[Array], x: Array | None = None, **args: Any) -> None:
    assert_uniform(drawn(outputs, x, args), args["min"], args["max"])


@invariant("UniformIntFill", samples(bounds), dtypes=("int32", "int64", "int8"))
def uniform_int_fill(outputs: list[Array], x: Array | None = None, **args: Any) -> None:
    y, choices = drawn(outputs, x, args), np.arange(args["min"], args["max"] + 1)
    assert np.isin(y, choices).all()
    assert_moments(y, choices.mean(), choices.std())


@invariant("GaussianFill", samples(lambda d: {"mean": 1.0, "std": d.real(0.5, 3)}), dtypes=FLOATS)
def gaussian_fill(outputs: list[Array], x: Array | None = None, **args: Any) -> None:
    assert_moments(drawn(outputs, x, args), args["mean"], args["std"])


@invariant("XavierFill", samples(), dtypes=FLOATS)
def xavier_fill(outputs: list[Array], x: Array | None = None, **args: Any) -> None:
    y = drawn(outputs, x, args)
    bound = math.sqrt(3 / math.prod(y.shape[1:]))
    assert_uniform(y, -bound, bound)


@invariant("MSRAFill", samples(), dtypes=FLOATS)
def msra_fill(outputs: list[Array], x: Array | None = None, **args: Any) -> None:
    y = drawn(outputs, x, args)
    assert_moments(y, 0, math.sqrt(2 * y.shape[1] / max(y.size, 1)))


def lotteries(d: Draw) -> Case:
    x, avoid = np.zeros(d.shape(), np.float32), d.maybe(d.indices(3, 9))
    return Case(x, avoid, min=-2, max=x.size + d.choice(0, 1000), dtype=data_type_of(d.dtype))


@invariant("UniqueUniformFill", lotteries, dtypes=("int32", "int64"))
def unique_uniform_fill(outputs: list[Array], x: Array, *avoid: Array, **args: Any) -> None:
    y = drawn(outputs, x, args)
    assert len(np.unique(y)) == y.size and not np.isin(y, avoid).any()
    assert np.all((y >= args["min"]) & (y <= args["max"]))


def dropping(d: Draw) -> Case:
    return Case(d.tensor(), outputs=2, ratio=d.real(0, 0.8), is_test=d.integer(0, 3) // 3)


@invariant("Dropout", dropping)
def dropout(outputs: list[Array], x: Array, ratio: float, is_test: int) -> None:
    y, mask = outputs
    assert (y.dtype, mask.dtype, mask.shape) == (x.dtype, np.dtype(bool), x.shape)
    expected = dropout_gradient(x.astype(np.float64), mask, ratio, is_test)
    rounding = 2 * float(ml_dtypes.finfo(x.dtype).eps)
    np.testing.assert_allclose(y.astype(np.float64), expected, rounding, rounding / 1000)
    assert mask.all() if is_test else abs(np.sum(~mask) - ratio * x.size) <= 3 * math.sqrt(x.size)


def dropped(d: Draw) -> Case:
    dy = d.tensor()
    return Case(dy, d.tensor(dy.shape, dtype=bool), ratio=d.real(0, 0.8), is_test=d.integer(0, 1))


@record("DropoutGrad", dropped)
def dropout_gradient(dy: Array, mask: Array, ratio: float, is_test: int) -> Array:
    return dy if is_test else dy * mask / (1 - ratio)
