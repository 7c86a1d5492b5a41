"""Workspaces: named blobs, and the nets that run on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt

from opreg import _native
from opreg.errors import Error, warn
from opreg.graph import devices
from opreg.graph.blobs import Blob, blob_name
from opreg.graph.net import Net
from opreg.graph.recurrence.lowering import with_lowered_nets
from opreg.graph.specs import Lowering, NetSpec
from opreg.graph.tensors import Array, as_tensor_array
from opreg.proto.caffe2_pb2 import PROTO_CUDA, DeviceOption, NetDef, OperatorDef
from opreg.runtime.int8 import Int8Tensor

Runnable = Net | NetDef | OperatorDef | Iterable[OperatorDef]

_DLPACK_CUDA = 2
_owners: WeakValueDictionary[_native.Workspace, Workspace] = WeakValueDictionary()


class MissingBlob(Error, KeyError):
    """Both an error of opreg's, and what a mapping raises."""

    __str__ = Error.__str__


class RandomState(NamedTuple):
    """All that decides a workspace's next random numbers."""

    seed: int
    draws: dict[str, int]


class CreatedNet:
    """A net bound to a workspace. Its plans and buffers are kept from run to run."""

    def __init__(self, spec: NetSpec, native: _native.Net) -> None:
        self.name = spec.name
        self.operator_types = [op.type for op in spec.ops]
        self._native = native
        self._cancellations = 0

    def run(self, iterations: int = 1, *, check: Callable[[], None] | None = None) -> None:
        """Run the net. `check` is called now and then between operators, and raises to stop it."""
        earlier = self._cancellations

        def go_on() -> None:
            if self._cancellations != earlier:
                raise Error(f"net '{self.name}' was cancelled")
            if check:
                check()

        self._native.run(iterations, go_on)

    def cancel(self) -> None:
        """Make the runs that other threads have begun fail soon, even if they wait on a queue."""
        self._cancellations += 1

    def profile(self) -> list[float]:
        """Run once, and return the seconds that each operator took."""
        return self._native.run_timed()


def _from_dlpack(value: Any) -> _native.Tensor:
    if not hasattr(value, "__dlpack__"):
        raise Error(f"cannot share a {type(value).__name__}: it is not an array or a DLPack tensor")
    if hasattr(value, "__dlpack_device__"):
        kind, number = value.__dlpack_device__()
        if kind == _DLPACK_CUDA and (why := devices.why_no_device(number)):
            raise Error(f"cannot share a tensor on cuda:{number}: {why}")
    try:
        capsule = value.__dlpack__(max_version=(1, 0), copy=False)
    except TypeError:  # It is from before DLPack 1.0.
        capsule = value.__dlpack__()
    return _native.Tensor.from_dlpack(capsule)


class Workspace(MutableMapping[Any, Any]):
    """A mapping from blob names to arrays, in which operators run.

    `ws["x"] = array` and `ws["x"]` both copy; `share` and `view` do not. Threads may use one
    workspace together, and take turns. `seed` serves random operators that have none.
    """

    def __init__(self, blobs: Mapping[Any, Any] | None = None, *, seed: int | None = None) -> None:
        self._native = _native.Workspace()
        self._derived: dict[str, list[Iterable[str]]] = {}
        self._lent: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self.nets: dict[str, CreatedNet] = {}
        self.root_folder = "."  # Where relative database paths start, and Print writes.
        self.warned_of_fallback = False  # Set it to have the CPU stand in without a warning.
        _owners[self._native] = self
        if seed is not None:
            self.random_state = RandomState(seed, {})
        self.update(blobs or {})

    @classmethod
    def for_operator(cls, native: _native.Workspace) -> Workspace:
        """Return the workspace as an operator in it holds it: without the nets, which hold that."""
        workspace, owner = cls(), _owners.get(native)
        if owner is not None:
            vars(workspace).update(vars(owner), nets={})
        workspace._native = native
        return workspace

    def child(self) -> Workspace:
        """Return a workspace that reads and writes this one's blobs, and keeps new ones to itself.

        The two take turns, and draw from one random state.
        """
        child = Workspace()
        child._native = _native.Workspace(self._native)
        child.root_folder, child.warned_of_fallback = self.root_folder, self.warned_of_fallback
        _owners[child._native] = child
        return child

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<Workspace of {len(self)} blobs>"

    # Blobs

    def __getitem__(self, blob: Blob) -> Any:
        try:
            value = self._native.fetch(blob_name(blob))
        except Error as error:
            raise MissingBlob(*error.args) from None
        return Int8Tensor.of(value) or value if isinstance(value, _native.Tensor) else value

    # The inherited three go by MissingBlob, whose message searches every name for the nearest.

    def get(self, blob: Blob, default: Any = None) -> Any:
        return super().get(blob, default) if blob in self else default

    def setdefault(self, blob: Blob, default: Any = None) -> Any:
        if blob not in self:
            self[blob] = default
        return self[blob]

    def pop(self, blob: Blob, *default: Any) -> Any:
        return default[0] if default and blob not in self else super().pop(blob, *default)

    def __setitem__(self, blob: Blob, value: Any) -> None:
        self.feed(blob, value)

    def feed(self, blob: Blob, value: Any, device: DeviceOption | None = None) -> None:
        """Copy a value into a blob on a device. Where that is not available, the CPU stands in."""
        name, number = blob_name(blob), devices.number_of(device)
        if isinstance(value, Int8Tensor):
            return self._native.set(name, value.to_native())
        if isinstance(value, _native.Tensor):
            moved = value if device is None else value.to(number)
            self._native.set(name, value.clone() if moved.device == value.device else moved)
            return
        try:
            self._native.feed(name, as_tensor_array(value), number)
        except (Error, ValueError) as error:
            raise Error(f"cannot feed '{name}': {error}") from None

    def __delitem__(self, blob: Blob) -> None:
        if blob not in self:
            raise MissingBlob(f"the workspace has no blob '{blob_name(blob)}'")
        self.discard(blob)
        if blob in self:
            raise Error(f"a child workspace cannot delete its parent's blob '{blob_name(blob)}'")

    def __contains__(self, blob: Any) -> bool:
        return self._native.has_value(blob_name(blob))

    def __iter__(self) -> Iterator[str]:
        return filter(self._native.has_value, self._native.names())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def clear(self) -> None:
        """Remove every blob and net."""
        self.nets.clear()
        self._derived.clear()
        for name in self._native.names():
            self._native.erase(name)

    def declare(self, blob: Blob) -> None:
        """Make a blob with no value, unless it exists, so that a net which reads it can be created.

        The mapping holds only the blobs that have a value.
        """
        self._native.create(blob_name(blob))

    def is_declared(self, blob: Blob) -> bool:
        return self._native.contains(blob_name(blob))

    def declared(self) -> list[str]:
        """Return the name of every blob, with a value or without."""
        return self._native.names()

    def discard(self, blob: Blob) -> None:
        """Remove a blob if it is there, with a value or without."""
        for names in [*self._derived.pop(blob_name(blob), ()), [blob_name(blob)]]:
            for name in names:
                self._native.erase(name)

    def allocate(self, blob: Blob, shape: Sequence[int], dtype: npt.DTypeLike) -> Array:
        """Return a blob's memory, uninitialised, to fill. Its old memory is reused if it can be."""
        return self._native.allocate(blob_name(blob), np.empty(0, dtype), shape)

    def share(self, blob: Blob, value: Any) -> None:
        """Make a blob of existing memory: a C-contiguous array, a memmap or a DLPack tensor.

        In-place operators and Load then update that memory. Other writes give the blob new memory.
        """
        if not isinstance(value, (np.ndarray, _native.Tensor)):
            value = _from_dlpack(value)
            value = value.view() if value.device == devices.CPU else value
        if isinstance(value, np.ndarray):
            self._native.set(blob_name(blob), _native.Tensor.from_array(value))
            self._lent[blob_name(blob)] = value
        else:
            self._native.set(blob_name(blob), value)

    def shared_array(self, blob: Blob) -> Array | None:
        """Return the array that was given to `share`, if that is still the blob's memory."""
        array = self._lent.get(blob_name(blob))
        if array is None or blob not in self or self.tensor(blob).device != devices.CPU:
            return None
        layout = getattr(self.view(blob), "__array_interface__", None)
        return array if layout == array.__array_interface__ else None

    def tensor(self, blob: Blob) -> _native.Tensor:
        """Return a handle on a blob's memory, for `from_dlpack` or another workspace's `share`."""
        return self._native.get(blob_name(blob))

    def view(self, blob: Blob) -> Any:
        """Return an array over a blob's memory. It sees in-place updates, and outlives the blob.

        NumPy cannot reach a GPU's memory, so of a blob there this is a read-only copy.
        """
        return self.tensor(blob).view()

    def is_exposed(self, blob: Blob) -> bool:
        """Whether a shared array, a view or another blob can write to a blob's memory."""
        return self._native.is_exposed(blob_name(blob))

    def device(self, blob: Blob) -> DeviceOption:
        """Return where a blob's memory is."""
        number = self.tensor(blob).device
        if number == devices.CPU:
            return DeviceOption()
        return DeviceOption(device_type=PROTO_CUDA, device_id=number)

    def set_object(self, blob: Blob, value: object) -> None:
        """Store any Python object, which fetching returns as it is."""
        self._native.set(blob_name(blob), _native.Tensor.from_object(value))

    def freeze(self, name: str, derived: Iterable[str]) -> None:
        """Refuse writes to a blob until it is deleted, which deletes the `derived` ones too."""
        if name not in self._derived:
            # A read-only copy, so that no view, old or new, can change it.
            value = self.tensor(name).clone().view()
            value.flags.writeable = False
            self.share(name, value)
            self._native.freeze(name, True)
        self._derived.setdefault(name, []).append(derived)

    @property
    def random_state(self) -> RandomState:
        return RandomState(*self._native.random_state())

    @random_state.setter
    def random_state(self, state: RandomState) -> None:
        self._native.set_random_state(state.seed % 2**64, state.draws)

    # Nets

    def run(self, runnable: Runnable) -> None:
        """Run a net, an operator or a list of operators once."""
        self._native.run_once(self._lower(runnable))

    def create_net(self, net: Runnable, overwrite: bool = False) -> CreatedNet:
        """Check a net and bind it to this workspace. One with a name is kept in `nets`."""
        spec = self._lower(net)
        if spec.name in self.nets and not overwrite:
            raise Error(f"a net named '{spec.name}' exists; pass overwrite=True to replace it")
        created = CreatedNet(spec, self._native.create_net(spec))
        if spec.name:
            self.nets[spec.name] = created
        return created

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        """Let other threads use the workspace until `is_ready`, which should block for a moment.

        An operator waits through this, since its net holds the workspace. Ctrl-C ends the wait.
        """
        self._native.wait_until(is_ready)

    def _lower(self, runnable: Runnable) -> NetSpec:
        lowering = Lowering(with_lowered_nets)
        if isinstance(runnable, (Net, NetDef)):
            spec = lowering.net(runnable.Proto() if isinstance(runnable, Net) else runnable)
        elif isinstance(runnable, (str, bytes)) or not isinstance(
            runnable, (OperatorDef, Iterable)
        ):
            raise Error(f"expected a net or operators, got {type(runnable).__name__}")
        else:
            spec = lowering.ops("", [runnable] if isinstance(runnable, OperatorDef) else runnable)
        if lowering.fallback and not self.warned_of_fallback:
            self.warned_of_fallback = True
            warn(f"{lowering.fallback}; running on the CPU")
        return spec
