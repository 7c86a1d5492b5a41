"""ONNX's backend interface. The module itself serves wherever a `Backend` class is expected."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import onnx
from onnx.backend import base

from opreg.errors import Error
from opreg.graph.blobs import Blobs
from opreg.graph.signature import declared_inputs
from opreg.graph.tensors import Array, DType, as_tensor_array, is_float
from opreg.inference.labels import Label
from opreg.inference.predictor import Predictor
from opreg.io.models import Parts
from opreg.onnx.importer.models import ModelSource, import_with_header
from opreg.onnx.importer.table import NEWEST_OPSET
from opreg.onnx.tensors import onnx_type
from opreg.proto.caffe2_pb2 import NetDef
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


def _named(inputs: Inputs, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = [inputs] if isinstance(inputs, np.ndarray) else inputs
    if len(values) != len(names):
        raise Error(f"the model takes the inputs {names}, got {len(values)} values")
    return dict(zip(names, values, strict=True))


def _typed(name: str, value: Any, dtype: DType) -> Array:
    """An array must have the declared type. Python's numbers take it, if they fit."""
    try:
        array = as_tensor_array(value)
        if not hasattr(value, "dtype") and array.dtype.kind in "if" and array.dtype != dtype:
            converted = array.astype(dtype) if is_float(dtype) or dtype.kind in "iu" else array
            array = converted if is_float(dtype) or np.array_equal(converted, array) else array
    except ValueError as error:
        raise Error(f"the input '{name}' is not a tensor: {error}") from None
    if array.dtype != dtype:
        raise Error(f"the input '{name}' must be {dtype}, got {array.dtype}")
    return array


@functools.lru_cache(maxsize=256)
def _outputs_type(names: tuple[str, ...]) -> Any:
    """Return a tuple that names index too. Its class has no address, so it pickles as a call."""
    made = base.namedtupledict("Outputs", names)
    made.__reduce__ = lambda self: (_outputs, (names, tuple(self)))
    return made


def _outputs(names: tuple[str, ...], values: Iterable[Array]) -> Any:
    return _outputs_type(names)(*values)


def _decoded(array: Array) -> Array:
    """ONNX's strings are text, and opreg's are bytes."""
    if array.dtype != object:
        return array
    return np.array([each.decode() for each in array.flat], object).reshape(array.shape)


def _predictor(weights: Workspace, net: NetDef, **options: Any) -> Predictor:
    """Lend the weights, which a Predictor would consume."""
    handles = {name: weights.tensor(name) for name in weights}
    return Predictor(Parts(predict_net=net, weights=handles), **options)


class BackendRep(base.BackendRep):  # type: ignore[misc]
    """A model ready to run, from any number of threads. `predictor` is what runs it."""

    def __init__(self, model: ModelSource, inputs: Blobs = None, **options: Any) -> None:
        parts, self.header = import_with_header(model)
        self._declared = declared_inputs(parts.predict_net)
        self.defaults = {name for name, each in self._declared.items() if each.has_default}
        if inputs is None:
            inputs = [name for name in self._declared if name not in self.defaults]
        if self.defaults:
            # Optimizing builds defaults in, so overriding one takes a net of its own.
            build = functools.partial(_predictor, parts.initialize(), parts.predict_net, **options)
            self._optimized = functools.lru_cache(maxsize=4)(build)
            self.predictor = build(inputs=inputs)
        else:
            self.predictor = Predictor(parts, inputs=inputs, **options)
        self._outputs = _outputs_type(tuple(self.predictor.outputs))

    def _checked(self, inputs: Inputs) -> dict[str, Array]:
        declared = self._declared
        return {
            name: _typed(name, value, declared[name].dtype) if name in declared else value
            for name, value in _named(inputs, self.predictor.inputs).items()
        }

    def _predictor_for(self, fed: Mapping[str, Array]) -> Predictor:
        if not self.defaults:
            return self.predictor
        usual = set(self.predictor.inputs)
        names = usual - self.defaults | (self.defaults & fed.keys())
        return self.predictor if names == usual else self._optimized(inputs=(*sorted(names),))

    def run(self, inputs: Inputs) -> tuple[Array, ...]:
        """Take inputs in order or by name, and return outputs that can be indexed both ways."""
        return self._outputs(*map(_decoded, self._compute(self._checked(inputs))))

    def profile(self, inputs: Inputs) -> list[tuple[Label, float]]:
        """Run once, and return each operator with the seconds that it took."""
        fed = self._checked(inputs)
        predictor = self._predictor_for(fed)
        return list(zip(predictor.labels, predictor.profile(fed), strict=True))

    def _compute(self, fed: dict[str, Array]) -> list[Array]:
        return self._predictor_for(fed).run(fed)


class Backend(base.Backend):  # type: ignore[misc]
    """Runs ONNX models on opreg's operators."""

    rep_class: ClassVar[type[BackendRep]] = BackendRep

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def _check_device(cls, device: str) -> None:
        if not cls.supports_device(device):
            raise Error(f"ONNX models run on the device 'CPU', got '{device}'")

    @classmethod
    def is_compatible(cls, model: ModelSource, device: str = "CPU", **options: Any) -> bool:
        """Whether the model can be prepared. `prepare` says why not."""
        try:
            cls.prepare(model, device, **options)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **options: Any) -> BackendRep:
        """Import and optimize a model. The options are Predictor's."""
        cls._check_device(device)
        # ONNX's test runner passes its tolerances along.
        options = {k: v for k, v in options.items() if k not in ("rtol", "atol")}
        return cls.rep_class(model, **options)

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
        named = _named(inputs, [name for name in node.input if name])
        arrays = {name: as_tensor_array(value) for name, value in named.items()}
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
