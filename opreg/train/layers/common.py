"""What layers share: naming their blobs, creating parameters and adding operators."""

from collections.abc import Sequence
from typing import Any

from opreg.graph.blobs import Blob, BlobReference, Blobs, scoped_names
from opreg.graph.schema import schema_of
from opreg.train.initializers import (
    CreatesParameters,
    ExternalInitializer,
    Fill,
    Initializer,
    update_initializer,
)
from opreg.train.model_helper import ModelHelper
from opreg.train.parameters import ParameterTags

Init = Fill | CreatesParameters | None
InitializerClass = type[Initializer] | None

XAVIER: Fill = ("XavierFill", {})
ZEROS: Fill = ("ConstantFill", {})

# Scripts written for Caffe2 pass these to any layer.
_HINTS = {"order", "use_cudnn", "cudnn_exhaustive_search", "ws_nbytes_limit", "enable_tensor_core"}


def constant(value: float) -> Fill:
    return "ConstantFill", {"value": float(value)}


def output(model: ModelHelper, blob_out: Blob | None) -> BlobReference:
    """Return a layer's output, after which its other blobs are named."""
    return BlobReference(scoped_names(blob_out or model.net.NextName())[0], model.net)


def hidden(out: BlobReference, role: str) -> BlobReference:
    """Name a blob that only the layer and its gradient use."""
    return BlobReference(f"{out.GetNameScope()}_{out.GetUnscopedName()}_{role}", out.Net())


def parameter(
    model: ModelHelper,
    name: BlobReference,
    shape: Sequence[int],
    init: Init,
    initializer_class: InitializerClass = None,
    tag: str | None = ParameterTags.WEIGHT,
) -> BlobReference:
    """Add a parameter. `init` is an initializer, or a fill operator with its arguments."""
    if not model.init_params:
        init = ExternalInitializer()
    elif init is None or isinstance(init, (tuple, list)):
        init = update_initializer(initializer_class, init, ZEROS)
    return model.create_param(name, list(shape), init, tag)


def bias(
    model: ModelHelper,
    name: BlobReference,
    shape: Sequence[int],
    init: Init = None,
    initializer_class: InitializerClass = None,
) -> BlobReference:
    return parameter(model, name, shape, init, initializer_class, ParameterTags.BIAS)


def add(model: ModelHelper, op_type: str, inputs: Blobs, outputs: Blobs, **args: Any) -> Any:
    """Add an operator, without those of the model's defaults that are meant for others."""
    known = {*schema_of(op_type).parameters, "engine", "device_option", "random_seed"}
    foreign = (_HINTS | model.arg_scope.keys()) - known
    wanted = {name: value for name, value in args.items() if name not in foreign}
    return model.net.add_operator(op_type, inputs, outputs, **wanted)
