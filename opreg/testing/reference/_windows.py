"""Sliding windows and interpolation in NumPy, for the convolution, pooling and image families."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Draw

Args = dict[str, Any]


def channels_first(x: Array, args: Args) -> Array:
    return np.moveaxis(x, -1, 1) if args.get("order") == "NHWC" else x


def in_order(x: Array, args: Args) -> Array:
    return np.ascontiguousarray(np.moveaxis(x, 1, -1)) if args.get("order") == "NHWC" else x


class Axis(NamedTuple):
    size: int
    positions: Array  # [windows, taps], in the image's coordinates.
    pads: tuple[int, int]


def _per_axis(args: Args, name: str, count: int, default: int) -> list[int]:
    sides = "tlbr" if name == "pad" else "hw"
    if f"{name}_{sides[0]}" in args:
        return [args[f"{name}_{side}"] for side in sides]
    return list(args.get(name + "s", [args.get(name, default)] * count))


def _settings(rank: int, args: Args, kernels: Sequence[int]) -> list[tuple[int, ...]]:
    pads = _per_axis(args, "pad", 2 * rank, 0)
    steps = (_per_axis(args, name, rank, 1) for name in ("stride", "dilation"))
    kernels = kernels or _per_axis(args, "kernel", rank, 0)
    return list(zip(kernels, *steps, pads[:rank], pads[rank:], strict=True))


def _axis(size: int, count: int, setting: Sequence[int], before: int, after: int) -> Axis:
    kernel, stride, dilation = setting[:3]
    positions = np.add.outer(np.arange(count) * stride, np.arange(kernel) * dilation) - before
    return Axis(size, positions, (before, after))


def sliding(sizes: Sequence[int], args: Args, kernels: Sequence[int] = ()) -> list[Axis]:
    """Return the windows over an image of these spatial sizes."""
    axes = []
    kernels = sizes if args.get("global_pooling") else kernels
    for size, setting in zip(sizes, _settings(len(sizes), args, kernels), strict=True):
        kernel, stride, dilation, before, after = setting
        span = (kernel - 1) * dilation + 1
        room = (size + before + after - span) / stride
        count = math.floor(room) + 1
        if args.get("auto_pad", "").startswith("SAME") or args.get("legacy_pad") == 2:
            count = math.ceil(size / stride)
            total = (count - 1) * stride + span - size
            total = total if "legacy_pad" in args else max(total, 0)
            before = total - total // 2 if args.get("auto_pad") == "SAME_LOWER" else int(total / 2)
            after = total - before
        elif args.get("ceil_mode") or args.get("cover_all") or args.get("legacy_pad") == 3:
            whole, count = count, math.ceil(room) + 1
            trims = args.get("ceil_mode") or (args.get("legacy_pad") and before)
            count -= bool(trims and (count - 1) * stride - before >= size)
            after += (count - whole) * stride if args.get("legacy_pad") else 0
        axes.append(_axis(size, count, setting, before, after))
    return axes


def transposed(counts: Sequence[int], args: Args, kernels: Sequence[int] = ()) -> list[Axis]:
    """Return the windows over the result of a transposed operator, given how many there are."""
    axes, extras = [], _per_axis(args, "adj", len(counts), 0)
    for i, setting in enumerate(_settings(len(counts), args, kernels)):
        kernel, stride, dilation, before, after = setting
        reach = (counts[i] - 1) * stride + (kernel - 1) * dilation + 1 + extras[i]
        size = reach - before - after - (stride - 1) * args.get("cover_all", 0)
        if "output_shape" in args or "auto_pad" in args:
            size = args["output_shape"][i] if "output_shape" in args else counts[i] * stride
            total = max(reach - size, 0)
            before = total // 2 if args.get("auto_pad") == "SAME_UPPER" else total - total // 2
        axes.append(_axis(size, counts[i], setting, before, after))
    return axes


def counts_of(axes: Sequence[Axis]) -> tuple[int, ...]:
    return tuple(len(axis.positions) for axis in axes)


def coordinates(axes: Sequence[Axis]) -> Array:
    """Return where each tap of each window is: [rank, taps, *windows]."""
    taps = itertools.product(*(axis.positions.T for axis in axes))
    return np.stack([np.stack(np.meshgrid(*tap, indexing="ij")) for tap in taps], 1)


def pixels(axes: Sequence[Axis]) -> Array:
    """Return the number of the pixel under each tap, or -1: [taps, *windows]."""
    number, inside = np.array(0), np.array(True)
    for axis, position in zip(axes, coordinates(axes), strict=True):
        number = number * axis.size + position
        inside = inside & (position >= 0) & (position < axis.size)
    return np.where(inside, number, -1)


def _planes(x: Array, outside: float) -> Array:
    """Flatten each plane, and add an element for pixel -1 to stand for."""
    flat = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return np.concatenate([flat, np.full((*x.shape[:2], 1), outside, x.dtype)], 2)


def unfold(x: Array, axes: Sequence[Axis], outside: float = 0) -> Array:
    """From [N, C, *sizes] to [N, C, taps, *windows]."""
    return _planes(x, outside)[:, :, pixels(axes)]


def fold(columns: Array, axes: Sequence[Axis]) -> Array:
    """The adjoint of `unfold`."""
    shape = (*columns.shape[:2], *(axis.size for axis in axes))
    planes = _planes(np.zeros(shape), 0)
    np.add.at(planes.T, pixels(axes).T, columns.T)
    return planes[:, :, :-1].reshape(shape)


def tent(distance: Array) -> Array:
    return np.maximum(1 - abs(distance), 0)


def keys_cubic(distance: Array, a: float = -0.75) -> Array:
    x = abs(distance)
    near, far = (a + 2) * x**3 - (a + 3) * x**2 + 1, a * (x**3 - 5 * x**2 + 8 * x - 4)
    return np.where(x <= 1, near, np.where(x < 2, far, 0))


def interpolate(
    image: Array,
    points: Array,
    kernel: Callable[[Array], Array] = tent,
    wrap: Callable[[Array, int], Array] = lambda position, size: position,
) -> Array:
    """Read `image` [C, *sizes] at `points` [rank, ...], in pixels. Outside it are zeros."""
    sizes = image.shape[1:]
    padded = np.moveaxis(np.pad(image, [(0, 0)] + [(0, 1)] * len(points)), 0, -1)
    result = np.zeros((len(image), *points.shape[1:]))
    for shifts in itertools.product(range(-1, 3), repeat=len(points)):
        corner = [np.floor(axis) + shift for axis, shift in zip(points, shifts, strict=True)]
        weight = kernel(np.stack(corner) - points).prod(0)
        wrapped = [wrap(i.astype(int), size) for i, size in zip(corner, sizes, strict=True)]
        where = [np.where((i >= 0) & (i < n), i, n) for i, n in zip(wrapped, sizes, strict=True)]
        result += weight * np.moveaxis(padded[tuple(where)], -1, 0)
    return result


def spell(d: Draw, name: str, values: list[int], rank: int) -> Args:
    """Give per-axis values as arguments, in any of the ways that can express them."""
    if len(set(values)) == 1 and d.flag():
        return {name: values[0]}
    if rank == 2 and d.flag():
        sides = "tlbr" if name == "pad" else "hw"
        return {f"{name}_{side}": value for side, value in zip(sides, values, strict=True)}
    return {name + "s": values}


def draw_rank(d: Draw) -> int:
    return d.choice(2, 1, 3, 2)


def draw_any_rank(d: Draw) -> int:
    """Like `draw_rank`, for an operator that does not stop at three spatial axes."""
    return d.choice(2, 4, 1, 3, 2, 5)


def draw_window(d: Draw, rank: int, *modes: Args) -> tuple[list[int], list[int], Args]:
    """Return an image's spatial sizes, a kernel that fits, and the other window arguments."""
    most, spare = 3 if rank < 3 else 2, 4 if rank <= 3 else 2
    kernels = [d.choice(most, 2, 1) for _ in range(rank)]
    args: Args = {"order": d.choice("NCHW", "NHWC")}
    dilations = [d.choice(1, 1, 2) for _ in range(rank)]
    args |= spell(d, "dilation", dilations, rank)
    args |= spell(d, "stride", [d.integer(1, 3) for _ in range(rank)], rank)
    mode = d.choice({}, {}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}, *modes)
    if "auto_pad" not in mode and mode.get("legacy_pad", 3) == 3:
        pads = [d.integer(0, kernel - 1) for kernel in kernels * 2]
        args |= spell(d, "pad", pads[:rank] * 2 if "legacy_pad" in mode else pads, rank)
    sizes = [(k - 1) * step + d.size(1, spare) for k, step in zip(kernels, dilations, strict=True)]
    sizes[-1] += d.choice(0, 7) if rank < 3 else 0
    return sizes, kernels, args | mode


def draw_transposed(d: Draw, rank: int) -> tuple[list[int], list[int], Args]:
    """Like `draw_window`, for a transposed operator."""
    sizes, kernels, args = draw_window(d, rank)
    if d.flag():
        args |= spell(d, "adj", [d.integer(0, 1) for _ in range(rank)], rank)
    if d.choice(False, False, True):
        args = {name: value for name, value in args.items() if not name.startswith("pad")}
        usual = transposed(sizes, args, kernels)
        args["output_shape"] = [max(axis.size + d.integer(-3, 1), 1) for axis in usual]
    return sizes, kernels, args


def draw_image(d: Draw, args: Args, *shape: int) -> Array:
    """Return a tensor of this channels-first shape, in the order that `args` gives."""
    return in_order(d.tensor(shape), args)
