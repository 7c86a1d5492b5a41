"""Passes that remove operators."""

from opreg.graph.dataflow import needed
from opreg.graph.folding import fold
from opreg.graph.ir import Value
from opreg.inference.passes.graph import Graph


def drop_copies(graph: Graph) -> None:
    """Read the original wherever a copy of it is read. Dropout makes one at test time."""
    originals: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node.inputs = [originals.get(x, x) for x in node.inputs]
        if (
            node.has("copies")
            and len(node.inputs) == 1
            and graph.is_free(node)
            and node.outputs[0] not in graph.keep
            and not any(graph.uses[y] for y in node.outputs[1:])
        ):
            originals[node.outputs[0]] = node.inputs[0]
        else:
            nodes.append(node)
    graph.set_nodes(nodes)


def drop_dead(graph: Graph) -> None:
    """Drop the operators that have no effect and that no kept blob depends on."""
    lasting = {
        position
        for position, node in enumerate(graph.nodes)
        if node.effects or node.blocks or any(y and y.is_variable for y in node.outputs)
    }
    positions = needed([node.access for node in graph.nodes], graph.keep, lasting)
    graph.set_nodes(graph.nodes[position] for position in positions)


def fold_constants(graph: Graph, spared: str = "") -> None:
    """Run, once and for all, the operators that read only constants, but for the `spared` type."""
    nodes = []
    for node in graph.nodes:
        may_go = node.type != spared and graph.keep.isdisjoint(node.outputs)
        if may_go and graph.is_free(node) and fold(node):
            for y in filter(None, node.outputs):
                graph.rename(y)  # Another net may use the old name for something else.
                graph.constants[y] = None
            for x in filter(None, node.inputs):
                graph.bake(x)
        else:
            nodes.append(node)
    graph.set_nodes(nodes)
