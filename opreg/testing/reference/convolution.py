"""References for the convolution family."""

import math
from functools import partial
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record
from opreg.testing.reference import _windows as windows
from opreg.testing.reference._windows import Args, channels_first, draw_image, in_order


def _channels(d: Draw) -> tuple[int, int, int]:
    """Return groups, and channels and filters for each: ordinary, wide, or depthwise."""
    kind = d.choice("narrow", "wide", "depthwise")
    if kind == "depthwise":
        return d.choice(3, 19), 1, 1
    if kind == "wide":
        return d.choice(1, 2), d.choice(9, 17), d.choice(5, 16, 19)
    return d.integer(1, 3), d.size(0, 3), d.size(0, 3)


def _bounded(d: Draw, args: Args, *shape: int) -> Array:
    """Like `draw_image`, but never so large that sums of products overflow float16."""
    return in_order(d.tensor(shape, -1, 1), args)


def convolutions(d: Draw, rank: int | None = None) -> Case:
    rank = rank or windows.draw_any_rank(d)
    sizes, kernels, args = windows.draw_window(d, rank, {"legacy_pad": 1}, {"legacy_pad": 2})
    if d.choice(False, False, False, True):
        kernels, args = [1] * rank, {"order": args["order"]}
    if d.flag():
        args |= windows.spell(d, "kernel", kernels, rank)
    groups, channels, filters = _channels(d)
    x = draw_image(d, args, d.size(0, 2), groups * channels, *sizes)
    w = _bounded(d, args, groups * filters, channels, *kernels)
    return Case(x, w, d.maybe(d.tensor(len(w))), group=groups, **args)


def _grouped(x: Array, axis: int, groups: int) -> Array:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _filters(w: Array, groups: int) -> Array:
    """Return [groups, filters, channels, taps]."""
    return _grouped(w.reshape(*w.shape[:2], math.prod(w.shape[2:])), 0, groups)


def _finish(grouped: Array, bias: Array | None, args: Args) -> Array:
    n, groups, each, *sizes = grouped.shape
    y = grouped.reshape(n, groups * each, *sizes)
    return in_order(y if bias is None else y + bias.reshape(-1, *[1] * len(sizes)), args)


def _multiply(columns: Array, w: Array, bias: Array | None, args: Args) -> Array:
    groups = args.get("group", 1)
    y = np.einsum("ngct...,gmct->ngm...", _grouped(columns, 1, groups), _filters(w, groups))
    return _finish(y, bias, args)


def _spread(y: Array, w: Array, axes: list[windows.Axis], groups: int) -> Array:
    columns = np.einsum("ngm...,gmct->ngct...", _grouped(y, 1, groups), _filters(w, groups))
    return windows.fold(columns.reshape(len(y), groups * w.shape[1], *columns.shape[3:]), axes)


@record("Conv", convolutions)
@record("Conv1D", partial(convolutions, rank=1))
@record("Conv2D", partial(convolutions, rank=2))
@record("Conv3D", partial(convolutions, rank=3))
def conv(x: Array, w: Array, bias: Array | None = None, **args: Any) -> Array:
    x, w = channels_first(x, args), channels_first(w, args)
    columns = windows.unfold(x, windows.sliding(x.shape[2:], args, w.shape[2:]))
    return _multiply(columns, w, bias, args)


def gradient_inputs(d: Draw) -> Case:
    case = convolutions(d)
    x, w = (channels_first(each, case.args) for each in case.inputs[:2])
    counts = windows.counts_of(windows.sliding(x.shape[2:], case.args, w.shape[2:]))
    return case.with_inputs([*case.inputs[:2], _bounded(d, case.args, len(x), len(w), *counts)])


@record("ConvFilterGradient", gradient_inputs)
def filter_gradient(x: Array, w: Array, dy: Array, group: int = 1, **args: Any) -> Array:
    x, w, dy = (channels_first(each, args) for each in (x, w, dy))
    columns = _grouped(windows.unfold(x, windows.sliding(x.shape[2:], args, w.shape[2:])), 1, group)
    terms = np.einsum("ngct...,ngm...->gmct...", columns, _grouped(dy, 1, group))
    return in_order(terms.sum(tuple(range(4, terms.ndim))).reshape(w.shape), args)


@record("ConvDataGradient", gradient_inputs)
def data_gradient(x: Array, w: Array, dy: Array, group: int = 1, **args: Any) -> Array:
    x, w, dy = (channels_first(each, args) for each in (x, w, dy))
    return in_order(_spread(dy, w, windows.sliding(x.shape[2:], args, w.shape[2:]), group), args)


@record("ConvBiasGradient", lambda d: Case(d.tensor(d.shape(3, 7)), order=d.choice("NCHW", "NHWC")))
def bias_gradient(dy: Array, **args: Any) -> Array:
    return channels_first(dy, args).sum((0, *range(2, dy.ndim)))


def transposed_convolutions(d: Draw) -> Case:
    sizes, kernels, args = windows.draw_transposed(d, windows.draw_any_rank(d))
    groups, channels, filters = _channels(d)
    x = draw_image(d, args, d.size(0, 2), groups * filters, *sizes)
    w = _bounded(d, args, groups * filters, channels, *kernels)
    return Case(x, w, d.maybe(d.tensor(groups * channels)), group=groups, **args)


@record("ConvTranspose", transposed_convolutions)
def conv_transpose(
    x: Array, w: Array, bias: Array | None = None, group: int = 1, **args: Any
) -> Array:
    x, w = channels_first(x, args), channels_first(w, args)
    y = _spread(x, w, windows.transposed(x.shape[2:], args, w.shape[2:]), group)
    return _finish(y[:, None], bias, args)


def unfoldings(d: Draw) -> Case:
    rank = windows.draw_rank(d)
    sizes, kernels, args = windows.draw_window(d, rank)
    x = draw_image(d, args, d.size(0, 2), d.size(0, 3), *sizes)
    return Case(x, **args, **windows.spell(d, "kernel", kernels, rank))


@record("Im2Col", unfoldings)
def im2col(x: Array, **args: Any) -> Array:
    x = channels_first(x, args)
    columns = windows.unfold(x, windows.sliding(x.shape[2:], args))
    return _finish(columns.swapaxes(1, 2) if args["order"] == "NHWC" else columns, None, args)


def foldings(d: Draw) -> Case:
    case = unfoldings(d)
    return case.with_inputs([d.tensor(im2col(case.inputs[0], **case.args).shape), *case.inputs])


@record("Col2Im", foldings)
def col2im(columns: Array, like: Array, **args: Any) -> Array:
    n, channels, *sizes = channels_first(like, args).shape
    axes = windows.sliding(sizes, args)
    taps, *counts = windows.pixels(axes).shape
    columns = channels_first(columns, args)
    if args["order"] == "NHWC":
        columns = columns.reshape(n, taps, channels, *counts).swapaxes(1, 2)
    return in_order(windows.fold(columns.reshape(n, channels, taps, *counts), axes), args)


def deformations(d: Draw) -> Case:
    rank = d.choice(2, 1, 2)
    sizes, kernels, args = windows.draw_window(d, rank)
    groups, offset_groups = d.integer(1, 2), d.choice(1, 2, 3)
    channels = math.lcm(groups, offset_groups) * d.size(0, 2)
    x = _bounded(d, args, d.size(0, 2), channels, *sizes)
    w = _bounded(d, args, groups * d.size(0, 3), channels // groups, *kernels)
    counts = windows.counts_of(windows.sliding(sizes, args, kernels))
    shape = (len(x), offset_groups * math.prod(kernels) * rank, *counts)
    # Away from whole pixels, where the slope jumps.
    offset = (d.rng.integers(-2, 2, shape) + d.rng.uniform(0.1, 0.9, shape)).astype(d.dtype)
    args |= {"group": groups, "deformable_group": offset_groups}
    return Case(x, in_order(offset, args), w, d.maybe(d.tensor(len(w))), **args)


@record("DeformConv", deformations)
def deform_conv(x: Array, offset: Array, w: Array, bias: Array | None = None, **args: Any) -> Array:
    x, offset, w = (channels_first(each, args) for each in (x, offset, w))
    taps = windows.coordinates(windows.sliding(x.shape[2:], args, w.shape[2:]))
    rank, count, *counts = taps.shape
    groups = args["deformable_group"]
    moves = offset.reshape(len(x), groups, count, rank, *counts).swapaxes(2, 3)
    images = _grouped(x, 1, groups)
    columns = np.zeros((*images.shape[:3], count, *counts))
    for where in np.ndindex(len(x), groups):
        columns[where] = windows.interpolate(images[where], taps + moves[where])
    return _multiply(columns.reshape(*x.shape[:2], count, *counts), w, bias, args)


def deformations_along(d: Draw) -> Case:
    case = deformations(d)
    return case.with_inputs([*case.inputs[:3], d.tensor(case.inputs[1].shape, -1, 1)])


@record("DeformConvDerivative", deformations_along)
def deform_conv_derivative(x: Array, offset: Array, w: Array, along: Array, **args: Any) -> Array:
    ahead, behind = (deform_conv(x, offset + step * along, w, **args) for step in (1e-5, -1e-5))
    return (ahead - behind) / 2e-5


def local_layers(d: Draw, rank: int | None = None) -> Case:
    sizes, kernels, args = windows.draw_window(d, rank or windows.draw_rank(d))
    counts = windows.counts_of(windows.sliding(sizes, args, kernels))
    channels, filters = d.size(0, 2), d.size(0, 3)
    w = _bounded(d, args, math.prod(counts) * filters, channels, *kernels)
    x, bias = draw_image(d, args, d.size(0, 2), channels, *sizes), d.tensor((*counts, filters))
    return Case(x, w.reshape(*counts, filters, *w.shape[1:]), d.maybe(bias), **args)


@record("LC", local_layers, dtypes=[np.float32, np.float64])
@record("LC1D", partial(local_layers, rank=1), dtypes=[np.float64])
@record("LC2D", partial(local_layers, rank=2), dtypes=[np.float64])
@record("LC3D", partial(local_layers, rank=3), dtypes=[np.float64])
def locally_connected(x: Array, w: Array, bias: Array | None = None, **args: Any) -> Array:
    x, leading = channels_first(x, args), w.shape[: x.ndim - 1]
    w = channels_first(w.reshape(math.prod(leading), *w.shape[x.ndim - 1 :]), args)
    columns = windows.unfold(x, windows.sliding(x.shape[2:], args, w.shape[2:]))
    y = np.einsum("nct...,...mct->n...m", columns, w.reshape(*leading, *columns.shape[1:3]))
    return in_order(np.moveaxis(y if bias is None else y + bias, -1, 1), args)
