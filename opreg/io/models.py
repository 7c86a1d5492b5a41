"""Whole models: the one place that turns files into weights and nets."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opreg.errors import Error
from opreg.graph.arguments import make_argument
from opreg.graph.constants import constant_fill
from opreg.graph.dataflow import all_operators, blobs_needed, net_inputs, written_blobs
from opreg.graph.schema import Effect, is_operator, schema_of
from opreg.graph.tensors import Array
from opreg.io.checkpoint.restoring import as_handle
from opreg.io.exported import Keys, exported_nets, read_meta_net
from opreg.io.files import MAX_MESSAGE_BYTES, about, require
from opreg.io.formats import Format, identify, identify_file
from opreg.io.messages import NetSource, load_net
from opreg.io.weights import WEIGHT_FORMATS, load_blobs, only_arrays
from opreg.proto.caffe2_pb2 import NetDef, OperatorDef
from opreg.runtime.workspace import Workspace

_OUTSIDE = Effect.EXTERNAL | Effect.COLLECTIVE  # A collective may load MPI.
_CHEAP_TO_COPY = 32 << 20


def _reaches_outside(op: OperatorDef) -> bool:
    schema = schema_of(op.type)
    switch = schema.traits.get("external_with")
    is_on = any(each.name == switch and (each.i or each.f) for each in op.arg)
    return is_on or bool(schema.effects & _OUTSIDE)


class Model(NamedTuple):
    """A net that makes the weights, and one that uses them."""

    init_net: NetDef
    predict_net: NetDef


@dataclass
class Parts:
    """A model as it was stored. Its init net runs once the `weights` are in place."""

    init_net: NetDef = field(default_factory=NetDef)
    predict_net: NetDef = field(default_factory=NetDef)
    weights: dict[str, Any] = field(default_factory=dict)

    def provided(self) -> set[str]:
        return {*self.weights, *written_blobs(self.init_net)}

    def inputs(self, given: Collection[str] = ()) -> list[str]:
        """Return the blobs that a caller feeds, which include those that one has `given`.

        They are those that the init net does not make, or marks as its own inputs. If that leaves
        none, it has filled a placeholder, which by Caffe2's custom is the first external input.
        """
        readable = net_inputs(self.predict_net)
        if unknown := set(given).difference(readable):
            raise Error(f"the model has no input '{min(unknown)}'; it takes {self.inputs()}")
        made = self.provided().difference(self.init_net.external_input)
        fed = set(blobs_needed(self.predict_net.op)).difference(made).union(given)
        return [name for name in readable if name in fed] or readable[:1]

    def missing_operators(self) -> list[str]:
        """Return the operator types that are not registered."""
        return [name for name in self._types() if not is_operator(name)]

    def external_operators(self) -> list[str]:
        """Return the operator types that touch files, run Python or talk to other processes."""
        ops = all_operators([*self.init_net.op, *self.predict_net.op])
        return sorted({op.type for op in ops if is_operator(op.type) and _reaches_outside(op)})

    def _types(self) -> list[str]:
        return sorted({op.type for op in all_operators([*self.init_net.op, *self.predict_net.op])})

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

    def initialize(self, allow_external: bool = False) -> Workspace:
        """Check the model, move its weights into a new workspace, and run its init net there."""
        self.check(allow_external)
        workspace = Workspace()
        for name in list(self.weights):
            value = self.weights.pop(name)
            # A copy starts on a cache line, and can be updated.
            if isinstance(value, np.ndarray) and (
                value.nbytes <= _CHEAP_TO_COPY or not value.flags.writeable
            ):
                workspace[name] = value
            else:
                workspace.share(name, as_handle(value))
        # A net holds two more copies of its arguments while it runs, so plain fills run one by one.
        ops = self.init_net.op
        is_plain = all(not op.input and not schema_of(op.type).effects for op in ops)
        is_on_host = not self.init_net.device_option.device_type
        for part in ops if is_plain and is_on_host else [self.init_net]:
            workspace.run(part)
        return workspace

    def to_model(self) -> Model:
        """Move the weights into the init net, so that only one at a time is held twice."""
        if not self.weights:
            return Model(self.init_net, self.predict_net)
        arrays, self.weights, init_net = only_arrays(self.weights), {}, NetDef(name="init")
        for name in list(arrays):
            init_net.op.append(weight_fill(name, arrays.pop(name)))
        init_net.MergeFrom(self.init_net)
        return Model(init_net, self.predict_net)


def load_model(*sources: NetSource) -> Model:
    """Return the model in one or two sources, in either order. Nothing is run.

    Two are a predict net, and an init net or a file of weights. One is an exported predictor, an
    ONNX model, or a net that needs no weights.
    """
    return load_parts(*sources).to_model()


def load_parts(*sources: Any) -> Parts:
    if not 1 <= len(sources) <= 2:
        raise Error(f"a model is one or two files, got {len(sources)}")
    if len(sources) == 1 and format_of(sources[0]) is Format.ONNX:
        require("onnx", "an ONNX model", extra="onnx")
        from opreg.onnx.importer.models import import_parts

        return import_parts(sources[0])
    files: list[Any] = [source for source in sources if holds_weights(source)]
    nets = [load_net(source) for source in sources if not holds_weights(source)]
    if len(files) == 2:
        raise Error("both files hold weights; one of them must be the predict net")
    if len(nets) == 2:
        first, second = nets
        swapped = _dependence(first, second) > _dependence(second, first)
        return Parts(second, first) if swapped else Parts(first, second)
    blobs = load_blobs(files[0]).blobs if files else {}
    weights = {name: blob for name, blob in blobs.items() if name != Keys.META_NET_DEF}
    if nets:
        return Parts(predict_net=nets[0], weights=weights)
    with about(files[0]):
        if Keys.META_NET_DEF not in blobs:
            raise Error("it holds only weights; give the predict net too")
        return Parts(*exported_nets(read_meta_net(blobs)), weights)


def format_of(source: object) -> Format | None:
    """Return the format of a file or of bytes, if it has a signature."""
    if not isinstance(source, (str, os.PathLike)):
        return identify(source) if isinstance(source, bytes) else None
    with about(source):
        return identify_file(source)


def holds_weights(source: object) -> bool:
    """Whether it is the path of a file of arrays, as opposed to a net."""
    return not isinstance(source, bytes) and format_of(source) in WEIGHT_FORMATS


def _dependence(net: NetDef, other: NetDef) -> tuple[bool, int]:
    """Greater for the predict net of a pair: it needs blobs, and the other net makes them."""
    needed = blobs_needed(net.op)
    return bool(needed), len(written_blobs(other).intersection(needed))


def weights_to_net(weights: Mapping[str, Any]) -> NetDef:
    """Return an init net that holds the arrays."""
    return Parts(weights=dict(weights)).to_model().init_net


def weight_fill(name: str, array: Array) -> OperatorDef:
    if not name:
        raise Error("an array has an empty name")
    if array.nbytes > MAX_MESSAGE_BYTES - 2**16:
        raise Error(
            f"'{name}' is over 2 GiB, which is too large for an init net; use a weight file"
        )
    if array.dtype != np.uint8:
        return constant_fill(name, array)
    args = [make_argument("shape", array.shape), make_argument("values", [array.tobytes()])]
    return OperatorDef(type="GivenTensorByteStringToUInt8Fill", output=[name], arg=args)
