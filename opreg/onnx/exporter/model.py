"""From a model's nets to an ONNX model, and from that to files."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import opreg
from opreg.errors import Error
from opreg.graph.blobs import Blobs, UniqueNames, blob_name, blob_names
from opreg.graph.shapes import TensorType
from opreg.graph.tensors import Array, as_tensor_array, data_type_of
from opreg.io.files import MAX_MESSAGE_BYTES, FilePath, atomic_write
from opreg.io.messages import NetSource, load_net
from opreg.io.models import Parts, holds_weights
from opreg.io.weights import load_weights
from opreg.onnx.exporter.builder import Value
from opreg.onnx.exporter.table import IR_VERSION, OPSET
from opreg.onnx.exporter.trace import Trace, default_outputs
from opreg.onnx.tensors import onnx_type
from opreg.runtime.workspace import Workspace

_SMALL_BYTES = 1024  # Shape inference may need to read constants up to this size.
_PAGE_BYTES = 4096  # External weights start on a page, so that a runtime can map them.
_FRAMING_BYTES = 32  # More than an initializer takes, besides its data and its declaration.


def export_model(
    init_net: NetSource | Mapping[str, Any] | None,
    predict_net: NetSource,
    inputs: Mapping[Any, Any],
    path: FilePath | None = None,
    *,
    outputs: Blobs = None,
    external_data: bool = False,
    allow_external: bool = False,
) -> onnx.ModelProto:
    """Return the model as ONNX, and write it to `path` if that is given.

    `init_net` is run once to make the weights. It may also be a file of weights, a workspace or a
    dict of arrays. `inputs` has an example for each input: its first dimension stays dynamic, and
    the others are fixed. Only the operators that `outputs` depend on are exported.

    The weights go in a second file, `path` plus ".data", if the model would pass 2 GiB or if
    `external_data` is set. `allow_external` lets the init net touch files and run Python.
    """
    net = load_net(predict_net)
    if not net.op:
        raise Error("the predict net is empty: it has no operators")
    examples = {blob_name(x): _example(blob_name(x), value) for x, value in inputs.items()}
    wanted = list(dict.fromkeys(blob_names(outputs) or default_outputs(net)))
    if not wanted:
        raise Error("the net has no outputs")
    trace = Trace(net, weights_of(init_net, allow_external), examples, wanted)
    model, weights = _skeleton(trace, net.name or "model")
    size = model.ByteSize() + sum(array.nbytes + _FRAMING_BYTES for array in weights.values())
    del model.graph.input[len(examples) :]
    if not external_data and size <= MAX_MESSAGE_BYTES:
        for name, array in weights.items():
            _add_initializer(model, name, array).raw_data = array.tobytes()
        weights = {}
    if path is not None:
        _save(model, weights, os.fspath(path))
    elif weights:
        raise Error(f"the model's {size} bytes need external data, which needs a path to write to")
    return model


def weights_of(source: Any, allow_external: bool = False) -> dict[str, Any]:
    """Return the blobs of an init net, a file of weights or a mapping, with no copy made."""
    if holds_weights(source):
        return load_weights(source)
    if source is not None and not isinstance(source, Mapping):
        source = Parts(load_net(source)).initialize(allow_external)
    if isinstance(source, Workspace):
        return {name: source.view(name) for name in source}
    return {blob_name(name): as_tensor_array(value) for name, value in (source or {}).items()}


def _example(name: str, value: Any) -> Array | TensorType:
    if isinstance(value, TensorType):
        return value
    try:
        array = as_tensor_array(value)
        data_type_of(array.dtype)
    except (Error, ValueError) as error:
        raise Error(f"cannot use the example for '{name}': {error}") from None
    return array


class _Names(dict[Value, str]):
    """Gives each value a name of its own, as near to its hint as is free."""

    def __init__(self) -> None:
        self._unique = UniqueNames({""})

    def __missing__(self, value: Value) -> str:
        return self.setdefault(value, self._unique.take(value.hint, first_suffix=1))


def _skeleton(trace: Trace, title: str) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Return a checked model that has its weights as further inputs, and those weights.

    ONNX's checker and shape inference copy the model, and take none over 2 GiB.
    """
    g, names = trace.graph, _Names()
    inputs = []
    for name, value in trace.inputs.items():
        batch = "batch" if len(trace.inputs) == 1 else f"{name}_batch"
        dims = [batch, *value.example.shape[1:]][: value.rank]
        if value.rank > 1 and dims[1] in g.sequence_batches:
            dims[:2] = f"{name}_0", f"{name}_1"
        inputs.append(helper.make_tensor_value_info(names[value], onnx_type(value.dtype), dims))
    results, outputs = [], []
    for name, value in trace.outputs.items():
        result = g.Identity(value) if value.constant or value in names else value
        result.hint, kind = name, onnx_type(value.dtype)
        results.append(result)
        outputs.append(helper.make_tensor_value_info(names[result], kind, [None] * value.rank))

    nodes = []
    for node in g.needed_nodes(results):
        attributes = {
            key: numpy_helper.from_array(each) if isinstance(each, np.ndarray) else each
            for key, each in node.args.items()
        }
        reads = ["" if x is None else names[x] for x in node.inputs]
        writes = [names[y] for y in node.outputs]
        nodes.append(helper.make_node(node.type, reads, writes, writes[0], **attributes))

    small, weights = [], {}
    for name, array in [(name, value.example) for value, name in names.items() if value.constant]:
        if array.nbytes <= _SMALL_BYTES or array.dtype.hasobject:
            small.append(numpy_helper.from_array(array, name))
        else:
            weights[name] = array
            kind = onnx_type(array.dtype)
            inputs.append(helper.make_tensor_value_info(name, kind, array.shape))
    model = helper.make_model(
        helper.make_graph(nodes, title, inputs, outputs, small),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="opreg",
        producer_version=opreg.__version__,
    )
    _check_and_infer(model)
    return model, weights


def _check_and_infer(model: onnx.ModelProto) -> None:
    """Check the model, and fill in those dimensions of its outputs that ONNX can work out."""
    try:
        onnx.checker.check_model(model, full_check=True)
        inferred = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Error(f"ONNX does not accept the model: {error}") from None
    for output, known in zip(model.graph.output, inferred.graph.output, strict=True):
        output.CopyFrom(known)
        for dim in output.type.tensor_type.shape.dim:
            if dim.dim_param.startswith("unk__"):
                dim.Clear()


def _add_initializer(model: onnx.ModelProto, name: str, array: Array) -> onnx.TensorProto:
    kind = onnx_type(array.dtype)
    return model.graph.initializer.add(name=name, dims=array.shape, data_type=kind)


def _save(model: onnx.ModelProto, external: dict[str, Array], path: str) -> None:
    """Neither file is replaced until both are written.

    Two renames are not one step, so the old model goes first: it would load with the new weights.
    """
    data_path, offsets, end = f"{path}.data", [], 0
    for name, array in external.items():
        offsets.append(end + -end % _PAGE_BYTES)
        end = offsets[-1] + array.nbytes
        tensor = _add_initializer(model, name, array)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = {"location": os.path.basename(data_path), "offset": offsets[-1]}
        for key, value in (place | {"length": array.nbytes}).items():
            tensor.external_data.add(key=key, value=str(value))
    with atomic_write(path) as stream:
        stream.write(model.SerializeToString())
        stream.flush()
        if external:
            with atomic_write(data_path) as data:
                for offset, array in zip(offsets, external.values(), strict=True):
                    data.seek(offset)
                    data.write(np.ravel(array).view(np.uint8).data)
                if os.path.isfile(path) and os.path.isfile(data_path):
                    for written in data, stream:  # What is slow or may fail comes before.
                        written.flush()
                        os.fsync(written.fileno())
                    os.unlink(os.path.realpath(path))
