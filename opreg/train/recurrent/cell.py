"""The interface of a recurrent cell, and the cells that are made of others."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, scoped_names
from opreg.graph.scope import NameScope
from opreg.train.layers import simple
from opreg.train.layers.defaults import with_defaults
from opreg.train.model_helper import ModelHelper
from opreg.train.recurrent.network import recurrent_net

States = Sequence[BlobReference]
ExtraInputs = Sequence[tuple[Blob, int]] | None  # Further inputs of a step, each with its size.


class CreatesStates(Protocol):
    def create_states(self, model: ModelHelper) -> Sequence[Blob]: ...


def _reference(blob: Blob) -> BlobReference:
    return BlobReference(scoped_names(blob)[0])


class RNNCell:
    """One step of a recurrent net. Its blobs and parameters are named under `name`.

    A subclass gives `apply_override` and `get_state_names_override`, and perhaps `prepare_input`.
    `initializer.create_states(model)` gives the first states when the caller does not.
    """

    def __init__(
        self,
        name: str | None = None,
        forward_only: bool = False,
        initializer: CreatesStates | None = None,
    ) -> None:
        self.name, self.forward_only, self.initializer = name, forward_only, initializer
        self.recompute_blobs: list[Blob] = []

    def scope(self, name: str) -> str:
        return name if self.name is None else f"{self.name}/{name}"

    def apply_override(self, model: ModelHelper, *args: Any, **kwargs: Any) -> States:
        """From `(model, input_t, seq_lengths, states, timestep)`, return the next states."""
        raise NotImplementedError(f"{type(self).__name__} must define apply_override")

    def get_state_names_override(self) -> Sequence[str]:
        """Return the names of the cell's states. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} must define get_state_names_override")

    def get_output_dim(self) -> int:
        """Return the width of the cell's output. A subclass defines this."""
        raise NotImplementedError(f"{type(self).__name__} must define get_output_dim")

    def get_state_names(self) -> Sequence[str]:
        return list(map(self.scope, self.get_state_names_override()))

    def get_output_state_index(self) -> int:
        """Return which of the states is the output."""
        return 0

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        """Add what does not depend on the states, and so can be done for all steps at once."""
        return input_blob

    def apply(
        self,
        model: ModelHelper,
        input_t: Blob,
        seq_lengths: Blob | None,
        states: Sequence[Blob],
        timestep: Blob,
    ) -> tuple[BlobReference, States]:
        """Add one step, and return its output and the next states."""
        after = self._apply(
            model, self.prepare_input(model, input_t), seq_lengths, states, timestep
        )
        return self._prepare_output(model, after), after

    def apply_over_sequence(
        self,
        model: ModelHelper,
        inputs: Blob,
        seq_lengths: Blob | None = None,
        initial_states: Sequence[Blob] | None = None,
        outputs_with_grads: Sequence[int] | None = None,
    ) -> tuple[BlobReference, States]:
        """Add every step. Return the outputs, and for each state all its values and its last."""
        if initial_states is None:
            with NameScope(self.name or ""):
                initial_states = self._create_states(model)
        names = self.get_state_names()
        if len(initial_states) != len(names):
            raise Error(
                f"the cell has {len(names)} states, but got {len(initial_states)} first ones"
            )
        sequence = self.prepare_input(model, inputs)
        step = ModelHelper(
            self.name, model.init_params, param_model=model, arg_scope=model.arg_scope
        )
        step.data_type = model.data_type
        input_t, timestep, *before = step.net.AddScopedExternalInputs(
            "input_t", "timestep", *(f"{name}_prev" for name in names)
        )
        after = self._apply(step, input_t, seq_lengths, before, timestep)
        step.net.AddExternalOutput(*after)
        results = recurrent_net(
            model.net,
            step.net,
            [(input_t, sequence)],
            list(zip(before, initial_states, strict=True)),
            dict(zip(before, after, strict=True)),
            timestep,
            self.name,
        )
        return self._prepare_output_sequence(model, results), results

    def _create_states(self, model: ModelHelper) -> Sequence[Blob]:
        if self.initializer is None:
            raise Error(f"{type(self).__name__} needs its first states, or an initializer")
        return self.initializer.create_states(model)

    # Caffe2's subclasses override these three, despite their names.

    def _apply(
        self,
        model: ModelHelper,
        input_t: Blob,
        seq_lengths: Blob | None,
        states: Sequence[Blob],
        timestep: Blob,
        extra_inputs: ExtraInputs = None,
    ) -> States:
        """Blobs that are given as strings belong to the caller's name scope, not to the cell's."""
        lengths = None if seq_lengths is None else _reference(seq_lengths)
        args = [_reference(input_t), lengths, list(map(_reference, states)), _reference(timestep)]
        extra = extra_inputs and [(_reference(blob), size) for blob, size in extra_inputs]
        takes_extra = "extra_inputs" in inspect.signature(self.apply_override).parameters
        with NameScope(self.name or ""):
            return self.apply_override(model, *args, *([extra] if takes_extra else []))

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        return states[self.get_output_state_index()]

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        return state_outputs[2 * self.get_output_state_index()]


class DropoutCell(RNNCell):
    """Another cell, with dropout on its output but not on its states."""

    def __init__(
        self,
        internal_cell: RNNCell,
        dropout_ratio: float | None = None,
        use_cudnn: bool = False,
        *,
        is_test: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.initializer = self.initializer or internal_cell.initializer
        self.internal_cell, self.dropout_ratio, self.is_test = internal_cell, dropout_ratio, is_test
        for method in (
            "prepare_input",
            "get_output_state_index",
            "get_state_names",
            "get_output_dim",
            "_apply",
        ):
            setattr(self, method, getattr(internal_cell, method))
        self._uses = 0

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        return self._dropped(model, self.internal_cell._prepare_output(model, states))

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        output = self.internal_cell._prepare_output_sequence(model, state_outputs)
        return self._dropped(model, output)

    def _dropped(self, model: ModelHelper, x: BlobReference) -> BlobReference:
        if not self.dropout_ratio or self.forward_only:
            return x
        name, self._uses = f"{x}_with_dropout_mask{self._uses}", self._uses + 1
        with NameScope(self.name or ""):
            dropped: BlobReference = with_defaults(simple.dropout)(
                model, x, name, ratio=float(self.dropout_ratio), is_test=self.is_test
            )
        return dropped


class MultiRNNCell(RNNCell):
    """Cells that each feed the next. Those in `residual_output_layers` add their input back."""

    def __init__(
        self,
        cells: Sequence[RNNCell],
        residual_output_layers: Sequence[int] | None = None,
        **kwargs: Any,
    ) -> None:
        if not cells:
            raise Error("a MultiRNNCell needs at least one cell")
        super().__init__(**kwargs)
        self.initializer = self.initializer or self
        self.cells, self.residual_output_layers = cells, residual_output_layers or []

    def _by_layer(self, states: Sequence[Any], each: int = 1) -> list[Sequence[Any]]:
        left = iter(states)
        return [
            [next(left) for _ in cell.get_state_names() for _ in range(each)] for cell in self.cells
        ]

    def create_states(self, model: ModelHelper) -> Sequence[Blob]:
        states: list[Blob] = []
        for i, cell in enumerate(self.cells):
            with NameScope(f"layer_{i}"), NameScope(cell.name or ""):
                states += cell._create_states(model)
        return states

    def get_state_names(self) -> Sequence[str]:
        return [
            f"{self.name}/layer_{i}/{name}"
            for i, cell in enumerate(self.cells)
            for name in cell.get_state_names()
        ]

    def get_output_state_index(self) -> int:
        earlier = sum(len(cell.get_state_names()) for cell in self.cells[:-1])
        return earlier + self.cells[-1].get_output_state_index()

    def get_output_dim(self) -> int:
        return self.cells[-1].get_output_dim()

    def prepare_input(self, model: ModelHelper, input_blob: Blob) -> Blob:
        x = _reference(input_blob)
        with NameScope(self.name or ""):
            return self.cells[0].prepare_input(model, x)

    def apply_override(
        self,
        model: ModelHelper,
        input_t: BlobReference,
        seq_lengths: BlobReference | None,
        states: States,
        timestep: BlobReference,
        extra_inputs: ExtraInputs = None,
    ) -> States:
        x, results = input_t, list[BlobReference]()
        for i, (cell, before) in enumerate(zip(self.cells, self._by_layer(states), strict=True)):
            with NameScope(f"layer_{i}"):
                prepared, extra = (cell.prepare_input(model, x), None) if i else (x, extra_inputs)
                after = cell._apply(model, prepared, seq_lengths, before, timestep, extra)
                results += after
                if i < len(self.cells) - 1:
                    y, is_residual = cell._prepare_output(model, after), self._is_residual(i)
                    x = (
                        model.net.Sum([y, x], self.scope(f"residual_output_{i}"))
                        if is_residual
                        else y
                    )
        return results

    def _is_residual(self, layer: int) -> bool:
        return layer > 0 and layer in self.residual_output_layers

    def _output(self, model: ModelHelper, states: States, of_sequence: bool) -> BlobReference:
        """The last layer's, and those of the layers that residual connections carry to it."""
        first = len(self.cells) - 1
        while self._is_residual(first):
            first -= 1
        layers = list(zip(self.cells, self._by_layer(states, 1 + of_sequence), strict=True))[first:]
        parts = [
            (cell._prepare_output_sequence if of_sequence else cell._prepare_output)(model, own)
            for cell, own in layers
        ]
        name = self.scope("residual_output_sequence" if of_sequence else "residual_output")
        return parts[0] if len(parts) == 1 else model.net.Sum(parts, name)

    def _prepare_output(self, model: ModelHelper, states: States) -> BlobReference:
        return self._output(model, states, of_sequence=False)

    def _prepare_output_sequence(self, model: ModelHelper, state_outputs: States) -> BlobReference:
        return self._output(model, state_outputs, of_sequence=True)
