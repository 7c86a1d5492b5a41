"""ONNX models in and out. This package needs the `onnx` extra."""

from importlib.util import find_spec

if find_spec("onnx") is None:
    raise ImportError("ONNX models need the onnx package: pip install 'opreg[onnx]'")

from opreg.onnx.exporter.model import export_model
from opreg.onnx.importer.models import import_model
from opreg.onnx.session import (
    GraphOptimizationLevel,
    InferenceSession,
    SessionOptions,
    get_available_providers,
)

__all__ = [
    "GraphOptimizationLevel",
    "InferenceSession",
    "SessionOptions",
    "export_model",
    "get_available_providers",
    "import_model",
]
