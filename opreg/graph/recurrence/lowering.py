"""The operators that a RecurrentNetwork stands for, and those of its gradient.

A net keeps both as Caffe2 wrote them, so that it can be saved, cloned and cut. They are lowered
only to run. The backward step that Caffe2 stored is ignored: autodiff derives it from the forward.
"""

from collections.abc import Iterable, Mapping, Sequence

from opreg.errors import Error
from opreg.graph.arguments import argument_values, make_argument
from opreg.graph.autodiff.backward import differentiate
from opreg.graph.blobs import GradientSlice
from opreg.graph.constants import constant_fill
from opreg.graph.dataflow import access_of, all_operators, in_order, rename_blobs
from opreg.graph.ir import Node, Value, namer
from opreg.graph.recurrence.layers import as_layers
from opreg.graph.recurrence.loop import as_loop
from opreg.graph.recurrence.network import Network, listed
from opreg.graph.schema import Effect
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef

_FORWARD, _GRADIENT = "RecurrentNetwork", "RecurrentNetworkGradient"

Ops = list[OperatorDef]


def lower(op: OperatorDef, training: bool = False) -> Ops:
    """Return the operators of a RecurrentNetwork. With `training`, they keep their activations."""
    network = Network(op)
    g = network.g
    results = as_layers(network, training) or as_loop(network)
    for alias, value in results.items():
        if value.name:
            g.Copy(value, outputs=[Value(g, name=alias.output)])
        else:
            value.name = alias.output
    if all(alias.output != op.output[-1] for alias in results):
        g.Shape(network.sequence, axes=[0], outputs=[Value(g, name=op.output[-1])])
    access = g.block.access
    name_of = namer(value.name for value in access.reads | access.writes)
    fills = [constant_fill(name_of(x), x.array) for x in access.reads if x.array is not None]
    return fills + g.block.to_ops(name_of)


def _renamed(ops: Iterable[OperatorDef], names: Mapping[str, str]) -> Ops:
    net = NetDef(op=ops)
    rename_blobs(net, names)
    return list(net.op)


def _written(ops: Iterable[OperatorDef]) -> dict[str, None]:
    return in_order(map(access_of, ops)).writes


class _Gradient:
    """A RecurrentNetworkGradient: `forward` is its operator, under the names that that one had."""

    def __init__(self, op: OperatorDef) -> None:
        self.op, args = op, {"outputs_with_grads": [0]} | argument_values(op.arg)
        seeded = listed(args, "outputs_with_grads", int)
        given = op.input[len(seeded) :]
        names = listed(args, "blobs", str) or given
        results = {*listed(args, "alias_dst", str), *listed(args, "recurrent_states", str)}
        count = next((i for i, name in enumerate(names) if name in results), len(names) - 1)
        inputs, outputs = names[:count], names[count:]
        wrt = [0, *listed(args, "param", int), *listed(args, "initial_recurrent_state_ids", int)]
        if (
            (len(names), len(wrt)) != (len(given), len(op.output))
            or not all(0 <= i < len(inputs) for i in wrt)
            or not all(0 <= j < len(outputs) for j in seeded)
        ):
            raise Error("its inputs and outputs do not match its arguments")
        self.forward = OperatorDef(type=_FORWARD, input=inputs, output=outputs, arg=op.arg)
        self.forward.device_option.CopyFrom(op.device_option)
        self.prefix = f"{op.output[0]}/"
        self.wrt = [inputs[i] for i in wrt]
        self.seeds = {outputs[j]: f"{self.prefix}seed_{j}" for j in seeded}
        self.given = dict(zip([*self.seeds.values(), *names], op.input, strict=False))

    def lower(self, forward: Ops) -> tuple[Ops, Ops]:
        """Return `forward`, changed to keep what the gradient reads, and the gradient."""
        backward = differentiate(forward, self.seeds, self.wrt, self.given)
        ops, found = list(backward.ops), dict(backward.gradients)
        new = _written([*backward.forward, *ops]).keys() - _written(forward).keys()
        names = {name: self.prefix + name for name in new}
        free = set(_written(ops))
        for j, (x, result) in enumerate(zip(self.wrt, self.op.output, strict=True)):
            # A blob that is given twice has its whole gradient counted once.
            gradient, last = found.pop(x, None), f"{self.prefix}result_{j}"
            if gradient is None:
                zeros = [make_argument("value", 0.0), make_argument("like_input", 1)]
                ops.append(OperatorDef(type="ConstantFill", input=[x], output=[last], arg=zeros))
            elif isinstance(gradient, GradientSlice):
                parts = [*map(str, gradient), x]
                ops.append(OperatorDef(type="SparseToDense", input=parts, output=[last]))
            elif str(gradient) in free and result not in self.op.input:
                free.remove(last := str(gradient))
            else:
                ops.append(OperatorDef(type="Copy", input=[str(gradient)], output=[last]))
            names[last] = result
        return _renamed(backward.forward, names), _renamed(ops, self.given | names)

    def lower_alone(self) -> Ops:
        """Return the gradient after a forward pass of its own, from the inputs that it is given."""
        forward = lower(self.forward, training=True)
        for op in all_operators(forward):
            if Node(op.type, [], [], None, op).effects & Effect.RANDOM:
                raise Error(
                    f"its step uses {op.type}, which is random, so its RecurrentNetwork must come "
                    "earlier in the same net, and write its last output last"
                )
        self.given = {x: y for x, y in self.given.items() if x not in self.forward.output}
        own = {name: f"{self.prefix}again/{name}" for name in _written(forward)}
        self.given |= own
        forward, backward = self.lower(forward)
        return _renamed(forward, self.given) + backward


def lowered(ops: Sequence[OperatorDef]) -> dict[int, Ops]:
    """Return what each RecurrentNetwork or gradient of one stands for, by its position."""
    found: dict[int, Ops] = {}
    writers: dict[str, int] = {}  # Of each forward operator's last output.
    trained = {op.input[-1] for op in ops if op.type == _GRADIENT and op.input}
    for position, op in enumerate(ops):
        try:
            if op.type == _FORWARD:
                found[position] = lower(op, training=not trained.isdisjoint(op.output))
                writers[op.output[-1]] = position
            elif op.type == _GRADIENT:
                gradient = _Gradient(op)
                at = writers.get(op.input[-1])
                if at is None or ops[at].input != gradient.forward.input:
                    found[position] = gradient.lower_alone()
                else:
                    found[at], found[position] = gradient.lower(found[at])
        except Error as error:
            raise Error(f"{op.type} (operator {position}): {error}") from None
    return found


def _has_any(ops: Iterable[OperatorDef]) -> bool:
    return any(op.type in (_FORWARD, _GRADIENT) for op in ops)


def with_lowered_nets(ops: Sequence[OperatorDef]) -> Sequence[OperatorDef]:
    """Give each such operator the net that it is to run, in place of its arguments."""
    if not _has_any(ops):
        return ops
    result = list(ops)
    for position, body in lowered(ops).items():
        op = ops[position]
        net = NetDef(name=f"{op.type}, lowered", op=body, device_option=op.device_option)
        argument = make_argument("lowered_net", net)
        result[position] = OperatorDef(
            type=op.type, input=op.input, output=op.output, arg=[argument]
        )
    return result


def inlined(ops: Sequence[OperatorDef]) -> Ops:
    """Put each such operator's own operators in its place, where passes can see them."""
    found = lowered(ops)
    return [each for position, op in enumerate(ops) for each in found.get(position, [op])]


def inlined_net(net: NetDef) -> NetDef:
    """Do the same in a copy of a net. One without such operators is returned as it is."""
    if not _has_any(net.op):
        return net
    return NetDef(name=net.name, op=inlined(net.op), device_option=net.device_option)
