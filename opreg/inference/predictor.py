"""Serving a model: an init net that makes the weights, and a predict net that uses them."""

import contextlib
import ctypes
import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.graph.blobs import Blobs, as_list, blob_name
from opreg.graph.dataflow import all_operators, net_inputs, net_outputs, written_blobs
from opreg.graph.shapes import Known, TensorType, infer_operator
from opreg.graph.signature import declared_inputs
from opreg.inference.optimizing import check_net, rewrite
from opreg.inference.passes.graph import is_transparent
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.workspace import Workspace


def _make_weights(init_net: NetDef) -> Workspace:
    weights = Workspace()
    # A net holds two more copies of its arguments while it runs, so plain fills run one by one.
    one_by_one = all(op.type.startswith(("GivenTensor", "ConstantFill")) for op in init_net.op)
    for part in init_net.op if one_by_one else [init_net]:
        weights.run(part)
    return weights


def _release_free_memory() -> None:
    """Make glibc give back the gaps that loading left between the weights in its heap."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class _Session:
    """One thread's blobs. The weights are shared with the others, unless the net changes them."""

    def __init__(self, net: NetDef, weights: Workspace) -> None:
        self.weights, self.workspace = weights, Workspace()
        self.workspace.warned_of_fallback = True  # Checking the net did.
        self.overridden: set[str] = set()
        aliased = {name for op in all_operators(net.op) if op.type == "Alias" for name in op.input}
        self._private = written_blobs(net) | aliased
        for name in net_inputs(net):
            self.workspace.declare(name)
        for name in weights:
            self.restore(name)
        self.net = self.workspace.create_net(net)

    def restore(self, name: str) -> None:
        tensor = self.weights.tensor(name)
        self.workspace.share(name, tensor.clone() if name in self._private else tensor)


class Predictor:
    """Runs the init net once, and the predict net on each call.

    Threads may call `run` at the same time, and share one copy of the weights. A workspace in
    place of the init net holds them already, and is taken over.

    The net is optimized for the given `inputs`, or else for those of the first call: an init net
    may fill placeholders for them, so only then is it known which blobs are weights.

    An input must have the sizes that an ONNX model declares for it on every axis but the first,
    unless `free_axes` is set.
    """

    def __init__(
        self,
        init_net: NetDef | Workspace,
        predict_net: NetDef,
        *,
        inputs: Blobs = None,
        outputs: Blobs = None,
        optimize: bool = True,
        winograd: bool = True,
        free_axes: bool = False,
    ) -> None:
        if not predict_net.op:
            raise Error("the predict net is empty: it has no operators")
        self._written = NetDef.FromString(predict_net.SerializeToString())
        self._weights = _make_weights(init_net) if isinstance(init_net, NetDef) else init_net
        self._readable = net_inputs(predict_net)
        self._feedable = set(self._readable)
        used = {name for op in all_operators(predict_net.op) for name in op.input}
        self._required = [x for x in self._readable if x in used and x not in self._weights]
        self.inputs = self._required if inputs is None else list(map(blob_name, as_list(inputs)))
        self.outputs = list(map(blob_name, as_list(outputs) or net_outputs(predict_net)))
        self._types: dict[str, Known] = {}
        for name in self._weights:
            tensor = self._weights.tensor(name)
            self._types[name] = TensorType(tensor.data_type, tensor.shape)
        self._declared, self._free_axes = declared_inputs(predict_net), free_axes
        self._baked: set[str] = set()
        self._winograd, self._served = winograd, False
        self._lock, self._sessions = new_lock(), threading.local()
        transparent = is_transparent(predict_net)
        keep = set(self.outputs) - set(self._weights) if transparent else ()
        check_net(predict_net, keep, self._weights.warned_of_fallback)
        self._net = None if optimize and transparent else self._written
        if inputs is not None:
            self._check_names(dict.fromkeys(self.inputs))
            self._prepare(self.inputs)

    def _prepare(self, fed: Collection[str]) -> NetDef:
        with self._lock:
            if self._net is None:
                self._net, self._baked, _ = rewrite(
                    self._written,
                    self._weights,
                    fed,
                    self.outputs,
                    winograd=self._winograd,
                    consume=True,
                )
            return self._net

    @property
    def net(self) -> NetDef:
        """The net that runs."""
        return self._prepare(self.inputs or self._readable[:1])

    def _check_names(self, names: Collection[str]) -> None:
        for name in names:
            if name not in self._feedable:
                raise Error(f"the model has no input '{name}'; it takes {self.inputs}")
        for name in self._required:
            if name not in names:
                raise Error(f"the input '{name}' is missing; the model takes {self._required}")

    def _name_inputs(self, values: Sequence[Any] | Mapping[Any, Any]) -> dict[str, Any]:
        if isinstance(values, Mapping):
            return {blob_name(name): value for name, value in values.items()}
        if not isinstance(values, Sequence):  # An array would be taken for a list of its rows.
            raise Error(f"the inputs go in a list or a dict, got {type(values).__name__}")
        # Placeholders for the real inputs come first among the net's inputs.
        names = self.inputs if len(values) == len(self.inputs) else self._readable
        if not len(self.inputs) <= len(values) <= len(names):
            raise Error(f"the model takes the inputs {self.inputs}, got {len(values)} values")
        return dict(zip(names, values, strict=False))

    def _feed(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> _Session:
        named = self._name_inputs(inputs)
        self._check_names(named)
        session: _Session | None = getattr(self._sessions, "mine", None)
        if session is None:
            session = self._sessions.mine = _Session(self._prepare(named), self._weights)
            if not self._served:
                self._served = True
                _release_free_memory()
        if not self._baked.isdisjoint(named):
            raise Error(
                f"cannot feed '{min(self._baked.intersection(named))}': it was taken for a "
                "weight, and built into the optimized net. Name it in Predictor's `inputs`"
            )
        # A value that is fed over a weight lasts for one call.
        for name in session.overridden - named.keys():
            if name in self._weights:
                session.restore(name)
        session.overridden = set(named)
        for name, value in named.items():
            session.workspace[name] = value
            if declared := self._declared.get(name):
                declared.check_shape(name, session.workspace.tensor(name).shape, self._free_axes)
        return session

    def _raise_shape_error(self, session: _Session) -> None:
        """Raise in terms of the net as it was written, if shapes and types explain a failure."""
        known = dict(self._types)
        known.update({name: session.workspace.tensor(name) for name in session.overridden})
        for position, op in enumerate(self._written.op):
            try:
                results = infer_operator(op, [known.get(name) for name in op.input])
            except Error as error:
                cause = str(error).removeprefix(f"{op.type}: ")
                place = f"operator {position} of net '{self._written.name}'"
                raise Error(f"{op.type} ({place}): {cause}") from None
            for name, result in zip(op.output, results, strict=True):
                known.pop(name, None)
                if result is not None:
                    known[name] = result

    def run(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[Any]:
        """Return the outputs, for inputs given in order or by name."""
        session = self._feed(inputs)
        try:
            session.net.run()
        except Error as error:
            if self._net is self._written:
                raise
            self._raise_shape_error(session)
            raise Error(
                f"{error}\n  This is the optimized net. Without optimizing, the error names the "
                "operator and the blobs as they were written"
            ) from None
        return [session.workspace[name] for name in self.outputs]

    def profile(self, inputs: Sequence[Any] | Mapping[Any, Any]) -> list[float]:
        """Run once, and return the seconds that each operator of `net` took."""
        return self._feed(inputs).net.profile()
