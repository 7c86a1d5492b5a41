"""Blobs for the values of a backward pass that a loop repeats.

A loop that fills a large buffer a row at a time has a gradient that reads one a row at a time. It
stays linear only if that buffer is never copied, so operators work in place wherever they can.
"""

from collections.abc import Collection, Mapping

from opreg.graph.autodiff.builder import Builder
from opreg.graph.dataflow import needed
from opreg.graph.ir import Node, Value


def _blob(value: Value) -> Value:
    """Return the first value in its blob. A value of the forward pass has a blob to itself."""
    while value.previous and not value.name:
        value = value.previous
    return value


def _work_in_place(nodes: list[Node], states: Collection[Value], kept: Collection[Value]) -> None:
    """Give an output the blob of an input that is the block's own, and that is read no more."""
    steps = [node.access for node in nodes]
    last = {x: position for position, step in enumerate(steps) for x in step.reads | step.writes}
    seen, own = set(states), set(states)
    for position, (node, step) in enumerate(zip(nodes, steps, strict=True)):
        seen.update(step.reads)
        for i, j, _ in node.schema.in_place_pairs(len(node.inputs), len(node.outputs)):
            x, y = node.inputs[i], node.outputs[j]
            is_free = x in own and x not in kept and last[x] == position
            if is_free and y and not y.previous and y not in seen and node.inputs.count(x) == 1:
                y.previous = _blob(x)
                own.remove(x)
        own.update(y for y in step.writes if y not in seen)
        seen.update(step.writes)


def assign_in_place(
    g: Builder,
    results: Mapping[Value, Value],
    states: Collection[Value],
    lasting: Collection[Value],
) -> None:
    """End the current block by giving variables their `results`, all at once.

    The block may overwrite any of the `states`. Nodes that neither the results nor the `lasting`
    variables need are dropped. A Copy that has come to be in place stays, for dataflow to see.
    """
    states, kept, nodes = set(states), {*results.values(), *lasting}, g.block.nodes
    nodes = [nodes[position] for position in needed([node.access for node in nodes], kept)]
    if not any(node.has("aliases") for node in nodes):
        _work_in_place(nodes, states, kept)
    g.block.nodes = nodes
    moved = {variable: x for variable, x in results.items() if x is not variable}
    # A result that lies in another state's blob must leave it before that one is assigned.
    moved |= {v: g.Copy(x) for v, x in moved.items() if _blob(x) in states and _blob(x) is not v}
    for variable, x in moved.items():
        g.Copy(x, outputs=[variable])
