"""References for gathers, scatters and the operators on ids."""

from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, scenario

# Moving data depends on the element's size alone.
EACH_SIZE = [np.float32, np.float64, np.float16, np.uint8, object]


def gather_case(d: Draw, axis: int | None = None) -> Case:
    shape = list(d.shape(min_rank=1 if axis is None else axis + 1, max_rank=3))
    chosen = d.axis(len(shape)) if axis is None else axis
    rows = shape[chosen] = d.size(low=1)
    outer, wrap = d.flag(), d.flag()
    indices = d.indices((*shape[:chosen] * outer, *d.shape(max_rank=2, high=3)[:2]), rows)
    return Case(
        d.tensor(shape),
        indices - np.asarray(rows // 2 * wrap, indices.dtype),
        axis=chosen if axis is None else None,
        match_outer=int(outer),
        wrap_indices=1 if wrap else None,
        dense_gradient=d.maybe(1) if axis is None else None,
    )


@record("Gather", gather_case, dtypes=EACH_SIZE)
def gather(data: Array, indices: Array, axis: int = 0, match_outer: int = 0, **_: Any) -> Array:
    axis %= data.ndim
    if not match_outer:
        return np.asarray(data.take(indices, axis), data.dtype)
    result = np.empty(indices.shape + data.shape[axis + 1 :], data.dtype)
    for block in np.ndindex(data.shape[:axis]):
        result[block] = data[block].take(indices[block], 0)
    return result


@record("BatchGather", lambda d: gather_case(d, 1), dtypes=[np.float64, np.float16, np.int32])
def batch_gather(data: Array, indices: Array, **args: Any) -> Array:
    return gather(data, indices, 1, **args)


def rows_case(d: Draw) -> Case:
    data = d.tensor((d.size(low=1), *d.shape(max_rank=2)))
    indices = d.indices([d.size(high=3) for _ in range(d.integer(0, 2))], len(data))
    return Case(data, indices, d.tensor(indices.shape + data.shape[1:]))


def sparse_case(d: Draw) -> Case:
    like, indices, values = rows_case(d).inputs
    return Case(indices, values, d.maybe(like), output_first_dim=d.maybe(len(like)), wrt=[1])


@record("SparseToDense", sparse_case, dtypes=[np.float32, np.float64, np.float16, np.int32])
def sparse_to_dense(
    indices: Array, values: Array, like: Array | None = None, output_first_dim: int = 0
) -> Array:
    rows = len(like) if like is not None else output_first_dim or indices.max(initial=-1) + 1
    zeros = np.zeros((rows, *values.shape[indices.ndim :]), values.dtype)
    return scatter_add(zeros, indices, values)


@record("ScatterAdd", rows_case, dtypes=[np.float32, np.float64, np.int64])
def scatter_add(data: Array, indices: Array, slices: Array) -> Array:
    np.add.at(data, indices, slices)
    return data


def adding_case(d: Draw) -> Case:
    shape = d.shape(1, 3, low=1)
    axis = d.axis(len(shape), negative=False)
    indices = d.indices(d.shape(0, 2), shape[axis])
    slices = d.tensor(shape[:axis] + indices.shape + shape[axis + 1 :])
    return Case(d.tensor(shape), indices, slices, axis=axis)


@record("BatchGatherAdd", adding_case, dtypes=[np.float32, np.float64, np.int64])
def gather_add(data: Array, indices: Array, slices: Array, axis: int) -> Array:
    where: Any = (*[slice(None)] * axis, indices)
    np.add.at(data, where, slices)
    return data


@record("ScatterAssign", rows_case, dtypes=EACH_SIZE)
def scatter_assign(data: Array, indices: Array, slices: Array) -> Array:
    for position in np.ndindex(indices.shape):
        data[indices[position]] = slices[position]
    return data


def element_indices(d: Draw, distinct: bool) -> tuple[Array, Array, int]:
    """Return data, indices into it that are sometimes negative, and their axis."""
    shape = list(d.shape(min_rank=1, max_rank=3))
    axis = d.axis(len(shape))
    rows = shape[axis] = d.size(low=1)
    picks = [size - (size > 1 and d.flag()) for size in shape]
    if distinct:
        order = d.rng.random(shape).argsort(axis).astype(d.index_dtype())
        indices = order[tuple(map(slice, picks))]
    else:
        picks[axis] = d.size()
        indices = d.indices(picks, rows)
    return d.tensor(shape), indices - np.asarray(rows * d.flag(), indices.dtype), axis


def coordinates(indices: Array, axis: int) -> tuple[Array, ...]:
    grid: list[Any] = list(np.indices(indices.shape))
    grid[axis] = indices
    return tuple(grid)


def gather_elements_case(d: Draw) -> Case:
    data, indices, axis = element_indices(d, distinct=False)
    return Case(data, indices, axis=axis)


@record("GatherElements", gather_elements_case, dtypes=[np.float64, np.float16, object])
def gather_elements(data: Array, indices: Array, axis: int) -> Array:
    return data[coordinates(indices, axis)]


COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter_case(d: Draw, reduction: str | None = None) -> Case:
    data, indices, axis = element_indices(d, distinct=reduction is None)
    wrt = None if reduction in (None, "add") else ()
    return Case(data, indices, d.tensor(indices.shape), axis=axis, reduction=reduction, wrt=wrt)


@record("Scatter", scatter_case, dtypes=[np.float64, np.int8, object])
@record(
    "ScatterElements",
    lambda d: scatter_case(d, d.choice(*COMBINE, None)),
    dtypes=[np.float32, np.float64, np.int32],
)
def scatter(data: Array, indices: Array, updates: Array, axis: int, reduction: str = "") -> Array:
    if reduction:
        COMBINE[reduction].at(data, coordinates(indices, axis), updates)
    else:
        data[coordinates(indices, axis)] = updates
    return data


def wide_ids(d: Draw, shape: tuple[int, ...]) -> Array:
    limits = np.iinfo(d.dtype)
    pool = d.tensor(8, *d.choice((-9, 9), (limits.min, limits.max)))
    return np.asarray(d.rng.choice(pool, shape))


@record("Unique", lambda d: Case(wide_ids(d, d.shape()), outputs=d.choice(2, 1)))
def unique(ids: Array) -> tuple[Array, Array]:
    values, remapping = np.unique(ids, return_inverse=True)
    return values, remapping.reshape(ids.shape).astype(np.int32)


@record(
    "IndexHash",
    lambda d: Case(wide_ids(d, d.shape()), seed=d.integer(0, 9), modulo=d.integer(1, 10**6)),
)
def index_hash(ids: Array, seed: int, modulo: int) -> Array:
    octets = ids.reshape(-1, 1).view(np.int8).astype(np.int64)
    hashed = np.full(ids.size, 0xDEADBEEF * seed, np.int64)
    for column in octets.T:
        hashed = hashed * 65537 + column
    return (hashed.astype(ids.dtype) % modulo).astype(ids.dtype).reshape(ids.shape)


def partition_case(d: Draw) -> Case:
    keys, shards = d.tensor(d.shape(max_rank=2), dtype=d.index_dtype()), 3
    values = [d.tensor(keys.shape + d.shape(max_rank=1)[:1]) for _ in range(d.integer(0, 1))]
    return Case(keys, *values, outputs=shards * (1 + len(values)), pack_first_input=d.maybe(1))


@record("Partition", partition_case, dtypes=[np.float64, object], gradient_outputs=(1, 3))
def partition(keys: Array, *values: Array, pack_first_input: int = 0) -> list[Array]:
    inputs = (np.asarray(keys // 3, keys.dtype) if pack_first_input else keys, *values)
    return [x[keys % 3 == shard] for shard in range(3) for x in inputs]


def lengths_partition_case(d: Draw) -> Case:
    lengths = d.lengths()
    keys = d.tensor(lengths.sum(), dtype=d.index_dtype())
    return Case(lengths, keys, d.tensor((keys.size, 2)), pack_first_input=d.maybe(1))


@record("LengthsPartition", lengths_partition_case, dtypes=[np.float64], gradient_outputs=(2, 8))
def lengths_partition(lengths: Array, keys: Array, values: Array, **args: int) -> list[Array]:
    ids, parts = np.repeat(np.arange(lengths.size), lengths), partition(keys, values, **args)
    counts = (np.bincount(ids[keys % 3 == shard], minlength=lengths.size) for shard in range(3))
    return [
        x for i, n in enumerate(counts) for x in (n.astype(np.int32), *parts[2 * i : 2 * i + 2])
    ]


def shards_case(d: Draw) -> Case:
    keys, row = d.tensor(d.size(), dtype=d.index_dtype()), d.shape(max_rank=2)
    count = d.integer(1, 3)
    return Case(keys, *(d.tensor((np.sum(keys % count == i), *row)) for i in range(count)))


@record("GatherByKey", shards_case, dtypes=[np.float64, object])
def gather_by_key(keys: Array, *shards: Array) -> Array:
    result = np.empty(keys.shape + shards[0].shape[1:], shards[0].dtype)
    for i, shard in enumerate(shards):
        result[keys % len(shards) == i] = shard
    return result


CREATE = {"int32": "IntIndexCreate", "int64": "LongIndexCreate", "object": "StringIndexCreate"}


@scenario("IntIndexCreate", dtypes=[np.int32])
@scenario("LongIndexCreate", dtypes=[np.int64])
@scenario("StringIndexCreate", dtypes=[object])
@scenario(
    ["IndexGet", "IndexLoad", "IndexStore", "IndexFreeze", "IndexSize"], dtypes=[np.int32, object]
)
def index_follows_a_dict(d: Draw, workspace: Workspace) -> None:
    def run(op_type: str, output: str, *keys: Array) -> Any:
        workspace.update(zip(["keys"], keys, strict=False))
        workspace.run(CreateOperator(op_type, ["index", "keys"][: 1 + len(keys)], output))
        return None if output == "index" else workspace[output]

    workspace.run(CreateOperator(CREATE[d.dtype.name], [], "index"))
    ids = {key: i + 1 for i, key in enumerate(dict.fromkeys(d.tensor(d.size(high=2))))}
    run("IndexLoad", "index", np.array(list(ids), d.dtype))
    keys = d.tensor(d.shape(max_rank=2, high=2))
    expected = [ids.setdefault(key, len(ids) + 1) for key in keys.flat]
    np.testing.assert_array_equal(run("IndexGet", "ids", keys), np.reshape(expected, keys.shape))
    run("IndexFreeze", "index")
    keys = d.tensor(9)
    assert run("IndexGet", "ids", keys).tolist() == [ids.get(key, 0) for key in keys]
    assert run("IndexSize", "size") == len(ids) + 1
    stored = run("IndexStore", "items")
    assert (stored.dtype, stored.tolist()) == (d.dtype, list(ids))
