"""References for the operators that convert lengths or move whole segments."""

import numpy as np

from opreg.graph.tensors import Array, is_float
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record

SOME_TYPES = [np.float64, np.float16, np.int32, object]


def pieces(rows: Array, lengths: Array) -> list[Array]:
    return np.split(rows, np.cumsum(lengths))[:-1]


def blank(shape: tuple[int, ...], like: Array, value: float = 0) -> Array:
    return np.full(shape, b"" if like.dtype == object else value, like.dtype)


def lengths_case(d: Draw, include_last_offset: int | None = None) -> Case:
    return Case(d.lengths().astype(d.dtype), include_last_offset=include_last_offset)


@record("LengthsToSegmentIds", lengths_case)
def to_segment_ids(lengths: Array) -> Array:
    return np.repeat(np.arange(lengths.size, dtype=np.int32), lengths)


@record("LengthsRangeFill", lengths_case)
def range_fill(lengths: Array) -> Array:
    return np.array([k for length in lengths for k in range(length)], np.int32)


@record("LengthsToOffsets", lambda d: lengths_case(d, include_last_offset=d.maybe(1)))
def to_offsets(lengths: Array, include_last_offset: int = 0) -> Array:
    return np.cumsum([0, *lengths], dtype=lengths.dtype)[: lengths.size + include_last_offset]


@record(
    "SegmentIdsToLengths",
    lambda d: Case(to_segment_ids(d.lengths()).astype(d.dtype), d.maybe(np.zeros((7, 2)))),
)
def to_lengths(ids: Array, data: Array | None = None) -> Array:
    return np.bincount(ids, minlength=0 if data is None else len(data)).astype(np.int32)


@record("LengthsToRanges", lengths_case, dtypes=[np.int32])
def to_ranges(lengths: Array) -> Array:
    return np.stack([to_offsets(lengths), lengths], 1).astype(np.int32)


@record("SegmentIdsToRanges", lambda d: Case(to_segment_ids(d.lengths()).astype(d.dtype)))
def ids_to_ranges(ids: Array) -> Array:
    return to_ranges(to_lengths(ids))


@record("LengthsToShape", lambda d: Case(np.full(d.size(low=1), d.size(), d.dtype)))
def to_shape(lengths: Array) -> Array:
    return np.array([lengths.size, lengths[0]], np.int32)


@record("LengthsToWeights", lambda d: Case(d.lengths(), power=d.maybe(1.0)), dtypes=[np.int32])
def to_weights(lengths: Array, power: float = 0.5) -> Array:
    return np.repeat(lengths, lengths) ** -power


def parts_case(d: Draw) -> Case:
    parts = d.maybe(np.array([d.integer(1, 4)], np.int32))
    return Case(d.lengths(high=9).astype(d.dtype), parts, n_split=2)


@record("LengthsSplit", parts_case)
def split_lengths(lengths: Array, given: Array | None = None, n_split: int = 0) -> Array:
    parts = n_split if given is None else given[0]
    sizes = [len(part) for n in lengths for part in np.array_split(range(n), parts)]
    return np.array(sizes, np.int32)


def pack_case(d: Draw) -> Case:
    lengths = d.lengths().astype(d.index_dtype())
    lowest = is_float(d.dtype) and d.flag()
    return Case(
        lengths,
        d.tensor((lengths.sum(), *d.shape(max_rank=2))),
        outputs=d.choice(2, 1),
        max_length=d.maybe(d.size()),
        pad_minf=int(lowest),
        wrt=() if lowest else None,
    )


@record("PackSegments", pack_case, dtypes=SOME_TYPES)
def pack(lengths: Array, rows: Array, pad_minf: int, max_length: int = -1) -> tuple[Array, Array]:
    steps = max_length if max_length >= 0 else lengths.max(initial=0)
    packed = blank((lengths.size, steps, *rows.shape[1:]), rows, -np.inf if pad_minf else 0)
    for padded, piece in zip(packed, pieces(rows, lengths), strict=True):
        padded[: len(piece)] = piece[:steps]
    return packed, np.arange(steps) < lengths[:, None]


def unpack_case(d: Draw) -> Case:
    lengths, max_length = d.lengths(), d.maybe(d.size())
    steps = lengths.max(initial=0) + d.integer(0, 1) if max_length is None else max_length
    packed = d.tensor((lengths.size, steps, *d.shape(max_rank=1)))
    return Case(lengths, packed, max_length=max_length)


@record("UnpackSegments", unpack_case, dtypes=SOME_TYPES)
def unpack(lengths: Array, packed: Array, max_length: int = -1) -> Array:
    return packed[np.arange(packed.shape[1]) < lengths[:, None]]


def segments_case(d: Draw) -> Case:
    lengths = d.lengths(d.size(low=1))
    items = d.tensor((lengths.sum(), *d.shape(max_rank=2)))
    return Case(items, lengths, d.indices(d.size(), lengths.size))


@record("LengthsGather", segments_case, dtypes=SOME_TYPES)
def lengths_gather(items: Array, lengths: Array, indices: Array) -> Array:
    segments = pieces(items, lengths)
    return np.concatenate([items[:0], *(segments[i] for i in indices)])


def split_case(d: Draw) -> Case:
    lengths, factor = d.lengths(2 * d.size(high=2)), d.choice(1, 2)
    shape = list(d.shape(min_rank=1, max_rank=3))
    axis = d.axis(len(shape))
    shape[axis] = lengths.sum() * factor
    return Case(d.tensor(shape), lengths, axis=axis, use_scaling_lengths=factor - 1)


@record("SplitByLengths", split_case, dtypes=SOME_TYPES, gradient_outputs=(0, 1))
def split_in_two(x: Array, lengths: Array, axis: int, use_scaling_lengths: int) -> list[Array]:
    first = lengths[: lengths.size // 2].sum() * x.shape[axis] // max(lengths.sum(), 1)
    return np.split(x, [first], axis)
