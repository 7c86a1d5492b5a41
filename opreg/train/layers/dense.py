"""Fully connected layers."""

from typing import Any

from opreg.graph.blobs import Blob, BlobReference
from opreg.train.layers.common import (
    XAVIER,
    Init,
    InitializerClass,
    add,
    bias,
    constant,
    hidden,
    output,
    parameter,
)
from opreg.train.layers.simple import dropout
from opreg.train.model_helper import ModelHelper


def fc(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    weight_init: Init = None,
    bias_init: Init = None,
    WeightInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    **kwargs: Any,
) -> BlobReference:
    """Add `x @ w.T + b`, with the parameters `OUT_w`, [dim_out, dim_in], and `OUT_b`."""
    out = output(model, blob_out)
    w = parameter(model, out + "_w", [dim_out, dim_in], weight_init or XAVIER, WeightInitializer)
    b = bias(model, out + "_b", [dim_out], bias_init, BiasInitializer)
    return add(model, "FC", [blob_in, w, b], out, **kwargs)


def drop_connect(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    weight_init: Init = None,
    bias_init: Init = None,
    *,
    ratio: float = 0.5,
    per_example: bool = True,
    is_test: bool = False,
) -> BlobReference:
    """Add `fc` with dropout on its weights (Wan et al. 2013). In testing it is plain `fc`.

    Each example has its own mask, which takes a copy of the weights for each, unless
    `per_example` is false.
    """
    net, out = model.net, output(model, blob_out)
    w = parameter(model, out + "_w", [dim_out, dim_in], weight_init or XAVIER)
    b = bias(model, out + "_b", [dim_out], bias_init)
    if is_test:
        return net.FC([blob_in, w, b], out)
    if not per_example:
        return net.FC([blob_in, dropout(model, w, hidden(out, "kept"), ratio=ratio), b], out)
    batch = net.Shape(blob_in, hidden(out, "batch"), axes=[0])
    one = net.ExpandDims(w, hidden(out, "one"), dims=[0])
    copies = net.Tile([one, batch], hidden(out, "copies"), axis=0)
    kept = dropout(model, copies, hidden(out, "kept"), ratio=ratio)
    columns = net.Reshape(blob_in, hidden(out, "columns"), shape=[0, dim_in, 1])
    products = net.BatchMatMul([kept, columns], hidden(out, "products"))
    return net.Add([net.Flatten(products, hidden(out, "rows")), b], out)


def elementwise_linear(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim: int,
    weight_init: Init = None,
    bias_init: Init = None,
    **kwargs: Any,
) -> BlobReference:
    """Add `x * w + b`, with the vectors `OUT_w` and `OUT_b`, which start as the identity."""
    out = output(model, blob_out)
    w = parameter(model, out + "_w", [dim], weight_init or constant(1))
    b = bias(model, out + "_b", [dim], bias_init)
    return add(model, "ElementwiseLinear", [blob_in, w, b], out, **kwargs)
