"""Rules for the recurrent layers, whose weights are laid out as ONNX's are."""

import numpy as np

from opreg.onnx.exporter.builder import Graph, Value
from opreg.onnx.exporter.table import Call, rule


@rule("RNN", "GRU", "LSTM")
def layer(g: Graph, op: Call, x: Value, w: Value, r: Value, *rest: Value | None) -> list[Value]:
    bias, lengths, h0, c0, peepholes = (*rest, *[None] * 5)[:5]
    directions, _, hidden = r.example.shape
    g.sequence_batches.add(x.example.shape[1])
    y, *states = g.call(
        op.type,
        *(x, w, r, bias, lengths and g.cast(lengths, np.int32), h0, c0, peepholes),
        outputs=3 if op.type == "LSTM" else 2,
        hidden_size=hidden,
        direction=op.direction,
        linear_before_reset=op.linear_before_reset,
        activations=op.activation and [op.activation.capitalize()] * directions,
    )
    if lengths:  # ONNX Runtime gives zeros for the state after an empty sequence.
        empty = g.Unsqueeze(g.Equal(lengths, 0), [1])
        pairs = zip((h0, c0), states, strict=False)
        states = [g.Where(empty, first, last) if first else last for first, last in pairs]
    return [g.Reshape(g.transpose(y, [0, 2, 1, 3]), [0, 0, directions * hidden]), *states]
