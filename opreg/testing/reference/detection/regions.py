"""References for the operators that pool regions of an image."""

from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record
from opreg.testing.reference import _windows as windows
from opreg.testing.reference._windows import channels_first, in_order


def regions(d: Draw) -> Case:
    args: dict[str, Any] = {
        "order": d.choice("NCHW", "NHWC"),
        "pooled_h": d.size(1, 3),
        "pooled_w": d.size(1, 3),
        "spatial_scale": d.choice(1.0, 0.5),
        "sampling_ratio": d.choice(0, 1, 3),
        "aligned": d.flag(),
    }
    x = d.tensor((d.size(1, 2), d.choice(d.size(0, 3), 9), d.size(1, 5), d.size(1, 5)), -2, 2)
    count = d.size(0, 3)
    # No sample falls exactly a pixel outside the image, where its value jumps to zero.
    corners = d.rng.integers(-12, 16, (count, 2)) / 4 + 1 / 64
    sizes = d.rng.integers(0, 9, (count, 2))
    boxes = np.hstack([d.rng.integers(0, len(x), (count, 1)), corners, corners + sizes])
    return Case(in_order(x, args), boxes[:, d.flag() :].astype(d.dtype), **args)


@record("RoIAlign", regions, wrt=[0])
def roi_align(
    x: Array, boxes: Array, spatial_scale: float, sampling_ratio: int, aligned: bool, **args: Any
) -> Array:
    def averages(start: float, end: float, bins: int, size: int) -> Array:
        extent = end - start if aligned else max(end - start, 1)
        count = sampling_ratio or int(np.ceil(extent / bins))
        at = start + (np.arange(bins * count)[:, None] + 0.5) * extent / max(bins * count, 1)
        weights = windows.tent(at.clip(0, size - 1) - np.arange(size)) * (at >= -1) * (at <= size)
        return weights.reshape(bins, count, size).sum(1) / max(count, 1)

    x = channels_first(x, args)
    y = np.zeros((len(boxes), x.shape[1], args["pooled_h"], args["pooled_w"]))
    for r, box in enumerate(boxes):
        left, top, right, bottom = box[-4:] * spatial_scale - aligned / 2
        down = averages(top, bottom, y.shape[2], x.shape[2])
        across = averages(left, right, y.shape[3], x.shape[3])
        y[r] = down @ x[int(box[0]) if len(box) == 5 else 0] @ across.T
    return in_order(y, args)
