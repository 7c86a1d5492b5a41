"""Convolution and pooling."""

import math

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, Results, lowering, rename, same
from opreg.onnx.tensors import Unsupported

rename("GlobalAveragePool", to="AveragePool", global_pooling=1)
rename("GlobalMaxPool", to="MaxPool", global_pooling=1)
rename("GlobalLpPool", to="LpPool", since=2, args=same("p"), global_pooling=1)
lowering("Conv")(lambda g, n: g.Conv(*n.inputs, **window(n, "group")))
lowering("LpPool", since=2)(lambda g, n: g.LpPool(*n.inputs, **window(n, "ceil_mode", "p")))


def window(n: Node, *others: str) -> dict[str, object]:
    """Return the arguments that place a node's windows, and `others` under their own names."""
    args = {"kernels": n["kernel_shape"], "strides": n["strides"], "dilations": n["dilations"]}
    if n["auto_pad"] in (None, "", "NOTSET"):
        args["pads"] = n["pads"]
    else:
        args["auto_pad"] = n["auto_pad"]
    return args | {name: n[name] for name in others}


@lowering("ConvTranspose")
def conv_transpose(g: Builder, n: Node) -> Value:
    args = window(n, "group", "output_shape")
    if n["output_shape"]:
        args.pop("pads", None)
    return g.ConvTranspose(*n.inputs, adjs=n["output_padding"], **args)


@lowering("AveragePool")
def average_pool(g: Builder, n: Node) -> Value:
    return g.AveragePool(*n.inputs, **window(n, "ceil_mode", "count_include_pad"))


@lowering("MaxPool")
def max_pool(g: Builder, n: Node) -> Results:
    if not n.wants(1):
        return g.MaxPool(*n.inputs, **window(n, "ceil_mode"))
    numbering = "tensor_column_major" if n["storage_order"] else "tensor"
    return g.MaxPoolWithIndex(*n.inputs, numbering=numbering, outputs=2, **window(n, "ceil_mode"))


@lowering("MaxUnpool")
def max_unpool(g: Builder, n: Node) -> Value:
    (x, indices, wanted), kernel = n.inputs, n["kernel_shape"]
    rank = len(kernel)
    strides, pads = n.ints("strides", rank, 1), n.ints("pads", 2 * rank)
    margins = [kernel[i] - pads[i] - pads[rank + i] for i in range(rank)]
    shape = wanted or g.vector(g.dims(x, 0, 2), (g.dims(x, 2) - 1) * strides + margins)
    blank = g.zeros(g.ReduceProd(shape), x)
    return g.reshape(g.ScatterElements(blank, g.FlattenToVec(indices), g.FlattenToVec(x)), shape)


@lowering("Col2Im")
def col2im(g: Builder, n: Node) -> Value:
    """The block's shape is a tensor, so this adds to the pixels by their computed positions."""
    columns, image, block = n.inputs
    pads = n["pads"] or [0, 0]
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    strides, dilations = n["strides"] or [1], n["dilations"] or [1]
    for each in filter(
        None, (block, *(n[name] for name in ("strides", "dilations")), n["pads"] and before)
    ):
        fits = g.EQ(g.Size(each), g.Size(image))
        g.require(fits, "Col2Im: its shapes and attributes differ in rank")
    padded = image + before + after
    counts = (padded - (block - 1) * dilations - 1) / strides + 1

    def offsets(grid: Value, steps: list[int]) -> Value:
        points = g.Mod(g.arange(g.ReduceProd(grid), trailing=1) / g.strides(grid), grid)
        return g.ReduceSum(points * steps * g.strides(padded), axes=[1])

    position = offsets(block, dilations) + g.FlattenToVec(offsets(counts, strides))
    planes = g.vector(g.dim(columns, 0), g.dim(columns, 1) / g.ReduceProd(block))
    values = g.reshape(columns, planes, g.ReduceProd(block) * g.dim(columns, 2))
    blank = g.zeros(g.vector(planes, g.ReduceProd(padded)), columns)
    positions = g.BroadcastLike(g.FlattenToVec(position), values)
    sums = g.ScatterElements(blank, positions, values, axis=2, reduction="add")
    axes = g.arange(g.dim(image, 0)) + 2
    return g.StridedSlice(g.reshape(sums, planes, padded), image * 0 + before, image + before, axes)


@lowering("DeformConv")
def deform_conv(g: Builder, n: Node) -> Value:
    x, w, offset, bias, mask = n.inputs
    args = window(n) | {"deformable_group": n["offset_group"]}
    if mask is None:
        return g.DeformConv(x, offset, w, bias, group=n["group"], **args)
    if w.shape is None or None in w.shape[1:]:
        raise Unsupported("a mask, with filters of unknown shape")
    # Filters that each pick one tap give the samples, which are masked and then weighted.
    if len(w.shape) < 3 or n["offset_group"] < 1:
        raise Error(f"W of shape {list(w.shape)} does not suit offset_group {n['offset_group']}")
    filters, (depth, *kernel) = g.dim(w, 0), w.shape[1:]
    channels, taps, groups = depth * n["group"], math.prod(kernel), n["offset_group"]
    one_tap = g.EQ(g.arange(taps), g.Mod(g.arange(channels * taps, trailing=1), divisor=taps))
    pickers = g.reshape(g.cast_like(one_tap, x), channels * taps, 1, *kernel)
    samples = g.DeformConv(x, offset, pickers, group=channels, **args)
    batch, size = g.dim(x, 0), g.dims(samples, 2)
    grouped = g.reshape(samples, batch, groups, channels // groups, taps, size)
    masked = g.ResizeLike(grouped * g.reshape(mask, batch, groups, 1, taps, size), samples)
    ones = [1] * len(kernel)
    return g.Conv(masked, g.reshape(w, filters, depth * taps, *ones), bias, group=n["group"])
