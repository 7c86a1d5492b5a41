"""The operators with which the ranks compute a statistic of their joined batch. See losses.py."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from opreg import _native
from opreg.errors import Error
from opreg.graph.schema import Effect, Parameter, Port
from opreg.graph.tensors import Array
from opreg.runtime.procedures import Call, procedure
from opreg.train.distributed.batch_axis import MAX_RANK
from opreg.train.distributed.collectives import collective
from opreg.train.distributed.world import World, world

_ADVICE = "If a blob that is fed holds no batch along its first axis, say so in `batch_axes`"


def _floats_of_all(intent: str, number: float) -> Array:
    return np.array(world().meet(intent, int(np.float64(number).view(np.int64)))).view(np.float64)


def _count(size: int, label: Array | None = None, weights: Array | None = None) -> float:
    """Return what a mean of so many elements was divided by, or a number in proportion to that."""
    counted = label.ravel() != -1 if label is not None and label.dtype.kind == "i" else None
    if weights is None:
        return size if counted is None else int(counted.sum())
    return weights.ravel()[... if counted is None else counted].sum(dtype=float)


def _shapes(call: Call, names: Sequence[str]) -> list[tuple[int, ...]]:
    """Leave out scalars: a source or a shift that is one stands for no batch."""
    return [shape for name in names if (shape := call.workspace.tensor(name).shape)]


def _greatest_shift(call: Call, names: Sequence[str]) -> int:
    return max(_shapes(call, names), default=[0])[0]


def _by_shapes(call: Call, work: Callable[[], tuple[list[Array], bool]]) -> Callable[[], None]:
    """Return a run that repeats its outputs while the inputs' shapes stay, if `work` allows.

    `work` gives the outputs, and whether they follow from those shapes alone. Between kernels that
    empty the caches, running it each time would add a tenth to a small model's step.
    """
    native = call.workspace._native
    known, outputs = None, list[_native.Tensor]()

    def run() -> None:
        nonlocal known, outputs
        if (shapes := native.shapes(call.inputs)) != known:
            arrays, is_settled = work()
            known = shapes if is_settled else None
            outputs = [_native.Tensor.from_array(each).clone() for each in arrays]
        for name, tensor in zip(call.outputs, outputs, strict=True):
            native.set(name, tensor)

    return run


@procedure(
    "FollowBatch",
    family="distributed",
    inputs=[
        Port("Y", "The result of a broadcast."),
        Port("others", "Each operand, followed by its shifts and other sources.", "many", 0),
    ],
    outputs=[Port("shift", "A scalar if Y is no batch, else as long as the batch's shift.")],
    parameters=[
        Parameter("shifts", "How many each operand has.", "ints", required=True),
        Parameter("sources", "How many each operand has.", "ints", required=True),
        Parameter("axes", "The batch's in each operand, to check that they line up.", "ints", []),
        Parameter("axis", "Where a narrower operand's axes begin, if not at the end.", "int", -1),
        Parameter("subject", "What errors speak of.", "string", ""),
    ],
)
def _follow_batch(call: Call) -> Callable[[], None]:
    """Finds how far broadcasts have moved the batch's axis, and refuses to pair samples up."""
    args, names = call.args, iter(call.inputs[1:])
    counts, size = args["shifts"] + args["sources"], len(args["shifts"])
    is_paired = len(args["sources"]) == size >= len(args["axes"] or [])
    if not is_paired or min(counts, default=0) < 0 or size + sum(counts) >= len(call.inputs):
        raise Error("shifts and sources must each count the inputs that follow each operand")
    operands = [
        (next(names), list(itertools.islice(names, shifts + sources)), shifts, axis)
        for shifts, sources, axis in itertools.zip_longest(
            args["shifts"], args["sources"], args["axes"] or []
        )
    ]

    def work() -> tuple[list[Array], bool]:
        result, widest, placed = call.workspace.tensor(call.inputs[0]).shape, (0, 0), []
        for x, others, shifts, axis in operands:
            shape, shift = call.workspace.tensor(x).shape, _greatest_shift(call, others[:shifts])
            if shape and _shapes(call, others):
                missing = max(len(result) - len(shape), 0)
                added = missing if args["axis"] < 0 else min(missing, args["axis"])
                widest = max(widest, (len(shape), shift + added))
                if axis is not None and not shift and len(shape) <= len(result):
                    padded = (1,) * added + shape + (1,) * (missing - added)
                    placed.append((padded, axis % len(shape) + added, missing))
        for (a, i, a_missing), (b, j, b_missing) in itertools.combinations(placed, 2):
            is_outer = i != j and a[j] == b[i] == 1 and a[i] == b[j] == result[i] == result[j]
            if is_outer and (a[i] > 1 or a_missing == b_missing):
                raise Error(
                    f"cannot distribute {args['subject']}: it broadcasts a batch against itself, "
                    f"and so would mix the samples. {_ADVICE}"
                )
        return [np.zeros(widest[1] if widest[0] else ())], True

    return _by_shapes(call, work)


@procedure(
    "WeighBatch",
    family="distributed",
    inputs=[
        Port("X", "What is about to be reduced or differentiated."),
        Port(
            "others",
            "Its `labels` and `shifts`, then its sources: the batches that it may come from.",
            "many",
            0,
        ),
    ],
    outputs=[
        Port("weight", "This rank's part in the result, or empty if the ranks need not combine."),
        Port("source", "Stands for the result among later sources."),
        Port("shift", "That of the result, as FollowBatch gives it."),
    ],
    parameters=[
        Parameter("labels", "1 for a weighted mean's labels, and 2 with their weights.", "int", 0),
        Parameter("shifts", "How many results of FollowBatch there are.", "int", 0),
        Parameter(
            "actions",
            "For each shift and each rank of X from 1 to 16: keep, refuse, seed or a statistic.",
            "strings",
            required=True,
        ),
        Parameter("after_total", "Whether sources of one element are no batch either.", "int", 0),
        Parameter("subject", "What errors speak of.", "string", ""),
    ],
    effects=Effect.COLLECTIVE,
)
def _weigh_batch(call: Call) -> Callable[[], None]:
    """Finds whether X holds this rank's samples or is the same on all, and what it counts for.

    It holds samples if any of its sources has an axis.
    """
    workspace, subject = call.workspace, call.args["subject"]
    x, *others = call.inputs
    labels, names = others[: call.args["labels"]], others[call.args["labels"] :]
    shifts, names = names[: call.args["shifts"]], names[call.args["shifts"] :]
    todo = call.args["actions"]
    if len(todo) < MAX_RANK:
        raise Error(f"actions must have one for each of {MAX_RANK} ranks, got {len(todo)}")

    def work() -> tuple[list[Array], bool]:
        shape = workspace.tensor(x).shape
        size, shift = math.prod(shape), _greatest_shift(call, shifts)
        sources = _shapes(call, names)
        table = todo[min(shift * MAX_RANK, len(todo) - MAX_RANK) :]
        action = table[max(len(shape), 1) - 1] if len(shape) <= MAX_RANK else "refuse"
        # Labels are read, and the other two cases ask the other ranks.
        is_settled = not (labels or call.args["after_total"] or (action == "seed" and not sources))
        if sources and call.args["after_total"]:
            single = all(math.prod(each) == 1 for each in sources)
            sources = [] if all(world().meet(subject, single)) else sources
        rows = min((each[0] for each in sources), default=0)
        if sources and (not shape or size == 1 < rows):
            raise Error(
                f"cannot distribute {subject}: the batch has become one number, other than by an "
                f"operator that declares a sum or a mean. {_ADVICE}"
            )
        if sources and action == "refuse":
            raise Error(
                f"cannot distribute {subject}: it may mix the samples of a batch, other than by a "
                f"sum or a mean over axes that its arguments name. {_ADVICE}"
            )
        weight = np.empty(0)
        if action == "seed":
            weight = np.array(float(bool(sources) or world().rank == 0))
            if not sources:
                losses = _floats_of_all(subject, workspace.view(x).sum(dtype=float))
                differ = len(set(losses.tolist())) > 1
                if differ and not np.allclose(losses, losses[0], rtol=1e-3, equal_nan=True):
                    raise Error(
                        f"{subject} must be the same on all ranks, but is {losses}. Feed them the "
                        "same scalars, and name in `batch_axes` a batch that the init net fills"
                    )
        elif sources and action != "keep":
            weight, sources = np.array(float(_count(size, *map(workspace.view, labels)))), []
        source, moved = (np.zeros(each if sources else ()) for each in ((rows, 0), shift))
        return [weight, source, moved], is_settled

    return _by_shapes(call, work)


@collective(
    "CombineBatches",
    "This rank's statistic or its gradient, then the weight from WeighBatch.",
    [Port("Y", "That of the joined batch.")],
    Parameter("average", "Whether the statistic is a mean, and not a sum.", "int", 0),
    Parameter("gradient", "Whether the input is the statistic's gradient.", "int", 0),
    least=2,
)
def _combine_batches(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Adds up or averages the ranks' statistics, or takes the gradient back through that."""
    x, weight = arrays[:2]
    if not weight.size:
        return [x if call.inputs[0] == call.outputs[0] else x.copy()]
    if weight.size > 1:
        raise Error(f"the weight must be one number, got shape {list(weight.shape)}")
    whole = _floats_of_all(f"CombineBatches of {list(x.shape)}", weight.item()).sum()
    share = weight.item() / (whole or 1) if call.args["average"] else 1
    before, after = (1, share) if call.args["gradient"] else (share, 1)
    total = np.zeros(x.shape)
    if before:  # The mean of nothing may be NaN.
        total += x.astype(float) * before
    here.allreduce(total)
    return [np.array(total * after if after else np.zeros(x.shape)).astype(x.dtype)]


@collective(
    "CombineMoments",
    "The mean, variance and size of this rank's batch, then the running mean and variance.",
    [Port("moments", "SpatialBN's four statistics, then the joined batch's variance.", "many", 5)],
    Parameter("epsilon", "As in SpatialBN.", "float", 1e-5),
    Parameter("momentum", "As in SpatialBN.", "float", 0.9),
    Parameter("unbiased", "As in SpatialBN.", "int", 1),
    least=5,
)
def _combine_moments(here: World, call: Call, arrays: list[Array]) -> list[Array]:
    """Gives the statistics that SpatialBN would find in the joined batch."""
    own_mean, own_variance, size, old_mean, old_variance = (x.astype(float) for x in arrays[:5])
    own = size.sum() / max(own_mean.size, 1)
    count = _floats_of_all(f"CombineMoments of {own_mean.size} channels", own).sum()
    mean = own_mean * own / (count or 1)
    here.allreduce(mean)
    variance = (own_variance + (own_mean - mean) ** 2) * own / (count or 1)
    here.allreduce(variance)
    keep = call.args["momentum"] if count else 1
    correction = count / (count - 1) if call.args["unbiased"] and count > 1 else 1
    results = (
        keep * old_mean + (1 - keep) * mean,
        keep * old_variance + (1 - keep) * correction * variance,
        mean,
        (variance + call.args["epsilon"]) ** -0.5,
        variance,
    )
    return [each.astype(arrays[0].dtype) for each in results]
