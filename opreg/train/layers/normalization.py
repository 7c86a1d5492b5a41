"""Normalization layers. Most have a scale, `OUT_s`, and a bias, `OUT_b`, for each channel."""

from collections.abc import Sequence
from typing import Any

from opreg.graph.blobs import Blob, BlobReference
from opreg.graph.operators import DataType
from opreg.train.layers.common import (
    InitializerClass,
    add,
    bias,
    constant,
    hidden,
    output,
    parameter,
)
from opreg.train.model_helper import ModelHelper
from opreg.train.parameters import ParameterTags


def _statistic(
    model: ModelHelper, name: BlobReference, size: int, start: float, kind: InitializerClass = None
) -> BlobReference:
    # Half precision would lose the small steps of a running average.
    dtype = DataType.DOUBLE if model.data_type == DataType.DOUBLE else None
    fill = "ConstantFill", {"value": float(start), "dtype": dtype}
    return parameter(model, name, [size], fill, kind, ParameterTags.COMPUTED_PARAM)


def spatial_bn(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    RunningMeanInitializer: InitializerClass = None,
    RunningVarianceInitializer: InitializerClass = None,
    order: str = "NCHW",
    *,
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add batch normalization, with the scale `OUT_s` and the shift `OUT_b`.

    The running mean is `OUT_rm`, and the variance `OUT_riv`. With `axes` to reduce over, `dim_in`
    is the product of the other sizes.
    """
    out = output(model, blob_out)
    inputs = [
        blob_in,
        parameter(model, out + "_s", [dim_in], constant(init_scale), ScaleInitializer),
        bias(model, out + "_b", [dim_in], constant(init_bias), BiasInitializer),
        _statistic(model, out + "_rm", dim_in, 0, RunningMeanInitializer),
        _statistic(model, out + "_riv", dim_in, 1, RunningVarianceInitializer),
    ]
    outputs = [out] if is_test else [out, *inputs[3:], out + "_sm", out + "_siv"]
    add(model, "SpatialBN", inputs, outputs, order=order, is_test=is_test, **kwargs)
    return out


def batch_renorm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    *,
    rmax: float = 3.0,
    dmax: float = 5.0,
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add batch renormalization, within `rmax` and `dmax`. In testing it is `spatial_bn`."""
    if is_test:
        return spatial_bn(model, blob_in, blob_out, dim_in, is_test=True, **kwargs)
    out = output(model, blob_out)
    scale = parameter(model, out + "_s", [dim_in], constant(1))
    shift = bias(model, out + "_b", [dim_in])
    running = [
        _statistic(model, out + "_rm", dim_in, 0),
        _statistic(model, out + "_riv", dim_in, 1),
    ]
    outputs = [out, *running, out + "_sm", out + "_siv", hidden(out, "r"), hidden(out, "d")]
    inputs = [blob_in, scale, shift, *running]
    return add(model, "BatchRenorm", inputs, outputs, rmax=rmax, dmax=dmax, **kwargs)[0]


def spatial_gn(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    init_scale: float = 1.0,
    init_bias: float = 0.0,
    ScaleInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    **kwargs: Any,
) -> BlobReference:
    """Add normalization over `group` groups of channels, with `OUT_s` and `OUT_b`."""
    out = output(model, blob_out)
    scale = parameter(model, out + "_s", [dim_in], constant(init_scale), ScaleInitializer)
    shift = bias(model, out + "_b", [dim_in], constant(init_bias), BiasInitializer)
    outputs = [out, out + "_mean", out + "_std"]
    return add(model, "GroupNorm", [blob_in, scale, shift], outputs, **kwargs)[0]


def instance_norm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    order: str = "NCHW",
    *,
    is_test: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add instance normalization, with the scale `OUT_s` and the shift `OUT_b`."""
    out = output(model, blob_out)
    scale = parameter(model, out + "_s", [dim_in], constant(1))
    shift = bias(model, out + "_b", [dim_in])
    outputs = [out] if is_test else [out, out + "_sm", out + "_siv"]
    add(model, "InstanceNorm", [blob_in, scale, shift], outputs, order=order, **kwargs)
    return out


def layer_norm(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int | Sequence[int],
    axis: int = 1,
    epsilon: float = 1e-4,
    initial_scale: float = 1.0,
    initial_bias: float = 0.0,
) -> tuple[BlobReference, BlobReference, BlobReference]:
    """Normalize over the dimensions from `axis` on, `dim_in`, with `OUT_scale` and `OUT_bias`.

    As in Caffe2, this returns three blobs: the result, the mean and the standard deviation.
    """
    out, shape = output(model, blob_out), dim_in if isinstance(dim_in, Sequence) else [dim_in]
    scale = parameter(model, out + "_scale", shape, constant(initial_scale))
    shift = bias(model, out + "_bias", shape, constant(initial_bias))
    outputs = [out, out + "_mean", out + "_std"]
    return model.net.LayerNorm(
        [blob_in, scale, shift], outputs, axis=axis, epsilon=epsilon, elementwise_affine=1
    )


def lrn(
    model: ModelHelper, blob_in: Blob, blob_out: Blob | None, order: str = "NCHW", **kwargs: Any
) -> BlobReference:
    """Add local response normalization across channels."""
    out = output(model, blob_out)
    return add(model, "LRN", blob_in, [out, hidden(out, "scale")], order=order, **kwargs)[0]
