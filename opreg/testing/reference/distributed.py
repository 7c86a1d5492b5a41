"""Records for the distributed family. On one rank, collectives hand back what they are given."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, scenario, typed
from opreg.testing.tolerances import assert_same

NUMBERS = ["float32", "float16", "bfloat16", "float64", "int32", "int64", "uint8"]
COLLECTIVES = [
    "Broadcast",
    "Allreduce",
    "AllreduceInBuckets",
    "Allgather",
    "ReduceScatter",
    "Alltoall",
]


@record(COLLECTIVES, lambda d: Case(d.tensor(d.shape(min_rank=1))), dtypes=NUMBERS)
def on_one_rank(x: Array) -> Array:
    return x


@record("ScaleByBatchShare", lambda d: Case(d.tensor(), d.tensor(d.size())), dtypes=NUMBERS[:4])
def whole_share(x: Array, batch: Array) -> Array:
    return x * (len(batch) > 0)


@scenario("FollowBatch")
def follow_batch(d: Draw, workspace: Workspace) -> None:
    x, added = d.tensor((d.size(),)), d.size() % 3
    workspace.update(x=x, y=x.reshape((1,) * added + x.shape))
    workspace.run(CreateOperator("FollowBatch", ["y", "x", "x"], "shift", shifts=[0], sources=[1]))
    assert workspace["shift"].shape == (added,)


@scenario("WeighBatch")
def weigh_batch(d: Draw, workspace: Workspace) -> None:
    x, is_batch = d.tensor((d.size(2), d.size())), d.flag()
    workspace.update(x=x, source=np.zeros(1 if is_batch else ()))
    outputs, actions = ["weight", "result", "shift"], ["keep", *["mean"] * 15]
    workspace.run(CreateOperator("WeighBatch", ["x", "source"], outputs, actions=actions))
    assert workspace["weight"].tolist() == (x.size if is_batch else [])
    assert workspace["result"].ndim == 0


@record(
    "CombineBatches",
    lambda d: Case(d.tensor(), np.array(d.size(), float), average=d.flag(), gradient=d.flag()),
    dtypes=NUMBERS[:4],
)
def only_batch(x: Array, weight: Array, *, average: bool, gradient: bool) -> Array:
    return x * bool(weight or not average)


@scenario("CombineMoments", dtypes=["float32", "float64"])
def only_moments(d: Draw, workspace: Workspace) -> None:
    """With no momentum, the running statistics are the batch's own."""
    shape = (d.size(1),)
    mean, variance = d.tensor(shape), d.tensor(shape, 1, 2)
    workspace.update(m=mean, v=variance, size=np.array(4 * mean.size))
    inputs, outputs = ["m", "v", "size", "m", "v"], list("abcde")
    workspace.run(CreateOperator("CombineMoments", inputs, outputs, momentum=0.0, epsilon=0.0))
    expected = mean, variance * 4 / 3, mean, variance**-0.5, variance
    for name, value in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(workspace[name], value, rtol=1e-6)


@scenario(["CreateCommonWorld", "Barrier"])
def common_world(d: Draw, workspace: Workspace) -> None:
    x = workspace["x"] = d.tensor()
    workspace.run(CreateOperator("CreateCommonWorld", [], "world"))
    workspace.run(CreateOperator("Barrier", "world", []))
    workspace.run(CreateOperator("Allreduce", ["world", "x", "x"], ["x", "y"]))
    assert_same(workspace["y"], np.asarray(x + x), "the sum of two inputs")


def bags(d: Draw) -> Case:
    lengths = d.maybe(d.lengths())
    shape = d.shape() if lengths is None else (lengths.sum(),)
    weights = d.maybe(d.tensor(shape, dtype="float32"))
    return Case(
        d.tensor(shape, 0, 19),
        lengths,
        weights,
        ranks=(ranks := d.integer(1, 4)),
        first=d.integer(0, ranks - 1),
        rows=20,
        mean=d.flag(),
    )


@record("RouteIds", bags)
def route_ids(
    ids: Array,
    lengths: Any = None,
    weights: Any = None,
    *,
    ranks: int,
    first: int,
    rows: int,
    mean: bool,
) -> Any:
    flat = ids.ravel().astype(np.int64)
    lengths = np.ones(len(flat), int) if lengths is None else lengths
    bag, owner = np.repeat(np.arange(len(lengths)), lengths), (flat + first) % ranks
    order = np.argsort(owner, kind="stable")
    parts, sizes = np.unique(np.stack([owner, bag], 1), axis=0, return_counts=True)
    scales = np.ravel(np.ones(len(flat)) if weights is None else weights) / (
        lengths[bag] if mean else 1
    )
    return (
        flat[order] // ranks,
        np.bincount(owner, minlength=ranks),
        sizes.astype(np.int32),
        np.bincount(parts[:, 0], minlength=ranks),
        parts[:, 1],
        typed(scales[order], np.float32),
    )


def groups(d: Draw, dtypes: Sequence[Any], by_bag: bool) -> Case:
    ranks, inputs = d.size(1), []
    for dtype in dtypes[: d.integer(1, len(dtypes))]:
        counts, row = d.lengths(ranks).astype(np.int64), d.shape(max_rank=2)
        if by_bag:
            shape = [d.size(1) for _ in range(d.integer(0, 2))]
            picks = d.tensor((counts.sum(),), 0, math.prod(shape) - 1, dtype="int64")
            inputs += [d.tensor((*shape, *row), dtype=dtype), counts, picks, np.zeros(shape, bool)]
        else:
            inputs += [d.tensor((counts.sum(), *row), dtype=dtype), counts]
    return Case(*inputs, rank=d.integer(0, ranks - 1), by_bag=by_bag)


def as_pairs(inputs: Sequence[Array], by_bag: bool) -> list[Array]:
    if not by_bag:
        return list(inputs)
    pairs = []
    for x, counts, picks, like in zip(*(inputs[k::4] for k in range(4)), strict=True):
        pairs += [x.reshape(like.size, *x.shape[like.ndim :])[picks], counts]
    return pairs


@record("PackByRank", lambda d: groups(d, [d.dtype, "int64"], d.flag()), widen=False)
def pack(*inputs: Array, rank: int, by_bag: bool) -> tuple[Array, Array]:
    pairs = as_pairs(inputs, by_bag)
    shares = [
        np.split(x, np.cumsum(counts)[:-1])
        for x, counts in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    messages = [
        np.array([len(rows) for rows in mine], np.int64).tobytes()
        + b"".join(rows.tobytes() for rows in mine)
        for mine in zip(*shares, strict=True)
    ]
    messages[rank] = b""
    return np.frombuffer(b"".join(messages), np.uint8), np.array([len(each) for each in messages])


# In the cases below, each rank sends back what it was sent.


def packed(d: Draw) -> Case:
    case = groups(d, [d.dtype, "int64"], d.flag())
    return Case(*pack(*case.inputs, **case.args), *case.inputs, **case.args)


@record("UnpackByRank", packed, dtypes=NUMBERS, widen=False)
def unpack(messages: Array, sizes: Array, *own: Array, rank: int, by_bag: bool) -> Any:
    return tuple(as_pairs(own, by_bag))


def parts(d: Draw) -> Case:
    case, inputs = groups(d, [d.dtype, "float32"], by_bag=False), []
    for x, counts in zip(case.inputs[::2], case.inputs[1::2], strict=True):
        like = np.zeros((len(x) + 1, *[2] * d.integer(0, 1)), bool)
        shared = d.tensor((len(x),), 0, like.size - 1, dtype="int64")
        inputs += [x, counts, shared if x.dtype == np.float32 else np.argsort(shared), like]
    return Case(*pack(*case.inputs, **case.args), *inputs, rank=case.args["rank"])


@record("PoolByRank", parts, dtypes=NUMBERS, widen=False)
def pool(messages: Array, sizes: Array, *inputs: Array, rank: int) -> tuple[Array, ...]:
    results = []
    for x, picks, like in zip(inputs[::4], inputs[2::4], inputs[3::4], strict=True):
        sums = np.zeros((like.size, *x.shape[1:]), x.dtype)
        np.add.at(sums, picks, x)
        results.append(sums.reshape(like.shape + x.shape[1:]))
    return tuple(results)
