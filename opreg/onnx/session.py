"""ONNX Runtime's interface for running a model."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx

from opreg.errors import Error
from opreg.graph.tensors import Array
from opreg.onnx.backend import BackendRep
from opreg.onnx.importer.models import ModelSource

_CPU = "CPUExecutionProvider"


def get_available_providers() -> list[str]:
    """Return where a session can run, which is on the CPU."""
    return [_CPU]


class GraphOptimizationLevel(enum.IntEnum):
    """Every level but the first optimizes fully."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


@dataclass(slots=True)
class SessionOptions:
    """ONNX Runtime's usual options. The last two have no effect, and any other is refused."""

    intra_op_num_threads: int = 0  # 0 is the default number.
    graph_optimization_level: int = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    log_severity_level: int = 2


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

    `threads` is how many one call may use: by default, `opreg.get_num_threads()`. `sess_options`
    may stand in its place. `providers` must include the CPU's, which needs no `provider_options`.
    The other options are Predictor's.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        threads: int | SessionOptions | None = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Any] | None = None,
        *,
        sess_options: SessionOptions | None = None,
        **options: Any,
    ) -> None:
        if isinstance(threads, SessionOptions):
            threads, sess_options = None, threads
        if sess_options is not None:
            threads = threads or sess_options.intra_op_num_threads or None
            options.setdefault("optimize", int(sess_options.graph_optimization_level) > 0)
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
        return get_available_providers()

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

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[Array]:
        """Return the named outputs, or with None all of them, for the inputs in `input_feed`."""
        if run_options is not None:
            raise Error(f"run_options must be None, got {run_options!r}")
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
