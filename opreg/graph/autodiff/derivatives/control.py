"""Gradients of If and While.

Each pass of a forward net records on a tape the values that its gradient reads. The backward
operator is of the same type, and its nets replay those frames from the last to the first.

A blob that the nets write is a *state*, whose gradient is a variable that each backward pass
replaces. A blob that they only read is never copied, and each pass adds to its `Total`.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping

from opreg.errors import Error
from opreg.graph.autodiff.backward import pull_back
from opreg.graph.autodiff.builder import Builder, Gradient, Total, Value
from opreg.graph.autodiff.storage import assign_in_place
from opreg.graph.autodiff.table import Gradients, Op, gradient
from opreg.graph.autodiff.trace import Taping, TracedNet
from opreg.graph.ir import Block, Node
from opreg.proto.caffe2_pb2 import NetDef


class _Reversal:
    """Builds the backward operator of one If or While."""

    def __init__(self, g: Builder, op: Op) -> None:
        self.g, self.op = g, op
        self.nets = {k: net for k, net in op.node.blocks.items() if isinstance(net, TracedNet)}
        if not self.nets:
            raise Error(f"{op.type} has a gradient only as an operator of a net, with its nets")
        self.any = next(iter(self.nets.values()))
        if self.any.hazards:
            raise Error(
                f"cannot differentiate {op.type}, whose nets update {min(self.any.hazards)!r} in "
                "place, since another blob shares its memory; use Copy instead of Alias"
            )
        self.outputs: dict[str, int] = {y.name: j for j, y in enumerate(op.outputs)}
        self.arrived = [name for name, j in self.outputs.items() if op.has_grad(j)]
        self.variables = {name: g.variable("state") for name in self.outputs}
        self.invariants: dict[Value, None] = {
            x: None for i, x in enumerate(op.inputs) if op.needs(i) and x.name not in self.outputs
        }
        # An operator around this one may already keep the total.
        self.totals = {x: Total(g, x) for x in self.invariants if x not in g.totals}
        self.tape = Value(g, hint=f"{op.outputs[0].name}_tape")
        self.position, self.more = g.variable("position"), g.variable("more")
        self.frames: dict[str, list[Value]] = {}

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        g, outer = self.g, self.g.totals
        g.totals = outer | self.totals
        g.depth += 1
        with g.nested(block):
            yield
        g.totals, g.origin = outer, self.op.node.origin
        g.depth -= 1

    def pull(self, key: str, states: Collection[str]) -> tuple[Block, dict[str, Gradient]]:
        """Return the gradient of one pass, and those of the blobs as the pass found them."""
        net = self.nets.get(key)
        if net is None:
            return Block(), {name: self.variables[name] for name in states}
        block = Block(origin=NetDef(name=f"{net.origin.name or key}_grad"))
        if net.origin.HasField("device_option"):
            block.origin.device_option.CopyFrom(net.origin.device_option)
        seeds = {net.trace.current[name]: self.variables[name] for name in states}
        with self.inside(block):
            found = pull_back(self.g, net.nodes, seeds, {*net.entries.values(), *self.invariants})
        return block, {name: found[x] for name, x in net.entries.items() if x in found}

    def finish(
        self, key: str, block: Block, found: Mapping[str, Gradient], states: Collection[str]
    ) -> list[Value]:
        """End a pass by assigning the states. Return the forward values that it reads."""
        g, net = self.g, self.nets.get(key)
        with self.inside(block):
            results = {}
            for name in states:
                like = net.entries[name] if net else self.op.outputs[self.outputs[name]]
                result = g.dense(found[name], like) if name in found else g.fill(like, 0)
                results[self.variables[name]] = result
            lasting = [each for total in g.totals.values() for each in total.variables]
            assign_in_place(g, results, self.variables.values(), lasting)
        own = {*net.trace.values, *net.trace.tapes} if net else set()
        return [x for x in block.access.reads if x in own]

    def replay(self, key: str, block: Block, values: list[Value]) -> None:
        self.frames[key] = values
        self.g.replayed.update(values)
        outputs = [self.position, self.more, *values]
        origin = self.op.node.origin
        block.nodes.insert(0, Node("TapeReplay", [self.tape, self.position], outputs, {}, origin))

    def run(
        self,
        condition: Value,
        blocks: Mapping[str, Block],
        seeded: Collection[str],
        results: Collection[str],
    ) -> Gradients:
        """Add the operator, with the `seeded` states set before it, and return its `results`."""
        g, op = self.g, self.op
        for name in seeded:
            g.Copy(op.grad(self.outputs[name]), outputs=[self.variables[name]])
        for total in self.totals.values():
            total.start()
        if self.frames:
            self.any.outer.tapes[self.tape] = Taping(op.node, self.frames)
            g.TapeRewind(self.tape, outputs=[self.position, self.more])
        g.call(op.type, condition, outputs=0, **blocks)
        found: dict[Value, Gradient | None] = {x: total.sum() for x, total in self.totals.items()}
        found |= {op.outputs[self.outputs[name]].previous: self.variables[name] for name in results}
        return [found.pop(x, None) for x in op.inputs]


@gradient("If")
def if_(g: Builder, op: Op) -> Gradients:
    reversal = _Reversal(g, op)
    passes = {key: reversal.pull(key, reversal.arrived) for key in ("then_net", "else_net")}
    needed = {x.name for i, x in enumerate(op.inputs) if op.needs(i)}
    results = {name: 0 for _, found in passes.values() for name in found if name in needed}
    for key, (block, found) in passes.items():
        if values := reversal.finish(key, block, found, results):
            reversal.replay(key, block, values)
    blocks = {key: block for key, (block, _) in passes.items()}
    return reversal.run(op.inputs[0], blocks, reversal.arrived, results)


@gradient("While")
def while_(g: Builder, op: Op) -> Gradients:
    """The nets run as test, body, test and so on, which reads the same from the end."""
    reversal = _Reversal(g, op)
    # The set lasts, or an outer loop's own search would take time exponential in the depth.
    carried = reversal.any.states
    carried.update(reversal.arrived)
    while True:
        states = [name for name in reversal.outputs if name in carried]
        passes = {key: reversal.pull(key, states) for key in reversal.nets}
        carried.update(*(found for _, found in passes.values()))
        if len(carried) == len(states):
            break
    blocks = {}
    for key, (block, found) in passes.items():
        values = reversal.finish(key, block, found, states)
        if block.nodes or key == "loop_net":
            reversal.replay(key, block, values)
            blocks[key] = block
    return reversal.run(reversal.more, blocks, states, states)


@gradient("TapeReplay", "TapeConcat")
def tape(g: Builder, op: Op) -> Gradients:
    raise Error("the gradient of If or While has no gradient of its own")
