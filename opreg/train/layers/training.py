"""What surrounds a model's layers: input, counting steps and control flow."""

from collections.abc import Sequence
from typing import Any

from opreg.graph.blobs import Blob, BlobReference, Blobs
from opreg.graph.net import Net
from opreg.graph.operators import DataType
from opreg.train.layers.common import add, output
from opreg.train.model_helper import ModelHelper

Branch = ModelHelper | Net


def db_input(model: ModelHelper, blobs_out: Blobs, batch_size: int, db: str, db_type: str) -> Any:
    """Read the next batch from a database on each run."""
    return model.TensorProtosDBInput([], blobs_out, batch_size, db, db_type)


def image_input(
    model: ModelHelper, blob_in: Blobs, blob_out: Sequence[Blob], order: str = "NCHW", **kwargs: Any
) -> Any:
    """Read the next batch of images, in the given layout, and their labels from a reader."""
    if order == "NHWC" or kwargs.get("use_gpu_transform"):
        return model.net.ImageInput(blob_in, blob_out, **kwargs)
    first, *others = blob_out
    packed = first + b"_nhwc" if isinstance(first, bytes) else first + "_nhwc"
    images, *labels = model.net.ImageInput(blob_in, [packed, *others], **kwargs)
    return model.net.NHWC2NCHW(images, first), *labels


def iter(model: ModelHelper, blob_out: Blob, **kwargs: Any) -> BlobReference:
    """Add an int64 counter, which starts at 0 and grows by 1 on each run."""
    out = output(model, blob_out)
    model.param_init_net.ConstantFill([], out, shape=[1], value=0, dtype=DataType.INT64)
    return add(model, "Iter", out, out, **kwargs)


def _add_control(
    model: ModelHelper, op_type: str, condition: Blob, outer: Sequence[Blob], **nets: Branch | None
) -> None:
    protos = {name: each.Proto() for name, each in nets.items() if each is not None}
    reads = {x: None for proto in protos.values() for x in proto.external_input}
    writes = {y: None for proto in protos.values() for op in proto.op for y in op.output}
    # Of the blobs that the nets also write, only those of the outer net exist beforehand.
    inputs = [x for x in reads if x not in writes or x in outer or model.net.BlobIsDefined(x)]
    model.net.add_operator(
        op_type, [condition, *map(BlobReference, inputs)], map(BlobReference, writes), **protos
    )


def cond(
    model: ModelHelper,
    cond_blob: Blob,
    external_blobs: Sequence[Blob],
    then_model: Branch,
    else_model: Branch | None = None,
) -> None:
    """Run one model or the other. They share all blobs with `model`."""
    _add_control(model, "If", cond_blob, external_blobs, then_net=then_model, else_net=else_model)


def loop(
    model: ModelHelper,
    cond_blob: Blob,
    external_blobs: Sequence[Blob],
    loop_model: Branch,
    cond_model: Branch | None = None,
) -> None:
    """Run `loop_model` while `cond_blob`, which `cond_model` may compute, is true."""
    if cond_model is not None:
        model.net.ConstantFill([], cond_blob, value=0, dtype=DataType.BOOL)
    _add_control(
        model, "While", cond_blob, external_blobs, cond_net=cond_model, loop_net=loop_model
    )
