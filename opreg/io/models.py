"""Whole models: the one place that turns files into an init net and a predict net."""

import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.graph.arguments import make_argument
from opreg.graph.constants import constant_fill
from opreg.graph.schema import Effect, is_operator, schema_of
from opreg.graph.tensors import Array
from opreg.inference import predictor
from opreg.io.exported import Keys, exported_nets, read_meta_net
from opreg.io.files import MAX_MESSAGE_BYTES, about
from opreg.io.formats import identify_file
from opreg.io.messages import NetSource, all_operators, check_names, load_net, save_net
from opreg.io.weights import WEIGHT_FORMATS, load_weights
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef

__all__ = ["Model", "Predictor", "load_model", "load_net", "save_net"]


_OUTSIDE = Effect.EXTERNAL | Effect.COLLECTIVE  # A collective may load MPI.


class Model(NamedTuple):
    """A net that makes the weights, and one that uses them."""

    init_net: NetDef
    predict_net: NetDef

    def inputs(self, given: Collection[str] = ()) -> list[str]:
        """Return the blobs that a caller feeds, which include those that one has `given`.

        They are those that the init net does not make, or marks as its own inputs. If that leaves
        none, it has filled a placeholder, which by Caffe2's custom is the first external input.
        """
        given, needed = dict.fromkeys(given), dict.fromkeys(blobs_needed(self.predict_net.op))
        readable = dict.fromkeys(self.predict_net.external_input) | needed
        made = {y for op in self.init_net.op for y in op.output} - {*self.init_net.external_input}
        inputs = [x for x in readable if x in given or (x in needed and x not in made)]
        if unknown := [name for name in given if name not in readable]:
            raise Error(f"the model has no input '{unknown[0]}'; it takes {self.inputs()}")
        return inputs or list(readable)[:1]

    def missing_operators(self) -> list[str]:
        """Return the operator types that are not registered."""
        return [name for name in self._types() if not is_operator(name)]

    def external_operators(self) -> list[str]:
        """Return the operator types that touch files, run Python or talk to other processes."""
        known = filter(is_operator, self._types())
        return [name for name in known if schema_of(name).effects & _OUTSIDE]

    def check(self, allow_external: bool = False) -> None:
        """Raise unless every operator exists and is allowed, those of nested nets included."""
        if missing := self.missing_operators():
            if len(missing) == 1:
                schema_of(missing[0])  # Raises, with the nearest name.
            raise Error(f"the model uses operators that opreg lacks: {', '.join(missing)}")
        if not allow_external and (external := self.external_operators()):
            raise Error(
                f"the model uses {', '.join(external)}, which can reach files, Python or other "
                "processes; if you trust it, pass allow_external=True (--allow-external)"
            )

    def _types(self) -> list[str]:
        return sorted({op.type for net in self for op in all_operators(net.op)})


def load_model(*sources: NetSource) -> Model:
    """Return the model in one or two sources, in either order. Nothing is run.

    Two are a predict net, and an init net or a file of weights. One is an exported predictor, or
    a net that needs no weights.
    """
    if not 1 <= len(sources) <= 2:
        raise Error(f"a model is one or two files, got {len(sources)}")
    parts = [_load_part(source) for source in sources]
    weights = [part for part in parts if isinstance(part, dict)]
    nets = [part for part in parts if isinstance(part, NetDef)]
    if len(nets) == 2:
        first, second = nets
        swapped = _dependence(first, second) > _dependence(second, first)
        return Model(second, first) if swapped else Model(first, second)
    if nets:
        return Model(weights_to_net(weights[0]) if weights else NetDef(), nets[0])
    if len(weights) == 2:
        raise Error("both files hold weights; one of them must be the predict net")
    with about(str(sources[0])):
        if Keys.META_NET_DEF not in weights[0]:
            raise Error("it holds only weights; give the predict net too")
        return exported_model(weights[0])


def exported_model(blobs: Mapping[str, Array]) -> Model:
    """Return the model among the blobs of a database that `predictor_exporter` wrote."""
    setup, predict_net = exported_nets(read_meta_net(blobs))
    check_names(setup)
    check_names(predict_net)
    init_net = weights_to_net(blobs)
    init_net.MergeFrom(setup)
    return Model(init_net, predict_net)


def holds_weights(source: object) -> bool:
    """Whether it is the path of a file of arrays, as opposed to a net."""
    if not isinstance(source, (str, os.PathLike)):
        return False
    with about(source):
        return identify_file(source) in WEIGHT_FORMATS


def _load_part(source: Any) -> NetDef | dict[str, Array]:
    return load_weights(source) if holds_weights(source) else load_net(source)


def blobs_needed(ops: Iterable[OperatorDef]) -> list[str]:
    """Return the blobs that are read before they are written."""
    needed: dict[str, None] = {}
    written = {""}
    for op in ops:
        needed.update({name: None for name in op.input if name not in written})
        written.update(op.output)
    return list(needed)


def _dependence(net: NetDef, other: NetDef) -> tuple[bool, int]:
    """Greater for the predict net of a pair: it needs blobs, and the other net makes them."""
    needed = set(blobs_needed(net.op))
    return bool(needed), len(needed.intersection(y for op in other.op for y in op.output))


def weights_to_net(weights: Mapping[str, Array]) -> NetDef:
    """Return an init net that holds the arrays."""
    net = NetDef(name="init")
    for name, array in weights.items():
        if not name:
            raise Error("an array has an empty name")
        if name != Keys.META_NET_DEF:
            net.op.append(weight_fill(name, array))
    return net


def weight_fill(name: str, array: Array) -> OperatorDef:
    if array.nbytes > MAX_MESSAGE_BYTES - 2**16:
        raise Error(f"'{name}' is over 2 GiB, which is too large for an init net; use Load")
    if array.dtype != np.uint8:
        return constant_fill(name, array)
    args = [make_argument("shape", array.shape), make_argument("values", [array.tobytes()])]
    return OperatorDef(type="GivenTensorByteStringToUInt8Fill", output=[name], arg=args)


class Predictor(predictor.Predictor):
    """A model ready to run. It takes what `load_model` does: paths, bytes, NetDefs or Nets.

    A model is data: operators that touch files or run Python are refused without `allow_external`.
    """

    def __init__(
        self,
        init_net: NetSource,
        predict_net: NetSource | None = None,
        *,
        allow_external: bool = False,
        **options: Any,
    ) -> None:
        model = load_model(init_net) if predict_net is None else load_model(init_net, predict_net)
        model.check(allow_external)
        super().__init__(model.init_net, model.predict_net, **options)
