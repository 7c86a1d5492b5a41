"""References for the softmax family."""

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record


def scores(d: Draw) -> Case:
    x = d.tensor(d.shape(min_rank=1))
    return Case(x, axis=d.maybe(d.axis(x.ndim)) if x.ndim > 1 else 0)


@record("Softmax", scores)
def softmax(x: Array, axis: int = 1) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    weights = np.exp(x - x.max(axes, keepdims=True, initial=-np.inf))
    return weights / weights.sum(axes, keepdims=True)
