"""What the operators should compute. Every check follows from this and their declarations."""

from typing import Any

import numpy as np

from opreg.testing import Case, Draw, record, typed


@record("Squareplus", lambda d: Case(d.tensor(), b=d.maybe(d.real(1, 8))))
def squareplus(x: Any, b: float = 4.0) -> Any:
    return (x + np.sqrt(x * x + b)) / 2


def dense_step(d: Draw) -> Case:
    shape, lr = d.shape(), d.tensor(1, dtype="float32")
    grad = d.tensor(shape, dtype="float32")
    return Case(d.tensor(shape), d.tensor(shape), grad, lr, beta1=d.maybe(d.real(0, 1)))


@record("Lion", dense_step)
def lion(
    param: Any, moment: Any, grad: Any, lr: Any, beta1: float = 0.9, beta2: float = 0.99
) -> Any:
    direction = np.sign(beta1 * moment + (1 - beta1) * grad)
    return param + lr[0] * direction, beta2 * moment + (1 - beta2) * grad


def sparse_step(d: Draw) -> Case:
    shape, lr = (d.size(1), d.width()), d.tensor(1, dtype="float32")
    indices = d.rng.permutation(shape[0])[: d.size()]
    grad = d.tensor((len(indices), shape[1]), dtype="float32")
    return Case(d.tensor(shape), d.tensor(shape), indices, grad, lr, beta2=d.real(0, 1))


@record("SparseLion", sparse_step)
def sparse_lion(param: Any, moment: Any, indices: Any, grad: Any, lr: Any, **args: float) -> Any:
    param[indices], moment[indices] = lion(param[indices], moment[indices], grad, lr, **args)
    return param, moment


def fused_step(d: Draw, weighted: bool = False) -> Case:
    lengths, width = d.lengths(), d.width()
    shape, lr = (lengths.sum() + 1, width), d.tensor(1, dtype="float32")
    indices = d.rng.permutation(shape[0])[1:]
    weights = [d.tensor(len(indices), dtype="float32")] * weighted
    grad = d.tensor((len(lengths), width), dtype="float32")
    return Case(d.tensor(shape), d.tensor(shape), *weights, indices, grad, lr, lengths)


@record("SparseLionFusedWithSparseLengthsSumGradient", fused_step)
def fused_sum(param: Any, moment: Any, indices: Any, grad: Any, lr: Any, lengths: Any) -> Any:
    return sparse_lion(param, moment, indices, np.repeat(grad, lengths, 0), lr)


@record("SparseLionFusedWithSparseLengthsMeanGradient", fused_step)
def fused_mean(param: Any, moment: Any, indices: Any, grad: Any, lr: Any, lengths: Any) -> Any:
    return fused_sum(param, moment, indices, grad / np.maximum(lengths, 1)[:, None], lr, lengths)


@record("SparseLionFusedWithSparseLengthsWeightedSumGradient", lambda d: fused_step(d, True))
def fused_weighted_sum(
    param: Any, moment: Any, weights: Any, indices: Any, grad: Any, lr: Any, lengths: Any
) -> Any:
    rows = np.repeat(grad, lengths, 0)
    weights_grad = typed((rows * param[indices]).sum(1), np.float32)
    return *sparse_lion(param, moment, indices, rows * weights[:, None], lr), weights_grad
