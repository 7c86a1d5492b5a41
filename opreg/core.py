"""Building nets, under Caffe2's names."""

from opreg.graph.blobs import BlobReference, GradientSlice, ScopedBlobReference, ScopedName
from opreg.graph.gradient_registry import GradientRegistry
from opreg.graph.net import Net
from opreg.graph.operators import CreateOperator, DataType, DeviceOption
from opreg.graph.schema import is_operator as IsOperator
from opreg.graph.scope import DeviceScope, NameScope

__all__ = [
    "BlobReference",
    "CreateOperator",
    "DataType",
    "DeviceOption",
    "DeviceScope",
    "GradientRegistry",
    "GradientSlice",
    "IsOperator",
    "NameScope",
    "Net",
    "ScopedBlobReference",
    "ScopedName",
]
