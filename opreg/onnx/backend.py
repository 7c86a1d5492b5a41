"""ONNX's backend interface. The module itself serves wherever a `Backend` class is expected."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from opreg.errors import Error
from opreg.graph.tensors import Array, as_tensor_array, numpy_dtype
from opreg.inference.predictor import Predictor
from opreg.onnx.importer.models import ModelSource, declared_inputs, import_parts
from opreg.onnx.importer.table import NEWEST_OPSET
from opreg.onnx.importer.tensors import onnx_type
from opreg.proto.caffe2_pb2 import TensorProto
from opreg.runtime.workspace import Workspace

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]

Inputs = Array | Sequence[Any] | Mapping[str, Any]


def _checked(declared: TensorProto, value: Any) -> Array:
    """Sizes are not checked: a model that declares a batch of 1 usually runs on any batch."""
    array, dtype = as_tensor_array(value), numpy_dtype(declared.data_type)
    if array.dtype != dtype:
        raise Error(f"the input '{declared.name}' must be {dtype}, got {array.dtype}")
    if declared.dims and array.ndim != len(declared.dims):
        raise Error(
            f"the input '{declared.name}' must have {len(declared.dims)} dimensions, "
            f"got the shape {list(array.shape)}"
        )
    return array


def _decoded(array: Array) -> Array:
    """ONNX's strings are text, and opreg's are bytes."""
    if array.dtype != object:
        return array
    return np.array([each.decode() for each in array.flat], object).reshape(array.shape)


class BackendRep(base.BackendRep):  # type: ignore[misc]
    """A model ready to run, from any number of threads. `predictor` is what runs it."""

    def __init__(self, model: ModelSource, **options: Any) -> None:
        arrays, predict_net = import_parts(model)
        weights = Workspace()
        for name in list(arrays):  # So that only one weight at a time is held twice.
            weights[name] = arrays.pop(name)
        self._declared = {each.name: each for each in declared_inputs(predict_net)}
        options.setdefault("inputs", list(self._declared))
        self.predictor = Predictor(weights, predict_net, **options)
        self._outputs = base.namedtupledict("Outputs", self.predictor.outputs)

    def run(self, inputs: Inputs, **kwargs: Any) -> tuple[Array, ...]:
        """Take inputs in order or by name, and return outputs that can be indexed both ways."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else inputs
            names = self.predictor.inputs
            if len(values) != len(names):
                raise Error(f"the model takes the inputs {names}, got {len(values)} values")
            inputs = dict(zip(names, values, strict=True))
        fed = {
            name: _checked(self._declared[name], value) if name in self._declared else value
            for name, value in inputs.items()
        }
        return self._outputs(*map(_decoded, self.predictor.run(fed)))


class Backend(base.Backend):  # type: ignore[misc]
    """Runs ONNX models on opreg's operators."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **options: Any) -> bool:
        """Whether the model can be imported. `prepare` says why not."""
        try:
            import_parts(model)
        except Error:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **options: Any) -> BackendRep:
        """Import and optimize a model. The options are Predictor's."""
        if not cls.supports_device(device):
            raise Error(f"ONNX models run on the device 'CPU', got '{device}'")
        # ONNX's test runner passes its tolerances along.
        return BackendRep(model, **{k: v for k, v in options.items() if k not in ("rtol", "atol")})

    @classmethod
    def run_model(
        cls, model: ModelSource, inputs: Inputs, device: str = "CPU", **options: Any
    ) -> tuple[Array, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Inputs,
        device: str = "CPU",
        outputs_info: Any = None,
        opset_version: int | None = None,
        **options: Any,
    ) -> tuple[Array, ...]:
        """Run one node, by default as the newest opset defines it."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else inputs
            names = [name for name in node.input if name]
            if len(values) != len(names):
                raise Error(f"the node takes the inputs {names}, got {len(values)} values")
            inputs = dict(zip(names, values, strict=True))
        arrays = {name: as_tensor_array(value) for name, value in inputs.items()}
        declare = onnx.helper.make_tensor_value_info
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [declare(name, onnx_type(x.dtype), x.shape) for name, x in arrays.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        version = opset_version or min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", version)])
        return cls.run_model(model, arrays, device, **options)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
