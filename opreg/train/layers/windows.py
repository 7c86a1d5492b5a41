"""Layers that slide a window over images. A kernel is one size for 2-D, or a size for each axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference
from opreg.train.layers.common import (
    XAVIER,
    ZEROS,
    Init,
    InitializerClass,
    add,
    bias,
    hidden,
    output,
    parameter,
)
from opreg.train.model_helper import ModelHelper

Kernel = int | Sequence[int]


def _sizes(kernel: Kernel) -> list[int]:
    return list(kernel) if isinstance(kernel, Sequence) else [kernel, kernel]


def _filter_shape(count: int, channels: int, kernel: Kernel, args: dict[str, Any]) -> list[int]:
    """Return the shape of `count` filters over `channels`, and note the kernel in `args`."""
    group = args.get("group") or 1
    if count % group or channels % group:
        raise Error(f"group {group} must divide both {count} and {channels} channels")
    args["kernels" if isinstance(kernel, Sequence) else "kernel"] = kernel
    if args.get("order") == "NHWC":
        return [count, *_sizes(kernel), channels // group]
    return [count, channels // group, *_sizes(kernel)]


def conv(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    kernel: Kernel,
    weight_init: Init = None,
    bias_init: Init = None,
    WeightInitializer: InitializerClass = None,
    BiasInitializer: InitializerClass = None,
    group: int = 1,
    transform_inputs: Callable[[ModelHelper, BlobReference, list[Blob]], None] | None = None,
    *,
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add a convolution with the parameters `OUT_w` and `OUT_b`.

    `kernel` is one size for 2-D, or a list with a size for each spatial axis.
    `transform_inputs(model, out, inputs)` may replace the operator's inputs in their list.
    """
    out, args = output(model, blob_out), {**kwargs, "group": None if group == 1 else group}
    shape = _filter_shape(dim_out, dim_in, kernel, args)
    inputs = [
        blob_in,
        parameter(model, out + "_w", shape, weight_init or XAVIER, WeightInitializer),
    ]
    if not no_bias:
        inputs.append(bias(model, out + "_b", [dim_out], bias_init, BiasInitializer))
    if transform_inputs is not None:
        transform_inputs(model, out, inputs)
    return add(model, "Conv", inputs, out, **args)


def conv_nd(model: ModelHelper, *args: Any, **kwargs: Any) -> BlobReference:
    """Add `conv`, under Caffe2's name for one with a list of kernel sizes."""
    return conv(model, *args, **kwargs)


def group_conv(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    kernel: Kernel,
    weight_init: Init = None,
    bias_init: Init = None,
    group: int = 1,
    **kwargs: Any,
) -> BlobReference:
    """Add `conv` in which each of `group` groups of filters sees its own share of the channels."""
    sizes = dim_in, dim_out, kernel
    return conv(model, blob_in, blob_out, *sizes, weight_init, bias_init, group=group, **kwargs)


def conv_transpose(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    kernel: Kernel,
    weight_init: Init = None,
    bias_init: Init = None,
    *,
    no_bias: bool = False,
    **kwargs: Any,
) -> BlobReference:
    """Add a transposed convolution with the parameters `OUT_w` and `OUT_b`."""
    out = output(model, blob_out)
    shape = _filter_shape(dim_in, dim_out, kernel, kwargs)
    inputs = [blob_in, parameter(model, out + "_w", shape, weight_init or XAVIER)]
    if not no_bias:
        inputs.append(bias(model, out + "_b", [dim_out], bias_init))
    return add(model, "ConvTranspose", inputs, out, **kwargs)


def deform_conv(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    dim_in: int,
    dim_out: int,
    kernel: Kernel,
    weight_init: Init = None,
    bias_init: Init = None,
    *,
    deformable_group: int = 1,
    **kwargs: Any,
) -> BlobReference:
    """Add a deformable convolution (Dai et al. 2017), and the `conv` that gives its offsets.

    That one, `OUT_offset`, starts at zero, so the layer starts as an ordinary convolution.
    """
    out, args = output(model, blob_out), {**kwargs, "deformable_group": deformable_group}
    shape = _filter_shape(dim_out, dim_in, kernel, args)
    sizes = _sizes(kernel)
    shifts, window = deformable_group * math.prod(sizes) * len(sizes), {**kwargs, "group": 1}
    offset = conv(model, blob_in, out + "_offset", dim_in, shifts, kernel, ZEROS, **window)
    w = parameter(model, out + "_w", shape, weight_init or XAVIER)
    b = bias(model, out + "_b", [dim_out], bias_init)
    return add(model, "DeformConv", [blob_in, offset, w, b], out, **args)


def max_pool_with_index(
    model: ModelHelper, blob_in: Blob, blob_out: Blob, **kwargs: Any
) -> BlobReference:
    """Add MaxPool that also writes where each maximum is, to `OUT_index`."""
    out = output(model, blob_out)
    return add(model, "MaxPoolWithIndex", blob_in, [out, out + "_index"], **kwargs)[0]


def spatial_transformer(
    model: ModelHelper,
    blob_in: Blob,
    blob_out: Blob | None,
    theta: Blob,
    size: Sequence[int],
    *,
    align_corners: bool = True,
    **kwargs: Any,
) -> BlobReference:
    """Resample images to `size` through the affine maps `theta` (Jaderberg et al. 2015)."""
    out = output(model, blob_out)
    grid = model.net.AffineGrid(theta, hidden(out, "grid"), size=size, align_corners=align_corners)
    return add(model, "GridSample", [blob_in, grid], out, align_corners=align_corners, **kwargs)
