"""Caffe2's objects for a workspace, a blob and a tensor, as views of a Workspace."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opreg.graph.blobs import Blob, blob_name
from opreg.graph.plans import Plan
from opreg.graph.tensors import numpy_dtype, proto_to_array
from opreg.io.checkpoint.blobs import deserialize_blob, serialize_blob
from opreg.io.checkpoint.restoring import install
from opreg.proto.caffe2_pb2 import DeviceOption, PlanDef, TensorProto
from opreg.runtime.current import current_workspace
from opreg.runtime.plans import run_plan
from opreg.runtime.workspace import CreatedNet, Runnable, Workspace

_HOST = DeviceOption(device_type=0)  # For memory that is about to be written through `data`.


class BlobHandle:
    """A blob, and the tensor in it."""

    def __init__(self, workspace: Workspace, name: str) -> None:
        self._workspace, self._name = workspace, name

    def feed(self, arg: Any, device_option: DeviceOption | None = None) -> bool:
        value = proto_to_array(arg) if isinstance(arg, TensorProto) else arg
        self._workspace.feed(self._name, value, device_option)
        return True

    def fetch(self) -> Any:
        """Return a copy of the value. A single string comes back as bytes."""
        value = self._workspace[self._name]
        is_string = isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype == object
        return value.item() if is_string else value

    def serialize(self, name: str) -> bytes:
        """Return the value as a serialized BlobProto of that name."""
        return serialize_blob(name, self.data)

    def deserialize(self, serialized: bytes) -> None:
        install(self._workspace, {self._name: deserialize_blob(serialized)})

    def tensor(self) -> "BlobHandle":
        return self

    as_tensor = tensor

    def is_tensor(self) -> bool:
        return self._name in self._workspace and isinstance(self.data, np.ndarray)

    @property
    def data(self) -> Any:
        """The tensor's memory, which may be written."""
        return self._workspace.view(self._name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._workspace.tensor(self._name).shape

    def init(self, dims: Sequence[int], caffe_type: int) -> None:
        self.feed(np.zeros(dims, numpy_dtype(caffe_type)), _HOST)

    def reshape(self, dims: Sequence[int]) -> None:
        """Keep the values if the size stays; otherwise start from zeros, float32 in a new blob."""
        old = self.data if self._name in self._workspace else np.zeros(dims, np.float32)
        self.feed(
            old.reshape(dims) if old.size == np.prod(dims) else np.zeros(dims, old.dtype), _HOST
        )


class _BlobHandles(Mapping[Any, BlobHandle]):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def __getitem__(self, blob: Blob) -> BlobHandle:
        if not self._workspace.is_declared(blob):
            raise KeyError(f"the workspace has no blob '{blob_name(blob)}'")
        return BlobHandle(self._workspace, blob_name(blob))

    def __iter__(self) -> Iterator[str]:
        return iter(self._workspace.declared())

    def __len__(self) -> int:
        return len(self._workspace.declared())


class _Current:
    def __get__(self, instance: object, owner: "type[WorkspaceHandle]") -> "WorkspaceHandle":
        return owner(current_workspace())


class WorkspaceHandle:
    """`workspace.C.Workspace`. New code is simpler with `opreg.Workspace`."""

    current = _Current()
    _workspace: Workspace

    def __init__(self, workspace: "Workspace | WorkspaceHandle | None" = None) -> None:
        """Given another handle, make a child of that one's workspace."""
        if isinstance(workspace, WorkspaceHandle):
            workspace = workspace._workspace.child()
        self._workspace = Workspace() if workspace is None else workspace
        self.blobs = _BlobHandles(self._workspace)
        self.nets = self._workspace.nets

    def create_blob(self, name: Blob) -> BlobHandle:
        self._workspace.declare(name)
        return self.blobs[name]

    def feed_blob(self, name: Blob, arr: Any, device_option: DeviceOption | None = None) -> bool:
        return self.create_blob(name).feed(arr, device_option)

    def fetch_blob(self, name: Blob) -> Any:
        return self.blobs[name].fetch()

    def has_blob(self, name: Blob) -> bool:
        return name in self.blobs

    def remove_blob(self, name: Blob) -> None:
        self._workspace.discard(name)

    def create_net(self, net: Runnable, overwrite: bool = False) -> CreatedNet:
        if isinstance(net, str):
            raise TypeError(f"expected a net, got the string {net!r}; `nets` has those by name")
        return self._workspace.create_net(net, overwrite)

    def run(self, obj: Runnable | Plan | PlanDef) -> None:
        if isinstance(obj, (Plan, PlanDef)):
            run_plan(self._workspace, obj.Proto() if isinstance(obj, Plan) else obj)
        else:
            self._workspace.run(obj)
