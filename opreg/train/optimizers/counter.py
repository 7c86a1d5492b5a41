"""The count of steps, and whether a checkpoint needs it."""

from opreg.errors import Error
from opreg.graph.arguments import argument_values
from opreg.graph.net import Net
from opreg.graph.operators import DataType
from opreg.graph.schema import schema_of, traits_of
from opreg.graph.shapes import Known, infer_net
from opreg.proto.caffe2_pb2 import OperatorDef

ITERATION = "optimizer_iteration"


def depends_on_count(net: Net, init: Net) -> bool:
    """Whether the net may compute anything else if the count starts again from 0."""
    known: dict[str, Known] = {}
    try:
        infer_net(init.Proto(), known)
    except Error:  # Running it will say why.
        return True
    exact = {name for name, each in known.items() if each.data_type == DataType.FLOAT}
    return not all(_ignores_count(op, exact) for op in net.readers_of(ITERATION))


def _ignores_count(op: OperatorDef, exact: set[str]) -> bool:
    if op.type == "LearningRate":
        return argument_values(op.arg).get("policy") == "fixed"
    if "update_rule" not in traits_of(op.type):
        return op.type == "Iter"
    # As a seed, the count decides only how halves are rounded.
    blobs = dict(zip((port.name for port in schema_of(op.type).inputs), op.input, strict=False))
    return "iter" not in blobs and blobs.get("param") in exact
