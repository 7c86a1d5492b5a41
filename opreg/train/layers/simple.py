"""Activations, and other layers that are little more than one operator."""

from collections.abc import Callable
from typing import Any

from opreg.graph.blobs import Blob, BlobReference, Blobs
from opreg.train.layers.common import Init, add, constant, hidden, output, parameter
from opreg.train.model_helper import ModelHelper


def _layer_of(op_type: str, name: str) -> Callable[..., BlobReference]:
    def layer(
        model: ModelHelper, blob_in: Blobs, blob_out: Blob | None = None, **kwargs: Any
    ) -> BlobReference:
        return add(model, op_type, blob_in, blob_out, **kwargs)

    layer.__name__ = layer.__qualname__ = name
    layer.__doc__ = f"Add {op_type}."
    return layer


accuracy = _layer_of("Accuracy", "accuracy")
arg_min = _layer_of("ArgMin", "arg_min")
average_pool = _layer_of("AveragePool", "average_pool")
batch_mat_mul = _layer_of("BatchMatMul", "batch_mat_mul")
mat_mul = _layer_of("MatMul", "mat_mul")
max_pool = _layer_of("MaxPool", "max_pool")
reduce_sum = _layer_of("ReduceSum", "reduce_sum")
relu = _layer_of("Relu", "relu")
softmax = _layer_of("Softmax", "softmax")
sub = _layer_of("Sub", "sub")
sum = _layer_of("Sum", "sum")
tanh = _layer_of("Tanh", "tanh")
transpose = _layer_of("Transpose", "transpose")
unpool = _layer_of("Unpool", "unpool")


def prelu(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    num_channels: int = 1,
    slope_init: Init = None,
    **kwargs: Any,
) -> BlobReference:
    """Add PRelu with the learned slopes `OUT_slope`, which start at 0.25."""
    out = output(model, blob_out)
    slope = parameter(model, out + "_slope", [num_channels], slope_init or constant(0.25), tag=None)
    return add(model, "PRelu", [blob_in, slope], out, **kwargs)


def rrelu(model: ModelHelper, blob_in: Blob, blob_out: Blob | None, **kwargs: Any) -> BlobReference:
    """Add RReLU, whose negative slopes are drawn from `lower` to `upper` unless `is_test`."""
    out = output(model, blob_out)
    return add(model, "RReLU", blob_in, [out, hidden(out, "slopes")], **kwargs)[0]


def maxout(
    model: ModelHelper, blob_in: Blob, blob_out: Blob | None, pool_size: int, axis: int = 1
) -> BlobReference:
    """Keep the largest of each `pool_size` neighbours along `axis` (Goodfellow et al. 2013)."""
    net, out = model.net, output(model, blob_out)
    every = {"ends": [2**63 - 1], "axes": [axis], "steps": [pool_size]}
    members = [
        net.StridedSlice(blob_in, hidden(out, f"member{k}"), starts=[k], **every)
        for k in range(pool_size)
    ]
    pools = net.Concat(members, hidden(out, "pools"), axis=0, add_axis=1)
    return net.ReduceMax(pools, out, axes=[0], keepdims=0)


def dropout(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    *,
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add Dropout, which scales by 1 / (1 - `ratio`) in training, and copies with `is_test`."""
    out = output(model, blob_out)
    outputs = [out] if is_test else [out, hidden(out, "mask")]
    add(model, "Dropout", blob_in, outputs, is_test=is_test, **kwargs)
    return out


def concat(
    model: ModelHelper, blobs_in: Blobs, blob_out: Blob | None, **kwargs: Any
) -> BlobReference:
    """Join blobs along `axis`, or else along the channels."""
    out = output(model, blob_out)
    if kwargs.get("axis") is not None:
        kwargs.pop("order", None)  # Caffe2 refuses the two together.
    return add(model, "Concat", blobs_in, [out, hidden(out, "concat_dims")], **kwargs)[0]


def depth_concat(
    model: ModelHelper, blobs_in: Blobs, blob_out: Blob | None, **kwargs: Any
) -> BlobReference:
    """Add `concat`, under its older name."""
    return concat(model, blobs_in, blob_out, **kwargs)
