"""Stacked recurrent layers over padded sequences, [steps, batch, dim_in].

Layer K has the parameters `OUT_K_w`, `OUT_K_r` and `OUT_K_b`, laid out as its operator takes them.
States are [num_layers * directions, batch, dim_out], with the first layer's first.
"""

from collections.abc import Sequence
from typing import Any

from opreg.graph.blobs import Blob, BlobReference
from opreg.train.layers import simple
from opreg.train.layers.common import Init, add, bias, hidden, output, parameter
from opreg.train.model_helper import ModelHelper

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def _stack(
    model: ModelHelper,
    op_type: str,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    states: dict[str, Blob | None],
    *,
    lengths: Blob | None = None,
    num_layers: int = 1,
    bidirectional: bool = False,
    dropout: float = 0.0,
    is_test: bool = False,
    weight_init: Init = None,
    bias_init: Init = None,
    **kwargs: Any,
) -> tuple[BlobReference, ...]:
    if min(dim_in, dim_out, num_layers) < 1:
        raise ValueError(
            f"dim_in, dim_out and num_layers must be positive, got {dim_in}, {dim_out} and "
            f"{num_layers}"
        )
    net, out = model.net, output(model, blob_out)
    directions, width = 1 + bidirectional, _GATES[op_type] * dim_out
    if bidirectional:
        kwargs["direction"] = "bidirectional"
    weight_init = weight_init or ("UniformFill", {"min": -(dim_out**-0.5), "max": dim_out**-0.5})

    def by_layer(role: str) -> list[BlobReference]:
        return [hidden(out, f"{k}_{role}") for k in range(num_layers)]

    first: list[Sequence[Blob]] = []
    for name, state in states.items():
        first.append([""] * num_layers if state is None else by_layer(name + "0"))
        if state is not None:
            net.Split(state, first[-1], axis=0)
    last = [by_layer(name) for name in states]
    x = blob_in
    for k, y in enumerate([*by_layer("y")[:-1], out]):
        size = dim_in if k == 0 else directions * dim_out
        if k > 0 and dropout > 0 and not is_test:
            x = simple.dropout(model, x, hidden(out, f"{k}_kept"), ratio=dropout)
        inputs = [
            x,
            parameter(model, out + f"_{k}_w", [directions, width, size], weight_init),
            parameter(model, out + f"_{k}_r", [directions, width, dim_out], weight_init),
            bias(model, out + f"_{k}_b", [directions, 2 * width], bias_init),
            lengths or "",
            *(state[k] for state in first),
        ]
        saved = [] if is_test else [hidden(out, f"{k}_saved")]
        add(model, op_type, inputs, [y, *(state[k] for state in last), *saved], **kwargs)
        x = y
    finals = [
        net.Concat(parts, [out + f"_{name}", hidden(out, f"{name}_sizes")], axis=0)[0]
        for name, parts in zip(states, last, strict=True)
    ]
    return out, *finals


def lstm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    h0: Blob | None = None,
    c0: Blob | None = None,
    **kwargs: Any,
) -> tuple[BlobReference, ...]:
    """Add LSTM layers, and return the last one's outputs and the final states, `(y, h, c)`.

    Sequences are padded, as [steps, batch, dim_in]. Layer K has `OUT_K_w`, `OUT_K_r` and `OUT_K_b`.
    `lengths` gives each sequence's number of steps, `num_layers` stacks layers, `bidirectional`
    runs each both ways, and `dropout` is the ratio dropped between layers unless `is_test`.
    `weight_init` and `bias_init` are as in `fc`. Unless `is_test`, each layer also keeps its
    activations for the gradient.
    """
    return _stack(model, "LSTM", blob_in, blob_out, dim_in, dim_out, {"h": h0, "c": c0}, **kwargs)


def gru(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    h0: Blob | None = None,
    **kwargs: Any,
) -> tuple[BlobReference, ...]:
    """Add GRU layers, and return `(y, h)`. It takes the keywords of `lstm`."""
    return _stack(model, "GRU", blob_in, blob_out, dim_in, dim_out, {"h": h0}, **kwargs)


def rnn(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    h0: Blob | None = None,
    **kwargs: Any,
) -> tuple[BlobReference, ...]:
    """Add Elman layers, and return `(y, h)`. It takes the keywords of `lstm`, and `activation`."""
    return _stack(model, "RNN", blob_in, blob_out, dim_in, dim_out, {"h": h0}, **kwargs)
