"""Caffe2's `control`: loops and branches as the steps of a plan.

A condition is a bool blob, or a net whose last external output is one. Such a net runs each time
that the condition is tested. A body is a net, a step, or a list of them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference
from opreg.graph.net import Net
from opreg.graph.plans import ExecutionStep, Steps, scoped_execution_step

__all__ = [
    "BoolNet",
    "CombineConditions",
    "Do",
    "DoParallel",
    "DoUntil",
    "DoWhile",
    "For",
    "GetConditionBlobFromNet",
    "If",
    "IfNot",
    "MergeConditionNets",
    "NotNet",
    "Switch",
    "SwitchNot",
    "Until",
    "While",
]

Condition = Blob | Net


def _listed(given: Sequence[Any]) -> list[Any]:
    """Accept `f(a, b)` and `f([a, b])` alike."""
    return list(given[0] if len(given) == 1 and isinstance(given[0], list) else given)


def GetConditionBlobFromNet(condition_net: Net) -> BlobReference:
    if not condition_net.external_outputs:
        raise Error(f"the condition net '{condition_net}' has no external output")
    return condition_net.external_outputs[-1]


def _blob(condition: Condition) -> BlobReference:
    if isinstance(condition, Net):
        return GetConditionBlobFromNet(condition)
    return BlobReference(condition)


def _nets(condition: Condition) -> list[Net]:
    return [condition] if isinstance(condition, Net) else []


def BoolNet(*blobs_with_bool_value: Any) -> Net:
    """Return a net that sets each `(blob, value)`, and has those blobs for outputs."""
    net = Net("bool_net")
    for blob, value in _listed(blobs_with_bool_value):
        net.AddExternalOutput(net.Const(bool(value), blob))
    return net


def _derived(condition: Condition, op_type: str) -> tuple[Net, BlobReference]:
    net = Net(f"{op_type.lower()}_net")
    result = net.add_operator(op_type, _blob(condition))
    net.AddExternalOutput(result)
    return net, result


def NotNet(condition_blob_or_net: Condition) -> tuple[Net, BlobReference]:
    """Return a net that negates the condition's blob, and the blob that it writes."""
    return _derived(condition_blob_or_net, "Not")


def _combined(net: Net, condition_nets: Sequence[Net], relation: str) -> Net:
    result, *others = map(GetConditionBlobFromNet, condition_nets)
    for other in others:
        result = net.add_operator(relation, [result, other])
    if not net.BlobIsDefined(result):
        net.AddExternalInput(result)
    net.AddExternalOutput(result)
    return net


def CombineConditions(name: str, condition_nets: Sequence[Net], relation: str) -> Net | None:
    """Return a net that joins the nets' results by "And" or "Or". It does not run those nets."""
    return _combined(Net(name), condition_nets, relation) if condition_nets else None


def MergeConditionNets(name: str, condition_nets: Net | Sequence[Net], relation: str) -> Net | None:
    """Return a net that runs the nets, and joins their results by "And" or "Or"."""
    if isinstance(condition_nets, Net):
        return condition_nets
    if not condition_nets:
        return None
    merged = Net(name)
    for net in condition_nets:
        merged.extend(net.Proto().op)
    return _combined(merged, condition_nets, relation)


def Do(name: str, *nets_or_steps: Steps) -> ExecutionStep:
    """Run each in turn."""
    return scoped_execution_step(f"{name}/Do", _listed(nets_or_steps))


def DoParallel(name: str, *nets_or_steps: Steps) -> ExecutionStep:
    """Run the steps concurrently."""
    parts = _listed(nets_or_steps)
    return scoped_execution_step(f"{name}/DoParallel", parts, concurrent_substeps=True)


def For(name: str, nets_or_steps: Steps, iter_num: int) -> ExecutionStep:
    return scoped_execution_step(f"{name}/For", nets_or_steps, num_iter=max(iter_num, 0))


def _guarded(
    name: str, condition: Condition, runs_if: bool, body: Steps, *, first: bool, once: bool = False
) -> ExecutionStep:
    """Return a step that tests the condition before its body if `first`, and otherwise after it."""
    # A step stops after any of its parts, so it watches a blob that only the test writes.
    test, stop = _derived(condition, "Not" if runs_if else "Copy")
    testing: list[Steps] = [*_nets(condition), test]
    parts = [testing, body] if first else [body, testing]
    step = scoped_execution_step(name, parts, should_stop_blob=stop, only_once=once or None)
    return scoped_execution_step(name, [BoolNet((stop, False)), step])


def While(name: str, condition_blob_or_net: Condition, nets_or_steps: Steps) -> ExecutionStep:
    return _guarded(f"{name}/While", condition_blob_or_net, True, nets_or_steps, first=True)


def Until(name: str, condition_blob_or_net: Condition, nets_or_steps: Steps) -> ExecutionStep:
    return _guarded(f"{name}/Until", condition_blob_or_net, False, nets_or_steps, first=True)


def DoWhile(name: str, condition_blob_or_net: Condition, nets_or_steps: Steps) -> ExecutionStep:
    return _guarded(f"{name}/DoWhile", condition_blob_or_net, True, nets_or_steps, first=False)


def DoUntil(name: str, condition_blob_or_net: Condition, nets_or_steps: Steps) -> ExecutionStep:
    return _guarded(f"{name}/DoUntil", condition_blob_or_net, False, nets_or_steps, first=False)


def _cases(name: str, cases: Iterable[tuple[Condition, Steps]], runs_if: bool) -> ExecutionStep:
    steps = [_guarded(name, test, runs_if, body, first=True, once=True) for test, body in cases]
    return scoped_execution_step(name, steps)


def Switch(name: str, *conditions: Any) -> ExecutionStep:
    """For each `(condition, body)` in turn, run the body if the condition is true."""
    return _cases(f"{name}/Switch", _listed(conditions), True)


def SwitchNot(name: str, *conditions: Any) -> ExecutionStep:
    """For each `(condition, body)` in turn, run the body if the condition is false."""
    return _cases(f"{name}/SwitchNot", _listed(conditions), False)


def _branch(
    name: str, condition: Condition, runs_if: bool, then: Steps, otherwise: Steps | None
) -> ExecutionStep:
    copy, held = _derived(condition, "Copy")  # The first branch may change the condition.
    steps: list[Steps] = [[*_nets(condition), copy], _cases(name, [(held, then)], runs_if)]
    if otherwise:
        steps.append(_cases(name, [(held, otherwise)], not runs_if))
    return scoped_execution_step(name, steps)


def If(
    name: str,
    condition_blob_or_net: Condition,
    true_nets_or_steps: Steps,
    false_nets_or_steps: Steps | None = None,
) -> ExecutionStep:
    bodies = true_nets_or_steps, false_nets_or_steps
    return _branch(f"{name}/If", condition_blob_or_net, True, *bodies)


def IfNot(
    name: str,
    condition_blob_or_net: Condition,
    true_nets_or_steps: Steps,
    false_nets_or_steps: Steps | None = None,
) -> ExecutionStep:
    """Run `true_nets_or_steps` if the condition is false, and otherwise the others."""
    bodies = true_nets_or_steps, false_nets_or_steps
    return _branch(f"{name}/IfNot", condition_blob_or_net, False, *bodies)
