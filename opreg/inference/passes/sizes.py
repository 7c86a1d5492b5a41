"""What a net's own operators prove of its shapes, whatever it is fed."""

from typing import TypeAlias

from opreg.graph.ir import Node, Value

# One entry of a shape: a number; a value's size along an axis, counted from the end; or with None
# for the axis, all of its sizes but the last two.
Size: TypeAlias = int | tuple[Value, int | None]

_FAR = 2**31  # No shape is as long, so a slice that ends here goes all the way.
_KEEP_AXES = "Cast", "Expand", "ExpandDims", "LayerNorm", "RMSNorm", "StridedSlice"


def axes_of(transpose: Node) -> list[int]:
    """Return nothing unless they are listed, and are a permutation."""
    listed = transpose.arg("axes") or []
    axes = [axis + len(listed) * (axis < 0) for axis in listed]
    return axes if sorted(axes) == list(range(len(axes))) else []


def _is_arithmetic(node: Node) -> bool:
    return node.type == "Cast" or node.has("pointwise") or node.has("elementwise")


class Sizes:
    def __init__(self, makers: dict[Value, Node]) -> None:
        self._makers = makers
        self._least_ranks: dict[Value, int] = {}
        self._single_ranks: dict[Value, int | None] = {}  # The most axes, if it has one element.
        for y, node in makers.items():  # In order.
            self._least_ranks[y] = self._least_rank_after(node)
            self._single_ranks[y] = self._single_rank_after(node)

    def least_rank(self, value: Value) -> int:
        return self._least_ranks.get(value, 0) if value.array is None else value.array.ndim

    def is_single(self, value: Value) -> bool:
        """Whether it is one number, of rank 0 or 1."""
        return self._single_rank(value) in (0, 1)

    def _maker(self, value: Value, op_type: str) -> Node | None:
        node = self._makers.get(value)
        return node if node and node.type == op_type else None

    def _least_rank_after(self, node: Node) -> int:
        ranks = [self.least_rank(x) for x in node.inputs if x]
        if node.type == "Transpose":
            return len(axes_of(node))
        if node.type == "Reshape" and (shape := node.input(1)):
            joined = self._maker(shape, "Concat")
            parts = joined.inputs if joined else [shape]
            return sum(self.is_single(x) if x.array is None else x.array.size for x in parts)
        if node.type == "Reshape":
            return len(node.arg("shape") or ())
        if node.type == "BatchMatMul":
            return max(ranks) if min(ranks) >= 2 else 0
        if node.type == "Concat":
            axis = node.arg("axis") or 0
            return max(*ranks, axis + 1, -axis)
        if _is_arithmetic(node):
            return max(ranks)
        keeps_axes = node.type in _KEEP_AXES or (node.type == "FC" and node.arg("axis") == -1)
        return ranks[0] if keeps_axes else 0

    def _single_rank(self, value: Value) -> int | None:
        if value.array is None:
            return self._single_ranks.get(value)
        return value.array.ndim if value.array.size == 1 else None

    def _single_rank_after(self, node: Node) -> int | None:
        if (span := self._span(node)) is not None:
            _, start, end = span
            return 1 if end - start == 1 else None
        is_size = node.type == "Gather" and self._maker(node.inputs[0], "Shape")
        ranks = list(map(self._single_rank, filter(None, node.inputs[bool(is_size) :])))
        if not ranks or None in ranks:
            return None
        if is_size or _is_arithmetic(node) or node.type == "Squeeze":
            return max(rank or 0 for rank in ranks)
        if node.type == "ExpandDims" and len(ranks) == 1:
            return (ranks[0] or 0) + len(node.arg("dims") or ())
        return len(node.arg("shape") or ()) if node.type == "Reshape" and len(ranks) == 1 else None

    def _span(self, node: Node) -> tuple[Value, int, int] | None:
        """For a slice of a value's shape, return that value and the bounds. 0 is also the end."""
        shape = node.type == "StridedSlice" and self._maker(node.inputs[0], "Shape")
        if not shape or shape.arg("axes") or len(node.inputs) > 1:
            return None
        starts, ends = node.arg("starts") or [], node.arg("ends") or []
        if (
            len(starts) != 1
            or len(ends) != 1
            or ends == [0]
            or node.arg("steps") not in (None, [1])
        ):
            return None
        return shape.inputs[0], starts[0] * (starts[0] > -_FAR), ends[0] * (ends[0] < _FAR)

    def _entries(self, vector: Value) -> list[Size] | None:
        """Return what is in a vector that is put together from constants and parts of shapes."""
        if vector.array is not None:
            return vector.array.tolist() if vector.array.ndim == 1 else None
        if not (node := self._makers.get(vector)):
            return None
        if node.type == "Concat":
            parts = [self._entries(x) for x in node.inputs]
            return None if None in parts else [size for part in parts for size in part or ()]
        x, start, end = self._span(node) or (vector, 0, 0)
        if (start, end) == (0, -2):
            return [(x, None)]
        if start < end <= 0 and start >= -2:
            return [self._size(x, axis) for axis in range(start, end)]
        return [(vector, 0)] if self.is_single(vector) else None

    def _wanted(self, reshape: Node) -> list[Size]:
        shape = reshape.input(1)
        return (self._entries(shape) if shape else reshape.arg("shape")) or []

    def _size(self, x: Value, axis: int) -> Size:
        """Return a size as the earliest operator gave it."""
        if (node := self._maker(x, "Transpose")) and len(axes := axes_of(node)) >= -axis:
            return self._size(node.inputs[0], axes[axis] - len(axes))
        wanted = self._wanted(node) if (node := self._maker(x, "Reshape")) else []
        if len(wanted) >= -axis and not any(map(_is_several, wanted[axis:])):
            return (x, axis) if wanted[axis] in (0, -1) else wanted[axis]
        return x, axis

    def only_swap(self, inner: Node, outer: Node) -> bool:
        """Whether two Reshapes around a swap of [n, a, b] just swap the first one's last axes."""
        x, first, second = inner.inputs[0], self._wanted(inner), self._wanted(outer)
        rows, columns = self._size(x, -2), self._size(x, -1)
        if len(first) != 3 or first[1:] != [rows, columns] or second[-2:] != [columns, rows]:
            return False
        rank = len(axes_of(node)) if (node := self._maker(x, "Transpose")) else 0
        leading = [self._size(x, axis) for axis in range(-rank, -2)]
        if second[:-2] == [(x, None)]:
            return True
        # The count of elements settles one size, however it is written.
        differing = sum(a != b for a, b in zip(second, leading, strict=False))
        return len(second) == rank and differing <= 1 and not any(map(_is_several, second))


def _is_several(size: Size) -> bool:
    return isinstance(size, tuple) and size[1] is None
