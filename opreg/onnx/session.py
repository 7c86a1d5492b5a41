"""ONNX Runtime's interface for running a model."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.onnx.backend import BackendRep
from opreg.onnx.importer.models import ModelSource

_CPU = "CPUExecutionProvider"


class NodeArg(NamedTuple):
    """An input or an output. Each size is a number, a symbol such as "batch", or None."""

    name: str
    type: str  # Such as "tensor(float)".
    shape: list[int | str | None]


class ModelMetadata(NamedTuple):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


class Timing(NamedTuple):
    node: str  # Its name, or else that of its output.
    operator: str
    seconds: float


def _described(info: onnx.ValueInfoProto) -> NodeArg:
    tensor = info.type.tensor_type
    kind = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return NodeArg(info.name, f"tensor({kind})", shape)


class InferenceSession:
    """An ONNX model, from its path or its bytes, ready to run from any number of threads.

    `threads` is how many one call may use: by default, `opreg.get_num_threads()`. `providers` must
    include the CPU's. The other options are Predictor's.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        threads: int | None = None,
        *,
        providers: Sequence[Any] | None = None,
        **options: Any,
    ) -> None:
        names = [each if isinstance(each, str) else each[0] for each in providers or [_CPU]]
        if _CPU not in names:
            raise Error(f"ONNX models run on the CPU: providers must list '{_CPU}', got {names}")
        self._model = BackendRep(path_or_bytes, threads=threads, **options)
        self._positions = {name: j for j, name in enumerate(self._model.predictor.outputs)}

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs that each call must give."""
        inputs = self._model.header.graph.input
        return [_described(each) for each in inputs if each.name not in self._model.defaults]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the inputs that have a default."""
        inputs = self._model.header.graph.input
        return [_described(each) for each in inputs if each.name in self._model.defaults]

    def get_outputs(self) -> list[NodeArg]:
        """Return each output's name, type and symbolic shape."""
        declared = {each.name: each for each in self._model.header.graph.output}
        return [
            _described(declared.get(name) or onnx.ValueInfoProto(name=name))
            for name in self._model.predictor.outputs
        ]

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_modelmeta(self) -> ModelMetadata:
        model = self._model.header
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.model_version,
            {each.key: each.value for each in model.metadata_props},
        )

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Array]:
        """Return the named outputs, or with None all of them, for the inputs in `input_feed`."""
        if isinstance(output_names, (str, Mapping)):
            raise Error("the first argument must be a list of outputs' names, or None for all")
        for name in output_names or ():
            if name not in self._positions:
                raise Error(f"the model has no output '{name}'; it gives {list(self._positions)}")
        outputs = self._model.run(input_feed)
        return [outputs[self._positions[x]] for x in output_names] if output_names else [*outputs]

    def profile(self, input_feed: Mapping[str, Any]) -> list[Timing]:
        """Run once, and return what each operator took. A fused one bears its first node's name."""
        return [
            Timing(label.name or "".join(label.outputs[:1]), label.type, seconds)
            for label, seconds in self._model.profile(input_feed)
        ]
