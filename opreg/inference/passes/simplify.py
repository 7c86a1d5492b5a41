"""Passes that remove operators."""

from opreg import _native
from opreg.errors import Error
from opreg.graph.specs import Lowering
from opreg.graph.tensors import DTYPE_NAMES, Array, as_tensor_array
from opreg.inference.passes.graph import Graph, Node


def numeric_view(tensor: _native.Tensor) -> Array | None:
    """Return an array over the tensor's memory, unless it holds strings or an object."""
    return None if DTYPE_NAMES.get(tensor.data_type, "object") == "object" else tensor.view()


def drop_copies(graph: Graph) -> None:
    """Read the original wherever a copy of it is read. Dropout makes one at test time."""
    originals: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        node.inputs = [originals.get(name, name) for name in node.inputs]
        if (
            node.type in ("Copy", "StopGradient", "Dropout", "Sum")
            and len(node.inputs) == 1
            and graph.is_free(node)
            and node.outputs[0] not in graph.keep
            and not any(graph.uses[name] for name in node.outputs[1:])
        ):
            originals[node.outputs[0]] = node.inputs[0]
        else:
            nodes.append(node)
    graph.set_nodes(nodes)


def drop_dead(graph: Graph) -> None:
    """Drop the operators that have no effect and that no kept blob depends on."""
    needed, nodes = graph.keep | graph.variables, []
    for node in reversed(graph.nodes):
        if node.effects or not node.schema.kernels or not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
            nodes.append(node)
    graph.set_nodes(reversed(nodes))


def _evaluate(graph: Graph, node: Node) -> dict[str, Array] | None:
    """Return the outputs, or None if they cannot be constants. An error is left for the run."""
    workspace = _native.Workspace()
    for name in filter(None, node.inputs):
        workspace.set(name, _native.Tensor.from_array(as_tensor_array(graph.constants[name])))
    try:
        workspace.run_once(Lowering().ops("", [node.to_proto()]))
    except Error:
        return None
    outputs = {}
    for name in filter(None, node.outputs):
        if (value := numeric_view(workspace.get(name))) is None:
            return None
        outputs[name] = value
    return outputs


def fold_constants(graph: Graph) -> None:
    """Run, once and for all, the operators that read only constants."""
    renamed: dict[str, str] = {}  # Another net may use the old names for something else.
    nodes = []
    for node in graph.nodes:
        node.inputs = [renamed.get(name, name) for name in node.inputs]
        inputs = list(filter(None, node.inputs))
        foldable = graph.is_free(node) and all(name in graph.constants for name in inputs)
        if foldable and graph.keep.isdisjoint(node.outputs) and (outputs := _evaluate(graph, node)):
            for name, value in outputs.items():
                renamed[name] = graph.new_name(name)
                graph.constants[renamed[name]], graph.uses[renamed[name]] = value, graph.uses[name]
            for name in inputs:
                graph.bake(name)
        else:
            nodes.append(node)
    graph.set_nodes(nodes)
