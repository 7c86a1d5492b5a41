"""The one walk of what operators read and write, through the nets that they hold.

It serves OperatorDefs, whose blobs are names, and the IR's nodes, whose blobs are values.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from opreg.graph.schema import traits_of
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef

T = TypeVar("T", bound=Hashable)


@dataclass
class Access(Generic[T]):
    """What an operator or a net touches. The dicts are sets, in the order of first use."""

    reads: dict[T, None] = field(default_factory=dict)  # Before it writes them itself.
    writes: dict[T, None] = field(default_factory=dict)
    overwrites: set[T] = field(default_factory=set)  # The writes that happen on every run.


def in_order(steps: Iterable[Access[T]]) -> Access[T]:
    """Return the access of steps that run one after another."""
    whole = Access[T]()
    for step in steps:
        whole.reads.update((x, None) for x in step.reads if x not in whole.writes)
        whole.writes.update(step.writes)
        whole.overwrites.update(step.overwrites)
    return whole


def operator_access(
    op_type: str,
    inputs: Iterable[T | None],
    outputs: Iterable[T | None],
    nets: Mapping[str, Access[T]],
) -> Access[T]:
    """Return the access of one operator, given that of each net among its arguments."""
    reads, writes = dict.fromkeys(filter(None, inputs)), dict.fromkeys(filter(None, outputs))
    if not nets:
        return Access(reads, writes, set(writes))
    traits = traits_of(op_type)
    first = nets.get(traits.get("loop", ""), Access())
    overwrites = set(first.overwrites)
    for net in nets.values():
        both = in_order([first, net])
        reads |= both.reads
        writes |= both.writes
    if (branches := traits.get("branches", "").split()) and nets.keys() >= set(branches):
        overwrites = set.intersection(*(nets[name].overwrites for name in branches))
    return Access(reads, writes, overwrites)


def needed(
    steps: Sequence[Access[T]], results: Iterable[T], always: Collection[int] = ()
) -> list[int]:
    """Return the positions in `always`, and of the steps that they or the results depend on."""
    live, found = set(results), []
    for position in reversed(range(len(steps))):
        step = steps[position]
        if position in always or not live.isdisjoint(step.writes):
            live -= step.overwrites
            live.update(step.reads)
            found.append(position)
    return found[::-1]


def nested_nets(op: OperatorDef) -> dict[str, NetDef]:
    return {argument.name: argument.n for argument in op.arg if argument.HasField("n")}


def shared_nets(op: OperatorDef) -> dict[str, NetDef]:
    """Return the nets whose blobs are those of the net around the operator."""
    nets = nested_nets(op)
    return {} if nets and "scoped" in traits_of(op.type) else nets


def all_operators(ops: Iterable[OperatorDef]) -> Iterator[OperatorDef]:
    """Yield the operators, and those of every net in their arguments."""
    for op in ops:
        yield op
        for net in nested_nets(op).values():
            yield from all_operators(net.op)


def access_of(op: OperatorDef) -> Access[str]:
    """Return the blobs that an operator touches. If and While need not list their nets' blobs."""
    nets = {name: in_order(map(access_of, net.op)) for name, net in shared_nets(op).items()}
    return operator_access(op.type, op.input, op.output, nets)


def blobs_needed(ops: Iterable[OperatorDef]) -> list[str]:
    """Return the blobs that are read before they are written."""
    return list(in_order(map(access_of, ops)).reads)


def net_inputs(net: NetDef) -> list[str]:
    """Return the declared inputs, then any other blob that is read before it is written."""
    return list(dict.fromkeys([*net.external_input, *blobs_needed(net.op)]))


def net_outputs(net: NetDef) -> list[str]:
    """Return the declared outputs, or else the blobs that operators list and nothing consumes."""
    unread: dict[str, None] = {}
    for op in () if net.external_output else net.op:
        for name in access_of(op).reads:
            unread.pop(name, None)
        unread.update(dict.fromkeys(filter(None, op.output)))
    return list(net.external_output or unread)


def written_blobs(net: NetDef) -> set[str]:
    return set(in_order(map(access_of, net.op)).writes)


def drop_nested(op: OperatorDef, is_unwanted: Callable[[OperatorDef], bool]) -> None:
    """Remove operators from the nets of an If or a While, at any depth."""
    for net in shared_nets(op).values():
        for position in reversed(range(len(net.op))):
            if is_unwanted(net.op[position]):
                del net.op[position]
            else:
                drop_nested(net.op[position], is_unwanted)


def rename_blobs(net: NetDef, renamed: Mapping[str, str]) -> None:
    """Rename blobs wherever the net names them, in its nested nets too."""
    lists = [net.external_input, net.external_output]
    for op in net.op:
        lists += [op.input, op.output, op.control_input]
        for nested in nested_nets(op).values():
            rename_blobs(nested, renamed)
        naming = traits_of(op.type).get("scoped", "").split()
        for argument in (each for each in op.arg if each.name in naming):
            if argument.HasField("s"):
                argument.s = _renamed_text(argument.s, renamed)
            argument.strings[:] = [_renamed_text(each, renamed) for each in argument.strings]
    for names in lists:
        names[:] = [renamed.get(blob, blob) for blob in names]


def _renamed_text(name: bytes, renamed: Mapping[str, str]) -> bytes:
    text = name.decode(errors="replace")
    return renamed[text].encode() if text in renamed else name
