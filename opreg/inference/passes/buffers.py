"""Passes that arrange memory."""

import numpy as np

from opreg.inference.passes.fusion import FUSED
from opreg.inference.passes.graph import Graph, Node, aligned_copy
from opreg.inference.passes.layout import POINTWISE

_HUGE_PAGE, _CACHE_LINE = 2 << 20, 64

# Where the result is as large as the input that it may replace. An operator that is asked to work
# in place and cannot, such as an Add that broadcasts, would allocate on every run.
_SAME_SIZE = frozenset(
    (*POINTWISE, *FUSED, "ExpandDims", "Flatten", "PRelu", "Reshape", "SpatialBN", "Squeeze", "Sum")
)


def _replaceable_input(node: Node, j: int, dying: list[str]) -> str | None:
    if node.type not in _SAME_SIZE:
        return None
    pairs = node.schema.in_place_pairs(len(node.inputs), len(node.outputs))
    names = [node.inputs[pair.input] for pair in pairs if pair.output == j]
    return next((name for name in names if name in dying and node.inputs.count(name) == 1), None)


def reuse_buffers(graph: Graph) -> None:
    """Share a few blobs among all the values that nothing outside the net reads.

    Each value takes the blob that was freed last, which is the likeliest to be in the cache.
    """
    reads_left = graph.uses.copy()
    buffers: dict[str, str] = {}
    free: list[str] = []
    for node in graph.nodes:
        reads_left.subtract(node.inputs)
        dying = [n for n in dict.fromkeys(node.inputs) if n in buffers and not reads_left[n]]
        for j, name in enumerate(node.outputs):
            if not name or name in graph.keep or name in graph.variables:
                continue
            if replaced := _replaceable_input(node, j, dying):
                buffers[name] = buffers[replaced]
                dying.remove(replaced)
            else:
                buffers[name] = free.pop() if free else graph.new_name("buffer")
            if not reads_left[name]:
                dying.insert(0, name)
        free += [buffers[name] for name in dying]
        node.inputs = [buffers.get(name, name) for name in node.inputs]
        node.outputs = [buffers.get(name, name) for name in node.outputs]
    graph.set_nodes(graph.nodes)


def gather_weights(graph: Graph) -> None:
    """Move the small packed weights into one block, which is large enough for huge pages.

    They are read once in a run, so on pages of their own each few kilobytes cost a TLB miss.
    """
    starts, size = {}, 0
    for name, value in graph.constants.items():
        if name in graph.added and 0 < value.nbytes < _HUGE_PAGE:
            starts[name] = size
            size += value.nbytes + -value.nbytes % _CACHE_LINE
    if size < _HUGE_PAGE:
        return
    block = aligned_copy(np.zeros(size, np.uint8))
    for name, start in starts.items():
        value = graph.constants[name]
        moved = block[start : start + value.nbytes].view(value.dtype).reshape(value.shape)
        moved[...] = value
        graph.constants[name] = moved
