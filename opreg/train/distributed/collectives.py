"""The collective operators. MPI reads and writes the blobs' own memory."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.schema import Effect, Parameter, Port
from opreg.graph.tensors import DTYPE_NAMES, OBJECT, Array, is_float
from opreg.runtime.procedures import Call, procedure
from opreg.train.distributed.world import World, world

Body = Callable[[World, Call, list[Array]], Sequence[Array | None]]

_WORLD = "They may follow the output of CreateCommonWorld."
_RESULTS = Port("outputs", "One for each tensor, in place if it has its name.", "many")
_TYPES = (*(number for number, name in DTYPE_NAMES.items() if name != "object"), OBJECT)


def collective(
    name: str, inputs: str, outputs: Sequence[Port], *parameters: Parameter, least: int = 1
) -> Callable[[Body], Body]:
    """Register `body(world, call, arrays)`, which returns the outputs, or None for one it wrote."""

    def register(body: Body) -> Body:
        def run(call: Call) -> None:
            values = [call.workspace.view(blob) for blob in call.inputs]
            skip = int(bool(values) and isinstance(values[0], World))
            if len(values) - skip < least or not all(
                isinstance(x, np.ndarray) for x in values[skip:]
            ):
                raise Error(f"expected at least {least} tensors, after an optional common world")
            results = body(world(), call._replace(inputs=call.inputs[skip:]), values[skip:])
            for blob, result in zip(call.outputs, results, strict=False):
                in_place = blob in call.inputs and result is values[call.inputs.index(blob)]
                if blob and result is not None and not in_place:
                    call.workspace.share(blob, result)

        procedure(
            name,
            family="distributed",
            inputs=[Port("inputs", f"{inputs} {_WORLD}", "many", least, _TYPES)],
            outputs=outputs,
            parameters=parameters,
            ignored_args=["status_blob", "gpu_direct"],
            effects=Effect.COLLECTIVE,
            doc=" ".join((body.__doc__ or "").split()),
        )(lambda call: lambda: run(call))
        return body

    return register


def _described(arrays: Sequence[Array], first_axis: int = 0) -> str:
    return ", ".join(f"{x.dtype.type.__name__}{list(x.shape[first_axis:])}" for x in arrays)


def _writable(call: Call, arrays: list[Array]) -> list[Array]:
    """Return each input's own memory if its output is in place, and otherwise a copy."""
    if len(call.outputs) != len(arrays):
        raise Error(f"expected {len(arrays)} outputs, one for each tensor, got {len(call.outputs)}")
    triples = zip(call.inputs, call.outputs, arrays, strict=True)
    return [array if x == y and array.flags.writeable else array.copy() for x, y, array in triples]


def _receiver(call: Call, like: Array, rows: int) -> Array:
    """Return output 0's own memory, reused from the last run, for that many rows."""
    return call.workspace.allocate(call.outputs[0], (rows, *like.shape[1:]), like.dtype)


def _parts(array: Array, counts: list[int]) -> list[Array]:
    return [array[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _summable(array: Array) -> Array:
    """MPI cannot add halves, so they are summed as float32 and rounded once."""
    if array.dtype == bool:
        raise Error("cannot sum tensors of bool")
    return array.astype(np.float32) if array.itemsize == 2 and is_float(array.dtype) else array


def _split(here: World, arrays: list[Array]) -> tuple[Array, list[int]]:
    """Return the tensor, and how many of its rows belong to each rank."""
    x, *given = arrays
    if x.ndim == 0 or len(given) > 1:
        raise Error("expected a tensor of rank 1 or more, and optionally its counts")
    if not given:
        return x, [len(range(rank, len(x), here.size)) for rank in range(here.size)]
    valid = given[0].dtype.kind == "i" and given[0].shape == (here.size,)
    counts = given[0].tolist() if valid else []
    if not valid or min(counts) < 0 or sum(counts) != len(x):
        raise Error(
            f"the counts must be {here.size} integers that add up to {len(x)}, got {given[0]}"
        )
    return x, counts


@procedure(
    "CreateCommonWorld",
    family="distributed",
    inputs=[Port("store", "Caffe2's rendezvous. It is not read.", "optional", 0)],
    outputs=[Port("world", "The ranks that the MPI launcher started.")],
    ignored_args=["*"],
    effects=Effect.COLLECTIVE,
)
def _create_common_world(call: Call) -> Callable[[], None]:
    """Makes the leading input of Caffe2's collectives, which here is optional."""
    return lambda: call.workspace.set_object(call.outputs[0], world())


@collective("Barrier", "No tensors.", [], least=0)
def _barrier(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Waits for every rank."""
    here.meet("Barrier")
    return []


@collective(
    "Broadcast",
    "Tensors, alike on all ranks.",
    [_RESULTS],
    Parameter("root", "The rank that sends.", "int", 0),
)
def _broadcast(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Gives every rank the tensors of one rank."""
    root, results = call.args["root"], _writable(call, arrays)
    if not 0 <= root < here.size:
        raise Error(f"argument 'root' must be a rank from 0 to {here.size - 1}, got {root}")
    here.meet(f"Broadcast of {_described(arrays)} from rank {root}")
    for result in results:
        here.broadcast(result, root)
    return results


@collective("Allreduce", "Tensors of one type and shape.", [_RESULTS])
def _allreduce(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Sums over the ranks. As in Caffe2, several inputs are all added into one sum."""
    results = _writable(call, arrays)
    if len({(x.dtype, x.shape) for x in arrays}) > 1:
        raise Error(f"the tensors must be alike, got {_described(arrays)}")
    total, *others = map(_summable, results)
    here.meet(f"Allreduce of {_described(arrays[:1])}")
    for other in others:
        total += other
    here.allreduce(total)
    for result in results:
        if result is not total:
            result[...] = total
    return results


@collective("Allgather", "One tensor.", [Port("Y", "The rows of all ranks, in their order.")])
def _allgather(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Joins the ranks' tensors along the first axis, on which they may differ."""
    if len(arrays) != 1:
        raise Error(f"expected one tensor, got {len(arrays)}")
    x = np.atleast_1d(arrays[0])
    counts = here.meet(f"Allgather of rows of {_described([x], 1)}", len(x))
    parts = _parts(_receiver(call, x, sum(counts)), counts)
    here.exchange([x] * here.size, parts)
    return []


_COUNTED = (
    "A tensor, and optionally how many of its rows belong to each rank: by default, equal shares."
)


@collective("ReduceScatter", _COUNTED, [Port("Y", "This rank's rows of the sum.")])
def _reduce_scatter(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Sums over the ranks, and leaves each with its share of the rows."""
    x, counts = _split(here, arrays)
    here.meet(f"ReduceScatter of {_described([x])} into {counts}")
    terms = np.empty((here.size, counts[here.rank], *x.shape[1:]), x.dtype)
    here.exchange(_parts(x, counts), list(terms))
    return [_summable(terms).sum(axis=0).astype(x.dtype)]


@collective(
    "Alltoall",
    _COUNTED,
    [
        Port("Y", "The rows that came, in the order of the ranks."),
        Port("counts", "How many came from each.", "optional", 0),
    ],
)
def _alltoall(here: World, call: Call, arrays: list[Array]) -> list[Array | None]:
    """Sends each rank its share of the rows."""
    x, sent = _split(here, arrays)
    received = here.meet(f"Alltoall of rows of {_described([x], 1)}", sent)
    here.exchange(_parts(x, sent), _parts(_receiver(call, x, sum(received)), received))
    return [None, np.array(received, np.int64)]


@collective(
    "AllreduceInBuckets",
    "Tensors of any types and shapes.",
    [_RESULTS],
    Parameter(
        "bucket_bytes",
        "Smaller tensors are joined into messages of up to this size.",
        "int",
        1 << 18,
    ),
)
def _allreduce_in_buckets(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Sums each tensor over the ranks, with small ones sharing a message."""
    results, limit = _writable(call, arrays), call.args["bucket_bytes"]
    buckets: list[list[tuple[Array, Array]]] = []
    room = 0
    for result, wide in [(x, _summable(x)) for x in results]:
        if not buckets or wide.nbytes > room or wide.dtype != buckets[-1][0][1].dtype:
            buckets.append([])
            room = limit
        buckets[-1].append((result, wide))
        room -= wide.nbytes
    here.meet(f"AllreduceInBuckets of {_described(arrays)}, by {limit} bytes")
    for bucket in buckets:
        parts: Any = [wide.reshape(-1) for _, wide in bucket]
        total, start = parts[0] if len(parts) == 1 else np.concatenate(parts), 0
        here.allreduce(total)
        for result, _ in bucket:
            result.reshape(-1)[:] = total[start : (start := start + result.size)]
    return results


@collective(
    "ScaleByBatchShare",
    "A float tensor, then one with a row for each sample.",
    [Port("Y", "The product.")],
    least=2,
)
def _scale_by_batch_share(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Multiplies by this rank's share of all ranks' samples.

    Applied to the gradient of a mean loss, it makes the ranks' gradients add up to that of the
    combined batch.
    """
    if len(arrays) != 2 or not is_float(arrays[0].dtype) or arrays[1].ndim == 0:
        raise Error(f"expected a float tensor and a batch, got {_described(arrays)}")
    x, samples = arrays[0], len(arrays[1])
    total = sum(here.meet("ScaleByBatchShare", samples))
    return [np.array(x * (samples / max(total, 1)), x.dtype)]
