"""Serving a model from any number of threads."""

import contextlib
import ctypes
import re
import threading
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from opreg._threads import new_lock
from opreg.errors import Error
from opreg.graph.blobs import Blobs, blob_name, blob_names
from opreg.graph.dataflow import all_operators, blobs_needed, net_inputs, net_outputs, written_blobs
from opreg.graph.schema import traits_of
from opreg.graph.shapes import Known, TensorType, infer_net, name_note
from opreg.graph.signature import declared_inputs
from opreg.inference.optimizing import check_net, rewrite
from opreg.inference.passes.graph import is_transparent
from opreg.io.messages import NetSource
from opreg.io.models import Parts, load_parts
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.workspace import Workspace

Inputs = Sequence[Any] | Mapping[Any, Any]
T = TypeVar("T")
_OPTIMIZED_NOTE = (
    "\n  This is the optimized net. Without optimizing, the error names the operator and the blobs "
    "as they were written"
)


def _release_free_memory() -> None:
    """Make glibc give back the gaps that loading left between the weights in its heap."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class _Session:
    """A built net and its blobs. It shares the weights, but for those that the net changes."""

    def __init__(self, net: NetDef, weights: Workspace) -> None:
        self.weights, self.workspace = weights, Workspace()
        self.workspace.warned_of_fallback = True  # Checking the net did.
        self.overridden: set[str] = set()
        aliases = (op for op in all_operators(net.op) if "aliases" in traits_of(op.type))
        self._private = written_blobs(net).union(op.input[0] for op in aliases)
        for name in net_inputs(net):
            self.workspace.declare(name)
        for name in weights:
            self.restore(name)
        self.net = self.workspace.create_net(net)

    def restore(self, name: str) -> None:
        tensor = self.weights.tensor(name)
        self.workspace.share(name, tensor.clone() if name in self._private else tensor)


class _PoolOfEachThread(threading.local):
    def __init__(self) -> None:
        self.idle: list[_Session] = []


class Predictor:
    """A model ready to run. It takes what `load_model` does: paths, bytes, NetDefs or Nets.

    Threads may call `run` at the same time, and share one copy of the weights. A model is data:
    operators that touch files or run Python are refused without `allow_external`.

    The net is optimized for the given `inputs`, or else for those of the first call: an init net
    may fill placeholders for them, so only then is it known which blobs are weights.

    An input must have the sizes that an ONNX model declares for it on every axis but the first,
    unless `free_axes` is set.
    """

    def __init__(
        self,
        init_net: NetSource | Parts,
        predict_net: NetSource | None = None,
        *,
        inputs: Blobs = None,
        outputs: Blobs = None,
        optimize: bool = True,
        winograd: bool = True,
        free_axes: bool = False,
        allow_external: bool = False,
    ) -> None:
        sources = [init_net] if predict_net is None else [init_net, predict_net]
        parts = init_net if isinstance(init_net, Parts) else load_parts(*sources)
        if not parts.predict_net.op:
            raise Error("the predict net is empty: it has no operators")
        net = self._written = NetDef.FromString(parts.predict_net.SerializeToString())
        weights = self._weights = parts.initialize(allow_external)
        self._readable = net_inputs(net)
        self._feedable = set(self._readable)
        needed = set(blobs_needed(net.op))
        self._required = [x for x in self._readable if x in needed and x not in weights]
        self.inputs = self._required if inputs is None else blob_names(inputs)
        self.outputs = blob_names(outputs) or net_outputs(net)
        transparent = is_transparent(net)
        check_net(
            net, set(self.outputs) - set(weights) if transparent else (), weights.warned_of_fallback
        )
        if transparent:  # A training checkpoint holds much that the net never reads.
            for name in set(weights).difference(self._readable, self.outputs, written_blobs(net)):
                del weights[name]
        self._types: dict[str, Known] = {
            name: TensorType(weights.tensor(name).data_type, weights.tensor(name).shape)
            for name in weights
        }
        self._declared, self._free_axes = declared_inputs(net), free_axes
        self._should_optimize, self._winograd = optimize and transparent, winograd
        self._net: NetDef | None = None
        self._baked: set[str] = set()
        self._lock, self._is_begun = new_lock(), False
        self._pool: Any = types.SimpleNamespace(idle=[])
        if inputs is not None:
            self._check_names(dict.fromkeys(self.inputs))
            self._prepare(self.inputs)

    def _prepare(self, fed: Collection[str]) -> NetDef:
        with self._lock:
            if self._net is not None:
                return self._net
            net = self._written
            if written_blobs(net).intersection(self._weights).difference(fed):
                self._pool = _PoolOfEachThread()  # State goes from one call to the thread's next.
            if self._should_optimize:
                if self._is_begun:
                    raise Error("optimizing used up the weights, but did not finish; load it again")
                self._is_begun = True
                net, self._baked, _ = rewrite(
                    net, self._weights, fed, self.outputs, winograd=self._winograd, consume=True
                )
            _release_free_memory()
            self._net = net
            return net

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

    def _name_inputs(self, values: Inputs) -> dict[str, Any]:
        if isinstance(values, Mapping):
            return {blob_name(name): value for name, value in values.items()}
        if not isinstance(values, Sequence):  # An array would be taken for a list of its rows.
            raise Error(f"the inputs go in a list or a dict, got {type(values).__name__}")
        # Placeholders for the real inputs come first among the net's inputs.
        names = self.inputs if len(values) == len(self.inputs) else self._readable
        if not len(self.inputs) <= len(values) <= len(names):
            raise Error(f"the model takes the inputs {self.inputs}, got {len(values)} values")
        return dict(zip(names, values, strict=False))

    def _borrow(self, named: Mapping[str, Any]) -> _Session:
        """Return the session that was last given back, or a new one if all are in use."""
        self._check_names(named)
        net = self._net or self._prepare(named)
        if not self._baked.isdisjoint(named):
            raise Error(
                f"cannot feed '{min(self._baked.intersection(named))}': it was taken for a "
                "weight, and built into the optimized net. Name it in Predictor's `inputs`"
            )
        try:
            return self._pool.idle.pop()
        except IndexError:
            return _Session(net, self._weights)

    def _feed(self, session: _Session, named: Mapping[str, Any]) -> None:
        # A value that is fed over a weight lasts for one call.
        for name in session.overridden - named.keys():
            if name in self._weights:
                session.restore(name)
        session.overridden = set(named)
        for name, value in named.items():
            session.workspace[name] = value
            if declared := self._declared.get(name):
                declared.check_shape(name, session.workspace.tensor(name).shape, self._free_axes)

    def _call(self, inputs: Inputs, action: Callable[[_Session], T]) -> T:
        named = self._name_inputs(inputs)
        session = self._borrow(named)
        try:
            self._feed(session, named)
            return action(session)
        finally:
            self._pool.idle.append(session)

    def _run(self, session: _Session) -> list[Any]:
        try:
            session.net.run()
        except Error as error:
            message = str(error)
            if place := re.match(r"\w+ \(operator (\d+)", message):
                message += name_note(self.net.op[int(place[1])])
            if self.net is not self._written:
                # If shapes and types explain it, this raises in terms of the net as it was written.
                fed = {name: session.workspace.tensor(name) for name in session.overridden}
                infer_net(self._written, self._types | fed)
                message += _OPTIMIZED_NOTE
            error.args = (message,)
            raise
        return [session.workspace[name] for name in self.outputs]

    def run(self, inputs: Inputs) -> list[Any]:
        """Return the outputs, for inputs given in order or by name."""
        return self._call(inputs, self._run)

    def profile(self, inputs: Inputs) -> list[float]:
        """Run once, and return the seconds that each operator of `net` took."""
        return self._call(inputs, lambda session: session.net.profile())
