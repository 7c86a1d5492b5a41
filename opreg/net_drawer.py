"""Nets and plans as pydot graphs, under Caffe2's names. `opreg draw` also shows shapes."""

from collections.abc import Callable, Iterable
from typing import Any

import pydot

from opreg.graph.net import Net
from opreg.graph.plans import Plan
from opreg.io.files import printable
from opreg.io.messages import load_net, load_plan
from opreg.proto.caffe2_pb2 import ExecutionStep, NetDef, OperatorDef, PlanDef

__all__ = [
    "BLOB_STYLE",
    "OP_STYLE",
    "GetBlobNodeProducer",
    "GetOpNodeProducer",
    "GetOperatorMapForPlan",
    "GetPlanGraph",
    "GetPydotGraph",
    "GetPydotGraphMinimal",
]

OP_STYLE = {"shape": "box", "style": "rounded,filled", "fillcolor": "#dbeafe"}
BLOB_STYLE = {"shape": "ellipse"}

Operators = Net | NetDef | Iterable[OperatorDef]
NodeProducer = Callable[..., Any]


def _quoted(*lines: str) -> str:
    """pydot passes a quoted string on as it is; any other may be taken for markup or a port."""
    escaped = (printable(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return '"' + "\\n".join(escaped).replace("&", "&amp;") + '"'


def _start(operators_or_net: Operators, name: str | None, rankdir: str) -> tuple[Any, list[Any]]:
    if isinstance(operators_or_net, (Net, NetDef)):
        net = load_net(operators_or_net)
        name, operators_or_net = name or net.name, net.op
    return pydot.Dot(_quoted(name or "net"), rankdir=rankdir), list(operators_or_net)


def GetOpNodeProducer(append_output: bool, **kwargs: Any) -> NodeProducer:
    """Return a function from an operator and its position to a node with these attributes."""

    def produce(op: OperatorDef, op_id: int) -> Any:
        title = f"{op.name}/{op.type}" if op.name else op.type
        label = _quoted(f"{title} (op#{op_id})", *(op.output if append_output else ()))
        return pydot.Node(f"op{op_id}", **{"label": label, **kwargs})

    return produce


def GetBlobNodeProducer(**kwargs: Any) -> NodeProducer:
    """Return a function from a node's name and its label to a node with these attributes."""
    return lambda node_name, label: pydot.Node(node_name, label=label, **kwargs)


def GetPydotGraph(
    operators_or_net: Operators,
    name: str | None = None,
    rankdir: str = "LR",
    op_node_producer: NodeProducer | None = None,
    blob_node_producer: NodeProducer | None = None,
) -> Any:
    """Return a graph with a node for each operator, and one for each value of each blob."""
    graph, ops = _start(operators_or_net, name, rankdir)
    op_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    blob_node = blob_node_producer or GetBlobNodeProducer(**BLOB_STYLE)
    values: dict[str, Any] = {}

    def new_value(blob: str, node_name: str) -> None:
        values[blob] = blob_node(node_name, label=_quoted(blob))
        graph.add_node(values[blob])

    for position, op in enumerate(ops):
        node = op_node(op, position)
        graph.add_node(node)
        for i, blob in enumerate(filter(None, op.input)):
            if blob not in values:
                new_value(blob, f"op{position}_input{i}")
            graph.add_edge(pydot.Edge(values[blob], node))
        for j, blob in enumerate(filter(None, op.output)):
            new_value(blob, f"op{position}_output{j}")
            graph.add_edge(pydot.Edge(node, values[blob]))
    return graph


def GetPydotGraphMinimal(
    operators_or_net: Operators,
    name: str | None = None,
    rankdir: str = "LR",
    minimal_dependency: bool = False,
    op_node_producer: NodeProducer | None = None,
) -> Any:
    """Return a graph of operators. `minimal_dependency` drops the edges that others imply."""
    graph, ops = _start(operators_or_net, name, rankdir)
    op_node = op_node_producer or GetOpNodeProducer(False, **OP_STYLE)
    nodes = [op_node(op, position) for position, op in enumerate(ops)]
    writers: dict[str, int] = {}
    ancestors: list[int] = []  # For each operator, a bit for each that it depends on.
    for position, op in enumerate(ops):
        graph.add_node(nodes[position])
        reached = 0
        for parent in sorted({writers[x] for x in op.input if x in writers}, reverse=True):
            if not (minimal_dependency and reached >> parent & 1):
                graph.add_edge(pydot.Edge(nodes[parent], nodes[position]))
            reached |= ancestors[parent] | 1 << parent
        ancestors.append(reached)
        writers.update(dict.fromkeys(op.output, position))
    return graph


def GetOperatorMapForPlan(plan_def: Plan | PlanDef) -> dict[str, Any]:
    """Return each net's operators, under `PLAN_NET`."""
    plan = load_plan(plan_def)
    return {f"{plan.name}_{net.name or 'network'}": net.op for net in plan.network}


def GetPlanGraph(plan_def: Plan | PlanDef, name: str | None = None, rankdir: str = "TB") -> Any:
    """Return the tree of a plan's steps and nets, with children in the order that they run."""
    plan = load_plan(plan_def)
    graph = pydot.Dot(_quoted(name or plan.name or "plan"), rankdir=rankdir, ordering="out")

    def add(parent: str, index: int, lines: list[str], style: dict[str, str]) -> str:
        graph.add_node(pydot.Node(child := f"{parent}_{index}", label=_quoted(*lines), **style))
        graph.add_edge(pydot.Edge(parent, child))
        return child

    def add_steps(parent: str, steps: Iterable[ExecutionStep]) -> None:
        for index, step in enumerate(steps):
            until = step.should_stop_blob
            count = step.num_iter if step.HasField("num_iter") else 1
            lines = [step.name, f"until {until}" if until else f"×{count}"]
            node = add(parent, index, lines + ["concurrently"] * step.concurrent_substeps, OP_STYLE)
            add_steps(node, step.substep)
            for position, net in enumerate(step.network, len(step.substep)):
                add(node, position, [net], BLOB_STYLE)

    graph.add_node(pydot.Node("plan", label=_quoted(plan.name or "plan"), shape="plaintext"))
    add_steps("plan", plan.execution_step)
    return graph
