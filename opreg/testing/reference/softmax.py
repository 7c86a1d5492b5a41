"""References for the softmax family."""

from collections.abc import Iterator

import numpy as np

from opreg.graph.tensors import Array
from opreg.proto.hsm_pb2 import HierarchyProto, NodeProto, PathNodeProto, TreeProto
from opreg.testing.cases import Case, Draw
from opreg.testing.records import invariant, record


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


# The words 0 to 4, under three nodes with seven branches in all.
TREE = NodeProto(
    offset=0,
    word_ids=[4],
    children=[
        NodeProto(name="left", offset=3, word_ids=[0, 1]),
        NodeProto(name="right", offset=5, word_ids=[2, 3]),
    ],
)
Path = list[PathNodeProto]


def descendants(node: NodeProto, above: Path) -> Iterator[tuple[NodeProto | int, Path]]:
    branches: list[NodeProto | int] = [*node.children, *node.word_ids]
    for target, branch in enumerate(branches):
        path = [*above, PathNodeProto(index=node.offset, length=len(branches), target=target)]
        yield branch, path
        if isinstance(branch, NodeProto):
            yield from descendants(branch, path)


def word_paths(root: NodeProto) -> dict[int, Path]:
    return {word: path for word, path in descendants(root, []) if isinstance(word, int)}


def surprises(logits: Array, path: Path) -> list[float]:
    nodes = [(logits[node.index : node.index + node.length], node.target) for node in path]
    return [np.logaddexp.reduce(own) - own[target] for own, target in nodes]


def tree_layer(d: Draw) -> list[Array]:
    width = d.size(high=7)
    return [d.tensor(shape, -1, 1) for shape in ((d.size(), width), (7, width), 7)]


def hierarchy_case(d: Draw) -> Case:
    x, w, b = tree_layer(d)
    hierarchy = HierarchyProto(size=7)
    for word, path in word_paths(TREE).items():
        hierarchy.paths.add(word_id=word, path_nodes=path)
    return Case(x, w, b, d.indices(len(x), 5), hierarchy=hierarchy.SerializeToString())


@record("HSoftmax", hierarchy_case, dtypes=[np.float32, np.float64], wrt=[])
def tree_loss(x: Array, w: Array, b: Array, labels: Array, hierarchy: bytes) -> list[Array | None]:
    paths = map(word_paths(TREE).__getitem__, labels)
    return [np.array(list(map(sum, map(surprises, x @ w.T + b, paths))), float), None]


def search_case(d: Draw) -> Case:
    tree = TreeProto(root_node=TREE).SerializeToString()
    return Case(*tree_layer(d), tree=tree, topN=d.size(1, 8), beam=d.choice(9.0, 1.0))


@record("HSoftmaxSearch", search_case, dtypes=[np.float64])
def tree_search(x: Array, w: Array, b: Array, tree: bytes, beam: float, **args: int) -> list[Array]:
    shape = len(x), args["topN"]
    names, scores = np.full(shape, b"", object), np.zeros(shape)
    for e, logits in enumerate(x @ w.T + b):
        found = [
            (sum(costs), str(branch if isinstance(branch, int) else branch.name).encode())
            for branch, path in descendants(TREE, [])
            if max(costs := surprises(logits, path)) < beam
        ]
        for rank, each in enumerate(sorted(found)[: shape[1]]):
            scores[e, rank], names[e, rank] = each
    return [names, scores]


@invariant(
    "HuffmanTreeHierarchy", lambda d: Case(d.tensor(d.width(), 0, 5), num_classes=d.integer(6, 8))
)
def paths_are_shortest(outputs: list[Array], labels: Array, num_classes: int) -> None:
    root = TreeProto.FromString(outputs[0][0]).root_node
    paths, counts, least = word_paths(root), sorted(np.bincount(labels, minlength=num_classes)), 0
    while len(counts) > 1:
        least += counts[0] + counts[1]
        counts = sorted([counts[0] + counts[1], *counts[2:]])
    assert sorted(paths) == list(range(num_classes))
    assert sum(len(paths[label]) for label in labels) == least
    rows = {node.index + node.target for path in paths.values() for node in path}
    assert rows == set(range(2 * num_classes - 2))
