"""References for the shape family."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record

Ints = Sequence[int] | Array

# Data moves by element size, so there is one type of each size, and strings.
PLAIN = ("float32", "float64", "float16", "bool")
MOVED = (*PLAIN, "object")


def with_lists(d: Draw, x: Array, lists: dict[str, Any], **args: Any) -> Case:
    """Give lists of integers either as arguments or as inputs."""
    if d.flag():
        return Case(x, **lists, **args)
    dtype = d.index_dtype()
    return Case(x, *(v if v is None else np.array(v, dtype) for v in lists.values()), **args)


def some_axes(d: Draw, rank: int, least: int = 0) -> list[int]:
    chosen = d.rng.permutation(rank)[: d.integer(least, rank)]
    return [int(axis) - rank * d.flag() for axis in chosen]


def reshaping(d: Draw) -> Case:
    x = d.tensor()
    shape = [int(size) for size in d.rng.permutation([*x.shape, 1])]
    if x.size and x.ndim and d.flag():
        shape = [0, -1]
    elif x.size and d.flag():
        shape[d.axis(len(shape))] = -1
    return with_lists(d, x, {"shape": shape}, outputs=d.integer(1, 2))


@record("Reshape", reshaping, dtypes=MOVED)
def reshape(x: Array, given: Array | None = None, shape: Ints = ()) -> tuple[Array, Array]:
    wanted = shape if given is None else given
    sizes = [x.shape[i] if size == 0 and x.size else size for i, size in enumerate(wanted)]
    return x.reshape(sizes), np.array(x.shape, np.int64 if given is None else given.dtype)


def same_size(d: Draw) -> Case:
    x = d.tensor()
    return Case(x, np.zeros(x.shape[::-1], np.int32))


@record("ResizeLike", same_size, dtypes=MOVED)
def resize_like(x: Array, like: Array) -> Array:
    return x.reshape(like.shape)


def flattening(d: Draw) -> Case:
    x = d.tensor()
    return Case(x, axis=d.integer(-x.ndim, x.ndim))


@record("Flatten", flattening, dtypes=MOVED)
def flatten(x: Array, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@record("FlattenToVec", dtypes=MOVED)
def flatten_to_vec(x: Array) -> Array:
    return x.ravel()


def squeezing(d: Draw) -> Case:
    shape = list(d.shape())
    dims = some_axes(d, len(shape))
    for axis in dims:
        shape[axis] = 1
    return with_lists(d, d.tensor(shape), {"dims": d.maybe(dims)})


@record("Squeeze", squeezing, dtypes=MOVED)
def squeeze(x: Array, axes: Array | None = None, dims: Ints | None = None) -> Array:
    listed = dims if axes is None else axes
    return x.squeeze(None if listed is None else tuple(listed))


def expanding(d: Draw) -> Case:
    x, count = d.tensor(), d.integer(1, 2)
    return with_lists(d, x, {"dims": some_axes(d, x.ndim + count, count)[:count]})


@record("ExpandDims", expanding, dtypes=MOVED)
def expand_dims(x: Array, axes: Array | None = None, dims: Ints = ()) -> Array:
    return np.expand_dims(x, tuple(dims if axes is None else axes))


def prepending(d: Draw) -> Case:
    (rows, *rest), size = d.shape(1), d.integer(1, 3)
    return Case(d.tensor((rows * size, *rest)), dim_size=size)


@record("PrependDim", prepending, dtypes=MOVED)
def prepend_dim(x: Array, dim_size: int) -> Array:
    return x.reshape(dim_size, len(x) // dim_size, *x.shape[1:])


@record("MergeDim", lambda d: Case(d.tensor(d.shape(2))), dtypes=MOVED)
def merge_dim(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def measuring(d: Draw) -> Case:
    x = d.tensor()
    return Case(x, axes=d.maybe(some_axes(d, x.ndim)))


@record("Shape", measuring, dtypes=MOVED)
def shape_of(x: Array, axes: Sequence[int] = ()) -> Array:
    return np.array([x.shape[axis] for axis in axes] or x.shape, np.int64)


@record("Size", dtypes=MOVED)
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


def joined_axis(axis: int | None, order: str) -> int:
    return {"NCHW": 1, "NHWC": 3}[order] if axis is None else axis


def parts(d: Draw) -> tuple[list[Array], dict[str, Any]]:
    """Draw tensors, and the arguments with which Concat joins them."""
    shape, count = d.shape(1), d.integer(1, 3)
    if d.integer(0, 3) == 3:
        return [d.tensor(shape) for _ in range(count)], {
            "axis": d.axis(len(shape) + 1),
            "add_axis": 1,
        }
    args: dict[str, Any] = {"axis": d.axis(len(shape))}
    if len(shape) == 4 and d.flag():
        args = {"order": d.choice("NHWC", "NCHW")}
    sizes = np.tile(shape, (count, 1))
    sizes[:, joined_axis(args.get("axis"), args.get("order", ""))] = [d.size() for _ in sizes]
    return [d.tensor(tuple(each)) for each in sizes], args


def joining(d: Draw) -> Case:
    tensors, args = parts(d)
    return Case(*tensors, outputs=d.integer(1, 2), widen=d.maybe(1), **args)


@record(["Concat", "DepthConcat"], joining, dtypes=MOVED)
def concat(
    *tensors: Array, axis: int | None = None, order: str = "NCHW", add_axis: int = 0, widen: int = 0
) -> tuple[Array, Array]:
    axis = joined_axis(axis, order)
    each = [np.expand_dims(x, axis) if add_axis else x for x in tensors]
    return np.concatenate(each, axis), np.array([x.shape[axis] for x in each], np.int32)


def cutting(d: Draw) -> Case:
    tensors, args = parts(d)
    x, sizes = concat(*tensors, **args)
    return with_lists(d, x, {"split": sizes.tolist()}, **args)


@record(["Split", "DepthSplit"], cutting, dtypes=MOVED, gradient_outputs=(0, 2))
def split(
    x: Array,
    sizes: Array | None = None,
    split: Ints = (),
    axis: int | None = None,
    order: str = "NCHW",
    add_axis: int = 0,
) -> list[Array]:
    axis = joined_axis(axis, order)
    pieces = np.split(x, np.cumsum(split if sizes is None else sizes)[:-1], axis)
    return [piece.squeeze(axis) if add_axis else piece for piece in pieces]


def slicing(d: Draw) -> Case:
    x = d.tensor()
    starts, ends = [], []
    for size in x.shape[: x.ndim - d.flag()]:
        start = d.integer(0, size // 2)
        starts.append(start - (size + 1) * d.flag())
        ends.append(d.choice(-1, size + 3, d.integer(start, size)))
    return with_lists(d, x, {"starts": starts, "ends": ends})


@record("Slice", slicing, dtypes=MOVED)
def slice_(x: Array, *bounds: Array, starts: Ints = (), ends: Ints = ()) -> Array:
    ranges: list[Any] = [
        slice(*(at + size + 1 if at < 0 else at for at in pair))
        for size, *pair in zip(x.shape, *(bounds or (starts, ends)), strict=False)
    ]
    return x[(*ranges, ...)]


def striding(d: Draw) -> Case:
    x = d.tensor(d.shape(1, high=6))
    axes = some_axes(d, x.ndim, 1)
    steps = [d.choice(2, -1, 1, -3) for _ in axes]
    starts = [d.integer(0, 2) if step > 0 else d.choice(-1, -2, 99) for step in steps]
    ends = [d.choice(99, -1, 3) if step > 0 else d.choice(-99, 0) for step in steps]
    return with_lists(d, x, {"starts": starts, "ends": ends, "axes": axes, "steps": steps})


@record("StridedSlice", striding, dtypes=MOVED)
def strided_slice(x: Array, *lists: Array, **args: Ints) -> Array:
    ranges = [slice(None)] * x.ndim
    given = lists or [args[name] for name in ("starts", "ends", "axes", "steps")]
    for start, end, axis, step in zip(*given, strict=True):
        ranges[axis] = slice(start, end, step)
    return x[tuple(ranges)]


def adding_to(d: Draw, case: Case, part: Array, position: int) -> Case:
    inputs = list(case.inputs)
    inputs.insert(position, d.tensor(part.shape))
    return case.with_inputs(inputs)


def slice_adding(d: Draw) -> Case:
    case = slicing(d)
    return adding_to(d, case, slice_(*case.inputs, **case.args), len(case.inputs))


@record("SliceAdd", slice_adding)
def slice_add(x: Array, *rest: Array, **args: Ints) -> Array:
    slice_(x, *rest[:-1], **args)[...] += rest[-1]
    return x


def strided_adding(d: Draw) -> Case:
    case = striding(d)
    return adding_to(d, case, strided_slice(*case.inputs, **case.args), 1)


@record("StridedSliceAdd", strided_adding)
def strided_slice_add(x: Array, dy: Array, *lists: Array, **args: Ints) -> Array:
    strided_slice(x, *lists, **args)[...] += dy
    return x


def masking(d: Draw) -> Case:
    x = d.tensor(d.shape(1))
    return Case(x, d.tensor(len(x), dtype=bool), outputs=d.integer(1, 2))


@record("BooleanMask", masking, dtypes=MOVED)
def boolean_mask(x: Array, mask: Array) -> tuple[Array, Array]:
    return x[mask], np.flatnonzero(mask)


def permuting(d: Draw) -> Case:
    x = d.tensor(d.shape(high=9 if d.flag() else 4))
    return Case(x, axes=d.maybe(some_axes(d, x.ndim, x.ndim)))


@record("Transpose", permuting, dtypes=MOVED)
def transpose(x: Array, axes: Sequence[int] = ()) -> Array:
    return x.transpose(axes or None)


def volumes(d: Draw) -> Case:
    return Case(d.tensor(d.shape(3, 5)))


@record("NCHW2NHWC", volumes, dtypes=MOVED)
def nchw_to_nhwc(x: Array) -> Array:
    return np.moveaxis(x, 1, -1)


@record("NHWC2NCHW", volumes, dtypes=MOVED)
def nhwc_to_nchw(x: Array) -> Array:
    return np.moveaxis(x, -1, 1)


def images(d: Draw, shape: Sequence[int], **args: Any) -> Case:
    """Draw images of an NCHW shape, in either order."""
    order = d.choice("NCHW", "NHWC")
    return Case(in_order(d.tensor(shape), order), order=order, **args)


def in_order(x: Array, order: str) -> Array:
    return x if order == "NCHW" else nchw_to_nhwc(x)


def channels_first(x: Array, order: str) -> Array:
    return x if order == "NCHW" else nhwc_to_nchw(x)


def shuffling(d: Draw) -> Case:
    group = d.size(1, 4)
    return images(d, (d.size(), group * d.size(), *d.shape(0, 2, high=3)), group=group)


@record("ChannelShuffle", shuffling, dtypes=MOVED)
def channel_shuffle(x: Array, group: int, order: str) -> Array:
    axis = 1 if order == "NCHW" else -1
    channels = np.arange(x.shape[axis]).reshape(group, x.shape[axis] // group)
    return x.take(channels.T.ravel(), axis)


def whole_images(d: Draw) -> Case:
    block, pad = d.size(1, 3), d.integer(0, 1)
    sides = [block * d.size(2, 4) - 2 * pad for _ in range(2)]
    return images(d, (d.size(high=3), d.size(high=3), *sides), block_size=block, pad=pad)


@record("SpaceToBatch", whole_images, dtypes=PLAIN)
def space_to_batch(x: Array, block_size: int, pad: int, order: str) -> Array:
    x = np.pad(channels_first(x, order), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    offsets = np.ndindex(block_size, block_size)
    blocks = [x[:, :, i::block_size, j::block_size] for i, j in offsets]
    return in_order(np.concatenate(blocks), order)


def block_images(d: Draw) -> Case:
    block = d.size(1, 3)
    shape = (d.size(high=2) * block**2, d.size(high=3), d.size(2, 4), d.size(2, 4))
    return images(d, shape, block_size=block, pad=d.integer(0, 1))


@record("BatchToSpace", block_images, dtypes=PLAIN)
def batch_to_space(x: Array, block_size: int, pad: int, order: str) -> Array:
    blocks = np.split(channels_first(x, order), block_size**2)
    n, c, h, w = blocks[0].shape
    y = np.zeros((n, c, h * block_size, w * block_size), x.dtype)
    for (i, j), block in zip(np.ndindex(block_size, block_size), blocks, strict=True):
        y[:, :, i::block_size, j::block_size] = block
    return in_order(y[:, :, pad : y.shape[2] - pad, pad : y.shape[3] - pad], order)


def tiling(d: Draw) -> Case:
    x = d.tensor(d.shape(1))
    return with_lists(d, x, {"tiles": d.size(1, 3), "axis": d.axis(x.ndim)})


@record("Tile", tiling, dtypes=MOVED)
def tile(x: Array, *given: Array, tiles: int = 1, axis: int = 0) -> Array:
    tiles, axis = map(int, given or (tiles, axis))
    return np.concatenate([x] * tiles, axis)


def tiling_everywhere(d: Draw) -> Case:
    x = d.tensor(d.shape(max_rank=3))
    return with_lists(d, x, {"repeats": [d.size(high=3) for _ in x.shape]})


@record("NumpyTile", tiling_everywhere, dtypes=MOVED)
def numpy_tile(x: Array, given: Array | None = None, repeats: Ints = ()) -> Array:
    return np.tile(x, repeats if given is None else given)


def repeating(d: Draw) -> Case:
    x = d.tensor(d.shape(max_rank=3))
    axis = d.maybe(d.axis(x.ndim)) if x.ndim else None
    count = x.size if axis is None else x.shape[axis]
    repeats = d.lengths(count).tolist() if d.flag() else [d.size(high=3)]
    return with_lists(d, x, {"repeats": repeats}, axis=axis)


@record("Repeat", repeating, dtypes=MOVED)
def repeat(
    x: Array, given: Array | None = None, repeats: Ints = (), axis: int | None = None
) -> Array:
    return np.repeat(x, np.array(repeats if given is None else given, np.int64), axis)


def padded(x: Array, axes: Ints, pads: Ints, mode: Any, value: Any) -> Array:
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[list(axes)] = np.reshape(pads, (2, -1)).T
    constant: dict[str, Any] = {"constant_values": value} if mode == "constant" else {}
    y = np.pad(x, widths.clip(min=0), mode, **constant)
    if mode == "wrap" and x.size:  # Before 1.25, NumPy is wrong once a pad exceeds the size.
        sides = zip(x.shape, widths.clip(min=0), strict=True)
        y = x[np.ix_(*(np.arange(-first, size + last) % size for size, (first, last) in sides))]
    cuts = zip(y.shape, (-widths).clip(min=0), strict=True)
    return y[tuple(slice(first, size - last) for size, (first, last) in cuts)]


def padding(d: Draw) -> Case:
    mode = d.choice("reflect", "constant", "edge", "wrap")
    x = d.tensor(d.shape(1, 3, low=int(mode != "constant")))
    axes = d.maybe(some_axes(d, x.ndim, 1))
    sizes = [x.shape[axis] for axis in axes or range(x.ndim)]
    pads = [d.integer(-(size // 2), 5) for size in sizes * 2]
    if d.flag():
        return Case(x, pads=pads, axes=axes, mode=mode, value=d.maybe(1.0))
    return Case(x, np.array(pads), axes and np.array(axes), d.maybe(d.tensor(())), mode=mode)


@record("Pad", padding, dtypes=PLAIN)
def pad(x: Array, *inputs: Array, mode: str, **args: Any) -> Array:
    given = args | dict(zip(("pads", "axes", "value"), inputs, strict=False))
    axes = range(x.ndim) if given.get("axes") is None else given["axes"]
    return padded(x, axes, given["pads"], mode, given.get("value", 0))


SIDES = ("pad_t", "pad_l", "pad_b", "pad_r")


def padding_images(d: Draw) -> Case:
    pads = [d.integer(-1, 3) for _ in SIDES]
    args: dict[str, Any] = d.choice(
        dict(zip(SIDES, pads, strict=True)), {"pads": pads}, {"pad": pads[0]}
    )
    shape = (d.size(high=3), d.size(high=3), d.size(2), d.size(2))
    mode = d.choice("reflect", "constant", "edge")
    return images(d, shape, mode=mode, value=d.maybe(1.0), **args)


@record("PadImage", padding_images, dtypes=PLAIN)
def pad_image(x: Array, mode: str, order: str, value: float = 0, **args: Any) -> Array:
    pads = args.get("pads") or [args.get(side, args.get("pad")) for side in SIDES]
    return padded(x, (2, 3) if order == "NCHW" else (1, 2), pads, mode, value)
