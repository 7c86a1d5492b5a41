"""From an ONNX model to an init net and a predict net."""

import os
from pathlib import Path
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError

from opreg.errors import Error
from opreg.graph.blobs import UniqueNames
from opreg.graph.tensors import Array, data_type_of
from opreg.io.models import Model, weight_fill
from opreg.onnx.importer.builder import Block, Value
from opreg.onnx.importer.graphs import Import, Scope, opsets_of
from opreg.onnx.importer.inference import learn
from opreg.onnx.importer.tensors import Unsupported
from opreg.proto.caffe2_pb2 import NetDef, TensorProto

ModelSource: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike[str]

INPUT_TYPES = "input_types"


class Imported(NamedTuple):
    weights: dict[str, Array]
    predict_net: NetDef


def import_model(model: ModelSource) -> Model:
    """Return the init net and the predict net of an ONNX model, its bytes or its path.

    Blobs keep their ONNX names. The predict net's `external_input` lists the model's inputs and
    then the weights, and its argument `input_types` has a TensorProto without values for each
    input, with -1 for a size that may vary. A model with external data is given by its path.
    """
    weights, predict_net = import_parts(model)
    init_net = NetDef(name=f"{predict_net.name}_init")
    for name in list(weights):  # So that only one weight at a time is held twice.
        init_net.op.append(weight_fill(name, weights.pop(name)))
    return Model(init_net, predict_net)


def import_parts(model: ModelSource) -> Imported:
    """Return the weights as arrays, which saves copying them into an init net and out again."""
    if isinstance(model, (str, os.PathLike)):
        try:
            return _import(_parse(Path(model).read_bytes()), Path(model).parent)
        except OSError as error:
            raise Error(f"{os.fspath(model)}: {error.strerror}") from None
        except Error as error:
            raise Error(f"{os.fspath(model)}: {error}") from None
    if not isinstance(model, (bytes, onnx.ModelProto)):
        raise Error(f"expected an ONNX model, its bytes or its path, got {type(model).__name__}")
    return _import(_parse(model) if isinstance(model, bytes) else model, None)


def declared_inputs(predict_net: NetDef) -> list[TensorProto]:
    """Return the name, type and shape of each input of a net that was imported."""
    return [each for arg in predict_net.arg if arg.name == INPUT_TYPES for each in arg.tensors]


def _parse(data: bytes) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError:
        raise Error("it is not an ONNX model, or is damaged") from None


def _import(model: onnx.ModelProto, folder: Path | None) -> Imported:
    graph = model.graph
    if not graph.output:
        raise Error("the ONNX model has no outputs")
    shared = Import(folder, {(f.domain, f.name, f.overload): f for f in model.functions})
    scope = Scope(shared, opsets_of(model.opset_import), is_main=True)
    scope.add_initializers(graph)
    inputs = _add_inputs(scope, model)
    try:
        outputs = scope.lower_graph(graph)
    except Error:
        if not shared.unsupported:  # Otherwise this is most likely a consequence.
            raise
    if shared.unsupported:
        raise Error(f"the model uses what opreg does not support: {', '.join(shared.unsupported)}")
    if not shared.g.block.operations:  # The outputs are inputs or weights, but a net needs work.
        shared.g.Size(outputs[0], outputs=[shared.g.variable("unused")])
    return _parts(graph.name or "onnx", shared.g.block, inputs, outputs, set(scope.values))


def _add_inputs(scope: Scope, model: onnx.ModelProto) -> list[Value]:
    inputs = []
    for declared in model.graph.input:
        if declared.name in scope.values:
            # Early versions list every weight as an input. In later ones that makes it a default.
            scope.values[declared.name].is_weight |= model.ir_version >= 4
            continue
        value = scope.values[declared.name] = Value(scope.shared.g, name=declared.name)
        inputs.append(value)
        try:
            learn(value, declared.type)
        except Unsupported as reason:
            scope.shared.unsupported[f"{reason} as inputs"] = None
            continue
        if value.dtype is None or not value.name:
            raise Error(f"the input '{declared.name}' must have a name and an element type")
    return inputs


def _parts(
    name: str, block: Block, inputs: list[Value], outputs: list[Value], taken: set[str]
) -> Imported:
    unique = UniqueNames(taken)

    def name_of(value: Value) -> str:
        value.name = value.name or unique.take(value.hint or "value")
        return value.name

    weights, predict_net = {}, NetDef(name=name)
    predict_net.op.extend(operation.to_proto(name_of) for operation in block.operations)
    predict_net.external_input.extend(map(name_of, inputs))
    predict_net.external_output.extend(map(name_of, outputs))
    for value in dict.fromkeys([*block.reads(), *outputs]):
        if value.array is not None:
            weights[name_of(value)], value.array = value.array, None
            predict_net.external_input.append(value.name)
    types = predict_net.arg.add(name=INPUT_TYPES).tensors
    for value in inputs:
        assert value.dtype is not None
        dims = [-1 if size is None else size for size in value.shape or ()]
        types.add(name=value.name, data_type=data_type_of(value.dtype), dims=dims)
    return Imported(weights, predict_net)
