"""References for the reduction family."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array, is_float
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, scenario
from opreg.testing.reference.elementwise.broadcasting import aligned, broadcastable, legacy_part

Reducer = Callable[..., Any]  # Takes a tensor, and NumPy's `axis` and `keepdims`.


def limit(x: Array, highest: bool) -> Any:
    if x.dtype.kind in "iu":
        return np.iinfo(x.dtype).max if highest else np.iinfo(x.dtype).min
    return highest if x.dtype == bool else np.inf if highest else -np.inf


def total(x: Array, **how: Any) -> Any:
    return x.sum(dtype=x.dtype, **how)


def mean(x: Array, **how: Any) -> Any:
    result = x.sum(dtype=float, **how) / np.ones(x.shape).sum(**how)
    return result if is_float(x.dtype) else np.nan_to_num(result).astype(x.dtype)


def maximum(x: Array, **how: Any) -> Any:
    return x.max(initial=limit(x, highest=False), **how)


def chosen_axes(d: Draw, low: float | None = None, high: float | None = None, **args: Any) -> Case:
    x = d.tensor(low=low, high=high)
    args["keepdims"] = d.maybe(0)
    axes = [
        int(axis) - x.ndim * d.flag() for axis in d.rng.permutation(x.ndim)[: d.choice(1, 2, 0)]
    ]
    style = d.choice("argument", "input", "from_axis")
    if style == "from_axis":
        return Case(x, from_axis=d.integer(-x.ndim, x.ndim), **args)
    if style == "input":
        return Case(x, np.array(axes, d.index_dtype()), noop_with_empty_axes=d.flag(), **args)
    return Case(x, axes=axes, **args)


def numpy_axes(
    x: Array,
    axes: Any = (),
    from_axis: int | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: bool = False,
) -> dict[str, Any]:
    if from_axis is not None:
        axes = range(x.ndim)[from_axis:]
    elif len(axes) == 0 and not noop_with_empty_axes:
        axes = range(x.ndim)
    return {"axis": tuple(axes), "keepdims": bool(keepdims)}


def over_axes(name: str, reducer: Reducer, cases: Callable[[Draw], Case] = chosen_axes) -> None:
    record(name, cases)(lambda x, *axes, **args: reducer(x, **numpy_axes(x, *axes, **args)))


def factors(d: Draw) -> Case:
    case = chosen_axes(d, 0.8, 1.2) if is_float(d.dtype) else chosen_axes(d, -2, 2)
    x = case.inputs[0]
    x[d.rng.random(x.shape) < 0.15] = 0
    return case


over_axes("ReduceSum", total)
over_axes("ReduceMean", mean)
over_axes("ReduceMax", maximum)
over_axes("ReduceMin", lambda x, **how: x.min(initial=limit(x, highest=True), **how))
over_axes("ReduceL1", lambda x, **how: total(abs(x), **how))
over_axes("ReduceL2", lambda x, **how: np.sqrt(total(x.astype(float) ** 2, **how)).astype(x.dtype))
over_axes("ReduceProd", lambda x, **how: x.prod(dtype=x.dtype, **how), factors)
over_axes(
    "ReduceLogSumExp",
    lambda x, **how: np.log(np.exp(x).sum(**how)),
    lambda d: chosen_axes(d, -4, 4),
)


@record("Mellowmax", lambda d: chosen_axes(d, -2, 2, omega=d.choice(2.5, -1.5, None)))
def mellowmax(x: Array, *axes: Any, omega: float = 1, **args: Any) -> Any:
    return np.log(mean(np.exp(omega * x), **numpy_axes(x, *axes, **args))) / omega


@record("Moments", lambda d: chosen_axes(d, -2, 2), gradient_outputs=(0, 1))
def moments(x: Array, *axes: Any, **args: Any) -> Any:
    how = numpy_axes(x, *axes, **args)
    return mean(x, **how), mean((x - mean(x, axis=how["axis"], keepdims=True)) ** 2, **how)


def at_one_end(name: str, front: bool, reducer: Reducer) -> None:
    def split(shape: tuple[int, ...], count: int) -> tuple[int, tuple[int, ...]]:
        cut = count if front else len(shape) - count
        reduced, kept = (shape[:cut], shape[cut:]) if front else (shape[cut:], shape[:cut])
        return math.prod(reduced), kept

    def case(d: Draw) -> Case:
        x = d.tensor(d.shape(min_rank=1))
        count = d.choice(1, x.ndim, 0, x.ndim // 2)
        length, kept = split(x.shape, count)
        lengths = d.maybe(d.lengths(math.prod(kept), 1, length)) if length else None
        return Case(x, lengths, num_reduce_dim=count)

    @record(name, case)
    def reference(x: Array, lengths: Array | None = None, *, num_reduce_dim: int) -> Array:
        length, kept = split(x.shape, num_reduce_dim)
        size = math.prod(kept)
        lines = x.reshape(length, size).T if front else x.reshape(size, length)
        ends = np.full(size, length) if lengths is None else lengths
        results = [reducer(line[:end]) for line, end in zip(lines, ends, strict=True)]
        return np.array(results, x.dtype).reshape(kept)


for end, front in {"Front": True, "Back": False}.items():
    at_one_end(f"Reduce{end}Sum", front, total)
    at_one_end(f"Reduce{end}Mean", front, mean)
    at_one_end(f"Reduce{end}Max", front, maximum)


def matrices(d: Draw) -> Case:
    return Case(d.tensor((d.size(), d.size(), d.width())))


record("ColwiseMax", matrices)(lambda x: maximum(x, axis=1))
record("RowwiseMax", matrices)(lambda x: maximum(x, axis=2))


@record("ReduceTailSum", lambda d: Case(d.tensor(d.shape(min_rank=1))))
def tail_sum(x: Array) -> Any:
    return total(x, axis=tuple(range(1, x.ndim)))


@record("SumElements", lambda d: Case(d.tensor(), average=d.flag()))
@record("SumElementsInt")
def sum_elements(x: Array, average: bool = False) -> Any:
    return mean(x) if average and x.size else total(x)


@record("SumSqrElements", lambda d: Case(d.tensor(), average=d.flag()))
def sum_squares(x: Array, average: bool) -> Any:
    return sum_elements(x * x, average)


@record("LpNorm", lambda d: Case(d.tensor(), p=d.choice(None, 1, 2), average=d.flag()))
def lp_norm(x: Array, average: bool, p: int = 2) -> Array:
    return np.array([sum_elements(abs(x) ** p, average)])


def whole_and_part(d: Draw) -> Case:
    shape = d.shape()
    part, axis = legacy_part(d, shape) if d.flag() else (broadcastable(d, shape), None)
    return Case(d.tensor(shape), d.tensor(part), axis=axis)


def part_and_whole(d: Draw) -> Case:
    case = whole_and_part(d)
    return case.with_inputs(case.inputs[::-1])


@record(["SumToShape", "SumReduceLike"], whole_and_part)
def sum_to_shape(x: Array, like: Array, axis: int | None = None) -> Any:
    kept = np.array(aligned(like, x.ndim, axis), ndmin=x.ndim).shape
    return total(x, axis=tuple(i for i, dim in enumerate(kept) if dim == 1)).reshape(like.shape)


@record("BroadcastLike", part_and_whole)
def broadcast_like(x: Array, like: Array, axis: int | None = None) -> Array:
    return np.broadcast_to(aligned(x, like.ndim, axis), like.shape)


def expansion(d: Draw) -> Case:
    shape = d.shape()
    asked = [d.choice(1, -1) if dim == 1 else dim for dim in broadcastable(d, shape)]
    return Case(d.tensor(broadcastable(d, shape)), np.array(asked, d.index_dtype()))


@record("Expand", expansion)
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(abs(shape))))


def search(d: Draw) -> Case:
    x = d.tensor(d.shape(min_rank=1, low=1))
    return Case(x, axis=d.maybe(d.axis(x.ndim)), keepdims=d.maybe(0), select_last_index=d.flag())


@record("ArgMax", search)
def arg_max(
    x: Array, select_last_index: bool, axis: int = -1, keepdims: int = 1, find: Reducer = np.argmax
) -> Any:
    if select_last_index:
        return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
    return find(x, axis, keepdims=bool(keepdims))


record("ArgMin", search)(lambda x, **args: arg_max(x, find=np.argmin, **args))


def ranking(d: Draw) -> Case:
    x, k = d.tensor(d.shape(min_rank=1)), d.size(high=6)
    args: dict[str, Any] = {"axis": d.maybe(d.axis(x.ndim)), "largest": d.maybe(0)}
    return Case(x, np.array([k]), **args) if d.flag() else Case(x, k=k, **args)


@record("TopK", ranking)
def top_k(x: Array, k: Any, axis: int = -1, largest: int = 1) -> tuple[Array, Array, Array]:
    k = np.asarray(k).item()
    order = np.argsort(x.astype(float) * (-1 if largest else 1), axis, kind="stable")
    order = order.take(range(min(k, x.shape[axis])), axis)
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, k - order.shape[axis])

    def pad(found: Array, value: int) -> Array:
        return np.pad(found, padding, constant_values=value)

    flat = np.take_along_axis(np.arange(x.size).reshape(x.shape), order, axis)
    return pad(np.take_along_axis(x, order, axis), 0), pad(order, -1), pad(flat, -1).ravel()


def scan(d: Draw, *inputs: Array, **args: Any) -> Case:
    axis = d.axis(inputs[0].ndim)
    if d.flag():
        return Case(*inputs, np.array(axis), reverse=d.flag(), **args)
    return Case(*inputs, axis=axis, reverse=d.flag(), **args)


def cumulative(d: Draw) -> Case:
    x = d.tensor(d.shape(min_rank=1), -1.3, 1.3)
    x[d.rng.random(x.shape) < 0.15] = 0
    return scan(d, x, exclusive=d.flag())


def recurrence(
    a: Array, x: Array, axis: Any, reverse: bool, initial: int, exclusive: bool
) -> Array:
    y = np.empty_like(x)
    a, x, results = (np.moveaxis(each, int(axis), 0) for each in (a, x, y))
    state = np.full(x.shape[1:], initial, x.dtype)
    for i in range(len(x))[:: -1 if reverse else 1]:
        before, state = state, a[i] * state + x[i]
        results[i] = before if exclusive else state
    return y


@record("CumSum", cumulative)
def cum_sum(x: Array, axis: Any, reverse: bool, exclusive: bool) -> Array:
    return recurrence(np.ones_like(x), x, axis, reverse, 0, exclusive)


@record("CumProd", cumulative)
def cum_prod(x: Array, axis: Any, reverse: bool, exclusive: bool) -> Array:
    return recurrence(x, np.zeros_like(x), axis, reverse, 1, exclusive)


def two_sequences(d: Draw) -> Case:
    shape = d.shape(min_rank=1)
    return scan(d, d.tensor(shape, -1, 1), d.tensor(shape))


@record("LinearRecurrence", two_sequences)
def linear_recurrence(a: Array, x: Array, axis: Any, reverse: bool) -> Array:
    return recurrence(a, x, axis, reverse, 0, exclusive=True)


def repeating_slices(d: Draw) -> Case:
    shape = d.shape(1, 3)
    axis = d.axis(len(shape))
    repeats = d.rng.integers(0, max(shape[axis], 1), 2 * shape[axis])
    return Case(d.tensor(shape).take(repeats, axis), axis=axis, sorted=d.flag())


@record("UniqueSlices", repeating_slices)
def unique_slices(x: Array, axis: int, **args: Any) -> tuple[Array, ...]:
    slices = [tuple(np.ravel(x.take([i], axis))) for i in range(x.shape[axis])]
    distinct = sorted(set(slices), key=None if args["sorted"] else slices.index)
    results = map(slices.index, distinct), map(distinct.index, slices), map(slices.count, distinct)
    return tuple(np.array(list(each), np.int64) for each in results)


def pooled_case(d: Draw, low: int = 0, **args: Any) -> Case:
    tensors = (d.tensor(d.shape(max_rank=2, low=low), -8, 8, int) / 4 for _ in range(d.size(1, 2)))
    return Case(*(x.astype(d.dtype) for x in tensors), **args)


def pooled(inputs: tuple[Array, ...], absolute: int = 0) -> Array:
    values = np.concatenate([x.ravel() for x in inputs])
    return np.abs(values) if absolute else values


@record("Histogram", lambda d: pooled_case(d, bin_edges=[-1, 0, 0.3, 1.5]), dtypes=[np.float32])
def histogram(*inputs: Array, bin_edges: list[float]) -> Array:
    return np.diff(np.sort(pooled(inputs)).searchsorted(bin_edges))


def self_binning_case(d: Draw) -> Case:
    spacing = d.choice("linear", "logarithmic")
    return pooled_case(d, num_bins=d.size(1), bin_spacing=spacing, abs=d.integer(0, 1))


@record("SelfBinningHistogram", self_binning_case, dtypes=[np.float32, np.float64])
def self_binning(*inputs: Array, num_bins: int, bin_spacing: str, **args: int) -> list[Array]:
    values, edges = pooled(inputs, args["abs"]), np.zeros(num_bins + 1)
    if values.size:
        values = values if bin_spacing == "linear" else np.maximum(values, np.float32(1e-24))
        space = np.linspace if bin_spacing == "linear" else np.geomspace
        edges = space(values.min(), values.min() + np.ptp(values) * 1.0001, num_bins + 1)
    bins = (edges.searchsorted(values, "right") - 1) * (edges[0] < edges[-1])
    return [edges, np.bincount(bins, minlength=num_bins + 1)]


@scenario("AccumulateHistogram")
def histograms_add_up(d: Draw, workspace: Workspace) -> None:
    op = CreateOperator("AccumulateHistogram", "x", ["counts", "totals"], num_buckets=4)
    workspace["x"] = d.tensor()
    workspace.run(op)
    net, totals = workspace.create_net(op), np.zeros(6)
    for _ in range(2):
        workspace["x"] = x = d.tensor()
        net.run()
        counts = np.bincount(np.linspace(0, 1, 5).searchsorted(x.ravel(), "right"), minlength=6)
        np.testing.assert_array_equal(workspace["counts"], counts)
        np.testing.assert_array_equal(workspace["totals"], totals := totals + counts)


def quantile_case(d: Draw) -> Case:
    return pooled_case(d, 1, quantile=d.choice(0.2, 0.0, 0.5, 1.0), abs=d.maybe(0))


@record("Quantile", quantile_case, dtypes=[np.float32])
def quantile(*inputs: Array, quantile: float, **args: int) -> Array:
    values = np.sort(pooled(inputs, args.get("abs", 1)))
    return values[[max(math.ceil(round(quantile * values.size, 4)) - 1, 0)]]
