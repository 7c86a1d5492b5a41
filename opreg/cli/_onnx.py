"""ONNX files for the commands. The onnx package is optional, so it is imported only when needed."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from opreg.errors import Error, warn
from opreg.graph.shapes import TensorType
from opreg.graph.signature import declared_inputs
from opreg.graph.tensors import Array, data_type_of
from opreg.io.files import about, printable
from opreg.io.formats import Format, identify_file
from opreg.io.models import Model

_ROUNDING = 1e-2  # Even in float16, rounding explains no larger share of an output's magnitude.


def is_onnx(files: Sequence[str]) -> bool:
    """Whether the model is one ONNX file."""
    with about(files[0]):
        return len(files) == 1 and identify_file(files[0]) is Format.ONNX


def _require_onnx() -> None:
    if find_spec("onnx") is None:
        raise Error("ONNX models need the onnx package: pip install 'opreg[onnx]'")


def load(path: str) -> Model:
    _require_onnx()
    from opreg.onnx import import_model

    return import_model(path)


def declared_types(model: Model) -> dict[str, TensorType]:
    """Return the types of an imported model's inputs, with 1 for each size that may vary."""
    return {
        name: TensorType(data_type_of(dtype), tuple(1 if n is None else n for n in shape or ()))
        for name, (dtype, shape, has_default) in declared_inputs(model.predict_net).items()
        if not has_default
    }


def export(
    model: Model,
    arrays: Mapping[str, Array],
    types: Mapping[str, TensorType],
    path: str,
    allow_external: bool,
) -> None:
    """Write the model, and say how near ONNX Runtime comes to opreg on the arrays."""
    _require_onnx()
    from opreg.onnx.exporter.comparison import compare
    from opreg.onnx.exporter.model import export_model, weights_of

    weights = weights_of(model.init_net, allow_external)  # Once, since fills may be random.
    graph = export_model(weights, model.predict_net, {**types, **arrays}, path).graph
    is_split = any(tensor.external_data for tensor in graph.initializer)
    print(f"Wrote {path}" + f" and {path}.data" * is_split)
    if types or find_spec("onnxruntime") is None:
        lacking = "--input for every input" if types else "the onnxruntime package"
        print(f"Not compared with ONNX Runtime, which needs {lacking}")
        return
    try:
        differences = compare(path, model.predict_net, weights, arrays)
    except Error as error:
        warn(str(error))
        return
    for output, largest, scale in differences:
        name, size = printable(output), f"{largest:.3g}, in values up to {scale:.3g}"
        print(f"{name}: largest difference from ONNX Runtime {size}")
        if largest > _ROUNDING * scale:
            warn(f"'{name}' differs from ONNX Runtime's by over {_ROUNDING:.0%} of its magnitude")
