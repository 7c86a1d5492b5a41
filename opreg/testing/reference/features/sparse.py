"""References for the operators that merge, gather and densify sparse features."""

from functools import partial
from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, scenario
from opreg.testing.reference.embeddings.ragged import blank, pieces, to_segment_ids

MOVED = [np.float64, object]


def merge_case(multi: bool, depth: int, d: Draw) -> Case:
    """`depth` is 0 for scalars, 1 for lists and 2 for maps."""
    examples, groups, inputs = d.size(high=3), d.size(1, 2), []
    for _ in range(groups):
        counts = d.lengths(examples, high=2) if multi else d.tensor(examples, dtype=bool)
        lengths = d.lengths(counts.sum(), high=2) if multi else d.lengths(examples, high=2) * counts
        size = lengths.sum() if depth else lengths.size
        contents = [*[lengths, d.indices(size, 9).astype(np.int64)][:depth], d.tensor(size)]
        inputs += [counts, d.indices(counts.sum(), 99), *contents] if multi else [*contents, counts]
    return Case(*inputs, feature_ids=None if multi else list(range(10, 10 + groups)))


def merge(multi: bool, depth: int, *inputs: Array, feature_ids: Any = None) -> list[Array]:
    size, features = 2 + multi + depth, []
    for g in range(len(inputs) // size):
        group = inputs[g * size : (g + 1) * size]
        counts, contents = (group[0], group[2:]) if multi else (group[-1], group[:-1])
        owners = to_segment_ids(counts) if multi else np.arange(counts.size)
        lengths = contents[0] if depth else np.ones(owners.size, int)
        columns = [pieces(column, lengths) for column in contents[min(depth, 1) :]]
        features += [
            (e, group[1][k] if multi else feature_ids[g], lengths[k], *(c[k] for c in columns))
            for k, e in enumerate(owners)
            if multi or counts[e]
        ]
    features.sort(key=lambda feature: feature[0])
    examples, ids, sizes = (np.array([f[i] for f in features], np.int64) for i in range(3))
    merged = [
        np.concatenate([column[:0], *(f[3 + i] for f in features)])
        for i, column in enumerate(contents[min(depth, 1) :])
    ]
    counts = np.bincount(examples, minlength=counts.size).astype(np.int32)
    return [counts, ids, *[sizes.astype(np.int32)][:depth], *merged]


for multi, how_many in enumerate(["Single", "Multi"]):
    for depth, kind in enumerate(["Scalar", "List", "Map"]):
        record(
            f"Merge{how_many}{kind}FeatureTensors",
            partial(merge_case, bool(multi), depth),
            dtypes=MOVED,
            gradient_outputs=[2 + depth],
        )(partial(merge, bool(multi), depth))


def dense_case(d: Draw) -> Case:
    shape = d.size(), d.size(low=1)
    return Case(d.tensor(shape), d.tensor(shape, dtype=bool), feature_ids=d.indices(shape[1], 99))


@record("MergeDenseFeatureTensors", dense_case, dtypes=MOVED)
def merge_dense(dense: Array, presence: Array, feature_ids: Array) -> list[Array]:
    ids = feature_ids[presence.nonzero()[1]].astype(np.int64)
    return [presence.sum(1, np.int32), ids, dense[presence]]


def mask_case(d: Draw) -> Case:
    lengths, row = d.lengths(), d.shape(max_rank=1, high=2)[:1]
    ids, mask = d.indices(lengths.sum(), 5), d.rng.permutation(5)[: d.size(1, 4)].tolist()
    inputs = ids, d.tensor((ids.size, *row)), d.tensor(row), d.maybe(lengths)
    return Case(*inputs, mask=mask, outputs=d.choice(2, 1))


@record("SparseToDenseMask", mask_case, dtypes=MOVED, wrt=[1])
def to_columns(
    ids: Array, values: Array, default: Array, lengths: Array | None = None, *, mask: list[int]
) -> list[Array]:
    counts = np.array([ids.size]) if lengths is None else lengths
    dense = np.broadcast_to(default, (counts.size, len(mask), *default.shape)).copy()
    present = np.zeros(dense.shape[:2], bool)
    for example, key, value in zip(to_segment_ids(counts), ids, values, strict=True):
        if key in mask:
            dense[example, mask.index(key)], present[example, mask.index(key)] = value, True
    return [dense[0], present[0]] if lengths is None else [dense, present]


def cells(d: Draw) -> tuple[Array, Array, Array]:
    lengths, width = d.lengths(), d.size(low=1)
    return lengths, d.indices(lengths.sum(), width), d.tensor((lengths.size, width))


def scatter_case(d: Draw) -> Case:
    lengths, columns, dense = cells(d)
    like = d.maybe(dense)
    width = dense.shape[1] if like is None else None
    return Case(
        lengths, columns, d.tensor(columns.size), like, dense_last_dim=width, default_value=2
    )


@record("BatchSparseToDense", scatter_case, dtypes=[np.float64, np.int32])
def to_dense(lengths: Array, columns: Array, values: Array, *like: Array, **args: int) -> Array:
    width = like[0].shape[1] if like else args["dense_last_dim"]
    dense = blank((lengths.size, width), values, args["default_value"])
    dense[to_segment_ids(lengths), columns] = values
    return dense


@record("BatchDenseToSparse", lambda d: Case(*cells(d)), dtypes=[np.float64, np.int32])
def to_sparse(lengths: Array, columns: Array, dense: Array) -> Array:
    return dense[to_segment_ids(lengths), columns]


@record("SegmentOneHot", lambda d: Case(*cells(d)[:2], np.int64(6)), dtypes=[np.int32])
def segment_one_hot(lengths: Array, columns: Array, width: Array) -> Array:
    ones = np.ones(columns.size)
    return to_dense(lengths, columns, ones, dense_last_dim=int(width), default_value=0)


def ranges_case(d: Draw) -> Case:
    return Case(d.tensor((6, *d.shape(max_rank=1)[:1])), d.indices((d.size(), d.size(), 2), 4))


@record("GatherRanges", ranges_case, dtypes=MOVED)
def gather_ranges(data: Array, ranges: Array) -> list[Array]:
    parts = [data[start : start + length] for start, length in ranges.reshape(-1, 2)]
    return [np.concatenate([data[:0], *parts]), ranges[..., 1].sum(1, np.int32)]


def fixed_ranges_case(d: Draw) -> Case:
    ranges = d.indices((d.size(), 2, 2), 3)
    return Case(d.tensor(6), ranges, d.maybe(d.indices(6, 4)), lengths=[2, d.size(1, 2)])


@record("GatherRangesToDense", fixed_ranges_case, dtypes=MOVED)
def ranges_to_dense(
    data: Array, ranges: Array, key: Array | None = None, *, lengths: list[int]
) -> list[Array]:
    results = [blank((len(ranges), length), data) for length in lengths]
    for example, j in zip(*np.nonzero(ranges[..., 1] == lengths), strict=True):
        rows = ranges[example, j, 0] + np.arange(lengths[j])
        results[j][example] = data[rows if key is None else rows[key[rows].argsort(kind="stable")]]
    return results


def lists_case(d: Draw) -> Case:
    examples = d.size()
    lengths = [d.lengths(examples) for _ in range(d.size(1, 3))]
    return Case(*(x for each in lengths for x in (each, d.tensor(each.sum(), -3, 3))))


@record("MergeIdLists", lists_case)
def merge_lists(*inputs: Array) -> list[Array]:
    lists = map(pieces, inputs[1::2], inputs[::2])
    unions = [np.unique(np.concatenate(parts)) for parts in zip(*lists, strict=True)]
    return [np.array(list(map(len, unions)), np.int32), np.concatenate([inputs[1][:0], *unions])]


@record(
    "DenseVectorToIdList",
    lambda d: Case(d.tensor((d.size(), d.size()), -1, 1, int).astype(d.dtype)),
    dtypes=[np.float32, np.int64],
)
def nonzero_columns(dense: Array) -> list[Array]:
    return [(dense != 0).sum(1, np.int32), dense.nonzero()[1]]


@record("Find", lambda d: Case(d.tensor(d.width()), d.tensor(), missing_value=d.maybe(-7)))
def find(index: Array, query: Array, missing_value: int = -1) -> Array:
    positions = {key: position for position, key in enumerate(index)}
    found = [positions.get(key, missing_value) for key in query.flat]
    return np.array(found, query.dtype).reshape(query.shape)


@record(
    "FindDuplicateElements",
    lambda d: Case(d.rng.choice(d.tensor(4), d.size(high=9))),
    dtypes=[object, np.float32, np.int8],
)
def duplicates(data: Array) -> Array:
    return np.array([k for k, x in enumerate(data) if x in data[:k].tolist()], np.int64)


@scenario(["CreateMap", "KeyValueToMap", "MapToKeyValue"], dtypes=[np.int32, np.int64])
def map_follows_a_dict(d: Draw, workspace: Workspace) -> None:
    def contents() -> list[tuple[int, int]]:
        workspace.run(CreateOperator("MapToKeyValue", "map", ["k", "v"]))
        return list(zip(workspace["k"], workspace["v"], strict=True))

    workspace.run(CreateOperator("CreateMap", [], "map", key_dtype=10))
    assert (contents(), workspace["k"].dtype, workspace["v"].dtype) == ([], np.int64, np.int32)
    keys = d.tensor(d.size(), -2, 2)
    workspace.update(keys=keys, values=(values := d.indices(keys.size, 99)))
    workspace.run(CreateOperator("KeyValueToMap", ["keys", "values"], "map"))
    expected: dict[int, int] = {}
    for key, value in zip(keys, values, strict=True):
        expected.setdefault(key, value)
    assert contents() == list(expected.items())
    assert (workspace["k"].dtype, workspace["v"].dtype) == (keys.dtype, values.dtype)
