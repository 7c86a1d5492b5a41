"""Building nets, under Caffe2's names."""

from opreg.compat import c_extension as C
from opreg.compat.python_operator import CreatePythonOperator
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
    "IsGPUDeviceType",
    "IsOperator",
    "IsOperatorWithEngine",
    "NameScope",
    "Net",
    "Plan",
    "RefreshRegisteredOperators",
    "ScopedBlobReference",
    "ScopedName",
    "execution_step",
    "scoped_execution_step",
    "to_execution_step",
]


def RefreshRegisteredOperators(trigger_lazy: bool = True) -> None:
    """Do nothing: an operator is known from the moment that it is registered."""
