"""Records for the distributed family. On one rank, collectives hand back what they are given."""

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
        np.argsort(order).reshape(ids.shape),
        typed(scales[order], np.float32),
    )


def pairs(d: Draw) -> Case:
    ranks, inputs = d.size(1), []
    for dtype in (d.dtype, "int64")[: d.integer(1, 2)]:
        counts = d.lengths(ranks).astype(np.int64)
        inputs += [d.tensor((counts.sum(), *d.shape(max_rank=2)), dtype=dtype), counts]
    return Case(*inputs, rank=d.integer(0, ranks - 1))


@record("PackByRank", pairs, widen=False)
def pack(*inputs: Array, rank: int) -> tuple[Array, Array]:
    shares = [
        np.split(x, np.cumsum(counts)[:-1])
        for x, counts in zip(inputs[::2], inputs[1::2], strict=True)
    ]
    messages = [
        np.array([len(rows) for rows in mine], np.int64).tobytes()
        + b"".join(rows.tobytes() for rows in mine)
        for mine in zip(*shares, strict=True)
    ]
    messages[rank] = b""
    return np.frombuffer(b"".join(messages), np.uint8), np.array([len(each) for each in messages])


def packed(d: Draw) -> Case:
    case = pairs(d)
    return Case(*pack(*case.inputs, **case.args), *case.inputs, **case.args)


@record("UnpackByRank", packed, dtypes=NUMBERS, widen=False)
def unpack(messages: Array, sizes: Array, *own: Array, rank: int) -> tuple[Array, ...]:
    """In these cases each rank sends back what it was sent."""
    return own
