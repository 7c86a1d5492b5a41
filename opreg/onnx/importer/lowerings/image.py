"""Resizing and sampling images, and choosing among boxes."""

from typing import Any

import numpy as np

from opreg.graph.ir import Value
from opreg.graph.tensors import is_float
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, lowering, rename, same
from opreg.onnx.tensors import Unsupported

rename("AffineGrid", args=same("align_corners"))
rename("NonMaxSuppression", args=same("center_point_box"))

# All that there was before opset 11, and what exporters still write for nearest neighbours.
_EARLY_RULES = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def _in_floats(g: Builder, op_type: str, x: Value, *others: Any, **args: Any) -> Value:
    if x.dtype is None or is_float(x.dtype):
        return g.call(op_type, x, *others, **args)
    y = g.Round(g.call(op_type, g.cast(x, np.float64), *others, **args))
    if x.dtype.kind in "iu" and x.dtype.itemsize <= 2:  # Cubic kernels overshoot.
        y = g.Clip(y, min=float(np.iinfo(x.dtype).min), max=float(np.iinfo(x.dtype).max))
    return g.cast(y, x.dtype)


def _resize(g: Builder, x: Value, roi: Any, scales: Any, sizes: Any, **args: Any) -> Value:
    """Plain repetition of pixels has an operator that keeps a CNN in its channels-last layout."""
    repeats = args["mode"] == "nearest" and args.items() >= _EARLY_RULES.items()
    factors = g.built_in(scales) if repeats and scales else None
    if factors is not None and factors.shape == (4,) and not args.get("axes") and sizes is None:
        batch, channels, height, width = factors.tolist()
        if batch == channels == 1 and {height, width} <= {1, 2, 4, 8}:
            return _in_floats(g, "ResizeNearest", x, height_scale=height, width_scale=width)
    return _in_floats(g, "Resize", x, roi, scales, sizes, **args)


@lowering("Upsample", since=7)
@lowering("Resize")
def upsample(g: Builder, n: Node) -> Value:
    scales = n.operand("scales")
    scales = scales if isinstance(scales, Value) else g.constant(scales, np.float32)
    x, factors = n.inputs[0], g.built_in(scales)
    if n.type == "Resize" and n["mode"] == "nearest" and (factors is None or (factors < 1).any()):
        rounding_up = _EARLY_RULES | {"nearest_mode": "ceil"}  # Only where it shrinks.
        one = g.scalar(1, scales)
        x = _resize(g, x, None, g.Min(scales, one), None, mode="nearest", **rounding_up)
        x.dtype, scales = n.inputs[0].dtype, g.Max(scales, one)
    return _resize(g, x, None, scales, None, mode=n["mode"], **_EARLY_RULES)


@lowering("Resize", since=11)
def resize(g: Builder, n: Node) -> Value:
    # An empty tensor was once the way to leave an input out.
    roi, scales, sizes = (None if x and x.shape == (0,) else x for x in n.inputs[1:])
    return _resize(g, n.inputs[0], roi, scales, sizes, **n.attributes)


@lowering("GridSample")
def grid_sample(g: Builder, n: Node) -> Value:
    x, grid = n.inputs
    grid = g.cast_like(grid, x) if x.dtype is None or is_float(x.dtype) else g.cast(grid, float)
    args = n.attributes | {"mode": n["mode"].removeprefix("bi")}  # "bilinear" before opset 20.
    return _in_floats(g, "GridSample", x, grid, **args)


@lowering("MaxRoiPool")
def max_roi_pool(g: Builder, n: Node) -> Value:
    rows, columns = n["pooled_shape"]
    return g.RoIPool(*n.inputs, pooled_h=rows, pooled_w=columns, spatial_scale=n["spatial_scale"])


@lowering("RoiAlign")
def roi_align(g: Builder, n: Node) -> Value:
    if n["mode"] != "avg":
        raise Unsupported(f"mode={n['mode']}")
    x, boxes, images = n.inputs
    rois = g.Concat(g.ExpandDims(g.cast_like(images, boxes), dims=[1]), boxes, axis=1)
    return g.RoIAlign(
        x,
        rois,
        pooled_h=n["output_height"],
        pooled_w=n["output_width"],
        sampling_ratio=n["sampling_ratio"],
        spatial_scale=n["spatial_scale"],
        aligned=n["coordinate_transformation_mode"] == "half_pixel",
    )
