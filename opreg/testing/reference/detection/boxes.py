"""References for the operators that make boxes and choose among them."""

import itertools
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, typed


def detections(d: Draw) -> Case:
    images, classes, count = d.size(0, 2), d.size(0, 3), d.size(0, 12)
    boxes = d.rng.integers(0, 6, (images, count, 4)).astype(d.dtype)
    scores = d.tensor((images, classes, count), 0, 1).round(1)
    limit, overlap = d.integer(0, 6), np.float32(d.choice(0.01, 0.31, 0.61))
    return Case(boxes, scores, limit, overlap, d.maybe(np.float32(0.25)), center_point_box=d.flag())


@record("NonMaxSuppression", detections)
def non_max_suppression(
    boxes: Array, scores: Array, limit: Array, overlap: Array, least: Any = -np.inf, **args: Any
) -> Array:
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if args["center_point_box"] else np.sort([a, b], 0)
    selected = []
    for n, c in np.ndindex(scores.shape[:2]):
        areas, alive = (high[n] - low[n]).prod(1), scores[n, c] > least
        for _ in range(limit):
            if alive.any():
                best = np.where(alive, scores[n, c], -1).argmax()
                selected.append((n, c, best))
                sides = np.minimum(high[n], high[n, best]) - np.maximum(low[n], low[n, best])
                shared = sides.clip(0).prod(1)
                alive &= shared <= overlap * (areas + areas[best] - shared)
                alive[best] = False
    return np.array(selected, np.int64).reshape(-1, 3)


def _corners(box: Array, plus_one: int) -> Array:
    """Return complex points, in the order that gives a positive area."""
    square = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2
    if len(box) == 4:
        box = np.array([*(box[:2] + box[2:] + plus_one) / 2, *(box[2:] - box[:2] + plus_one), 0])
    offsets = square.real * box[2] + 1j * square.imag * box[3]
    return complex(*box[:2]) + offsets * np.exp(-1j * np.radians(box[4]))


def _area(points: Array) -> float:
    return (points.conj() * np.roll(points, -1)).imag.sum() / 2


def overlap_of(first: Array, second: Array, plus_one: int = 0) -> float:
    """The intersection's corners are those crossings of two sides' lines that are in both boxes."""
    a, b = _corners(first, plus_one), _corners(second, plus_one)
    starts, sides = np.r_[a, b], np.r_[np.roll(a, -1) - a, np.roll(b, -1) - b]
    turns = (sides[:, None].conj() * sides).imag
    i, j = np.nonzero(turns > 1e-9)
    points = starts[i] + sides[i] * ((starts[j] - starts[i]).conj() * sides[j]).imag / turns[i, j]
    points = points[((sides.conj() * (points[:, None] - starts)).imag > -1e-9).all(1)]
    if len(points) < 3 or min(_area(a), _area(b)) < 1e-9:
        return 0.0
    shared = _area(points[np.angle(points - points.mean()).argsort()])
    return shared / (_area(a) + _area(b) - shared)


def _suppress(boxes: Array, order: Array, threshold: float, plus_one: int) -> list[int]:
    kept: list[int] = []
    for i in order:
        if all(overlap_of(boxes[i], boxes[j], plus_one) <= threshold for j in kept):
            kept.append(i)
    return kept


def draw_boxes(d: Draw, count: int, rotated: bool) -> Array:
    starts, sides = d.tensor((count, 2), 0, 8), d.tensor((count, 2), 4, 12)
    if not rotated:
        return np.hstack([starts, starts + sides])
    return np.hstack([starts, sides, d.tensor((count, 1), -90, 90)])


def _image_info(d: Draw, images: int) -> Array:
    return np.array(
        [(d.integer(9, 30), d.integer(9, 30), d.choice(1, 1.3)) for _ in range(images)], d.dtype
    ).reshape(-1, 3)


def _decoder_args(d: Draw) -> dict[str, Any]:
    return {
        "legacy_plus_one": d.flag(),
        "angle_bound_on": d.flag(),
        "angle_bound_lo": (low := d.choice(-90, -45)),
        "angle_bound_hi": low + d.choice(180, 360),
        "clip_angle_thresh": d.choice(40.0, -1.0),
    }


def _decode(box: Array, deltas: Array, size: Array, args: dict[str, Any]) -> Array:
    plus, is_rotated = args["legacy_plus_one"], len(box) == 5
    sides = box[2:4] if is_rotated else box[2:] - box[:2] + plus
    centre = box[:2] + sides * (deltas[:2] + (0 if is_rotated else 0.5))
    sides = sides * np.minimum(np.exp(deltas[2:4]), 1000 / 16)
    if not is_rotated:
        return np.clip([centre - sides / 2, centre + sides / 2 - plus], 0, size - plus).ravel()
    angle, low, high = (
        box[4] + np.degrees(deltas[4]),
        args["angle_bound_lo"],
        args["angle_bound_hi"],
    )
    angle += args["angle_bound_on"] * (high - low) * (int(angle < low) - int(angle > high))
    if abs(angle) <= args["clip_angle_thresh"]:
        ends = np.clip(centre + np.outer([-0.5, 0.5], sides - plus), 0, size - plus)
        centre, sides = ends.mean(0), ends[1] - ends[0] + plus
    return np.array([*centre, *sides, angle])


def transforms(d: Draw) -> Case:
    rotated, images, count = d.flag(), d.size(1, 3), d.size(0, 5)
    rois = draw_boxes(d, count, rotated)
    if images > 1 or d.flag():
        rois = np.hstack([d.rng.integers(0, images, (count, 1)).astype(d.dtype), rois])
    deltas = d.tensor((count, d.size(0, 3) * (4 + rotated)), -2, d.choice(2, 5))
    args: dict[str, Any] = {
        "weights": d.maybe([10.0, 8.0, 5.0, 4.0]),
        "apply_scale": d.flag(),
        "rotated": rotated,
    }
    return Case(rois, deltas, _image_info(d, images), **args | _decoder_args(d))


@record("BBoxTransform", transforms)
def bbox_transform(rois: Array, deltas: Array, im_info: Array, **args: Any) -> tuple[Array, Array]:
    size = 4 + args["rotated"]
    images = rois[:, 0].astype(int) * (rois.shape[1] > size)
    weights, boxes = [*args.get("weights", [1] * 4), 1][:size], np.zeros_like(deltas)
    for r, k in itertools.product(range(len(rois)), range(0, deltas.shape[1], size)):
        height, width, scale = im_info[images[r]]
        scales = np.array([scale] * 4 + [1])[:size]
        extent = np.floor(np.array([width, height]) / scale + 0.5)
        box = _decode(rois[r, -size:] / scales, deltas[r, k : k + size] / weights, extent, args)
        boxes[r, k : k + size] = box * scales if args["apply_scale"] else box
    return boxes, np.bincount(images, minlength=len(im_info)).astype(float)


def proposals(d: Draw) -> Case:
    anchors = draw_boxes(d, d.size(0, 3), d.flag())
    images, grid = d.size(0, 2), (d.size(0, 3), d.size(1, 4))
    return Case(
        d.tensor((images, len(anchors), *grid), 0, 1).round(1),
        d.tensor((images, anchors.size, *grid), -0.5, 0.5),
        _image_info(d, images),
        anchors,
        spatial_scale=0.25,
        pre_nms_topN=d.choice(9, 0, 3),
        post_nms_topN=d.choice(5, 0),
        nms_thresh=d.choice(0.31, 0.61),
        min_size=d.choice(2.1, 5.1),
        **_decoder_args(d),
    )


@record(["GenerateProposals", "GenerateProposalsCPP"], proposals)
def generate_proposals(
    scores: Array, deltas: Array, im_info: Array, anchors: Array, **args: Any
) -> tuple[Array, Array]:
    size, plus, rows = anchors.shape[1], args["legacy_plus_one"], []
    for n, (height, width, scale) in enumerate(im_info):
        flat, boxes, extent = scores[n].ravel(), [], np.array([width, height])
        for a, y, x in np.ndindex(scores.shape[1:]):
            shift = np.array([x, y, x, y] if size == 4 else [x, y, 0, 0, 0]) / args["spatial_scale"]
            moves = deltas[n, a * size : (a + 1) * size, y, x]
            boxes.append(_decode(anchors[a] + shift, moves, extent, args))
        table = np.reshape(boxes, (-1, size))
        sides = table[:, 2:4] if size == 5 else table[:, 2:] - table[:, :2] + plus
        centres = table[:, :2] + (size == 4) * sides / 2
        is_fit = ((sides >= args["min_size"] * scale) & (centres < extent)).all(1)
        order = np.argsort(-flat, kind="stable")[: args["pre_nms_topN"] or None]
        kept = _suppress(table, order[is_fit[order]], args["nms_thresh"], plus)
        rows += [(n, *table[i], flat[i]) for i in kept[: args["post_nms_topN"] or None]]
    found = np.array(rows, float).reshape(-1, size + 2)
    return found[:, :-1], found[:, -1]


def selections(d: Draw) -> Case:
    splits, classes = d.lengths(d.size(0, 3), high=5), d.size(1, 4)
    flags = "rotated", "legacy_plus_one", "cls_agnostic_bbox_reg", "soft_nms_enabled"
    flags_of_classes = "input_boxes_include_bg_cls", "output_classes_include_bg_cls"
    args: dict[str, Any] = {name: d.flag() for name in flags + flags_of_classes}
    count, size = int(splits.sum()), 4 + args["rotated"]
    per_row = 1 if args["cls_agnostic_bbox_reg"] else classes - 1 + args[flags_of_classes[0]]
    return Case(
        d.tensor((count, classes), 0, 1),
        draw_boxes(d, count * per_row, args["rotated"]).reshape(count, per_row * size),
        d.maybe(splits.astype(d.dtype)),
        score_thresh=0.2,
        nms=d.choice(0.21, 0.41),
        detections_per_im=d.choice(4, 0, 2),
        soft_nms_method=d.choice("linear", "gaussian"),
        soft_nms_sigma=0.4,
        soft_nms_min_score_thres=0.15,
        **args,
    )


def _select_in_class(scores: Array, boxes: Array, args: dict[str, Any]) -> list[tuple[float, int]]:
    pending = {i: score for i, score in enumerate(scores) if score > args["score_thresh"]}
    taken = []
    while pending:
        best = max(pending, key=lambda i: pending[i])
        taken.append((pending.pop(best), best))
        for i in list(pending):
            overlap = overlap_of(boxes[best], boxes[i], args["legacy_plus_one"])
            if args["soft_nms_enabled"]:
                linear = 1 - overlap * (overlap > args["nms"])
                gaussian = np.exp(-(overlap**2) / args["soft_nms_sigma"])
                pending[i] *= linear if args["soft_nms_method"] == "linear" else gaussian
                if pending[i] < args["soft_nms_min_score_thres"]:
                    del pending[i]
            elif overlap > args["nms"]:
                del pending[i]
    return taken


@record("BoxWithNMSLimit", selections)
def box_with_nms_limit(
    scores: Array, boxes: Array, splits: Array | None = None, **args: Any
) -> tuple[Any, ...]:
    size, classes, rows = 4 + args["rotated"], scores.shape[1], []
    ends = np.cumsum([0, *([len(scores)] if splits is None else splits)]).astype(int)
    for n, (begin, end) in enumerate(itertools.pairwise(ends)):
        found = []
        for label in range(1, classes):
            column = label - (not args["input_boxes_include_bg_cls"])
            first = 0 if args["cls_agnostic_bbox_reg"] else column * size
            own = boxes[begin:end, first : first + size]
            taken = _select_in_class(scores[begin:end, column], own, args)
            found += [(n, label, -score, i, *own[i]) for score, i in taken]
        rows += sorted(sorted(found, key=lambda row: row[2])[: args["detections_per_im"] or None])
    table = np.array(rows, float).reshape(-1, 4 + size)
    sizes = np.zeros((len(ends) - 1, classes), np.int32)
    np.add.at(sizes, tuple(table[:, :2].T.astype(int)), 1)
    labels = table[:, 1] - (not args["output_classes_include_bg_cls"])
    return (
        -table[:, 2],
        table[:, 4:],
        labels,
        1.0 * sizes.sum(1),
        typed(table[:, 3].astype(int), np.int32),
        sizes,
    )
