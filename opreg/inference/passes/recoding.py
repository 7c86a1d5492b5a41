"""A function of one code has only 256 results, so a table can stand in for it."""

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Node, Value
from opreg.inference.passes.graph import Graph
from opreg.inference.passes.quantization import Coding, coding_of
from opreg.inference.passes.simplify import drop_dead
from opreg.runtime.eager import apply

_LONGEST = 8  # Steps in a function, so that a long chain with many readers takes linear time.


def _tabulate(
    graph: Graph, makers: dict[Value, Node], real: Value, result: Coding
) -> tuple[Value, list[int]] | None:
    """Return the codes that `real` is a function of, and the code that each of them gives."""
    steps: list[Node] = []
    node = makers.get(real)
    while node and node.has("pointwise") and len(node.inputs) == 1 and len(steps) < _LONGEST:
        steps.append(node)
        node = makers.get(node.inputs[0])
    source = coding_of(graph, node, "DequantizeLinear")
    if not node or not source or source.dtype != result.dtype:
        return None
    codes = np.sort(np.arange(256, dtype=np.uint8).view(source.dtype))
    try:
        x = apply("DequantizeLinear", codes, *source.parameters)
        for step in reversed(steps):
            x = apply(step.type, x, **step.args)
        return node.inputs[0], apply("QuantizeLinear", x, *result.parameters).tolist()
    except Error:  # It is reported when the net runs.
        return None


def tabulate_codes(graph: Graph) -> None:
    """Make Recode of pointwise operators between DequantizeLinear and QuantizeLinear.

    A Concat among them then joins codes.
    """
    if not any(node.type == "QuantizeLinear" for node in graph.nodes):
        return
    makers, nodes = graph.makers(), []
    for node in graph.nodes:
        nodes.append(node)
        if not graph.is_free(node) or not (coding := coding_of(graph, node, "QuantizeLinear")):
            continue
        concat = makers.get(node.inputs[0])
        concat = concat if concat and concat.type == "Concat" else None
        parts = concat.inputs if concat else node.inputs[:1]
        found = list(filter(None, (_tabulate(graph, makers, x, coding) for x in parts)))
        if len(found) < len(parts):
            continue
        nodes.pop()
        results = []
        for codes, table in found:
            if concat and table == sorted(set(table)):  # It changes nothing.
                results.append(codes)
            else:
                results.append(graph.new_value(codes.name) if concat else node.outputs[0])
                nodes.append(Node("Recode", [codes], results[-1:], {"table": table}, node.origin))
        if concat:
            nodes.append(Node("Concat", results, node.outputs, concat.args, concat.origin))
    graph.set_nodes(nodes)
    drop_dead(graph)
