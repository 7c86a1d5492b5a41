"""References for losses, distances and accuracies."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import invariant, record, scenario


def softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def mean_of_last(x: Array) -> Array:
    x = np.atleast_1d(x)
    return x.sum(-1) / max(x.shape[-1], 1)


def row_sums(x: Array) -> Array:
    x = np.atleast_1d(x)
    return x.reshape(len(x), math.prod(x.shape[1:])).sum(1)


@record("AveragedLoss")
def averaged_loss(x: Array) -> Array:
    return mean_of_last(x.ravel())


def logits_and_targets(d: Draw) -> Case:
    shape = d.shape()
    variant = d.choice({}, {"log_D_trick": 1}, {"unjoined_lr_loss": 1})
    return Case(d.tensor(shape), d.tensor(shape, 0, 1), wrt=[0], outputs=1, **variant)


@record("SigmoidCrossEntropyWithLogits", logits_and_targets)
def sigmoid_cross_entropy(
    x: Array, t: Array, log_D_trick: int = 0, unjoined_lr_loss: int = 0
) -> Array:
    if log_D_trick:
        return mean_of_last((2 * t - 1) * softplus(-x))
    return mean_of_last((1 - t) * softplus(x) + t * (-x if unjoined_lr_loss else softplus(-x)))


def weighted_logits(d: Draw) -> Case:
    shape = d.shape()
    return Case(d.tensor(shape), d.tensor(shape, 0, 1), d.tensor(shape, 0, 2))


@record("WeightedSigmoidCrossEntropyWithLogits", weighted_logits, wrt=[0])
def weighted_sigmoid_cross_entropy(x: Array, t: Array, weights: Array) -> Array:
    return mean_of_last(weights * ((1 - t) * softplus(x) + t * softplus(-x)))


def two_distributions(d: Draw) -> Case:
    shape = d.shape(1, 2)
    return Case(d.tensor(shape, 0.1, 1), d.tensor(shape, 0, 1))


@record("CrossEntropy", two_distributions, wrt=[0])
def cross_entropy(x: Array, label: Array) -> Array:
    return row_sums(np.atleast_2d(-label * np.log(x)))


def probabilities_and_labels(d: Draw) -> Case:
    rows, classes = d.shape(0, 1), d.width(1)
    return Case(d.tensor((*rows, classes), 0.1, 1), d.indices(rows or 1, classes))


@record("LabelCrossEntropy", probabilities_and_labels)
def label_cross_entropy(x: Array, label: Array) -> Array:
    return -np.log(np.atleast_2d(x)[np.arange(label.size), label])


@record("MakeTwoClass", lambda d: Case(d.tensor(None, 0, 1)))
def make_two_class(x: Array) -> Array:
    return np.stack([1 - x, x], -1)


def pair(d: Draw) -> Case:
    shape = d.shape()
    return Case(d.tensor(shape), d.tensor(shape))


@record("SquaredL2Distance", pair)
def squared_l2_distance(x: Array, y: Array) -> Array:
    return row_sums((x - y) ** 2 / 2)


@record("L1Distance", pair)
def l1_distance(x: Array, y: Array) -> Array:
    return row_sums(np.abs(x - y))


@record("DotProduct", pair)
def dot_product(x: Array, y: Array) -> Array:
    return row_sums(x * y)


@record("CosineSimilarity", pair)
def cosine_similarity(x: Array, y: Array) -> Array:
    xx, yy = (np.maximum(row_sums(each * each), 1e-12) for each in (x, y))
    return row_sums(x * y) / np.sqrt(xx * yy)


def reduced(losses: Array, reduction: str) -> Array:
    if reduction == "none":
        return losses
    return averaged_loss(losses) if reduction == "mean" else np.asarray(losses.sum())


def regression(d: Draw) -> Case:
    return Case(*pair(d).inputs, reduction=d.choice(None, "sum", "none"))


@record("MSELoss", regression)
def mse_loss(x: Array, y: Array, reduction: str = "mean") -> Array:
    return reduced((x - y) ** 2, reduction)


def robust_regression(d: Draw) -> Case:
    case = regression(d)
    return Case(*case.inputs, **case.args, delta=d.maybe(d.real(0.5, 2)))


@record("HuberLoss", robust_regression)
def huber_loss(x: Array, y: Array, delta: float = 1.0, reduction: str = "mean") -> Array:
    error = np.abs(x - y)
    return reduced(np.where(error <= delta, error**2 / 2, delta * (error - delta / 2)), reduction)


def signed_scores(d: Draw, count: int) -> Case:
    shape = d.shape()
    scores = [d.tensor(shape) for _ in range(count)]
    return Case(*scores, np.asarray(2 * d.indices(shape, 2) - 1), margin=d.maybe(d.real(-0.5, 0.5)))


@record("MarginRankingCriterion", lambda d: signed_scores(d, 2))
def margin_ranking(x1: Array, x2: Array, y: Array, margin: float = 1.0) -> Array:
    return np.maximum(0, margin - y * (x1 - x2))


@record("CosineEmbeddingCriterion", lambda d: signed_scores(d, 1))
def cosine_embedding(s: Array, y: Array, margin: float = 0.0) -> Array:
    return np.where(y == 1, 1 - s, np.maximum(0, s - margin))


def ranked_classes(d: Draw) -> Case:
    rows, classes = d.size(), d.width(1)
    tied_scores = np.round(d.tensor((rows, classes)))
    return Case(tied_scores, d.indices(rows, classes), top_k=d.maybe(d.integer(1, 4)))


@record("Accuracy", ranked_classes)
def accuracy(scores: Array, labels: Array, top_k: int = 1) -> Array:
    best = np.argsort(-scores, axis=1, kind="stable")[:, :top_k]
    return np.asarray((best == labels[:, None]).sum() / labels.size, np.float32)


def binary_predictions(d: Draw) -> Case:
    shape = d.shape()
    labels = (d.indices(shape, 3) - 1).astype(d.choice("int32", "int64", "float32"))
    return Case(d.tensor(shape), labels, threshold=d.maybe(0.5))


@record("BinaryAccuracy", binary_predictions)
def binary_accuracy(scores: Array, labels: Array, threshold: float = 0.0) -> Array:
    return np.asarray(((scores >= threshold) == labels).sum() / (labels >= 0).sum(), np.float32)


def class_weights(d: Draw) -> Case:
    weights = np.append(d.rng.integers(0, 3, d.size()), 1)
    labels = d.rng.integers(0, len(weights), d.size()).astype(d.dtype)
    return Case(labels, np.cumsum(weights, dtype=d.choice("f4", "f8")), count=d.integer(0, 9))


@invariant("SampleNegatives", class_weights)
def sample_negatives(outputs: list[Array], labels: Array, cumulative: Array, count: int) -> None:
    (samples,) = outputs
    assert samples.shape == (len(labels), 1 + count)
    assert (samples[:, 0] == labels).all()
    assert (np.diff(cumulative, prepend=0)[samples[:, 1:]] > 0).all()


REALS = [np.float32, np.float64]


def entropy(p: Array) -> Array:
    return -p * np.log(p) - (1 - p) * np.log(1 - p)


@record(
    "BernoulliJSD", lambda d: Case(*d.tensor((2, *d.shape()), 0.05, 0.95)), dtypes=REALS, wrt=[0]
)
def bernoulli_divergence(p: Array, q: Array) -> Array:
    return entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2


def uneven_case(d: Draw) -> Case:
    rows, width, replicate = d.size(), d.size(1, 3), d.flag()
    widths = d.rng.permutation([width, width * d.size(1, 3) if replicate else d.size()])
    inputs = (d.tensor((rows, each)) for each in widths)
    return Case(*inputs, replicate=int(replicate), pad_value=d.real(-1, 1))


@record("DotProductWithPadding", uneven_case, dtypes=REALS)
def padded_dot_product(x: Array, y: Array, replicate: int, pad_value: float) -> Array:
    narrow, wide = sorted((x, y), key=lambda each: each.shape[1])
    if replicate:
        return (wide * np.tile(narrow, wide.shape[1] // narrow.shape[1])).sum(1)
    padding = np.full((len(x), wide.shape[1] - narrow.shape[1]), pad_value)
    return (wide * np.hstack([narrow, padding])).sum(1)


def sessions_case(d: Draw, **args: Any) -> Case:
    """These losses have first-order gradients only, which the kit would not stop at."""
    lengths = d.lengths()
    labels = d.tensor(lengths.sum(), 0, 2, int).astype(d.dtype)
    return Case(d.tensor(labels.size), labels, lengths, wrt=[], **args)


def sessions(scores: Array, labels: Array, lengths: Array) -> Iterator[tuple[Array, Array]]:
    for end, length in zip(lengths.cumsum(), lengths, strict=True):
        yield scores[end - length : end], labels[end - length : end]


@record("PairWiseLoss", sessions_case, dtypes=REALS)
def pairwise_loss(scores: Array, labels: Array, lengths: Array) -> Array:
    losses = [
        np.logaddexp(0, s - s[:, None])[y[:, None] > y]
        for s, y in sessions(scores, labels, lengths)
    ]
    return np.array([each.mean() if each.size else 0.0 for each in losses])


def lambda_rank_case(d: Draw) -> Case:
    flags = ["use_ndcg_as_loss", "use_idcg_normalization", "use_exp_gain"]
    return sessions_case(d, **{flag: int(d.flag()) for flag in flags})


def discounts(keys: Array) -> Array:
    return 1 / np.log2(2 + np.argsort(-keys, kind="stable").argsort())


@record("LambdaRankNdcg", lambda_rank_case, dtypes=REALS)
def lambda_rank(scores: Array, labels: Array, lengths: Array, **flags: int) -> list[Array]:
    losses, lambdas = [], [np.zeros(0)]
    for s, y in sessions(scores, labels, lengths):
        gains = y if flags["use_ndcg_as_loss"] and not flags["use_exp_gain"] else 2**y
        ideal, actual = gains @ discounts(y), discounts(s)
        factor = y.any() / (max(float(ideal), 1e-5) if flags["use_idcg_normalization"] else 1)
        swaps = factor * abs((gains - gains[:, None]) * (actual - actual[:, None]))
        sign = np.sign(y[:, None] - y)
        lead = sign * (s[:, None] - s)
        pairs = (swaps * np.logaddexp(0, -lead)).sum()
        losses.append(factor * (ideal - gains @ actual) if flags["use_ndcg_as_loss"] else pairs)
        lambdas.append((swaps * -sign / (1 + np.exp(lead))).sum(1))
    return [np.array(losses, float), np.concatenate(lambdas)]


def predictions_case(d: Draw) -> Case:
    scores = d.tensor((d.size(high=9), d.size(1, 3)))
    return Case(scores, d.indices(len(scores), scores.shape[1]))


@record("MultiClassAccuracy", predictions_case, dtypes=[np.float32])
def class_accuracy(scores: Array, labels: Array) -> list[Array]:
    amounts = np.bincount(labels, minlength=scores.shape[1])
    right = np.bincount(labels, scores.argmax(1) == labels, scores.shape[1])
    return [right / np.maximum(amounts, 1), amounts.astype(np.int32)]


@record("Perplexity", lambda d: Case(d.tensor(d.size(), 0.1, 1)), dtypes=REALS)
def perplexity(probabilities: Array) -> Array:
    return np.asarray(np.prod(probabilities ** (-1 / max(probabilities.size, 1))))


@scenario("APMeter")
def average_precision_of_the_latest(d: Draw, workspace: Workspace) -> None:
    scores, labels = d.tensor((9, 2), 0, 3, int).astype(d.dtype), d.indices((9, 2), 2)
    op = CreateOperator("APMeter", ["scores", "labels"], "ap", buffer_size=5)
    workspace.update(scores=scores, labels=labels)
    workspace.run(op)
    net = workspace.create_net(op)
    for start, end in itertools.pairwise([0, d.integer(0, 3), d.integer(3, 8), 9]):
        workspace.update(scores=scores[start:end], labels=labels[start:end])
        net.run()
        latest = slice(max(end - 5, 0), end)
        hits = np.take_along_axis(labels[latest], np.argsort(-scores[latest], 0, "stable"), 0)
        precisions = hits * hits.cumsum(0) / np.arange(1, len(hits) + 1)[:, None]
        expected = precisions.sum(0) / np.maximum(hits.sum(0), 1)
        np.testing.assert_allclose(workspace["ap"], expected, 1e-6)
