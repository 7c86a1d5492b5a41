"""References for the operators of feature pyramids."""

from typing import Any

import numpy as np

from opreg.graph.tensors import Array
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record


def _rois(d: Draw) -> Array:
    starts = d.tensor((d.size(0, 6), 3), 0, 9)
    return np.hstack([starts, starts[:, 1:] + 2 ** d.tensor((len(starts), 2), 0, 7)])


def collections(d: Draw) -> Case:
    rois = [_rois(d) for _ in range(d.size(1, 3))]
    scores = [d.tensor((len(each), *d.choice((), (1,))), 0, 1).round(1) for each in rois]
    most = d.choice(4, 0, 20)
    return Case(
        *rois, *scores, rpn_min_level=3, rpn_max_level=2 + len(rois), rpn_post_nms_topN=most
    )


@record("CollectRpnProposals", collections)
def collect(*inputs: Array, rpn_post_nms_topN: int, **_: Any) -> Array:
    levels = len(inputs) // 2
    order = np.argsort(-np.concatenate(inputs[levels:], None), kind="stable")
    return np.concatenate(inputs[:levels])[order[: rpn_post_nms_topN or None]]


def distributions(d: Draw) -> Case:
    return Case(
        _rois(d),
        roi_min_level=(lowest := d.integer(1, 3)),
        roi_max_level=lowest + d.choice(3, 0, 1),
        roi_canonical_level=3,
        roi_canonical_scale=d.choice(16, 11),
        legacy_plus_one=d.flag(),
    )


@record("DistributeFpnProposals", distributions)
def distribute(rois: Array, roi_min_level: int, roi_max_level: int, **args: Any) -> list[Array]:
    sides = np.sqrt((rois[:, 3:] - rois[:, 1:3] + args["legacy_plus_one"]).prod(1))
    levels = args["roi_canonical_level"] + np.log2(sides / args["roi_canonical_scale"] + 1e-6)
    levels = np.floor(levels).clip(roi_min_level, roi_max_level)
    places = levels.argsort(kind="stable").argsort().astype(np.int32)
    return [*(rois[levels == level] for level in range(roi_min_level, roi_max_level + 1)), places]


def both(d: Draw) -> Case:
    case = collections(d)
    return Case(*case.inputs, **case.args | distributions(d).args)


@record("CollectAndDistributeFpnRpnProposals", both)
def collect_and_distribute(*inputs: Array, **args: Any) -> list[Array]:
    rois = collect(*inputs, **args)
    return [rois, *distribute(rois, **args)]


def permutations(d: Draw) -> Case:
    x = d.tensor(d.shape(1))
    return Case(x, d.indices(len(x), len(x)))


@record("BatchPermutation", permutations)
def batch_permutation(x: Array, indices: Array) -> Array:
    return x[indices]
