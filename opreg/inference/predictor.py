"""Serving a model from any number of threads."""

import contextlib
import ctypes
import threading
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from opreg import _native
from opreg._threads import new_lock
from opreg.errors import Error
from opreg.graph.blobs import Blobs, blob_name, blob_names
from opreg.graph.dataflow import blobs_needed, net_inputs, net_outputs, written_blobs
from opreg.graph.shapes import Known, TensorType, infer_net
from opreg.graph.signature import declared_inputs
from opreg.inference.labels import Label, position_of, relabelled
from opreg.inference.optimizing import check_net, rewrite
from opreg.inference.passes.graph import is_transparent
from opreg.inference.sessions import Session
from opreg.io.messages import NetSource
from opreg.io.models import Parts, load_parts
from opreg.proto.caffe2_pb2 import NetDef

Inputs = Sequence[Any] | Mapping[Any, Any]
T = TypeVar("T")
_OPTIMIZED_NOTE = (
    "\n  This is the optimized net. Without optimizing, the error names the operator as it was "
    "written"
)


def _release_free_memory() -> None:
    """Make glibc give back the gaps that loading left between the weights in its heap."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class _PoolOfEachThread(threading.local):
    def __init__(self) -> None:
        self.idle: list[Session] = []


class Predictor:
    """A model ready to run. It takes what `load_model` does: paths, bytes, NetDefs or Nets.

    Threads may call `run` at the same time, and share one copy of the weights. A model is data:
    operators that touch files or run Python are refused without `allow_external`.

    The net is optimized for the given `inputs`, or else for those of the first call: an init net
    may fill placeholders for them, so only then is it known which blobs are weights.

    An input must have the sizes that an ONNX model declares for it on every axis but the first,
    unless `free_axes` is set. A call uses up to `threads` threads, or else the process's number.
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
        threads: int | None = None,
    ) -> None:
        if threads is not None and threads not in range(1, _native.MAX_THREADS + 1):
            raise Error(f"threads must be from 1 to {_native.MAX_THREADS}, got {threads!r}")
        self._threads = threads and int(threads)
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
        self._labels: list[Label] = []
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
                net, self._baked, _, self._labels = rewrite(
                    net, self._weights, fed, self.outputs, winograd=self._winograd, consume=True
                )
            _release_free_memory()
            self._net = net
            return net

    @property
    def net(self) -> NetDef:
        """The net that runs."""
        return self._prepare(self.inputs or self._readable[:1])

    @property
    def labels(self) -> list[Label]:
        """The operators of `net`, with their names and their blobs' names as they were written."""
        net = self.net
        return self._labels or list(map(Label.of, net.op))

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

    def _borrow(self, named: Mapping[str, Any]) -> Session:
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
            return Session(net, self._weights)

    def _call(self, inputs: Inputs, action: Callable[[Session], T]) -> T:
        named = self._name_inputs(inputs)
        if self._threads is None:
            return self._in_a_session(named, action)
        return _native.call_with_threads(self._threads, lambda: self._in_a_session(named, action))

    def _in_a_session(self, named: Mapping[str, Any], action: Callable[[Session], T]) -> T:
        session = self._borrow(named)
        try:
            session.feed(named)
            for name, shape in session.fed.items():
                if declared := self._declared.get(name):
                    declared.check_shape(name, shape, self._free_axes)
            try:
                return action(session)
            except Error as error:
                error.args = (self._explained(str(error), session),)
                raise
        finally:
            session.finish()
            self._pool.idle.append(session)

    def _explained(self, message: str, session: Session) -> str:
        if (position := position_of(message)) is None:
            return message
        message = relabelled(message, self.net.op[position], self.labels[position])
        if self.net is self._written:
            return message
        # If shapes and types explain it, this raises in terms of the net as it was written.
        fed = {name: session.workspace.tensor(name) for name in session.fed}
        infer_net(self._written, self._types | fed)
        return message + _OPTIMIZED_NOTE

    def _run(self, session: Session) -> list[Any]:
        session.net.run()
        return session.fetch(self.outputs)

    def run(self, inputs: Inputs) -> list[Any]:
        """Return the outputs, for inputs given in order or by name."""
        return self._call(inputs, self._run)

    def profile(self, inputs: Inputs) -> list[float]:
        """Run once, and return the seconds that each operator of `net` took."""
        return self._call(inputs, lambda session: session.net.profile())
