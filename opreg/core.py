"""Building nets, under Caffe2's names."""

from opreg.compat import c_extension as C
from opreg.compat.placement import (
    InjectCrossDeviceCopies,
    InjectDeviceCopiesAmongNets,
    InjectDeviceCopiesAmongNetsWithoutB2D,
    device_option_equal,
)
from opreg.compat.python_operator import CreatePythonOperator
from opreg.compat.ssa import get_op_ids_in_path, get_output_producers, get_ssa, get_undefined_blobs
from opreg.graph.autodiff.registry import GradientRegistry
from opreg.graph.blobs import BlobReference, GradientSlice, ScopedBlobReference, ScopedName
from opreg.graph.net import Net
from opreg.graph.operators import (
    CreateOperator,
    DataType,
    DeviceOption,
    IsGPUDeviceType,
    IsOperatorWithEngine,
)
from opreg.graph.plans import (
    ExecutionStep,
    Plan,
    execution_step,
    scoped_execution_step,
    to_execution_step,
)
from opreg.graph.schema import is_operator as IsOperator
from opreg.graph.scope import DeviceScope, NameScope
from opreg.workspace import GlobalInit

__all__ = [
    "BlobReference",
    "C",
    "CreateOperator",
    "CreatePythonOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "ExecutionStep",
    "GlobalInit",
    "GradientRegistry",
    "GradientSlice",
    "InjectCrossDeviceCopies",
    "InjectDeviceCopiesAmongNets",
    "InjectDeviceCopiesAmongNetsWithoutB2D",
    "IsGPUDeviceType",
    "IsOperator",
    "IsOperatorWithEngine",
    "NameScope",
    "Net",
    "Plan",
    "RefreshRegisteredOperators",
    "ScopedBlobReference",
    "ScopedName",
    "device_option_equal",
    "execution_step",
    "get_op_ids_in_path",
    "get_output_producers",
    "get_ssa",
    "get_undefined_blobs",
    "scoped_execution_step",
    "to_execution_step",
]


def RefreshRegisteredOperators(trigger_lazy: bool = True) -> None:
    """Do nothing: an operator is known from the moment that it is registered."""
