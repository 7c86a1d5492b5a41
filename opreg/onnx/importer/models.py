"""From an ONNX model to an init net and a predict net."""

import os
from collections.abc import Container
from pathlib import Path
from typing import TypeAlias

import onnx

from opreg.errors import Error
from opreg.graph.ir import Value, namer
from opreg.graph.signature import Input, declare_inputs
from opreg.graph.tensors import Array
from opreg.io.models import Model, Parts
from opreg.onnx.importer.builder import Builder, TensorList
from opreg.onnx.importer.scopes import Import, Scope, opsets_of
from opreg.onnx.importer.value_types import read_type, type_proto
from opreg.onnx.tensors import Unsupported, dtype_of
from opreg.proto import wire
from opreg.proto.caffe2_pb2 import NetDef

ModelSource: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike[str]

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_METADATA = ("producer_name", "domain", "doc_string", "model_version", "metadata_props")


def import_model(model: ModelSource) -> Model:
    """Return the init net and the predict net of an ONNX model, its bytes or its path.

    Blobs and operators keep their ONNX names. The predict net's `external_input` lists the model's
    inputs and then the weights. A model with external data is given by its path.
    """
    return import_parts(model).to_model()


def import_parts(model: ModelSource) -> Parts:
    """Return the weights as arrays, which saves copying them into an init net and out again."""
    return import_with_header(model)[0]


def import_with_header(model: ModelSource) -> tuple[Parts, onnx.ModelProto]:
    """Also return what the model says of itself: its metadata, its inputs and its outputs."""
    if isinstance(model, (str, os.PathLike)):
        try:
            return _import(Path(model).read_bytes(), Path(model).parent)
        except (Error, OSError) as error:
            raise Error(f"{os.fspath(model)}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(model, (bytes, onnx.ModelProto)):
        raise Error(f"expected an ONNX model, its bytes or its path, got {type(model).__name__}")
    return _import(model, None)


def _import(source: onnx.ModelProto | bytes, folder: Path | None) -> tuple[Parts, onnx.ModelProto]:
    model = wire.decode(onnx.ModelProto, source) if isinstance(source, bytes) else source
    if model is None:
        raise Error("it is not an ONNX model, or is damaged")
    graph = model.graph
    if not graph.output:
        raise Error("the ONNX model has no outputs")
    if model.ir_version > onnx.IR_VERSION:
        raise Error(
            f"the model's IR version is {model.ir_version}, "
            f"but the onnx package knows only up to {onnx.IR_VERSION}"
        )
    shared = Import(folder, {(f.domain, f.name, f.overload): f for f in model.functions})
    shared.check_size(graph)
    scope = Scope(shared, opsets_of(model.opset_import), is_main=True)
    scope.add_initializers(graph)
    inputs, defaults = _add_inputs(scope, model)
    try:
        results = scope.lower_graph(graph)
        if any(isinstance(y, TensorList) for y in results):
            shared.unsupported["sequence values as outputs"] = None
    except Error:
        if not shared.unsupported:  # Otherwise this is most likely a consequence.
            raise
    if shared.unsupported:
        raise Error(f"the model uses what opreg does not support: {', '.join(shared.unsupported)}")
    outputs = _add_outputs(shared.g, model, results)
    name_of, block = namer(scope.values), shared.g.block
    net = NetDef(name=graph.name or "onnx", op=block.to_ops(name_of))
    net.external_output.extend(map(name_of, outputs))
    weights = {}
    for value in [*block.access.reads, *outputs]:
        if value.array is not None:  # Values are in cycles, which would keep the arrays alive.
            weights[name_of(value)], value.array = value.array, None
    required = [name for name in inputs if name not in defaults]
    net.external_input.extend([*required, *defaults, *weights])
    declare_inputs(net, inputs)
    return Parts(predict_net=net, weights=defaults | weights), _header(model, inputs, outputs)


def _header(
    model: onnx.ModelProto, inputs: Container[str], outputs: list[Value]
) -> onnx.ModelProto:
    header = onnx.ModelProto(**{name: getattr(model, name) for name in _METADATA})
    header.graph.name = model.graph.name
    header.graph.input.extend(each for each in model.graph.input if each.name in inputs)
    header.graph.output.extend(model.graph.output)
    for declared, y in zip(header.graph.output, outputs, strict=True):
        tensor, found = declared.type.tensor_type, type_proto(y).tensor_type
        tensor.elem_type = tensor.elem_type or found.elem_type
        if not tensor.HasField("shape"):
            tensor.shape.CopyFrom(found.shape)
    return header


def _add_inputs(scope: Scope, model: onnx.ModelProto) -> tuple[dict[str, Input], dict[str, Array]]:
    """Return the inputs, and the default values of some, which no lowering gets to see."""
    inputs, defaults = {}, {}
    for declared in model.graph.input:
        name, stored = declared.name, scope.values.get(declared.name)
        if name in inputs:
            raise Error(f"the model defines '{name}' more than once")
        if stored and model.ir_version < 4:  # Those versions list every weight as an input.
            continue
        value = scope.values[name] = Value(scope.shared.g, name=name)
        try:
            value.dtype, shape = read_type(declared.type)
        except Unsupported as reason:
            scope.shared.unsupported[f"{reason} as inputs"] = None
            continue
        # The first axis may have any size. That of a weight is no batch, and passes need it.
        value.shape = shape and (None, *shape[1:])
        if stored and stored.array is not None:
            defaults[name], value.dtype = stored.array, stored.dtype
            if shape and shape[0] != 1:
                value.shape = shape
        if value.dtype is None or not name:
            raise Error(f"the input '{name}' must have a name and an element type")
        inputs[name] = Input(value.dtype, shape, name in defaults)
    return inputs, defaults


def _add_outputs(g: Builder, model: onnx.ModelProto, results: list[Value]) -> list[Value]:
    """Give each result its name, and round those that the model has as halves."""
    if g.halves and not all(each.type.tensor_type.elem_type for each in model.graph.output):
        model = onnx.shape_inference.infer_shapes(model)
    outputs: dict[str, Value] = {}
    for declared, y in zip(model.graph.output, results, strict=True):
        name, kind = declared.name, declared.type.tensor_type.elem_type
        if name in outputs:
            continue
        g.hint = name
        result = g.cast(y, dtype_of(kind)) if kind in _HALVES else y
        if result.known is not None or (result is y and y.name != name):
            (result,) = g.Copy(result, outputs=[Value(g, result.dtype, result.shape)])
        if y.name == name:
            y.name = ""
        result.name, outputs[name] = name, result
    if not g.block.nodes:  # The outputs are inputs or weights, but a net needs work.
        g.Size(results[0], outputs=[g.value("unused")])
    return [outputs[each.name] for each in model.graph.output]
