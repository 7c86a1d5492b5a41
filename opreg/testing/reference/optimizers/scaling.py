"""References for the operators around an update: sums, scalings and regularizers."""

from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import Typed, record, typed


def terms(d: Draw, shape: tuple[int, ...], weight_dtype: Any = None) -> list[Array]:
    shapes = [shape, d.choice((1,), ())] * d.integer(1, 3)
    return [d.tensor(dims, -2, 2, weight_dtype if i % 2 else None) for i, dims in enumerate(shapes)]


def weighted_terms(d: Draw) -> Case:
    inputs, on_weights = terms(d, d.shape()), d.flag()
    wrt = range(0, len(inputs), 1 if on_weights else 2)
    return Case(*inputs, wrt=wrt, grad_on_w=int(on_weights))


@record("WeightedSum", weighted_terms)
def weighted_sum(*pairs: Array, grad_on_w: int = 0) -> Array:
    return np.asarray(sum(x * w.item() for x, w in zip(pairs[::2], pairs[1::2], strict=True)))


def table_and_rows(d: Draw) -> tuple[Array, Array]:
    table = d.tensor(d.shape(min_rank=1, max_rank=3))
    return table, d.indices(d.size(0, 3) if len(table) else 0, len(table))


def scattered_terms(d: Draw) -> Case:
    table, rows = table_and_rows(d)
    gain = np.float32(d.choice(1, 0.5))
    return Case(table, gain, rows, *terms(d, (len(rows), *table.shape[1:]), np.float32))


@record("ScatterWeightedSum", scattered_terms, widen=False)
def scatter_weighted_sum(table: Array, gain: Array, rows: Array, *pairs: Array) -> Array:
    for row in rows:
        table[row] = table[row].astype(np.float64) * gain.item()
    for x, weight in zip(pairs[::2], pairs[1::2], strict=True):
        for row, values in zip(rows, x.astype(np.float64), strict=True):
            table[row] = table[row].astype(np.float64) + weight.item() * values
    return table


@record(
    ["SparseNormalize", "Float16SparseNormalize"],
    lambda d: Case(*table_and_rows(d), norm=d.maybe(d.real(0.5, 3)), use_max_norm=d.maybe(0)),
)
def sparse_normalize(table: Array, rows: Array, norm: float = 1, use_max_norm: int = 1) -> Array:
    for row in rows:
        factor = norm / (np.linalg.norm(table[row]) + 1e-12)
        table[row] *= min(factor, 1) if use_max_norm else factor
    return table


@record(
    "SparseLpRegularizer",
    lambda d: Case(*table_and_rows(d), p=d.choice(1.0, 2.0), reg_lambda=d.real(0, 0.5)),
)
def sparse_lp_regularizer(table: Array, rows: Array, p: float, reg_lambda: float) -> Array:
    for row in rows:
        x = table[row]
        table[row] = np.sign(x) * np.maximum(abs(x) - reg_lambda * (1 if p == 1 else abs(x)), 0)
    return table


def number(d: Draw, low: float, high: float) -> Array:
    return np.array([d.real(low, high)], np.float32)


@record(
    "ClipTensorByScaling",
    lambda d: Case(d.tensor(), number(d, 3, 0), d.maybe(number(d, 0.5, 2)), threshold=d.real(1, 2)),
)
def clip_tensor_by_scaling(x: Array, norm: Array, *extra: Array, threshold: float) -> Array:
    limit = threshold * (extra[0].item() if extra else 1)
    return x * limit / max(norm.item(), limit)


@record(
    "WeightScale",
    lambda d: Case(
        d.tensor(), np.array([d.integer(1, 9)]), stepsize=2, upper_bound_iter=8, scale=d.real(0, 2)
    ),
)
def weight_scale(
    w: Array, count: Array, stepsize: int, upper_bound_iter: int, scale: float
) -> Array:
    return w * scale if count.item() + 1 in range(0, upper_bound_iter, stepsize) else w


def two_alike(d: Draw) -> list[Array]:
    shape = d.shape()
    return [d.tensor(shape), d.tensor(shape)]


@record(
    "Lars",
    lambda d: Case(*two_alike(d), *(number(d, 0.8, 0.1) for _ in range(3)), offset=d.maybe(0.1)),
)
def lars(
    x: Array, dx: Array, decay: Array, trust: Array, most: Array, offset: float = 0.5
) -> Typed:
    rate = trust / (np.linalg.norm(dx) / np.linalg.norm(x) + decay + offset) if x.any() else 1
    return typed(np.maximum(np.minimum(rate, most), 0.02), np.float32)


@record(
    "LearningRateAdaption",
    lambda d: Case(
        d.tensor(1),
        *(x.astype(np.float32) for x in two_alike(d)),
        normalized_lr_adaption=d.maybe(0),
    ),
)
def learning_rate_adaption(lr: Array, a: Array, b: Array, normalized_lr_adaption: int = 1) -> Array:
    norms = np.maximum([np.linalg.norm(a), np.linalg.norm(b)], 1e-12).prod()
    return lr - 0.01 * np.sum(a * b) * (lr / norms if normalized_lr_adaption else 1)


def groups(d: Draw) -> Case:
    shape = d.shape(min_rank=1, max_rank=3)
    n_z = np.stack([d.tensor(shape, 0.25, 2), d.tensor(shape, -1, 1)], -1)
    args: dict[str, Any] = {
        name: d.real(0.1, 2) for name in ("alpha", "beta", "lambda1", "lambda2")
    }
    return Case(d.tensor(shape, -2, 2), n_z, d.tensor(shape, -2, 2), **args)


@record("GFtrl", groups)
def group_ftrl(
    w: Array, n_z: Array, grad: Array, alpha: float, beta: float, lambda1: float, lambda2: float
) -> tuple[Array, Array]:
    n = n_z[..., 0] + grad**2
    z = n_z[..., 1] + grad - (np.sqrt(n) - np.sqrt(n_z[..., 0])) / alpha * w
    kept = np.maximum(1 - lambda1 * np.sqrt(len(w)) / np.linalg.norm(z, axis=0), 0)
    return -z * kept / ((beta + np.sqrt(n)) / alpha + lambda2), np.stack([n, z], -1)
