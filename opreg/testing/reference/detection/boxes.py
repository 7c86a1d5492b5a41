"""References for the operators that make boxes and choose among them."""

from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record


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
