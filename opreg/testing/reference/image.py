"""References for the image family."""

from functools import partial
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record
from opreg.testing.reference import _windows as windows
from opreg.testing.reference._windows import channels_first, draw_image, in_order


def _along(x: Array, axis: int, matrix: Array) -> Array:
    return np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)


def scalings(d: Draw) -> Case:
    args = {"order": d.choice("NCHW", "NHWC")}
    x = draw_image(d, args, d.size(0, 2), d.size(0, 3), d.size(1, 5), d.size(1, 9))
    height, width = (d.choice(2.0, 1.5, 0.75, 1.0, 3.25) for _ in range(2))
    if d.flag():
        return Case(x, np.array([height, width], np.float32), order=args["order"])
    return Case(x, height_scale=height, width_scale=width, order=args["order"])


def _scaled(linear: bool, x: Array, scales: Array | None = None, **args: Any) -> Array:
    x = channels_first(x, args)
    factors = (args["height_scale"], args["width_scale"]) if scales is None else scales
    for axis, scale in enumerate(factors, 2):
        inputs, outputs = np.arange(x.shape[axis]), np.arange(int(x.shape[axis] * scale))
        if linear:
            sources = outputs * inputs[-1] / max(len(outputs) - 1, 1)
        else:
            sources = np.floor(outputs / scale)
        x = _along(x, axis, windows.tent(sources[:, None] - inputs))
    return in_order(x, args)


record("ResizeNearest", scalings, wrt=[0])(partial(_scaled, False))
record("UpsampleBilinear", scalings, wrt=[0])(partial(_scaled, True))


def enlargements(d: Draw) -> Case:
    return Case(
        d.tensor(d.shape(3, 5, high=3)), scale=d.integer(1, 3), order=d.choice("NCHW", "NHWC")
    )


@record("UpsampleNearest", enlargements)
def upsample_nearest(x: Array, scale: int, order: str) -> Array:
    rows = -2 if order == "NCHW" else -3
    return x.repeat(scale, rows).repeat(scale, rows + 1)


def resizings(d: Draw) -> Case:
    x = d.tensor(d.shape(1, 3, low=1, high=6))
    axes = d.maybe([int(axis) for axis in d.rng.permutation(x.ndim)[: d.integer(1, x.ndim)]])
    count = len(axes or x.shape)
    mode = d.choice("linear", "nearest", "cubic")
    transforms = "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
    transform = d.choice("half_pixel", "tf_crop_and_resize", *transforms)
    args: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        args["nearest_mode"] = d.choice("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    else:
        args |= {"antialias": d.maybe(1), "exclude_outside": d.maybe(1)}
        args["cubic_coeff_a"] = d.maybe(-0.5)
    roi = None
    if transform == "tf_crop_and_resize":
        roi = np.array([d.choice(0.25, -0.25)] * count + [d.choice(0.75, 1.25)] * count, np.float32)
        args["extrapolation_value"] = 7.0
    if d.flag():
        scales = [d.choice(2, 0.625, 1.5, 1, 0.25) for _ in range(count)]
        return Case(x, roi, np.array(scales, np.float32), axes=axes, **args)
    if x.size < 30:
        args["keep_aspect_ratio_policy"] = d.choice("stretch", "not_larger", "not_smaller")
    return Case(x, roi, None, np.array([d.size(1, 7) for _ in range(count)]), axes=axes, **args)


def _sources(transform: str, size: int, count: int, scale: float, roi: Array) -> Array:
    outputs = np.arange(count)
    if transform == "asymmetric":
        return outputs / scale
    if transform == "tf_crop_and_resize" and count == 1:
        return np.array([roi.mean() * (size - 1)])
    if transform in ("align_corners", "tf_crop_and_resize"):
        return roi[0] * (size - 1) + outputs * (roi[1] - roi[0]) * (size - 1) / max(count - 1, 1)
    if transform == "pytorch_half_pixel" and count == 1:
        return np.zeros(1)
    shift = size / 2 * (1 - count / (scale * size)) if transform.endswith("symmetric") else 0
    return shift + ((outputs + 0.5) / scale - 0.5)


def _weights(sources: Array, size: int, scale: float, args: dict[str, Any]) -> Array:
    """Return the matrix from `size` inputs to the outputs that fall at `sources`."""
    taps = np.arange(-100, size + 100)
    if args["mode"] == "nearest":
        nearest = {
            "round_prefer_floor": np.ceil(sources - 0.5),
            "round_prefer_ceil": np.floor(sources + 0.5),
            "floor": np.floor(sources),
            "ceil": np.ceil(sources),
        }[args["nearest_mode"]]
        weights = (nearest[:, None] == taps) * 1.0
    else:
        distance = (sources[:, None] - taps) * (min(scale, 1) if args.get("antialias") else 1)
        cubic = windows.keys_cubic(distance, args.get("cubic_coeff_a", -0.75))
        weights = cubic if args["mode"] == "cubic" else windows.tent(distance)
        if args.get("exclude_outside"):
            weights = weights * ((taps >= 0) & (taps < size))
    weights = np.nan_to_num(weights / weights.sum(1, keepdims=True))
    return weights @ np.eye(size)[taps.clip(0, size - 1)]


@record("Resize", resizings, wrt=[0])
def resize(
    x: Array,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None = None,
    axes: list[int] | None = None,
    **args: Any,
) -> Array:
    axes = axes or list(range(x.ndim))
    lengths = np.array(x.shape)[axes]
    policy = args.get("keep_aspect_ratio_policy", "stretch")
    factors = scales if scales is not None else np.asarray(sizes) / lengths
    if policy != "stretch":
        factors = np.full(len(axes), factors.min() if policy == "not_larger" else factors.max())
    counts = (factors * lengths + (0 if sizes is None else 0.5)).astype(int)
    outside = np.zeros([1] * x.ndim, bool)
    for i, axis in enumerate(axes):
        span = np.array([0, 1]) if roi is None else roi[i :: len(axes)]
        transform = args["coordinate_transformation_mode"]
        sources = _sources(transform, lengths[i], counts[i], factors[i], span)
        x = _along(x, axis, _weights(sources, lengths[i], factors[i], args))
        beyond = (sources < 0) | (sources > lengths[i] - 1)
        outside = outside | np.expand_dims(beyond, [k for k in range(x.ndim) if k != axis])
    return x if roi is None else np.where(outside, args["extrapolation_value"], x)


def lattices(d: Draw) -> Case:
    rank = windows.draw_rank(d)
    theta, size = d.tensor((d.size(0, 3), rank, rank + 1)), [d.size(0, 4) for _ in range(rank)]
    if d.flag():
        return Case(theta, size=size, align_corners=d.maybe(1))
    return Case(theta, np.array([len(theta), 3, *size]), align_corners=d.maybe(1))


@record("AffineGrid", lattices)
def affine_grid(theta: Array, size: Any, align_corners: int = 0) -> Array:
    steps = [
        np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1
        for n in size[-theta.shape[1] :]
    ]
    points = np.meshgrid(*steps, indexing="ij")[::-1]
    return np.einsum("nij,j...->n...i", theta, np.stack([*points, np.ones_like(points[0])]))


def samplings(d: Draw) -> Case:
    rank = windows.draw_rank(d)
    args: dict[str, Any] = {
        "order": d.choice("NCHW", "NHWC"),
        "mode": d.choice("linear", "cubic", "nearest"),
        "padding_mode": d.choice("zeros", "border", "reflection"),
        "align_corners": d.integer(0, 1),
    }
    sizes = [d.size(1, 4) for _ in range(rank)]
    x = in_order(d.tensor((d.size(0, 2), d.size(0, 3), *sizes), -2, 2), args)
    shape = (len(x), *(d.size(0, 3) for _ in range(rank)), rank)
    # Away from whole and half pixels, where the value or the slope jumps.
    pixels = d.rng.integers(-4, 10, shape) / 2 + d.rng.uniform(0.1, 0.4, shape)
    size = np.array(sizes[::-1])
    grid = (2 * pixels + 1 - size) / np.maximum(size - args["align_corners"], 1)
    return Case(x, grid.astype(d.dtype), **args)


@record("GridSample", samplings)
def grid_sample(
    x: Array, grid: Array, mode: str, padding_mode: str, align_corners: int, **args: Any
) -> Array:
    def wrap(position: Array, size: int) -> Array:
        if padding_mode != "reflection":
            return position.clip(0, size - 1) if padding_mode == "border" else position
        mirrored = np.pad(np.arange(size), 50, "reflect" if align_corners else "symmetric")
        return mirrored[position + 50]

    x = channels_first(x, args)
    size = np.array(x.shape[2:])
    points = np.moveaxis((grid[..., ::-1] * (size - align_corners) + size - 1) / 2, -1, 1)
    kernel = windows.keys_cubic if mode == "cubic" else windows.tent
    y = np.zeros((*x.shape[:2], *grid.shape[1:-1]))
    for n, where in enumerate(np.rint(points) if mode == "nearest" else points):
        y[n] = windows.interpolate(x[n], where, kernel, wrap)
    return in_order(y, args)


def samplings_along(d: Draw) -> Case:
    case = samplings(d)
    return case.with_inputs([*case.inputs, d.tensor(case.inputs[1].shape, -1, 1)])


@record("GridSampleDerivative", samplings_along)
def grid_sample_derivative(x: Array, grid: Array, along: Array, **args: Any) -> Array:
    ahead, behind = (grid_sample(x, grid + step * along, **args) for step in (1e-5, -1e-5))
    return (ahead - behind) / 2e-5


@record("IntegralImage", lambda d: Case(d.tensor(d.shape(4, 4))), dtypes=[np.float32, np.float64])
def integral_image(x: Array) -> Array:
    return np.pad(x, [(0, 0), (0, 0), (1, 0), (1, 0)]).cumsum(2).cumsum(3)


def table_case(d: Draw) -> Case:
    x = d.tensor(d.shape(4, 4))
    return Case(x, d.tensor(integral_image(x).shape))


@record("IntegralImageGradient", table_case, dtypes=[np.float32])
def old_integral_gradient(x: Array, dy: Array) -> Array:
    return dy[..., :-1, :-1].cumsum(2).cumsum(3)
