"""References for the softmax family."""

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record


def scores(d: Draw) -> Case:
    x = d.tensor(d.shape(min_rank=1))
    return Case(x, axis=d.maybe(d.axis(x.ndim)) if x.ndim > 1 else 0, single_axis=d.maybe(1))


@record("LogSoftmax", scores)
def log_softmax(x: Array, axis: int = 1, single_axis: int = 0) -> Array:
    axes = (axis,) if single_axis else tuple(range(axis % x.ndim, x.ndim))
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


@record("Softmax", scores)
def softmax(x: Array, axis: int = 1, single_axis: int = 0) -> Array:
    return np.exp(log_softmax(x, axis, single_axis))


def labelled_rows(d: Draw) -> Case:
    rows, classes = d.shape(1, 2), d.width(1)
    soft = d.flag()
    label = d.indices(rows, classes)
    if soft:
        label = d.rng.dirichlet(np.ones(classes), rows).astype(d.dtype)
    return Case(
        d.tensor((*rows, classes)),
        label,
        d.maybe(d.tensor(rows, 0.1, 2)),
        axis=len(rows),
        label_prob=int(soft),
        scale=d.maybe(d.real(0.5, 2)),
        average_by_batch_size=d.maybe(1),
    )


@record("SoftmaxWithLoss", labelled_rows, wrt=[0], gradient_outputs=(0, 1))
def softmax_with_loss(
    x: Array,
    label: Array,
    weights: Array | None = None,
    *,
    axis: int,
    label_prob: int,
    scale: float = 1.0,
    average_by_batch_size: int = 0,
) -> tuple[Array, Array]:
    log_p = log_softmax(x, axis)
    losses = -(log_p * (label if label_prob else np.eye(x.shape[-1])[label])).sum(-1)
    weights = np.ones_like(losses) if weights is None else weights
    total = losses.size if average_by_batch_size else weights.sum()
    return np.exp(log_p), np.asarray(scale * (losses * weights).sum() / (total or 1))


def labelled_pixels(d: Draw) -> Case:
    examples, classes, pixels = d.size(), d.size(1), d.shape(0, 2)
    return Case(
        d.tensor((examples, classes, *pixels)),
        d.indices((examples, *pixels), classes + 1) - 1,
        d.maybe(d.tensor((examples, *pixels), 0.1, 2)),
        scale=d.maybe(d.real(0.5, 2)),
    )


@record("SpatialSoftmaxWithLoss", labelled_pixels, wrt=[0], gradient_outputs=(0, 1))
def spatial_softmax_with_loss(
    x: Array, label: Array, weights: Array | None = None, scale: float = 1.0
) -> tuple[Array, Array]:
    weights = (label >= 0) * (1.0 if weights is None else weights)
    p, loss = softmax_with_loss(
        np.moveaxis(x, 1, -1), label, weights, axis=-1, label_prob=0, scale=scale
    )
    return np.moveaxis(p, -1, 1), loss
