"""Passes that arrange memory."""

import numpy as np

from opreg.graph.ir import Node, Value
from opreg.inference.passes.graph import Graph, aligned_copy

_HUGE_PAGE, _CACHE_LINE = 2 << 20, 64


def _replaceable_input(node: Node, j: int, dying: dict[Value, None]) -> Value | None:
    # An operator that is asked to work in place and cannot, such as an Add that broadcasts, would
    # allocate on every run.
    if not any(map(node.has, ("pointwise", "keeps_values", "keeps_size"))):
        return None
    pairs = node.schema.in_place_pairs(len(node.inputs), len(node.outputs))
    inputs = [node.inputs[pair.input] for pair in pairs if pair.output == j]
    return next((x for x in inputs if x in dying and node.inputs.count(x) == 1), None)


def reuse_buffers(graph: Graph) -> None:
    """Share a few blobs among all the values that nothing outside the net reads.

    Each value takes the blob that was freed last, which is the likeliest to be in the cache.
    """
    reads_left = graph.uses.copy()
    buffered: set[Value] = set()
    free: list[str] = []
    for node in graph.nodes:
        reads_left.subtract(node.inputs)
        dying = {x: None for x in node.inputs if x in buffered and not reads_left[x]}
        for j, y in enumerate(node.outputs):
            if not y or y in graph.keep or y.is_variable:
                continue
            buffered.add(y)
            if replaced := _replaceable_input(node, j, dying):
                y.name = replaced.name
                del dying[replaced]
            else:
                y.name = free.pop() if free else graph.new_name("buffer")
        unread = [y for y in reversed(node.outputs) if y in buffered and not reads_left[y]]
        free += [value.name for value in (*unread, *dying)]


def gather_weights(graph: Graph) -> None:
    """Move the small packed weights into one block, which is large enough for huge pages.

    They are read once in a run, so on pages of their own each few kilobytes cost a TLB miss.
    """
    starts, size = {}, 0
    for constant in graph.constants:
        if constant in graph.added and 0 < (nbytes := constant.array.nbytes) < _HUGE_PAGE:
            starts[constant] = size
            size += nbytes + -nbytes % _CACHE_LINE
    if size < _HUGE_PAGE:
        return
    block = aligned_copy(np.zeros(size, np.uint8))
    for constant, start in starts.items():
        array = constant.array
        constant.array = block[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        constant.array[...] = array
