"""References for matrix products."""

import math
from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw, Shape
from opreg.testing.records import record


def _matrix(x: Array, axis: int, transposed: int = 0) -> Array:
    flat = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
    return flat.T if transposed else flat


def _factor(d: Draw, shape: Shape) -> Array:
    # Bounded, so that no sum of products overflows float16.
    return d.tensor(shape, -2, 2)


def _spread(d: Draw, rows: int, columns: int, transposed: bool) -> tuple[Array, int]:
    """Return a matrix that may have more than two dimensions, and the axis that flattens it."""
    first, second = (columns, rows) if transposed else (rows, columns)
    head, tail = d.choice((first,), (1, first)), d.choice((second,), (second, 1))
    return _factor(d, head + tail), d.choice(len(head), -len(tail))


def _layer(d: Draw, transposed: bool) -> Case:
    batch, features = d.shape(0, 2)[:1] + d.choice((), (2,)), d.choice((d.width(),), (2, d.size()))
    outputs = d.width()
    w, axis_w = _spread(d, outputs, math.prod(features), transposed)
    x = _factor(d, batch + features)
    return Case(x, w, d.maybe(_factor(d, (outputs,))), axis=len(batch), axis_w=axis_w)


@record("FCTransposed", lambda d: _layer(d, True))
def fc_transposed(
    x: Array, w: Array, b: Array | None = None, axis: int = 1, axis_w: int = 1
) -> Array:
    y: Array = _matrix(x, axis) @ _matrix(w, axis_w) + (0 if b is None else b)
    return y.reshape(*x.shape[:axis], y.shape[1])


@record("FC", lambda d: _layer(d, False))
def fc(x: Array, w: Array, b: Array | None = None, axis: int = 1, axis_w: int = 1) -> Array:
    return fc_transposed(x, _matrix(w, axis_w).T, b, axis)


def _matrices(d: Draw) -> Case:
    m, k, n, trans_a, trans_b = d.size(0, 8), d.width(), d.width(), d.flag(), d.flag()
    (a, axis_a), (b, axis_b) = _spread(d, m, k, trans_a), _spread(d, k, n, trans_b)
    like = d.maybe(np.zeros((n, 1, m), np.int32))
    return Case(a, b, like, trans_a=trans_a, trans_b=trans_b, axis_a=axis_a, axis_b=axis_b)


@record("MatMul", _matrices)
def matmul(
    a: Array,
    b: Array,
    like: Array | None = None,
    trans_a: int = 0,
    trans_b: int = 0,
    axis_a: int = 1,
    axis_b: int = 1,
) -> Array:
    y: Array = _matrix(a, axis_a, trans_a) @ _matrix(b, axis_b, trans_b)
    return y if like is None else y.reshape(like.shape)


def _stacks(d: Draw) -> Case:
    batch, broadcast = tuple(d.size(0, 3) for _ in range(d.integer(0, 2))), d.flag()
    m, k, n, trans_a, trans_b = d.size(), d.width(), d.size(), d.flag(), d.flag()

    def stack(rows: int, columns: int, transposed: bool) -> Array:
        own = batch
        if broadcast:
            if d.integer(0, 4) == 4:
                return _factor(d, (k,))
            own = tuple(d.choice(size, 1) for size in batch[d.integer(0, len(batch)) :])
        return _factor(d, own + ((columns, rows) if transposed else (rows, columns)))

    a, b = stack(m, k, trans_a), stack(k, n, trans_b)
    return Case(a, b, trans_a=trans_a, trans_b=trans_b, broadcast=broadcast, scalar_dot=d.flag())


@record("BatchMatMul", _stacks)
def batch_matmul(
    a: Array, b: Array, trans_a: int = 0, trans_b: int = 0, broadcast: int = 0, scalar_dot: int = 0
) -> Array:
    a = a.swapaxes(-1, -2) if trans_a and a.ndim > 1 else a
    b = b.swapaxes(-1, -2) if trans_b and b.ndim > 1 else b
    return np.asarray(a @ b) if scalar_dot else np.atleast_1d(a @ b)


def _invertible(d: Draw) -> Case:
    n = d.size()
    shape = (*(d.size(0, 3) for _ in range(d.integer(0, 2))), n, n)
    # A dominant entry in each row, off the diagonal so that pivoting is needed.
    dominant = (n + 1) * np.eye(n)[d.rng.permutation(n)]
    return Case((d.rng.uniform(-1, 1, shape) + dominant).astype(d.dtype))


@record("BatchInverse", _invertible)
def batch_inverse(x: Array) -> Array:
    return np.linalg.inv(x)


@record("BatchDeterminant", _invertible)
def batch_determinant(x: Array) -> Array:
    return np.asarray(np.linalg.det(x))


def _signals(d: Draw) -> Case:
    return Case(d.tensor((*d.shape(0, 2, high=2)[:-1], d.width(), 2), -2, 2), inverse=d.flag())


@record("FFT", _signals)
def fft(x: Array, inverse: bool) -> Array:
    k = np.arange(x.shape[-2])
    turns = np.outer(k, k) / max(len(k), 1)
    y = (x[..., 0] + 1j * x[..., 1]) @ np.exp((2j if inverse else -2j) * np.pi * turns)
    return np.stack([y.real, y.imag], -1)


def train_case(d: Draw) -> Case:
    count = d.size(1, 3)
    ins, outs = ([d.size(1, 3) for _ in range(count)] for _ in range(2))
    ranks = [1, *(d.size(1, 3) for _ in range(count - 1)), 1]
    stored = sum(map(math.prod, zip(ins, outs, ranks, ranks[1:], strict=False)))
    inputs = d.tensor((d.size(), math.prod(ins))), d.tensor(math.prod(outs)), d.tensor(stored)
    return Case(*inputs, inp_sizes=ins, out_sizes=outs, tt_ranks=ranks)


@record("TT", train_case, dtypes=[np.float32])
def train_layer(x: Array, b: Array, cores: Array, **args: list[int]) -> Array:
    weights, ranks = np.ones((1, 1, 1)), args["tt_ranks"]
    for i in reversed(range(len(ranks) - 1)):
        shape = args["inp_sizes"][i], ranks[i + 1], ranks[i], args["out_sizes"][i]
        core, cores = np.split(cores, [math.prod(shape)])
        terms = np.einsum("isro,sjp->rijop", core.reshape(shape), weights)
        weights = terms.reshape(ranks[i], shape[0] * weights.shape[1], -1)
    return x @ weights[0] + b


def train_lookup_case(d: Draw) -> Case:
    ids, widths = ([d.size(1, 3) for _ in range(3)] for _ in range(2))
    ranks, lengths = [1, d.size(1, 3), d.size(1, 3), 1], d.lengths()
    cores = map(d.tensor, zip(ids, ranks, widths, ranks[1:], strict=False))
    indices = d.indices(lengths.sum(), math.prod(ids))
    return Case(*cores, indices, lengths, factor_i=ids, factor_j=widths, ranks=ranks)


@record("TTSparseLengthsSum", train_lookup_case, dtypes=[np.float32], wrt=[])
def train_lookup(*inputs: Array, **args: list[int]) -> list[Any]:
    *cores, indices, lengths = inputs
    table = np.einsum("axir,brjs,csky->cbaijk", *cores).reshape(math.prod(args["factor_i"]), -1)
    sums = np.zeros((lengths.size, table.shape[1]))
    np.add.at(sums, np.repeat(np.arange(lengths.size), lengths), table[indices])
    return [sums, None, None, np.stack(np.unravel_index(indices, args["factor_i"], order="F"), 1)]
