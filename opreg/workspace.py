"""Running nets in the current workspace, under Caffe2's names.

`opreg.Workspace` does the same without global state.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from google.protobuf.message import Message

from opreg.compat import c_extension as C
from opreg.compat.handles import BlobHandle
from opreg.errors import Error, warn
from opreg.graph import devices
from opreg.graph.blobs import Blob, blob_name
from opreg.graph.net import Net
from opreg.graph.plans import ExecutionStep, Plan
from opreg.graph.schema import operator_names as RegisteredOperators
from opreg.graph.scope import CurrentDeviceScope
from opreg.graph.scope import CurrentNameScope as GetNameScope
from opreg.graph.shapes import Known, TensorType, infer_net
from opreg.inference.predictor import Predictor
from opreg.io.files import FilePath, about, make_folders, require
from opreg.io.messages import load_net, load_operator, load_plan
from opreg.io.summary import Cost, operator_cost
from opreg.proto.caffe2_pb2 import (
    PROTO_CUDA,
    DeviceOption,
    NetDef,
    OperatorDef,
    PlanDef,
    TensorProto,
)
from opreg.runtime import current
from opreg.runtime.current import current_name as CurrentWorkspace
from opreg.runtime.current import current_workspace
from opreg.runtime.current import switch as SwitchWorkspace
from opreg.runtime.current import using as WorkspaceGuard
from opreg.runtime.int8 import Int8Tensor
from opreg.runtime.plans import BackgroundPlan, run_plan
from opreg.runtime.settings import set_num_threads

__all__ = [
    "BenchmarkNet",
    "Blobs",
    "C",
    "CreateBlob",
    "CreateNet",
    "CurrentWorkspace",
    "DeserializeBlob",
    "FeedBlob",
    "FetchBlob",
    "FetchBlobs",
    "FetchInt8Blob",
    "FetchInt8BlobRealVal",
    "FetchTorch",
    "FillRandomNetworkInputs",
    "GetBlobSizeBytes",
    "GetCUDAVersion",
    "GetCuDNNVersion",
    "GetNameScope",
    "GetNetName",
    "GetOperatorCost",
    "GlobalInit",
    "GpuDeviceType",
    "HasBlob",
    "InferShapesAndTypes",
    "Int8Tensor",
    "Nets",
    "NumCudaDevices",
    "NumGpuDevices",
    "Predictor",
    "RegisteredOperators",
    "ResetWorkspace",
    "RootFolder",
    "RunNet",
    "RunNetOnce",
    "RunOperatorMultiple",
    "RunOperatorOnce",
    "RunOperatorsOnce",
    "RunPlan",
    "RunPlanInBackground",
    "SerializeBlob",
    "StringifyProto",
    "SwitchWorkspace",
    "Workspace",
    "WorkspaceGuard",
    "Workspaces",
    "blobs",
    "has_cuda_support",
    "has_fbgemm",
    "has_gpu_support",
    "has_hip_support",
    "is_asan",
]

GpuDeviceType = PROTO_CUDA
has_gpu_support, has_cuda_support = C.has_gpu_support, C.has_cuda_support
has_hip_support = has_fbgemm = is_asan = False


Workspace = C.Workspace
NumCudaDevices = NumGpuDevices = C.num_cuda_devices


def GetCUDAVersion() -> int:
    """Return the version of CUDA that opreg's library was built with."""
    return devices.cuda().version


def GetCuDNNVersion() -> int:
    """Return 0, since opreg does not use cuDNN."""
    return 0


def GlobalInit(args: Sequence[str]) -> None:
    """Accept Caffe2's flags. Only `--caffe2_omp_num_threads=N` means anything here."""
    for count in re.findall(r"--caffe2_omp_num_threads[= ]([1-9]\d*)", " ".join(args)):
        set_num_threads(int(count))


class _Blobs(MutableMapping[Any, Any]):
    """The current workspace, whichever that is at the time."""

    def __getitem__(self, name: Blob) -> Any:
        return FetchBlob(name)

    def __setitem__(self, name: Blob, value: Any) -> None:
        FeedBlob(name, value)

    def __delitem__(self, name: Blob) -> None:
        del current_workspace()[name]

    def __contains__(self, name: Any) -> bool:
        return HasBlob(name)

    def __iter__(self) -> Iterator[str]:
        return iter(current_workspace())

    def __len__(self) -> int:
        return len(current_workspace())


blobs = _Blobs()


def Workspaces() -> list[str]:
    """Return the names that `SwitchWorkspace` can choose among."""
    return list(current.workspaces)


def ResetWorkspace(root_folder: FilePath | None = None) -> bool:
    """Replace the current workspace with an empty one. A root folder is made if need be."""
    if root_folder:
        with about(root_folder, "make"):
            make_folders(root_folder)
    current.reset(os.fspath(root_folder or ""))
    return True


def RootFolder() -> str:
    """Return the folder where the current workspace's relative paths start."""
    return current_workspace().root_folder


def Blobs() -> list[str]:
    """Return the name of every blob in the current workspace."""
    return current_workspace().declared()


def HasBlob(name: Blob) -> bool:
    """Whether the current workspace has a blob of that name, with a value or without."""
    return current_workspace().is_declared(name)


def CreateBlob(name: Blob) -> bool:
    """Make a blob with no value, so that a net which reads it can be created."""
    current_workspace().declare(name)
    return True


def _handle(name: Blob) -> BlobHandle:
    return BlobHandle(current_workspace(), blob_name(name))


def FeedBlob(name: Blob, arr: Any, device_option: DeviceOption | None = None) -> bool:
    """Copy an array, a scalar, a string or a TensorProto into a blob, on the scope's device."""
    device = CurrentDeviceScope() if device_option is None else device_option
    return _handle(name).feed(arr, device)


def FetchBlob(name: Blob) -> Any:
    """Return a copy of a blob's value. A single string comes back as bytes."""
    return _handle(name).fetch()


def FetchBlobs(names: Iterable[Blob]) -> list[Any]:
    """Return a copy of each of the named blobs."""
    return [FetchBlob(name) for name in names]


def FetchTorch(name: Blob) -> Any:
    """Return a PyTorch tensor over a blob's memory."""
    torch = require("torch", "FetchTorch", extra="torch")
    return torch.from_dlpack(current_workspace().tensor(name))


def GetBlobSizeBytes(name: Blob) -> int:
    """Return the size of a tensor's elements. A string counts by its length."""
    value = _handle(name).data
    if not isinstance(value, np.ndarray):
        raise Error(f"'{blob_name(name)}' holds no tensor, so its size is not known")
    return sum(map(len, value.flat)) if value.dtype.hasobject else value.nbytes


def StringifyProto(obj: Any) -> bytes:
    """Serialize a message, or whatever has a `Proto()`. Bytes are returned as they are."""
    message = obj.Proto() if hasattr(type(obj), "Proto") else obj
    if not isinstance(message, (bytes, Message)):
        raise Error(f"expected a protobuf message, a net or a plan, got {type(obj).__name__}")
    return message if isinstance(message, bytes) else message.SerializeToString()


def FetchInt8Blob(name: Blob) -> Int8Tensor:
    """Return a copy of the codes that an Int8 operator wrote, with their scale and zero point."""
    if not isinstance(value := FetchBlob(name), Int8Tensor):
        raise Error(f"blob '{blob_name(name)}' is not an Int8 tensor; use FetchBlob")
    return value


def FetchInt8BlobRealVal(name: Blob) -> Any:
    """Return the float32 values that an Int8 tensor stands for."""
    return FetchInt8Blob(name).dequantized()


def SerializeBlob(name: Blob) -> bytes:
    """Return a blob as a serialized BlobProto."""
    return _handle(name).serialize(blob_name(name))


def DeserializeBlob(name: Blob, serialized: bytes) -> None:
    """Store under `name` the value that `SerializeBlob` gave."""
    _handle(name).deserialize(serialized)


def RunOperatorOnce(operator: OperatorDef | bytes) -> bool:
    """Run an operator, or a serialized one, in the current workspace."""
    return RunOperatorsOnce([operator])


def RunOperatorsOnce(operators: Iterable[OperatorDef | bytes]) -> bool:
    """Run operators one after another in the current workspace."""
    for op in operators:
        current_workspace().run(load_operator(op) if isinstance(op, bytes) else op)
    return True


def RunNetOnce(net: Net | NetDef | bytes) -> bool:
    """Run a net, or a serialized one, without keeping it."""
    current_workspace().run(load_net(net))
    return True


def CreateNet(
    net: Net | NetDef | bytes, overwrite: bool = False, input_blobs: Iterable[Blob] | None = None
) -> bool:
    """Check a net and keep it for `RunNet`. `input_blobs` are inputs that will be fed later."""
    for name in input_blobs or ():
        CreateBlob(name)
    workspace, proto = current_workspace(), load_net(net)
    workspace.nets[proto.name] = workspace.create_net(proto, overwrite)
    return True


def Nets() -> list[str]:
    """Return the names of the nets that were created in the current workspace."""
    return list(current_workspace().nets)


def GetNetName(net: str | bytes | Net | NetDef) -> str:
    """Return the name of a net, given the net or its name."""
    if isinstance(net, NetDef):
        return net.name
    if not isinstance(net, (str, bytes, Net)):
        raise Error(f"expected a net or its name, got {type(net).__name__}")
    return net.decode() if isinstance(net, bytes) else str(net)


def RunOperatorMultiple(operator: OperatorDef, num_runs: int) -> bool:
    """Run one operator `num_runs` times."""
    current_workspace().create_net(operator).run(num_runs)
    return True


def BenchmarkNet(
    name: str | Net | NetDef, warmup_runs: int, main_runs: int, run_individual: bool
) -> list[float]:
    """Return a created net's milliseconds a run, then with `run_individual` each operator's."""
    return C.benchmark_net(GetNetName(name), warmup_runs, main_runs, run_individual)


def FillRandomNetworkInputs(
    net: Net | NetDef,
    input_dims: Sequence[Sequence[Sequence[int]]],
    input_types: Sequence[Sequence[str]],
) -> None:
    """Feed random values to the inputs that no operator writes, given by operator and position."""
    ops = load_net(net).op
    written: set[str] = set()
    if [list(map(len, each)) for each in (input_dims, input_types)] != [
        [len(op.input) for op in ops]
    ] * 2:
        raise Error("expected one shape and one type for each input of each operator")
    for op, shapes, types in zip(ops, input_dims, input_types, strict=True):
        for name, shape, kind in zip(op.input, shapes, types, strict=True):
            if name not in written:
                dtype = {"float": "float32", "int": "int32", "long": "int64"}.get(kind, kind)
                FeedBlob(name, np.random.uniform(0, 1, shape).astype(dtype))
        written.update(op.output)


def RunNet(name: str | Net | NetDef, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net. With `allow_fail`, an error becomes a warning and the result False."""
    net = current.created_net(GetNetName(name))
    try:
        net.run(num_iter)
    except Error as error:
        if not allow_fail:
            raise
        warn(str(error))
        return False
    return True


def _plan_def(source: Plan | ExecutionStep | PlanDef | bytes) -> PlanDef:
    return load_plan(Plan(source) if isinstance(source, ExecutionStep) else source)


def RunPlan(plan_or_step: Plan | ExecutionStep | PlanDef | bytes) -> bool:
    """Run a plan or one of its steps to the end."""
    run_plan(current_workspace(), _plan_def(plan_or_step))
    return True


def RunPlanInBackground(plan_or_step: Plan | ExecutionStep | PlanDef | bytes) -> BackgroundPlan:
    """Start a plan on another thread, and return a handle that says when it is done."""
    return BackgroundPlan(current_workspace(), _plan_def(plan_or_step))


def GetOperatorCost(operator: OperatorDef | bytes, blobs: Iterable[Blob]) -> Cost:
    """Return what the operator would cost with these blobs as its inputs, without running it."""
    op = load_operator(operator) if isinstance(operator, bytes) else operator
    return operator_cost(op, list(map(current_workspace().tensor, blobs)))


def InferShapesAndTypes(
    nets: Iterable[Net | NetDef],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Return the shape and the data type of every blob that can be known without running.

    The inputs are the workspace's blobs, or else `blob_dimensions`, float32 unless in `blob_types`.
    """
    known: dict[str, Known]
    if blob_dimensions is None:
        if blob_types:
            raise Error("blob_types needs blob_dimensions; the workspace's blobs have their types")
        workspace = current_workspace()
        known = {name: workspace.tensor(name) for name in workspace}
    else:
        types = blob_types or {}
        known = {
            blob_name(blob): TensorType(types.get(blob, TensorProto.FLOAT), tuple(dims))
            for blob, dims in blob_dimensions.items()
        }
    for net in nets:
        infer_net(load_net(net), known)
    shapes = {name: list(each.shape) for name, each in known.items()}
    return shapes, {name: each.data_type for name, each in known.items()}
