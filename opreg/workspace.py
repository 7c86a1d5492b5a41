"""Running nets in the current workspace, under Caffe2's names.

`opreg.Workspace` does the same without global state.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from opreg.errors import Error, warn
from opreg.graph.blobs import Blob, blob_name
from opreg.graph.net import Net
from opreg.graph.schema import operator_names as RegisteredOperators
from opreg.graph.shapes import Known, TensorType, infer_types
from opreg.graph.tensors import proto_to_array
from opreg.io.models import Predictor, load_net
from opreg.proto.caffe2_pb2 import DeviceOption, NetDef, OperatorDef, TensorProto
from opreg.runtime import current
from opreg.runtime.current import current_name as CurrentWorkspace
from opreg.runtime.current import current_workspace
from opreg.runtime.current import switch as SwitchWorkspace
from opreg.runtime.current import using as WorkspaceGuard

__all__ = [
    "Blobs",
    "CreateBlob",
    "CreateNet",
    "CurrentWorkspace",
    "FeedBlob",
    "FetchBlob",
    "FetchBlobs",
    "HasBlob",
    "InferShapesAndTypes",
    "Nets",
    "Predictor",
    "RegisteredOperators",
    "ResetWorkspace",
    "RootFolder",
    "RunNet",
    "RunNetOnce",
    "RunOperatorOnce",
    "RunOperatorsOnce",
    "SwitchWorkspace",
    "WorkspaceGuard",
    "Workspaces",
]


def Workspaces() -> list[str]:
    return list(current.slots)


def ResetWorkspace(root_folder: str | None = None) -> bool:
    """Replace the current workspace with an empty one."""
    current.slots[CurrentWorkspace()] = current.Slot(root_folder=root_folder or RootFolder())
    return True


def RootFolder() -> str:
    return current.slots[CurrentWorkspace()].root_folder


def Blobs() -> list[str]:
    return current_workspace()._native.names()


def HasBlob(name: Blob) -> bool:
    return current_workspace()._native.contains(blob_name(name))


def CreateBlob(name: Blob) -> bool:
    """Make a blob with no value, so that a net which reads it can be created."""
    current_workspace()._native.create(blob_name(name))
    return True


def FeedBlob(name: Blob, arr: Any, device_option: DeviceOption | None = None) -> bool:
    """Copy an array, a scalar, a string or a TensorProto into a blob."""
    current_workspace()[name] = proto_to_array(arr) if isinstance(arr, TensorProto) else arr
    return True


def FetchBlob(name: Blob) -> Any:
    """Return a copy of a blob's value. A single string comes back as bytes."""
    value = current_workspace()[name]
    is_string = isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype == object
    return value.item() if is_string else value


def FetchBlobs(names: Iterable[Blob]) -> list[Any]:
    return [FetchBlob(name) for name in names]


def RunOperatorOnce(operator: OperatorDef | bytes) -> bool:
    return RunOperatorsOnce([operator])


def RunOperatorsOnce(operators: Iterable[OperatorDef | bytes]) -> bool:
    for op in operators:
        current_workspace().run(OperatorDef.FromString(op) if isinstance(op, bytes) else op)
    return True


def RunNetOnce(net: Net | NetDef | bytes) -> bool:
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
    return list(current_workspace().nets)


def RunNet(name: str | Net | NetDef, num_iter: int = 1, allow_fail: bool = False) -> bool:
    """Run a created net. With `allow_fail`, an error becomes a warning and the result False."""
    key = name.name if isinstance(name, NetDef) else str(name)
    net = current_workspace().nets.get(key)
    if net is None:
        raise Error(f"the workspace has no net '{key}'; call CreateNet first, or use RunNetOnce")
    try:
        net.run(num_iter)
    except Error as error:
        if not allow_fail:
            raise
        warn(str(error))
        return False
    return True


def InferShapesAndTypes(
    nets: Iterable[Net | NetDef],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """Return the shape and the data type of every blob that can be known without running.

    The inputs are the workspace's blobs, or else `blob_dimensions`, float32 unless in `blob_types`.
    """
    inputs: dict[str, Known]
    if blob_dimensions is None:
        workspace = current_workspace()
        inputs = {name: workspace.tensor(name) for name in workspace}
    else:
        inputs = {
            blob_name(blob): TensorType(
                (blob_types or {}).get(blob, TensorProto.FLOAT), tuple(dims)
            )
            for blob, dims in blob_dimensions.items()
        }
    known = infer_types((op for net in nets for op in load_net(net).op), inputs)
    shapes = {name: list(each.shape) for name, each in known.items()}
    return shapes, {name: each.data_type for name, each in known.items()}
