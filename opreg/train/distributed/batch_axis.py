"""Where the batch lies in an operator's output, and whether the operator mixes its samples.

This is worked out from traits and arguments, since shapes are unknown until the net runs. An axis
may be negative, and is None once it has been lost. A broadcast may put new axes in front of the
batch's, so there is an axis for each *shift*: the number of those, which shows when the net runs.
"""

from collections.abc import Sequence

from opreg.graph.ir import Node, Value

Axes = tuple[int | None, ...]  # By shift. There is only the first until a broadcast.

MAX_RANK = 16
_MAX_SHIFT = 3
_GROUPINGS = {"axes": "axis", "row": "from_axis", "channel": "batch"}
_RAGGED = "loss", "sequences", "features"  # Without their `lengths`, all rows are one segment.


def along_of(node: Node) -> str:
    """Return the trait. Losses and reductions without it give a result for each row."""
    family = node.schema.family
    absent = {port.name for port in node.schema.inputs} - node.ports().keys()
    if family in _RAGGED and "lengths" in absent:
        return "first"
    by_row = family == "loss" or (family == "reduction" and len(node.inputs) == 1)
    return node.schema.traits.get("along", "tail" if by_row else "")


def _combined_axes(node: Node, along: str, rank: int, batch: int) -> set[int]:
    """Return the axes that the trait `along` means, on an input of that rank."""

    def onward(axis: int) -> range:
        return range(axis + rank if axis < 0 else axis, rank)

    if along == "group":
        along = _GROUPINGS.get(node.arg("over"), "")
    axes, count = node.arg("axes"), node.arg("num_reduce_dim")
    count = 2 if along == "matrix" else 1 if count is None else count
    if not along or node.arg("is_test") or node.arg("reduction") == "none":
        axes = []
    elif along == "tail":
        axes = range(1, rank)
    elif along == "first":
        axes = [0]
    elif along == "front":
        axes = range(count)
    elif along in ("back", "matrix"):
        axes = range(max(rank - count, 0), rank)
    elif along == "slice":
        bounds = zip(node.arg("starts") or [], node.arg("ends") or [], strict=False)
        axes = [axis for axis, bound in enumerate(bounds) if bound != (0, -1)]
    elif along == "from_axis" and not node.arg("single_axis"):
        axes = onward(node.arg("axis"))
    elif not axes and along in ("axis", "from_axis", "batch"):
        axes = [batch if along == "batch" else node.arg("axis")]
    elif node.arg("from_axis") is not None:
        axes = onward(node.arg("from_axis"))
    elif not axes:
        axes = [] if node.arg("noop_with_empty_axes") else range(rank)
    return {axis + rank if axis < 0 else axis for axis in axes}


def actions(node: Node, by_shift: Axes) -> list[str]:
    """Return what the ranks must do about an operator, for each shift and each rank of its input.

    That is to "keep" their results apart, to "refuse" it, or else the statistic to combine.
    """
    along, ports = along_of(node), node.ports()
    statistic = node.schema.traits.get("statistic", "refuse")
    statistic = "mean" if node.arg("average") else node.arg("reduction") or statistic

    def action(batch: int | None, rank: int) -> str:
        if "axes" in ports or "axis" in ports:
            return "refuse"  # Which axes it combines is not known yet.
        axes = _combined_axes(node, along, rank, batch or 0)
        if along == "tail":
            batch = batch or 0  # What loses the axis before such a loss flattens steps into rows.
        if not axes or (batch is not None and batch % rank not in axes):
            return "keep"
        is_certain = batch is not None or axes >= set(range(rank))
        return statistic if is_certain and "lengths" not in ports else "refuse"

    tables = [tuple(action(axis, rank + 1) for rank in range(MAX_RANK)) for axis in by_shift]
    return [each for table in tables[: None if len(set(tables)) > 1 else 1] for each in table]


def broadcast_inputs(node: Node) -> list[Value]:
    """Return the inputs whose last axes are the output's, which may have more in front."""
    along, family = node.schema.traits.get("along"), node.schema.family
    expands = family == "reduction" and not along
    broadcasts = expands or family == "elementwise" or node.has("elementwise") or along == "matrix"
    if not broadcasts or len(node.inputs) < 2:
        return []
    return node.inputs[:1] if "shape" in node.ports() else node.inputs


def joined_axes(inputs: Sequence[Axes], broadcasts: bool) -> Axes:
    """Return the batch's axes where these meet. A shift that may mean two axes loses it."""
    found: list[set[int | None]] = [set() for _ in range(_MAX_SHIFT + 1)]
    for axes in inputs:
        for shift, axis in enumerate(axes[: len(found)]):
            for more in range(len(found) - shift if broadcasts else 1):
                found[shift + more].add(axis if axis is None or axis < 0 else axis + more)
    first = next((axes[0] for axes in inputs if axes[0] != 0), 0)
    shifted = [each.pop() if len(each) == 1 else None for each in found[1:] if each]
    return (first, *shifted, None) if shifted else (first,)


def batch_axis_after(node: Node, batch: int | None) -> int | None:
    traits = node.schema.traits
    move = traits.get("moves_axes")
    if move == "steps_first":
        return -2
    if move == "reshape":
        sizes = list(node.arg("shape") or [])
        if batch == 0 and sizes[:1] != [1] and node.arg("axis") != 0:
            return 0
        return sizes.index(-1) if -1 in sizes else None
    if batch is None:
        return None
    if move == "permute":
        order = node.arg("axes")
        return [i % len(order) for i in order].index(batch % len(order)) if order else -1 - batch
    dims = node.arg("dims") or []
    if node.arg("add_axis"):
        dims = [1 if node.arg("axis") is None else node.arg("axis")]
    if move == "insert":
        kept = [i for i in range(-MAX_RANK, MAX_RANK) if i not in dims]
        return kept[sum(i < 0 for i in kept) + batch]
    along = traits.get("along", "")
    if along in ("front", "back") or node.arg("keepdims") == 0:
        combined = _combined_axes(node, along, MAX_RANK, batch)
        removed = [i if i < MAX_RANK // 2 else i - MAX_RANK for i in combined]
    else:
        removed = dims if move == "remove" else []
    return batch - sum(0 <= i < batch for i in removed) + sum(batch < i < 0 for i in removed)
