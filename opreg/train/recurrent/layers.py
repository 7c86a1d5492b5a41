"""LSTM, GRU and Elman cells, and layers of them. Their blobs have the names that Caffe2's had."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, ScopedBlobReference
from opreg.train.initializers import Initializer
from opreg.train.layers import dense
from opreg.train.layers.common import parameter
from opreg.train.layers.defaults import with_defaults
from opreg.train.model_helper import ModelHelper
from opreg.train.recurrent.cell import ExtraInputs, MultiRNNCell, RNNCell, States

_fc: Callable[..., BlobReference] = functools.partial(with_defaults(dense.fc), axis=2)


class LSTMInitializer:
    """First states that are trained parameters, and start as zeros."""

    def __init__(self, hidden_size: int) -> None:
        self.hidden_size = hidden_size

    def create_states(self, model: ModelHelper) -> Sequence[Blob]:
        zeros = Initializer("ConstantFill", value=0.0)
        return [
            parameter(
                model,
                ScopedBlobReference(f"initial_{name}_state"),
                [self.hidden_size],
                zeros,
                tag=None,
            )
            for name in ("hidden", "cell")
        ]


class _GatedCell(RNNCell):
    """A cell whose input is projected onto its gates, by the layer `i2h`, before the steps."""

    gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float = 0.0,
        memory_optimization: bool = False,
        drop_states: bool = False,
        **kwargs: Any,
    ) -> None:
        if min(input_size, hidden_size) < 1:
            raise Error(f"a cell's sizes must be positive, got {input_size} and {hidden_size}")
        super().__init__(**kwargs)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.forget_bias, self.drop_states = float(forget_bias), drop_states
        self.memory_optimization, self.gates_size = memory_optimization, self.gates * hidden_size

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        return _fc(model, input_blob, self.scope("i2h"), self.input_size, self.gates_size)

    def get_output_dim(self) -> int:
        return self.hidden_size

    def get_state_names_override(self) -> Sequence[str]:
        return ["hidden_t"]

    def _unit(
        self,
        model: ModelHelper,
        op_type: str,
        inputs: States,
        outputs: Sequence[str],
        lengths: BlobReference | None,
        timestep: BlobReference,
    ) -> Any:
        return model.net.add_operator(
            op_type,
            [*inputs, *([] if lengths is None else [lengths]), timestep],
            outputs,
            forget_bias=self.forget_bias,
            drop_states=self.drop_states,
            sequence_lengths=lengths is not None,
        )


class LSTMCell(_GatedCell):
    """Its states are the hidden and the cell state, and its gates i, f, o and g in that order."""

    gates = 4

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initializer = self.initializer or LSTMInitializer(self.hidden_size)

    def get_state_names_override(self) -> Sequence[str]:
        return ["hidden_t", "cell_t"]

    def get_input_params(self) -> dict[str, str]:
        return {"weights": self.scope("i2h_w"), "biases": self.scope("i2h_b")}

    def get_recurrent_params(self) -> dict[str, str]:
        return {"weights": self.scope("gates_t_w"), "biases": self.scope("gates_t_b")}

    def apply_override(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: States,
        timestep: BlobReference,
        extra_inputs: ExtraInputs = None,
    ) -> States:
        x, size = states[0], self.hidden_size
        if extra_inputs:
            parts = [x, *(blob for blob, _ in extra_inputs)]
            x = model.net.Concat(parts, ["gates_concatenated_input_t", "_sizes"], axis=2)[0]
            size += sum(each for _, each in extra_inputs)
        gates = _fc(model, x, "gates_t", size, self.gates_size)
        model.net.Sum([gates, input_t], gates)
        names = ["hidden_state", "cell_state"]
        after: States = self._unit(
            model, "LSTMUnit", [*states, gates], names, seq_lengths, timestep
        )
        return after


class GRUCell(_GatedCell):
    """With `linear_before_reset`, the reset gate scales the product, as in PyTorch, and not h."""

    gates = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        forget_bias: float = 0.0,
        memory_optimization: bool = False,
        drop_states: bool = False,
        linear_before_reset: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            input_size, hidden_size, forget_bias, memory_optimization, drop_states, **kwargs
        )
        self.linear_before_reset = linear_before_reset

    def apply_override(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: States,
        timestep: BlobReference,
    ) -> States:
        net, (h,) = model.net, states

        def product(x: BlobReference, gate: str) -> BlobReference:
            return _fc(model, x, f"{gate}_gate_t", self.hidden_size, self.hidden_size)

        given = net.Split(input_t, ["input_t_reset", "input_t_update", "input_t_output"], axis=2)
        reset, update = product(h, "reset"), product(h, "update")
        net.Sum([reset, given[0]], reset)
        net.Sum([update, given[1]], update)
        opened = net.Sigmoid(reset, "reset_gate_t_sigmoid")
        if self.linear_before_reset:
            past = net.Mul([opened, product(h, "output")], "output_gate_t_mul")
        else:
            past = product(net.Mul([opened, h], "modified_hidden_t_prev"), "output")
        candidate = net.Sum([past, given[2]], "output_gate_t_summed")
        gates, _ = net.Concat([reset, update, candidate], ["gates_t", "_gates_t_sizes"], axis=2)
        return [self._unit(model, "GRUUnit", [h, gates], ["hidden_t"], seq_lengths, timestep)]


class BasicRNNCell(_GatedCell):
    """An Elman cell, whose `activation` is "tanh" or "relu"."""

    def __init__(self, *args: Any, activation: str | None = None, **kwargs: Any) -> None:
        if activation not in ("tanh", "relu"):
            raise Error(f"a BasicRNNCell's activation is 'tanh' or 'relu', got {activation!r}")
        super().__init__(*args, **kwargs)
        self.activation: str = activation

    def apply_override(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: States,
        timestep: BlobReference,
    ) -> States:
        net, (h,) = model.net, states
        gates = _fc(model, h, "gates_t", self.hidden_size, self.hidden_size)
        y = net.add_operator(self.activation.title(), net.Sum([gates, input_t], gates), "hidden_t")
        if seq_lengths is None:
            return [y]
        running = net.GT([net.CastLike([seq_lengths, timestep], "lengths"), timestep], "running")
        mask = net.ExpandDims(running, "mask", dims=[1])
        ended = net.ConstantFill(h, "zeros", value=0.0, like_input=1) if self.drop_states else h
        return [net.Where([mask, y, ended], "hidden_valid" if self.drop_states else y)]


def layers_of(
    cell_class: Callable[..., RNNCell],
    model: ModelHelper,
    input_blob: Blob,
    seq_lengths: Blob | None,
    initial_states: Sequence[Blob] | None,
    dim_in: int,
    dim_out: int | Sequence[int],
    scope: str | None = None,
    outputs_with_grads: Sequence[int] = (0,),
    return_params: bool = False,
    memory_optimization: bool = False,
    forget_bias: float = 0.0,
    forward_only: bool = False,
    drop_states: bool = False,
    return_last_layer_only: bool = True,
    static_rnn_unroll_size: int | None = None,
    **cell_kwargs: Any,
) -> tuple[Any, ...]:
    """Add a layer for each size in `dim_out`, over sequences that are [steps, batch, dim_in].

    Returns, for each state of the last layer, its values at all steps and its last: for an LSTM,
    `(h_all, h_last, c_all, c_last)`. `initial_states` lists those of every layer. A sequence that
    has reached its length keeps its states, or with `drop_states` gets zeros. `outputs_with_grads`,
    `memory_optimization` and `static_rnn_unroll_size` change nothing.
    """
    sizes = list(dim_out) if isinstance(dim_out, Sequence) else [dim_out]
    cells = [
        cell_class(
            input_size=size_in,
            hidden_size=size,
            forget_bias=forget_bias,
            memory_optimization=memory_optimization,
            drop_states=drop_states,
            name=scope if len(sizes) == 1 else None,
            forward_only=forward_only,
            **cell_kwargs,
        )
        for size_in, size in zip([dim_in, *sizes], sizes, strict=False)
    ]
    cell = cells[0] if len(cells) == 1 else MultiRNNCell(cells, name=scope)
    if return_params and not isinstance(cell, LSTMCell):
        raise Error("return_params is for a single layer of LSTM")
    _, states = cell.apply_over_sequence(model, input_blob, seq_lengths, initial_states)
    if return_last_layer_only:
        states = states[-2 * len(cells[-1].get_state_names()) :]
    if return_params and isinstance(cell, LSTMCell):
        return *states, {"input": cell.get_input_params(), "recurrent": cell.get_recurrent_params()}
    return tuple(states)


LSTM = functools.partial(layers_of, LSTMCell)
GRU = functools.partial(layers_of, GRUCell)
BasicRNN = functools.partial(layers_of, BasicRNNCell)
