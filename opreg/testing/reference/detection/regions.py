"""References for the operators that pool regions of an image."""

import itertools
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, typed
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


def rotated_regions(d: Draw) -> Case:
    case = regions(d)
    x, boxes = case.inputs
    boxes[:, -2:] = np.rint(boxes[:, -2:] - boxes[:, -4:-2])
    angles = d.rng.integers(-12, 12, (len(boxes), 1)) * 15
    return case.with_inputs([x, np.hstack([boxes, angles.astype(d.dtype)])])


@record("RoIAlignRotated", rotated_regions, wrt=[0])
def roi_align_rotated(
    x: Array, boxes: Array, spatial_scale: float, sampling_ratio: int, aligned: bool, **args: Any
) -> Array:
    def offsets(side: float, bins: int) -> Array:
        side = side if aligned else max(side, 1)
        count = sampling_ratio or int(np.ceil(side / bins))
        return ((np.arange(bins * count) + 0.5) / max(bins * count, 1) - 0.5).reshape(
            bins, count
        ) * side

    def weights(at: Array, size: int) -> Array:
        at = at[..., None]
        return windows.tent(at.clip(0, size - 1) - np.arange(size)) * (at >= -1) * (at <= size)

    x = channels_first(x, args)
    y = np.zeros((len(boxes), x.shape[1], args["pooled_h"], args["pooled_w"]))
    for r, box in enumerate(boxes):
        left, top, width, height = box[-5:-1] * spatial_scale
        lattice = np.add.outer(1j * offsets(height, y.shape[2]), offsets(width, y.shape[3]))
        at = (
            lattice * np.exp(-1j * np.radians(box[-1]))
            + complex(left, top)
            - aligned * (0.5 + 0.5j)
        )
        down, across = weights(at.imag, x.shape[2]), weights(at.real, x.shape[3])
        image = x[int(box[0]) if len(box) == 6 else 0]
        y[r] = np.einsum("iajbh,iajbw,chw->cij", down, across, image) / max(at[0, :, 0].size, 1)
    return in_order(y, args)


def poolings(d: Draw) -> Case:
    case = regions(d)
    x, boxes = case.inputs
    del case.args["sampling_ratio"], case.args["aligned"]
    # Far enough apart in each channel that no small step changes its maxima.
    planes = channels_first(x, case.args)
    ranks = (
        planes.reshape(*planes.shape[:2], planes.shape[2] * planes.shape[3])
        .argsort()
        .reshape(planes.shape)
    )
    return Case(
        in_order(ranks / 8 - 1, case.args).astype(d.dtype),
        boxes,
        outputs=d.choice(2, 1),
        **case.args,
    )


@record(["RoIPool", "RoIPoolF"], poolings, wrt=[0])
def roi_pool(x: Array, boxes: Array, spatial_scale: float, **args: Any) -> tuple[Array, Any]:
    def span(first: float, last: float, i: int, bins: int) -> slice:
        step = np.float32(max(last - first + 1, 1)) / np.float32(bins)
        ends = np.floor(np.float32(i) * step), np.ceil(np.float32(i + 1) * step)
        return slice(*(max(int(first + end), 0) for end in ends))

    x = channels_first(x, args)
    pixels = np.arange(x.shape[2] * x.shape[3]).reshape(x.shape[2:])
    y = np.zeros((len(boxes), x.shape[1], args["pooled_h"], args["pooled_w"]))
    argmaxes = np.full(y.shape, -1)
    for r, i, j in np.ndindex(len(boxes), *y.shape[2:]):
        scaled = boxes[r, -4:] * spatial_scale
        left, top, right, bottom = np.trunc(scaled + np.copysign(0.5, scaled))
        down, across = span(top, bottom, i, y.shape[2]), span(left, right, j, y.shape[3])
        if (inside := pixels[down, across].ravel()).size:
            image = x[int(boxes[r, 0]) if boxes.shape[1] == 5 else 0]
            values = image.reshape(len(image), pixels.size)[:, inside]
            y[r, :, i, j], argmaxes[r, :, i, j] = values.max(1), inside[values.argmax(1)]
    return in_order(y, args), typed(in_order(argmaxes, args), np.int32)


def grids(d: Draw) -> Case:
    x = d.tensor((d.size(0, 2), 1, d.size(1, 12), d.size(1, 12)))
    return Case(x, scales=d.size(1, 4), overlap=d.choice(0.41, 0.71))


@record("RMACRegions", grids, dtypes=["float32"])
def rmac_regions(x: Array, scales: int, overlap: float) -> Array:
    (height, width), rois = x.shape[2:], []
    shorter, longer = sorted(x.shape[2:])
    extra = 1 + np.abs(1 - (longer - shorter) / np.arange(1, 7) / shorter - overlap).argmin()

    def starts(size: int, scale: int, side: int) -> Array:
        count = scale + extra * (size > shorter)
        return np.arange(count) * (size - side) // max(count - 1, 1)

    for image, k in np.ndindex(len(x), scales):
        if side := 2 * shorter // (k + 2):
            corners = itertools.product(starts(width, k + 1, side), starts(height, k + 1, side))
            rois += [(image, i, j, i + side - 1, j + side - 1) for i, j in corners]
    return np.array(rois, float).reshape(-1, 5)


def heatmaps(d: Draw) -> Case:
    maps = d.tensor((d.size(0, 3), d.size(0, 3), d.size(2, 5), d.size(2, 5)), -2, 2)
    return Case(maps, d.tensor((len(maps), d.choice(4, 5)), 0, 9), should_output_softmax=d.flag())


@record("HeatmapMaxKeypoint", heatmaps)
def heatmap_max_keypoint(maps: Array, boxes: Array, should_output_softmax: bool) -> Array:
    keypoints = np.zeros((len(maps), 4, maps.shape[1]))
    for r, k in np.ndindex(maps.shape[:2]):
        heat = maps[r, k]
        y, x = np.unravel_index(heat.argmax(), heat.shape)
        f = np.pad(heat, 1, "reflect")[y : y + 3, x : x + 3]
        first, second = np.array([-0.5, 0, 0.5]), np.array([1, -2, 1])
        slope, mixed = np.array([f[1] @ first, f[:, 1] @ first]), first @ f @ first
        curvature = np.array([[f[1] @ second, mixed], [mixed, f[:, 1] @ second]])
        step: Array = np.zeros(2)
        if abs(np.linalg.det(curvature)) >= 1e-4:
            step = -np.linalg.solve(curvature, slope)
            step /= max(np.abs(step).max() / 1.5, 1)
        sides = np.maximum(boxes[r, 2:4] - boxes[r, :2], 1)
        keypoints[r, :2, k] = (
            boxes[r, :2] + (np.array([x, y]) + step + 0.5) * sides / heat.shape[::-1]
        )
        keypoints[r, 2, k] = f[1, 1] + slope @ step + step @ curvature @ step / 2
        keypoints[r, 3, k] = should_output_softmax / np.exp(heat - heat.max()).sum()
    return keypoints
