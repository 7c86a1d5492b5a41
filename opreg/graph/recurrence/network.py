"""What the arguments of a RecurrentNetwork say, checked."""

from typing import Any, NamedTuple

from opreg.errors import Error
from opreg.graph.arguments import argument_values
from opreg.graph.builder import Builder
from opreg.graph.dataflow import all_operators
from opreg.graph.ir import Reader, Value
from opreg.graph.schema import Effect, schema_of
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef


class Link(NamedTuple):
    """A blob of the step that is `window` rows of a sequence, from the step's number + `offset`."""

    internal: str
    external: str
    offset: int
    window: int


class Alias(NamedTuple):
    """An output that is a state's sequence from `offset` on."""

    state: str
    output: str
    offset: int


def listed(args: dict[str, Any], name: str, kind: type) -> list[Any]:
    given = args.get(name, [])
    items = given if isinstance(given, list) else [given]
    if not all(isinstance(item, kind) for item in items):
        raise Error(f"argument '{name}' must be a list of {kind.__name__}s")
    return items


def _rows(args: dict[str, Any], **columns: type) -> list[tuple[Any, ...]]:
    lists = [listed(args, name, kind) for name, kind in columns.items()]
    if len(set(map(len, lists))) > 1:
        raise Error(f"the arguments {', '.join(columns)} must have one length")
    return list(zip(*lists, strict=True))


def _step_net(given: Any) -> NetDef:
    if isinstance(given, NetDef):
        return given
    if not isinstance(given, str):
        raise Error("argument 'step_net' must be a net")
    from google.protobuf import text_format

    try:  # As it was stored until late 2017.
        net = text_format.Parse(given, NetDef())
    except (text_format.ParseError, RecursionError, UnicodeError) as error:
        raise Error(f"argument 'step_net' is not the text of a net: {error}") from None
    for op in all_operators(net.op):  # Whoever vets a model for such operators cannot see these.
        if schema_of(op.type).effects & (Effect.EXTERNAL | Effect.COLLECTIVE):
            raise Error(f"a step net that is stored as text cannot use {op.type}")
    return net


class Network:
    """One RecurrentNetwork, with its step as nodes whose blobs have been given private names."""

    def __init__(self, op: OperatorDef) -> None:
        if not op.input or not op.output:
            raise Error("it needs an input and an output")
        if shared := set(op.input).intersection(op.output):
            raise Error(f"its input '{min(shared)}' cannot be an output too")
        self.op, self.g = op, Builder()
        self.prefix = f"{op.output[-1]}/"
        self.g.hint = f"{self.prefix}loop"
        self.inputs = {name: Value(self.g, name=name) for name in op.input}
        self.sequence = self.inputs[op.input[0]]

        args = argument_values(op.arg)
        args.setdefault("link_window", [1] * len(listed(args, "link_internal", str)))
        links = _rows(args, link_internal=str, link_external=str, link_offset=int, link_window=int)
        self.links = [Link(*row) for row in links]
        aliases = _rows(args, alias_src=str, alias_dst=str, alias_offset=int)
        self.aliases = [Alias(*row) for row in aliases]
        self.states: dict[str, Value] = {}  # The first value of each.
        for state, i in _rows(args, recurrent_states=str, initial_recurrent_state_ids=int):
            if not 0 <= i < len(op.input):
                raise Error(f"the state '{state}' starts from input {i}, which does not exist")
            self.states[state] = self.inputs[op.input[i]]
        self.aliases += [Alias(state, state, 0) for state in self.states if state in op.output]
        self._check()
        self._read_step(_step_net(args.get("step_net")), str(args.get("timestep", "timestep")))

    def _check(self) -> None:
        linked = set()
        for link in self.links:
            if link.internal in linked:
                raise Error(f"the step's blob '{link.internal}' is linked twice")
            linked.add(link.internal)
            if link.external not in self.states and link.external not in self.inputs:
                raise Error(f"a link is to '{link.external}', which is no input and no state")
            if not 0 <= link.offset <= 2**30 or not 1 <= link.window <= 2**16:
                raise Error(f"the link of '{link.internal}' has a bad offset or window")
        for alias in self.aliases:
            if alias.state not in self.states:
                raise Error(f"the alias '{alias.output}' is of '{alias.state}', which is no state")
        if unknown := set(self.op.output[:-1]).difference(alias.output for alias in self.aliases):
            raise Error(f"its output '{min(unknown)}' is no alias and no state")

    def _read_step(self, net: NetDef, timestep: str) -> None:
        reader = Reader(self.g)
        self.timestep = reader.read(timestep)
        entries = {link: reader.read(link.internal) for link in self.links}
        self.step = reader.block(net.op)
        self.step.origin = net
        access = self.step.access
        self.stores = {
            link: value
            for link in self.links
            if (value := reader.current[link.internal]) in access.writes
            and link.external in self.states
        }
        self.loads = {link: x for link, x in entries.items() if x in access.reads}
        if idle := self.states.keys() - {link.external for link in self.stores}:
            raise Error(f"its step writes no blob that is linked to the state '{min(idle)}'")
        shared = self.inputs.keys() & {x.name for x in access.reads}
        written = {y.name for y in access.writes} - shared
        private = {timestep, *written, *(link.internal for link in self.links)}
        # What the step reads from the net around it, and never changes.
        self.invariants = {x for x in access.reads if x.name not in private}
        self.invariants -= {y.previous for y in access.writes}
        for value in reader.values:
            if value.name in private:
                value.name = self.prefix + value.name
