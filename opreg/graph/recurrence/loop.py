"""Any RecurrentNetwork as a While, whose body reads and writes rows of its states' sequences."""

import numpy as np

from opreg.graph.ir import Block, Value
from opreg.graph.recurrence.network import Alias, Link, Network
from opreg.proto.caffe2_pb2 import NetDef, TensorProto

_END = 2**63 - 1


def first_state(network: Network, state: str) -> Value:
    """Return it as [steps, batch, size], whether or not it was given with the first two."""
    g = network.g
    shape = g.Concat([1], g.Shape(network.sequence, axes=[1]), [1], axis=0)
    return g.Expand(network.states[state], shape)


def as_loop(network: Network) -> dict[Alias, Value]:
    """Add the operators, and return the value of each output."""
    g, t = network.g, network.timestep
    steps = g.Shape(network.sequence, axes=[0])
    sequences = dict(network.inputs)
    for state in network.states:
        first = first_state(network, state)
        zeros = g.fill(g.StridedSlice(first, starts=[0], ends=[1]), 0.0)
        rest = g.Expand(zeros, g.Concat(steps, [1, 1], axis=0))
        (sequences[state],) = g.Concat(first, rest, axis=0, outputs=[g.variable("sequence")])

    def rows(link: Link) -> Value:
        if (link.offset, link.window) == (0, 1):
            return t
        return g.Add(t, np.arange(link.window, dtype=np.int32) + link.offset)

    count, more = g.Cast(steps, to=TensorProto.INT32), g.variable("more")
    g.Copy(np.zeros(1, np.int32), outputs=[t])
    g.LT(t, count, outputs=[more])
    body = Block(origin=NetDef(name=network.step.origin.name or "step_net"))
    for holder in (network.op, network.step.origin):
        body.origin.device_option.MergeFrom(holder.device_option)
    with g.nested(body):
        for link, value in network.loads.items():
            g.Gather(sequences[link.external], rows(link), dense_gradient=1, outputs=[value])
        body.nodes += network.step.nodes
        for link, value in network.stores.items():
            sequence = sequences[link.external]
            g.ScatterAssign(sequence, rows(link), value, outputs=[sequence])
        g.Add(t, np.ones(1, np.int32), outputs=[t])
        g.LT(t, count, outputs=[more])
    g.While(more, outputs=0, loop_net=body)
    return {
        alias: g.StridedSlice(sequences[alias.state], starts=[alias.offset], ends=[_END])
        for alias in network.aliases
    }
