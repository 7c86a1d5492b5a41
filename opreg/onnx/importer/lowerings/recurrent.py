"""RNN, GRU and LSTM."""

from typing import Any

from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, Results, lowering
from opreg.onnx.tensors import Unsupported

_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _options(n: Node, directions: int) -> dict[str, Any]:
    for name in ("clip", "input_forget"):
        if n[name]:
            raise Unsupported(name)
    usual = _ACTIVATIONS[n.type] * directions
    given = [name.lower() for name in n["activations"] or usual][: len(usual)]
    if n.type == "RNN" and set(given) == {"relu"}:
        return {"activation": "relu"}
    if given != usual:
        raise Unsupported(f"the activations {'/'.join(given)}")
    return {"linear_before_reset": n["linear_before_reset"]}


@lowering("RNN", "GRU", "LSTM", since=7)
def recurrent(g: Builder, n: Node) -> Results:
    directions = 2 if n["direction"] == "bidirectional" else 1
    inputs, batch_first = list(n.inputs), n["layout"]
    for i in (0, 5, 6) if batch_first else ():  # X and the first states.
        if i < len(inputs) and inputs[i]:
            inputs[i] = g.Transpose(inputs[i], axes=[1, 0, 2])
    options = _options(n, directions) | {"direction": n["direction"]}
    y, *states = g.call(n.type, *inputs, outputs=max(len(n.outputs), 1), **options)
    y = g.reshape(y, g.dims(y, 0, 2), directions, g.dim(inputs[2], 2))
    if batch_first:
        return [g.Transpose(y, axes=[1, 0, 2, 3])] + [
            g.Transpose(h, axes=[1, 0, 2]) for h in states
        ]
    return [g.Transpose(y, axes=[0, 2, 1, 3]), *states]
