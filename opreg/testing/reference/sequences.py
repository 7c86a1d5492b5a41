"""References for the operators that pad, mask, reorder and choose from sequences."""

import itertools
import math
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record
from opreg.testing.reference.embeddings.ragged import blank, pieces

MOVED = [np.float64, object]
REALS = [np.float32, np.float64]


def rows_of(d: Draw, *leading: int) -> Array:
    return d.tensor((*leading, *d.choice((2,), (), (1, 3), (d.size(),))))


def joined(like: Array, parts: list[Array]) -> Array:
    return np.concatenate([like[:0], *parts])


def margins_case(d: Draw, padded: bool = True, outputs: int | None = None) -> Case:
    start, end = d.size(0, 2), d.maybe(d.integer(0, 2))
    lengths = d.lengths(d.size(padded)) + np.int32(
        padded * (start + (start if end is None else end))
    )
    args: dict[str, Any] = {"padding_width": start, "end_padding_width": end}
    return Case(rows_of(d, lengths.sum()), d.maybe(lengths), outputs=outputs, **args)


def parts_and_widths(data: Array, lengths: Array | None, args: Any) -> tuple[list[Array], int, int]:
    start = args["padding_width"]
    parts = [data] if lengths is None else pieces(data, lengths)
    return parts, start, args.get("end_padding_width", start)


def with_lengths(like: Array, parts: list[Array]) -> list[Array]:
    return [joined(like, parts), np.array(list(map(len, parts)), np.int32)]


def add_padding_case(d: Draw) -> Case:
    case = margins_case(d, False, d.choice(2, 1))
    data, lengths = case.inputs[0], [*case.inputs, None][1]
    pads = [d.tensor(data.shape[1:]) for _ in range(d.choice(2, 1, 0))]
    return case.with_inputs([data, lengths, *pads])


@record("AddPadding", add_padding_case, dtypes=MOVED)
def add_padding(
    data: Array, lengths: Array | None = None, *pads: Array, **args: int
) -> list[Array]:
    parts, start, end = parts_and_widths(data, lengths, args)
    pads = pads or (blank(data.shape[1:], data),)
    before, after = np.repeat(pads[0][None], start, 0), np.repeat(pads[-1][None], end, 0)
    return with_lengths(data, [np.concatenate([before, part, after]) for part in parts])


@record("RemovePadding", lambda d: margins_case(d, outputs=d.choice(2, 1)), dtypes=MOVED)
def remove_padding(data: Array, lengths: Array | None = None, **args: int) -> list[Array]:
    parts, start, end = parts_and_widths(data, lengths, args)
    return with_lengths(data, [part[start : len(part) - end] for part in parts])


@record("GatherPadding", margins_case, dtypes=[np.float64, np.int64], gradient_outputs=(0, 1))
def gather_padding(data: Array, lengths: Array | None = None, **args: int) -> list[Array]:
    parts, start, end = parts_and_widths(data, lengths, args)
    sides = [part[:start] for part in parts], [part[len(part) - end :] for part in parts]
    return [joined(data, side).sum(0) for side in sides]


def segments_case(d: Draw, **args: Any) -> Case:
    lengths = d.lengths()
    return Case(rows_of(d, lengths.sum()), lengths, **args)


@record(
    "LengthsPad",
    lambda d: segments_case(d, target_length=d.integer(4, 5), padding_value=d.maybe(3.0)),
    dtypes=[np.float16, np.int64],
)
def lengths_pad(data: Array, lengths: Array, target_length: int, padding_value: float = 0) -> Array:
    filler = blank((target_length, *data.shape[1:]), data, padding_value)
    return joined(data, [x for part in pieces(data, lengths) for x in (part, filler[len(part) :])])


@record("PadEmptySamples", lambda d: Case(*segments_case(d).inputs[::-1]), dtypes=MOVED)
def pad_empty(lengths: Array, data: Array) -> list[Array]:
    filler = blank((1, *data.shape[1:]), data)
    return with_lengths(data, [x if len(x) else filler for x in pieces(data, lengths)])[::-1]


@record("PackRNNSequence", segments_case, dtypes=MOVED)
def pack_steps(values: Array, lengths: Array) -> Array:
    steps = lengths.max(initial=0)
    packed = blank((lengths.size, steps, *values.shape[1:]), values)
    packed[np.arange(steps) < lengths[:, None]] = values
    return packed.swapaxes(0, 1)


def steps_case(d: Draw) -> Case:
    lengths = d.lengths().astype(d.index_dtype())
    return Case(rows_of(d, lengths.max(initial=0) + d.integer(0, 1), lengths.size), lengths)


@record("UnpackRNNSequence", steps_case, dtypes=MOVED)
def unpack_steps(packed: Array, lengths: Array) -> Array:
    return packed.swapaxes(0, 1)[np.arange(len(packed)) < lengths[:, None]]


@record("ReversePackedSegs", steps_case, dtypes=MOVED)
def reverse_steps(packed: Array, lengths: Array) -> Array:
    for example, length in enumerate(lengths):
        packed[:length, example] = packed[:length, example][::-1]
    return packed


def mask_case(d: Draw) -> Case:
    mode = d.choice("sequence", "window", "upper", "lower", "upperdiag", "lowerdiag")
    x, batch, repeat = d.tensor(d.shape(4, 4, high=3)), d.maybe(0), d.maybe(-1)
    rows = math.prod(x.shape[batch is not None : 2])
    given = d.tensor(rows, -1, 5, d.index_dtype()) if mode in ("sequence", "window") else None
    return Case(
        x, given, mode=mode, axis=2, batch=batch, repeat_from_axis=repeat, radius=1, fill_val=7
    )


@record("SequenceMask", mask_case, dtypes=[np.float64, np.float16])
def sequence_mask(x: Array, given: Any = None, **args: Any) -> Array:
    first, last = "batch" in args, args.get("repeat_from_axis", 4)
    sizes = [math.prod(dims) for dims in np.split(np.array(x.shape), [int(first), 2, last])]
    row, column = np.indices(sizes)[1:3]
    masked = {
        "sequence": lambda: column >= given[row],
        "window": lambda: abs(column - given[row]) > args["radius"],
        "upper": lambda: column > row,
        "lower": lambda: column < row,
        "upperdiag": lambda: column >= row,
        "lowerdiag": lambda: column <= row,
    }[args["mode"]]()
    return np.where(masked.reshape(x.shape), args["fill_val"], x)


def decode_case(d: Draw) -> Case:
    scores = d.tensor((d.size(), d.size(), d.size(1, 3)))
    lengths = d.maybe(d.lengths(scores.shape[1], high=len(scores)))
    return Case(scores, lengths, merge_repeated=d.maybe(0))


@record("CTCGreedyDecoder", decode_case, dtypes=[np.float32])
def decode(scores: Array, lengths: Array | None = None, merge_repeated: int = 1) -> list[Array]:
    decoded = []
    for example, best in enumerate(scores.argmax(2).T):
        path = best[: None if lengths is None else lengths[example]]
        labels = [label for label, _ in itertools.groupby(path)] if merge_repeated else path
        decoded.append(np.array([label for label in labels if label], np.int32))
    return with_lengths(np.zeros(0, np.int32), decoded)[::-1]


@record("LengthsTile", lambda d: Case(rows_of(d, n := d.size()), d.lengths(n)), dtypes=MOVED)
def tile(data: Array, lengths: Array) -> Array:
    return np.repeat(data, lengths, 0)


@record("RemoveDataBlocks", lambda d: Case(rows_of(d, 4), d.indices(d.size(), 4)), dtypes=MOVED)
def remove_rows(data: Array, indices: Array) -> Array:
    return np.delete(data, indices, 0)


def conditional_case(d: Draw) -> Case:
    rows = rows_of(d, d.size())
    return Case(d.tensor(len(rows), dtype=bool), rows, d.tensor(rows.shape))


@record("Conditional", conditional_case, dtypes=MOVED)
def conditional(condition: Array, if_true: Array, if_false: Array) -> Array:
    if_false[condition] = if_true[condition]
    return if_false


def unmask_case(d: Draw) -> Case:
    masks = d.indices(d.size(), count := d.size(1, 3)) == np.arange(count)[:, None]
    return Case(*(x for mask in masks for x in (mask, d.tensor(mask.sum()))))


@record("BooleanUnmask", unmask_case, dtypes=MOVED)
def unmask(*inputs: Array) -> Array:
    result = blank(inputs[0].shape, inputs[1])
    for mask, values in zip(inputs[::2], inputs[1::2], strict=True):
        result[mask] = values
    return result


def copy_rows_case(d: Draw) -> Case:
    data = rows_of(d, 4)
    return Case(data, d.indices(d.size(), 4), d.tensor(data.shape[1:]))


@record("CopyRowsToTensor", copy_rows_case, dtypes=MOVED)
def copy_rows(data: Array, indices: Array, row: Array) -> Array:
    data[indices] = row
    return data


@record("DataCouple", lambda d: Case(d.tensor(), d.tensor(), d.tensor()), dtypes=[np.float32])
def couple(*blobs: Array) -> tuple[Array, ...]:
    return blobs[:2]


def best(line: Array, k: int) -> Array:
    return np.argsort(-line, kind="stable")[:k]


def ragged_case(d: Draw) -> Case:
    lengths = d.lengths(high=7)
    return Case(d.tensor(lengths.sum()), lengths, k=d.size(1, 3))


@record("LengthsTopK", ragged_case, dtypes=REALS)
def lengths_top_k(x: Array, lengths: Array, k: int) -> list[Array]:
    values, positions = np.zeros((lengths.size, k)), np.full((lengths.size, k), -1, np.int32)
    for i, line in enumerate(pieces(x, lengths)):
        values[i, : line.size], positions[i, : line.size] = line[best(line, k)], best(line, k)
    return [values, positions]


def flexible_case(d: Draw) -> Case:
    x = d.tensor((d.size(), d.size(high=7)))
    return Case(x, d.indices(len(x), x.shape[1] + 1))


@record("FlexibleTopK", flexible_case, dtypes=REALS)
def flexible_top_k(x: Array, k: Array) -> list[Array]:
    positions = joined(np.zeros(0, np.int64), list(map(best, x, k)))
    return [x[np.repeat(np.arange(len(x)), k), positions], positions]
