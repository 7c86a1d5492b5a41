"""References for the operators that encode, calibrate and sample features."""

from functools import partial
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import Typed, invariant, record, typed
from opreg.testing.reference.embeddings.ragged import pieces

REALS = [np.float32, np.float64]


def side_by_side(x: Array, columns: list[Array]) -> Array:
    return np.column_stack([np.empty((len(x), 0), x.dtype), *columns])


def tables(d: Draw, low: int = 0, repeats: bool = True) -> tuple[Array, Array, Array]:
    """Return a matrix, and the lengths and rising values of its columns' tables, with some ties."""
    lengths = d.lengths(d.size(low), low)
    values = [np.sort(d.rng.choice(np.arange(-3, 4), length, repeats)) for length in lengths]
    x = d.tensor((d.size(), lengths.size), -8, 8, int) / 2
    return x.astype(d.dtype), lengths, np.concatenate([[], *values]).astype(d.dtype)


@record("BatchOneHot", lambda d: Case(*tables(d)))
def one_hot(x: Array, lengths: Array, values: Array) -> Array:
    return (np.repeat(x, lengths, 1) == values).astype(x.dtype)


@record("BatchBucketOneHot", lambda d: Case(*tables(d)), dtypes=REALS)
def bucket_one_hot(x: Array, lengths: Array, boundaries: Array) -> Array:
    def encode(column: Array, own: Array) -> Array:
        bucket = (own.searchsorted(column, "left") + own.searchsorted(column, "right")) // 2
        return np.eye(own.size + 1)[bucket]

    return side_by_side(x, list(map(encode, x.T, pieces(boundaries, lengths))))


def bucketize_case(d: Draw) -> Case:
    x, lengths, boundaries = tables(d)
    return Case(x, d.indices(lengths.size, lengths.size), boundaries, lengths)


@record("BatchBucketize", bucketize_case, dtypes=REALS)
def bucketize(x: Array, indices: Array, boundaries: Array, lengths: Array) -> Array:
    columns = zip(pieces(boundaries, lengths), x.T[indices], strict=True)
    return side_by_side(x, [(own < column[:, None]).sum(1) for own, column in columns]).astype("i4")


def ngram_case(d: Draw) -> Case:
    x, limits, values = tables(d, 1, repeats=False)
    columns = d.indices(limits.size, limits.size)
    return Case(x, col_ids=columns, categorical_limits=limits, vals=values.astype(int))


@record("NGramFromCategorical", ngram_case, dtypes=[np.float32])
def ngram(x: Array, col_ids: Array, categorical_limits: Array, vals: Array) -> Array:
    columns = zip(np.trunc(x.T[col_ids]), pieces(vals, categorical_limits), strict=True)
    digits = [(column[:, None] == own).argmax(1) for column, own in columns]
    return np.asarray(np.ravel_multi_index(digits, tuple(categorical_limits), order="F"))


def sinusoid_case(d: Draw) -> Case:
    positions = d.tensor(d.shape(max_rank=2), 0, 3)
    return Case(positions, embedding_size=d.size(), alpha=d.maybe(50.0), amplitude=d.maybe(2.0))


@record("SinusoidPositionEncoding", sinusoid_case)
def sinusoid(
    positions: Array, embedding_size: int, alpha: float = 1e4, amplitude: float = 1
) -> Any:
    i = np.arange(embedding_size)
    angles = positions[..., None] / alpha ** (i / embedding_size)
    return amplitude * np.where(i % 2, np.cos(angles), np.sin(angles))


def box_cox_case(d: Draw) -> Case:
    width = d.width()
    powers = d.rng.choice([0, 1e-4, -0.25, 0.5, 2], width).astype(d.dtype)
    return Case(d.tensor((d.size(), width), -1, 4), powers, d.tensor(width, 0, 1))


@record("BatchBoxCox", box_cox_case, dtypes=REALS)
def box_cox(x: Array, lambda1: Array, lambda2: Array) -> Array:
    base = np.maximum(x + lambda2, 1e-6)
    return np.where(lambda1 == 0, np.log(base), (base**lambda1 - 1) / lambda1)


def percentiles(x: Array, lengths: Array, *tables: Array) -> Array:
    def column(x: Array, values: Array, exact: Array, lower: Array, upper: Array) -> Array:
        between = np.interp(x, np.repeat(values, 2), np.ravel([lower, upper], "F"), 0, 1)
        return np.where(np.isin(x, values), np.interp(x, values, exact), between)

    return side_by_side(x, list(map(column, x.T, *(pieces(table, lengths) for table in tables))))


def percentile_case(d: Draw) -> Case:
    x, lengths, values = tables(d, 1, repeats=False)
    return Case(x, np.stack([values, d.tensor(values.size, 0, 1)], 1), lengths)


@record("Percentile", percentile_case, dtypes=REALS)
def percentile(x: Array, pairs: Array, lengths: Array) -> Array:
    return percentiles(x, lengths, pairs[:, 0], *[pairs[:, 1]] * 3)


JUMPS = ["percentile_mapping", "percentile_lower", "percentile_upper"]


def bisect_case(d: Draw) -> Case:
    x, lengths, values = tables(d, 1, repeats=False)
    jumps: dict[str, Any] = {name: d.tensor(values.size, 0, 1, np.float32) for name in JUMPS}
    return Case(x, lengths=lengths, percentile_raw=values, **jumps)


@record("BisectPercentile", bisect_case, dtypes=REALS)
def bisect_percentile(x: Array, lengths: Array, percentile_raw: Array, **jumps: Array) -> Array:
    return percentiles(x, lengths, percentile_raw, *(jumps[name] for name in JUMPS))


def pieces_case(d: Draw) -> Case:
    binary, count = d.flag(), d.size(1, 3)
    x = d.tensor((d.size(), *d.choice((2,), (1,), () if binary else (3,))))
    bounds = np.sort(d.tensor((1 if binary else x.shape[1], count + 1), dtype=np.float32))
    slopes, intercepts = d.tensor((2, len(bounds), count), dtype=np.float32)
    if d.flag():
        return Case(x, bounds, slopes, intercepts, binary=int(binary))
    return Case(x, bounds=bounds, slopes=slopes, intercepts=intercepts, binary=int(binary))


@record("PiecewiseLinearTransform", pieces_case, dtypes=REALS)
def piecewise(x: Array, bounds: Array, slopes: Array, intercepts: Array, binary: int) -> Array:
    def curve(column: Array, j: int = 0) -> Any:
        inside = column.clip(bounds[j, 0], bounds[j, -1])
        piece = bounds[j, 1:-1].searchsorted(inside)
        return slopes[j, piece] * inside + intercepts[j, piece]

    if x.ndim == 1:
        return np.asarray(curve(x))
    if binary and x.shape[1] == 2:
        return np.column_stack([1 - curve(x[:, 1]), curve(x[:, 1])])
    return np.column_stack([curve(column, j) for j, column in enumerate(x.T)])


def each_string(function: Any, dtype: type, strings: Array, **args: Any) -> Typed:
    results = [function(text, *args.values()) for text in strings.flat]
    return typed(np.array(results, dtype).reshape(strings.shape), dtype)


def text_case(argument: str, d: Draw) -> Case:
    value: Any = d.size(0, 3) if argument == "length" else d.choice(b"a", b"", b"b\0", b"c")
    return Case(d.tensor(), **{argument: value})


for name, argument, function in [
    ("StringPrefix", "length", lambda text, length: text[:length]),
    ("StringSuffix", "length", lambda text, length: text[::-1][:length][::-1]),
    ("StringStartsWith", "prefix", bytes.startswith),
    ("StringEndsWith", "suffix", bytes.endswith),
    ("StringEquals", "text", bytes.__eq__),
]:
    result = object if argument == "length" else bool
    record(name, partial(text_case, argument))(partial(each_string, function, result))


def some_weights(d: Draw, *shape: int) -> Array:
    weights = d.tensor(shape, 0, 2, int).astype(d.dtype)
    weights[..., d.integer(0, shape[-1] - 1)] = 1
    return weights


def sample_case(d: Draw) -> Case:
    weights = some_weights(d, d.size(), d.size(low=1))
    return Case(weights, d.tensor(weights.shape, dtype=np.int64), outputs=2)


@invariant("WeightedSample", sample_case, dtypes=[np.float32])
def sample_has_weight(outputs: list[Array], weights: Array, values: Array) -> None:
    chosen = np.arange(len(weights)), outputs[0]
    assert np.all(weights[chosen] > 0)
    np.testing.assert_array_equal(outputs[1], values[chosen])


def samples_case(d: Draw) -> Case:
    cumulative = some_weights(d, d.size(low=1)).cumsum()
    return Case(cumulative, d.tensor()) if d.flag() else Case(cumulative, num_samples=d.width())


@invariant("WeightedMultiSampling", samples_case, dtypes=[np.float32])
def samples_have_weight(outputs: list[Array], cumulative: Array, *like: Array, **args: int) -> None:
    assert outputs[0].shape == (like[0].shape if like else (args["num_samples"],))
    assert np.all(np.diff(cumulative, prepend=0)[outputs[0]] > 0)


def dropout_case(d: Draw) -> Case:
    lengths, ratio = d.lengths(), d.choice(0.5, 0.0, 1.0)
    return Case(d.tensor(lengths.sum(), 0), lengths, ratio=ratio, replacement_value=-1)


def check_dropped(before: list[Any], after: list[Any], ratio: float) -> None:
    for old, new in zip(before, after, strict=True):
        assert (ratio < 1 and np.array_equal(new, old)) or (ratio > 0 and np.array_equal(new, [-1]))


@invariant("SparseDropoutWithReplacement", dropout_case)
def lists_stay_or_go(outputs: list[Array], ids: Array, lengths: Array, **args: float) -> None:
    assert outputs[0].size == outputs[1].sum()
    check_dropped(pieces(ids, lengths), pieces(*outputs), args["ratio"])


@invariant("SparseItemwiseDropoutWithReplacement", dropout_case)
def ids_stay_or_go(outputs: list[Array], ids: Array, lengths: Array, **args: float) -> None:
    np.testing.assert_array_equal(outputs[1], lengths)
    check_dropped(list(ids[:, None]), list(outputs[0][:, None]), args["ratio"])
