"""A RecurrentNetwork of plain LSTM and GRU cells as RecurrentSteps, a whole layer at a time."""

from typing import Any, NamedTuple

from opreg.graph.ir import Node, Value
from opreg.graph.recurrence.loop import first_state
from opreg.graph.recurrence.network import Alias, Network


class _Layer(NamedTuple):
    x: Value  # The input's share of the gates.
    products: list[Node]  # The FC of each part of the gates.
    states: list[str]
    lengths: Value | None
    args: dict[str, Any]
    inner: list[Node]  # All of its nodes but the unit.


class _Unlike(Exception):
    """The step is not of the form that was expected."""


def _expect(condition: object) -> None:
    if not condition:
        raise _Unlike


def _is_fc(node: Node, network: Network) -> bool:
    """Whether it multiplies each row of a step by the same weights."""
    plain = node.type == "FC" and (node.arg("axis"), node.arg("axis_w")) == (2, 1)
    return plain and network.invariants.issuperset(node.inputs[1:])


class _Matcher:
    """Walks back from an LSTMUnit or a GRUUnit, through what `rnn_cell` puts before it."""

    def __init__(self, network: Network, producers: dict[Value, Node]) -> None:
        self._network, self._producers = network, producers
        self._inner: list[Node] = []

    def _writer(self, value: Value, op_type: str, inputs: int) -> Node:
        node = self._producers.get(value)
        if node is None or (node.type, len(node.inputs)) != (op_type, inputs):
            raise _Unlike
        self._inner.append(node)
        return node

    def _product(self, value: Value, of: Value | None = None) -> Node:
        fc = self._writer(value, "FC", 3)
        _expect(_is_fc(fc, self._network) and of in (None, fc.inputs[0]))
        return fc

    def _state(self, before: Value, after: Value) -> str:
        loaded = {link[1:] for link, x in self._network.loads.items() if x is before}
        stored = {link[1:] for link, y in self._network.stores.items() if y is after}
        for state in self._network.states:
            if (loaded, stored) == ({(state, 0, 1)}, {(state, 1, 1)}):
                return state
        raise _Unlike

    def _gru(self, h: Value, gates: Value) -> tuple[Value, list[Node], bool]:
        """Return the input, the products, and whether the last comes before the reset gate."""
        joined = self._writer(gates, "Concat", 3)
        sums = [self._writer(gate, "Sum", 2) for gate in joined.inputs]
        split = self._writer(sums[0].inputs[1], "Split", 1)
        _expect(split.outputs == [each.inputs[1] for each in sums])
        _expect(split.args == joined.args == {"axis": 2})
        products = [self._product(each.inputs[0], h) for each in sums[:2]]
        past = sums[2].inputs[0]
        if linear_first := past in self._producers and self._producers[past].type == "Mul":
            reset = self._writer(past, "Mul", 2)
            products.append(self._product(reset.inputs[1], h))
        else:
            products.append(self._product(past))
            reset = self._writer(products[2].inputs[0], "Mul", 2)
            _expect(reset.inputs[1] is h)
        _expect(self._writer(reset.inputs[0], "Sigmoid", 1).inputs[0] is joined.inputs[0])
        return split.inputs[0], products, linear_first

    def layer(self, unit: Node) -> _Layer:
        count = 2 if unit.type == "LSTMUnit" else 1
        inputs = count + 2 + bool(unit.arg("sequence_lengths"))
        _expect((len(unit.inputs), len(unit.outputs)) == (inputs, count))
        h, (gates, *lengths, timestep) = unit.inputs[0], unit.inputs[count:]
        _expect(timestep is self._network.timestep and self._network.invariants >= set(lengths))
        states = list(map(self._state, unit.inputs[:count], unit.outputs))
        args = {name: unit.arg(name) for name in ("forget_bias", "drop_states")}
        if unit.type == "LSTMUnit":
            product, x = self._writer(gates, "Sum", 2).inputs
            products = [self._product(product, h)]
        else:
            x, products, args["linear_before_reset"] = self._gru(h, gates)
            args["cell"] = "GRU"
        return _Layer(x, products, states, lengths[0] if lengths else None, args, self._inner)


def _row_inputs(node: Node, network: Network) -> list[Value]:
    """Return the inputs that may be whole sequences in place of steps, if the node allows that."""
    if _is_fc(node, network) or node.type == "Dropout":
        return node.inputs[:1]
    return node.inputs if node.type == "Sum" or node.has("pointwise") else []


def _add_layer(network: Network, layer: _Layer, x: Value, training: bool) -> list[Value]:
    """Return the values of each state at all steps, and then its last."""
    g, has_cell = network.g, len(layer.states) == 2
    weights = [
        g.Concat(*parts, axis=0) if len(parts) > 1 else parts[0]
        for parts in zip(*(fc.inputs[1:] for fc in layer.products), strict=True)
    ]
    h = first_state(network, layer.states[0])
    c = first_state(network, layer.states[1]) if has_cell else None
    wanted = [True, has_cell, True, has_cell, training]
    outputs = g.RecurrentSteps(x, *weights, h, c, layer.lengths, outputs=wanted, **layer.args)
    return list(filter(None, outputs[:4]))


def _add_layers(network: Network, training: bool) -> dict[Alias, Value]:
    g, nodes = network.g, network.step.nodes
    producers = {y: node for node in nodes for y in node.outputs}
    units = (node for node in nodes if node.type in ("LSTMUnit", "GRUUnit"))
    layers = {unit: _Matcher(network, producers).layer(unit) for unit in units}
    inner = {node for layer in layers.values() for node in layer.inner}
    covered = sorted(state for layer in layers.values() for state in layer.states)
    _expect(layers and covered == sorted(network.states) and len(network.stores) == len(covered))
    whole = (network.sequence.name, 0, 1)
    sequences = {x: network.sequence for link, x in network.loads.items() if link[1:] == whole}
    results: dict[tuple[str, int], Value] = {}
    for node in (node for node in nodes if node not in inner):
        layer = layers.get(node)
        rows = [layer.x] if layer else _row_inputs(node, network)
        _expect(rows and sequences.keys() >= set(rows))
        if layer:
            outputs = _add_layer(network, layer, sequences[layer.x], training)
            keys = [(state, offset) for offset in (1, -1) for state in layer.states]
            results.update(zip(keys, outputs, strict=True))
        else:
            outputs = [y and g.value(node.type) for y in node.outputs]
            inputs = [sequences.get(x, x) for x in node.inputs]
            g.block.nodes.append(Node(node.type, inputs, outputs, node.args, node.origin))
        sequences.update(zip(node.outputs, outputs, strict=False))
    _expect(all((alias.state, alias.offset) in results for alias in network.aliases))
    return {alias: results[alias.state, alias.offset] for alias in network.aliases}


def as_layers(network: Network, training: bool) -> dict[Alias, Value] | None:
    """Add the operators, and return the value of each output; or None, if the step is another."""
    try:
        with network.g.nested() as block:
            results = _add_layers(network, training)
    except _Unlike:
        return None
    network.g.block.nodes += block.nodes
    return results
