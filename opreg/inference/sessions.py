"""One built copy of a Predictor's net, and the memory that it keeps between calls."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opreg import _native
from opreg.graph.dataflow import all_operators, blobs_needed, net_inputs, written_blobs
from opreg.graph.schema import traits_of
from opreg.graph.tensors import Array
from opreg.inference.passes.graph import is_transparent
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.workspace import Workspace

_LARGE = 1 << 15  # From this many elements on, an input or an output is not copied.
_RECENT_CALLS = 8
_EMPTY = _native.Tensor.from_array(np.empty(0, np.float32))


def _is_lendable(array: Array) -> bool:
    """Floats only: an index that another thread changed after its check could reach anywhere."""
    is_float = array.dtype in (np.float32, np.float16, np.float64)
    return is_float and array.flags.c_contiguous and array.flags.aligned


class Session:
    """A built net and its blobs. It shares the weights, but for those that the net changes.

    A call is `feed`, a run of `net`, `fetch`, and then in any case `finish`.
    """

    def __init__(self, net: NetDef, weights: Workspace) -> None:
        self.weights, self.workspace = weights, Workspace()
        self.workspace.warned_of_fallback = True  # Checking the net did.
        self.fed: dict[str, tuple[int, ...]] = {}  # With their shapes.
        aliases = (op for op in all_operators(net.op) if "aliases" in traits_of(op.type))
        written = written_blobs(net)
        self._private = written.union(op.input[0] for op in aliases)
        for name in net_inputs(net):
            self.workspace.declare(name)
        for name in weights:
            self._restore(name)
        self.net = self.workspace.create_net(net)

        self._is_transparent = is_transparent(net)
        # The blobs that each run writes anew.
        self._buffers = written.difference(blobs_needed(net.op), weights)
        self._borrowed: list[str] = []  # Inputs that are the caller's arrays.
        self._large: set[str] = set()  # Outputs whose own memory the caller is given.
        self._spares = Workspace()  # What those held a call earlier.
        self._size = self._largest = 0  # Of this call, and of any since the buffers were new.
        self._recent = deque([0], maxlen=_RECENT_CALLS)

    def _restore(self, name: str) -> None:
        tensor = self.weights.tensor(name)
        self.workspace.share(name, tensor.clone() if name in self._private else tensor)

    def feed(self, named: Mapping[str, Any]) -> None:
        workspace = self.workspace
        for name in self.fed.keys() - named.keys():  # A value over a weight lasts for one call.
            if name in self.weights:
                self._restore(name)
        self.fed, self._size = dict.fromkeys(named, ()), 0
        for name, value in named.items():
            is_array = type(value) is np.ndarray
            if is_array and value.size >= _LARGE and self._can_borrow(name, value):
                self._borrowed.append(name)
                workspace.share(name, _native.Tensor.from_array(value))
            else:
                workspace[name] = value
            self.fed[name] = shape = value.shape if is_array else workspace.tensor(name).shape
            self._size += math.prod(shape)
        # A caller often holds one result while asking for the next, as a decoder does its cache.
        # Two blocks then take turns, since the system would have to clear each new one.
        for name in self._large:
            if workspace.is_exposed(name):
                held, spares = workspace.tensor(name), self._spares
                workspace.share(name, spares.tensor(name) if name in spares else _EMPTY)
                spares.share(name, held)

    def fetch(self, names: Sequence[str]) -> list[Any]:
        results = []
        for name in names:
            lends = name in self._large and self._can_lend(name)
            result = self.workspace.view(name) if lends else self.workspace[name]
            size = result.size if type(result) is np.ndarray else 0
            if size >= _LARGE and self._is_transparent and name in self._buffers:
                self._large.add(name)
            elif lends:  # A small result must not keep a large block alive.
                self._large.remove(name)
                result = result.copy()
            self._size += size
            results.append(result)
        return results

    def _can_borrow(self, name: str, array: Array) -> bool:
        return self._is_transparent and name not in self._private and _is_lendable(array)

    def _can_lend(self, name: str) -> bool:
        return not self.workspace.is_exposed(name) and self.workspace.view(name).flags.writeable

    def finish(self) -> None:
        """Let go of the caller's arrays, and of buffers that only an unusually large call needed.

        A call's size is that of its inputs and outputs. One that two recent calls reached is usual.
        """
        while self._borrowed:
            self.workspace.share(self._borrowed.pop(), _EMPTY)
        self._recent.append(self._size)
        self._largest = max(self._largest, self._size)
        if self._largest > 2 * sorted(self._recent)[-2] and self._is_transparent:
            for name in self._buffers.union(self.fed):
                self.workspace.share(name, _EMPTY)
            self._spares.clear()
            _native.release_scratch()
            self._largest = 0
