"""References for the normalizations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record

Axes = tuple[int, ...]


def some_axes(d: Draw, rank: int) -> list[int]:
    return [axis - rank * d.flag() for axis in range(rank) if d.flag()] or [0]


def channel_axes(rank: int, order: str = "NCHW", axes: Sequence[int] | None = None) -> Axes:
    """Return the axes that a channel spans."""
    if axes is not None:
        return tuple(axis % rank for axis in axes)
    return tuple(axis for axis in range(rank) if axis != (1 if order == "NCHW" else rank - 1))


def channel_data(d: Draw) -> tuple[Array, Axes, dict[str, Any]]:
    """Return X, the shape of a parameter, and the arguments that say so."""
    x = d.tensor(d.shape(2, 5, high=3))
    args: dict[str, Any] = d.choice({"order": "NHWC"}, {}, {"axes": some_axes(d, x.ndim)})
    spanned = channel_axes(x.ndim, **args)
    return x, tuple(size for axis, size in enumerate(x.shape) if axis not in spanned), args


def mean(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True) / max(math.prod(x.shape[axis] for axis in axes), 1)


def standardize(x: Array, axes: Axes, epsilon: float) -> tuple[Array, Array, Array]:
    """Return the normalized X, its mean and its rstd. Those of an empty group are zero."""
    centre = mean(x, axes)
    rstd = (x.size > 0) / np.sqrt(mean((x - centre) ** 2, axes) + epsilon)
    return (x - centre) * rstd, centre, rstd


def epsilon(d: Draw) -> float:
    """Large enough that a group of two near values leaves finite differences their accuracy."""
    return d.real(0.05, 0.5)


def affine_case(d: Draw) -> Case:
    x, shape, args = channel_data(d)
    learnable = d.flag()
    wrt = None if learnable else [0]
    bias = d.maybe(d.tensor(shape))
    return Case(x, d.tensor(shape), bias, is_learnable=int(learnable), wrt=wrt, **args)


@record("AffineChannel", affine_case)
def affine_channel(
    x: Array, scale: Array, bias: Array | None = None, is_learnable: int = 0, **channels: Any
) -> Array:
    axes = channel_axes(x.ndim, **channels)
    return x * np.expand_dims(scale, axes) + (0 if bias is None else np.expand_dims(bias, axes))


def row_case(d: Draw) -> Case:
    x = d.tensor(d.shape(1))
    axis = d.axis(x.ndim)
    return Case(x, d.tensor(x.shape[axis:]), d.maybe(d.tensor(x.shape[axis:])), axis=axis)


@record("ElementwiseLinear", row_case)
def elementwise_linear(x: Array, scale: Array, bias: Array | None = None, axis: int = 1) -> Array:
    return x * scale + (0 if bias is None else bias)


def batch_case(d: Draw, is_test: bool = False) -> Case:
    x, shape, args = channel_data(d)
    scale, bias, running_mean = (d.tensor(shape, -2, 2) for _ in range(3))
    if not is_test:
        args |= {"momentum": d.maybe(d.real(0, 1)), "unbiased": d.maybe(0)}
    inputs = x, scale, bias, running_mean, d.tensor(shape, 0.5, 2)
    return Case(*inputs, epsilon=epsilon(d), is_test=int(is_test) or None, **args)


@record(["SpatialBN", "BatchRenorm"], lambda d: batch_case(d, is_test=True), wrt=[0, 1, 2])
def frozen_batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, var: Array, epsilon: float, **args: Any
) -> Array:
    del args["is_test"]
    slope = scale / np.sqrt(var + epsilon)
    return affine_channel(x, slope, bias - slope * mean, **args)


@record("SpatialBN", batch_case, wrt=[0, 1, 2])
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    running_mean: Array,
    running_var: Array,
    epsilon: float,
    momentum: float = 0.9,
    unbiased: int = 1,
    **channels: Any,
) -> tuple[Array, ...]:
    axes = channel_axes(x.ndim, **channels)
    unit, centre, rstd = standardize(x, axes, epsilon)
    count = math.prod(x.shape[axis] for axis in axes)
    variance = ((x - centre) ** 2).sum(axes) / max(count - unbiased, 1)
    keep = momentum if count else 1
    return (
        affine_channel(unit, scale, bias, **channels),
        keep * running_mean + (1 - keep) * centre.squeeze(axes),
        keep * running_var + (1 - keep) * variance,
        centre.squeeze(axes),
        rstd.squeeze(axes),
    )


def renorm_case(d: Draw) -> Case:
    """Finite differences hold r and d constant only where they are clipped."""
    case = batch_case(d)
    x, scale, bias, running_mean, running_var = case.inputs
    if d.flag():
        return Case(*case.inputs, **case.args, rmax=3.0, dmax=1.0, wrt=[1, 2])
    far_mean, tiny_var = np.full_like(running_mean, 900), np.zeros_like(running_var)
    return Case(x, scale, bias, far_mean, tiny_var, **case.args, rmax=1.0, dmax=0.5)


@record("BatchRenorm", renorm_case, wrt=[0, 1, 2])
def batch_renorm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    rmax: float,
    dmax: float,
    **args: Any,
) -> tuple[Array, ...]:
    centre, rstd = batch_norm(x, scale, bias, mean, var, **args)[3:]
    deviation = np.sqrt(var + args["epsilon"])
    r = np.clip(1 / (rstd * deviation), 1 / rmax, rmax)
    d = np.clip((centre - mean) / deviation, -dmax, dmax)
    return batch_norm(x, scale * r, scale * d + bias, mean, var, **args)


def group_case(d: Draw, groups: int | None = None) -> Case:
    channels = d.width() if groups is None else groups * d.choice(2, 1, 3, 9)
    order, pixels = d.choice("NHWC", None), d.choice((3, 2), (), (19,), (d.size(),))
    x = d.tensor((d.size(0, 3), *pixels, channels) if order else (d.size(0, 3), channels, *pixels))
    args: dict[str, Any] = {"order": order, "epsilon": epsilon(d), "group": groups}
    return Case(x, d.tensor(channels), d.tensor(channels), outputs=d.choice(3, 1), **args)


@record("InstanceNorm", group_case)
@record("GroupNorm", lambda d: group_case(d, d.size(1, 3)))
def group_norm(
    x: Array, scale: Array, bias: Array, epsilon: float, order: str = "NCHW", group: int = 0
) -> tuple[Array, ...]:
    axis = 1 if order == "NCHW" else -1
    first = np.moveaxis(x, axis, 1)
    groups = group or len(scale)
    grouped = first.reshape(len(x), groups, math.prod(first.shape[1:]) // max(groups, 1))
    unit, centre, rstd = standardize(grouped, (2,), epsilon)
    y = affine_channel(unit.reshape(first.shape), scale, bias)
    return np.moveaxis(y, 1, axis), centre[..., 0], rstd[..., 0]


def layer_case(d: Draw) -> Case:
    case, affine = row_case(d), not d.flag()
    inputs = case.inputs if affine else case.inputs[:1]
    args = {"epsilon": epsilon(d), "elementwise_affine": int(affine), **case.args}
    return Case(*inputs, outputs=d.choice(3, 1), **args)


@record("LayerNorm", layer_case)
def layer_norm(
    x: Array, *parameters: Array, axis: int, epsilon: float, elementwise_affine: int
) -> tuple[Array, ...]:
    unit, centre, rstd = standardize(x, tuple(range(axis % x.ndim, x.ndim)), epsilon)
    y = unit * parameters[0] + sum(parameters[1:]) if elementwise_affine else unit
    shape = (*x.shape[:axis], 1)
    return y, centre.reshape(shape), np.where(rstd > 0, 1 / rstd, 0).reshape(shape)


def rms_case(d: Draw) -> Case:
    case = row_case(d)
    return Case(*case.inputs, outputs=d.choice(2, 1), eps=epsilon(d), **case.args)


@record("RMSNorm", rms_case)
def rms_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, eps: float
) -> tuple[Array, Array]:
    rrms = (x.size > 0) / np.sqrt(mean(x * x, tuple(range(axis % x.ndim, x.ndim))) + eps)
    return elementwise_linear(x * rrms, scale, bias), rrms.reshape(x.shape[:axis])


def unit_case(d: Draw) -> Case:
    shape = d.shape(1, 5, high=3)
    x = (d.tensor(shape, 0.25, 2) * d.rng.choice([-1, 1], shape)).astype(d.dtype)
    if d.flag():
        return Case(x, axis=d.maybe(d.axis(x.ndim)))
    return Case(x, axes=some_axes(d, x.ndim))


@record("Normalize", unit_case)
def normalize(x: Array, axis: int = -1, axes: Sequence[int] = ()) -> Array:
    return x / np.sqrt((x * x).sum(tuple(axes) or axis, keepdims=True))


@record("NormalizeL1", unit_case)
def normalize_l1(x: Array, axis: int = -1, axes: Sequence[int] = ()) -> Array:
    return x / np.abs(x).sum(tuple(axes) or axis, keepdims=True)


def group_sum_case(d: Draw) -> Case:
    x = d.tensor(d.shape(2))
    over = d.choice("axes", "row", "channel", "group")
    return Case(x, over=over, axis=d.axis(x.ndim), average=d.integer(0, 1))


@record("GroupSum", group_sum_case)
def group_sum(x: Array, over: str, axis: int, average: int) -> Array:
    axes = {
        "axes": (axis,),
        "row": tuple(range(axis % x.ndim, x.ndim)),
        "channel": channel_axes(x.ndim),
        "group": tuple(range(2, x.ndim)),
    }[over]
    return np.broadcast_to(mean(x, axes) if average else x.sum(axes, keepdims=True), x.shape)


def images_case(d: Draw) -> Case:
    return Case(d.tensor(d.shape(2, 4, low=1, high=3)), order=d.choice("NCHW", "NHWC"))


def by_channel(x: Array, order: str) -> Array:
    channels = np.moveaxis(x, 1 if order == "NCHW" else -1, 0)
    return channels.reshape(len(channels), -1)


@record("ChannelStats", images_case, dtypes=[np.float32])
def channel_sums(x: Array, order: str) -> list[Array]:
    return [by_channel(x**power, order).sum(1) for power in (1, 2)]


@record("BatchMoments", images_case, dtypes=[np.float32, np.float64], gradient_outputs=(0, 1))
def channel_means(x: Array, order: str) -> list[Array]:
    return [by_channel(x**power, order).mean(1) for power in (1, 2)]


def backprop_case(d: Draw) -> Case:
    x = d.tensor(d.shape(2, 4, low=1, high=3))
    return Case(x, *d.tensor((2, x.shape[1])), d.tensor(x.shape))


@record("ChannelBackpropStats", backprop_case, dtypes=[np.float32])
def backprop_sums(x: Array, mean: Array, inverse_std: Array, dy: Array) -> list[Array]:
    x, dy = by_channel(x, "NCHW"), by_channel(dy, "NCHW")
    return [((x - mean[:, None]) * dy).sum(1) * inverse_std, dy.sum(1)]
