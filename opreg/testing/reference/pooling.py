"""References for the pooling family."""

import math
from functools import partial
from typing import Any

import numpy as np

from opreg.graph.tensors import Array, is_float
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record
from opreg.testing.reference import _windows as windows
from opreg.testing.reference._windows import Args, channels_first, draw_image, in_order

_MODES: list[Args] = [{"ceil_mode": 1}, {"cover_all": 1}, {"legacy_pad": 2}, {"legacy_pad": 3}]


def pools(d: Draw, rank: int | None = None, **own: Any) -> Case:
    rank = rank or windows.draw_any_rank(d)
    sizes, kernels, args = windows.draw_window(d, rank, *_MODES)
    args |= windows.spell(d, "kernel", kernels, rank)
    if d.choice(False, False, False, True):
        args = {"order": args["order"], "global_pooling": 1}
    return Case(
        draw_image(d, args, d.size(0, 2), d.choice(d.size(0, 3), 19), *sizes), **args, **own
    )


def _taps(x: Array, args: Args, outside: float) -> Array:
    x = channels_first(x, args)
    return windows.unfold(x, windows.sliding(x.shape[2:], args), outside)


def max_pools(d: Draw, rank: int | None = None, **own: Any) -> Case:
    """A window that misses the image gives -infinity, which has no finite difference."""
    case = pools(d, rank, **own)
    axes = windows.sliding(channels_first(case.inputs[0], case.args).shape[2:], case.args)
    if (windows.pixels(axes).max(0) < 0).any():
        case.wrt = []
    return case


@record("MaxPool", max_pools)
@record("MaxPool1D", partial(max_pools, rank=1))
@record("MaxPool2D", partial(max_pools, rank=2))
@record("MaxPool3D", partial(max_pools, rank=3))
def max_pool(x: Array, **args: Any) -> Array:
    lowest = -np.inf if is_float(x.dtype) else np.iinfo(x.dtype).min
    return in_order(_taps(x, args, lowest).max(2), args)


def values_at_maxima(d: Draw) -> Case:
    case = pools(d)
    x = np.round(case.inputs[0].astype(np.float64))
    y = max_pool(x, **case.args)
    return case.with_inputs([x.astype(d.dtype), y.astype(d.dtype), d.tensor(x.shape)])


@record("MaxPoolGradientGradient", values_at_maxima, wrt=[2])
def sum_at_maxima(x: Array, y: Array, values: Array, **args: Any) -> Array:
    chosen = _taps(x, args, np.nan) == channels_first(y, args)[:, :, None]
    return in_order((_taps(values, args, 0) * chosen).sum(2), args)


def indexed_pools(d: Draw) -> Case:
    return max_pools(d, numbering=d.choice(None, "tensor", "tensor_column_major"))


@record("MaxPoolWithIndex", indexed_pools)
def max_pool_with_index(x: Array, numbering: str = "plane", **args: Any) -> tuple[Array, Array]:
    n, channels, *sizes = channels_first(x, args).shape
    pixels = math.prod(sizes)
    numbers = np.arange(pixels).reshape(sizes, order="F" if numbering.endswith("major") else "C")
    image, channel = np.indices((n, channels, *sizes))[:2]
    if numbering == "plane":
        numbers = (numbers + 0 * image).astype(np.int32)
    elif args["order"] == "NHWC":
        numbers = (image * pixels + numbers) * channels + channel
    else:
        numbers = (image * channels + channel) * pixels + numbers
    best = _taps(x, args, -np.inf).argmax(2, keepdims=True)
    index = np.take_along_axis(_taps(in_order(numbers, args), args, -1), best, 2)[:, :, 0]
    return max_pool(x, **args), in_order(index, args)


@record("SumPool", pools)
def sum_pool(x: Array, **args: Any) -> Array:
    return in_order(_taps(x, args, 0).sum(2), args)


def average_pools(d: Draw, rank: int | None = None) -> Case:
    return pools(d, rank, count_include_pad=d.maybe(1))


@record("AveragePool", average_pools)
@record("AveragePool1D", partial(average_pools, rank=1))
@record("AveragePool2D", partial(average_pools, rank=2))
@record("AveragePool3D", partial(average_pools, rank=3))
def average_pool(x: Array, count_include_pad: int = 0, **args: Any) -> Array:
    counts = np.ones(())
    for size, positions, pads in windows.sliding(channels_first(x, args).shape[2:], args):
        before, after = pads if count_include_pad else (0, 0)
        counted = (positions >= -before) & (positions < size + after)
        counts = np.multiply.outer(counts, counted.sum(1))
    return in_order(_taps(x, args, 0).sum(2) / np.maximum(counts, 1), args)


@record("LpPool", lambda d: pools(d, p=d.choice(None, 1.0, 3.0, 1.5)))
def lp_pool(x: Array, p: float = 2, **args: Any) -> Array:
    return sum_pool(abs(x) ** p, **args) ** (1 / p)


def unpools(d: Draw) -> Case:
    rank = windows.draw_any_rank(d)
    sizes, kernels, args = windows.draw_transposed(d, rank)
    args |= windows.spell(d, "kernel", kernels, rank)
    if not {"auto_pad", "output_shape"} & args.keys() and d.flag():
        args["cover_all"] = int(all(a.size > 2 for a in windows.transposed(sizes, args)))
    return Case(draw_image(d, args, d.size(0, 2), d.size(0, 3), *sizes), **args)


@record("Unpool", unpools)
def unpool(x: Array, **args: Any) -> Array:
    x = channels_first(x, args)
    axes = windows.transposed(x.shape[2:], args)
    return in_order(windows.fold(x[:, :, None].repeat(len(windows.pixels(axes)), 2), axes), args)


def normalizations(d: Draw) -> Case:
    return Case(
        d.tensor(d.shape(2, 4), -2, 2),
        size=d.choice(3, 1, 2, 5, 11),
        alpha=d.real(0.1, 2),
        beta=d.choice(0.75, 0.5, 1.25),
        bias=d.maybe(2.0),
        order=d.choice("NCHW", "NHWC"),
    )


@record("LRN", normalizations)
def lrn(
    x: Array, size: int, alpha: float, beta: float, bias: float = 1, **args: Any
) -> tuple[Array, Array]:
    squares = channels_first(x, args) ** 2
    channel = np.arange(squares.shape[1])
    distance = channel - channel[:, None]
    near = (distance >= -((size - 1) // 2)) & (distance <= size // 2)
    scale = in_order(bias + alpha / size * np.einsum("cd,nd...->nc...", near, squares), args)
    return x * scale**-beta, scale
