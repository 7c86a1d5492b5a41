"""What the detection records cannot say: many channels and boxes, whole heads, and refusals."""

import numpy as np
import pytest

import opreg
from opreg import core, ops
from opreg.testing import assert_close
from opreg.testing.backends import SEVERAL_THREADS
from opreg.testing.reference._windows import in_order
from opreg.testing.reference.detection import boxes, regions

rng = np.random.default_rng()

IMAGE = np.float32([[64, 64, 1]])
ROI = np.float32([[0, 0, 0, 9, 9]])
X = np.ones((1, 1, 4, 4), np.float32)


@pytest.mark.parametrize("order", ["NCHW", "NHWC"])
@pytest.mark.parametrize("op_type", ["RoIAlign", "RoIAlignRotated", "RoIPool"])
def test_scattered_regions_in_several_blocks_of_channels(op_type, order, instruction_set):
    """Only the pixels near a region are rearranged, so a wrong bound would read stale ones."""
    args = {"order": order, "pooled_h": 2, "pooled_w": 3, "spatial_scale": 0.5}
    args |= {} if op_type == "RoIPool" else {"sampling_ratio": 2, "aligned": rng.integers(2).item()}
    x = in_order(rng.normal(size=(2, 149, 21, 26)), args)
    starts, sides = rng.uniform(-6, 46, (5, 2)), rng.uniform(0, 14, (5, 2))
    rest = [sides, rng.uniform(-180, 180, (5, 1))] if "Rotated" in op_type else [starts + sides]
    rois = np.hstack([rng.integers(0, 2, (5, 1)), starts, *rest])
    with SEVERAL_THREADS.active():
        y, pullback = opreg.vjp(lambda x: getattr(ops, op_type)(x, rois, **args), x)
        (dx,) = pullback(y)
    reference = {
        "RoIAlign": regions.roi_align,
        "RoIAlignRotated": regions.roi_align_rotated,
        "RoIPool": lambda *inputs, **args: regions.roi_pool(*inputs, **args)[0],
    }[op_type]
    assert_close(y, reference(x, rois, **args))
    assert_close((dx * x).sum(), (y * y).sum())


def test_roi_pool_keeps_nan_and_infinities():
    x = np.float32([[[[1, np.nan, 2, -np.inf]]]])
    y = ops.RoIPool(x, np.float32([[0, 0, 2, 0], [3, 0, 3, 0], [9, 9, 9, 9]]))
    np.testing.assert_array_equal(y.ravel(), [np.nan, -np.inf, 0])


@pytest.mark.parametrize(
    ("other", "overlap"),
    [
        ([0, 0, 2, 2, 0], 1),
        ([0, 0, 2, 2, 90], 1),
        ([0, 0, 2, 2, 45], 0.5**0.5),
        ([1, 0, 2, 2, 180], 1 / 3),
        ([0, 0, 1, 1, 17], 1 / 4),
        ([2, 0, 2, 2, 0], 0),
        ([0, 0, 0, 2, 0], 0),
    ],
)
def test_the_overlap_of_rotated_boxes(other, overlap):
    pair = np.float32([[0, 0, 2, 2, 0], other])
    args = {"soft_nms_enabled": 1, "nms": 0.0, "soft_nms_min_score_thres": -1.0, "rotated": 1}
    scores, *_ = ops.BoxWithNMSLimit(np.float32([[0, 2], [0, 1]]), np.tile(pair, 2), **args)
    assert_close(scores, np.float32([2, 1 - overlap]))
    assert boxes.overlap_of(*pair.astype(float)) == pytest.approx(overlap)


def test_many_proposals_with_tied_scores():
    scores = rng.integers(0, 9, (1, 2, 10, 12)).astype(np.float32)
    inputs = (
        scores,
        rng.uniform(-0.3, 0.3, (1, 8, 10, 12)),
        [[80, 96, 1]],
        [[0, 0, 9, 9], [0, 0, 7, 15]],
    )
    inputs = [np.float32(x) for x in inputs]
    args = {"spatial_scale": 0.125, "pre_nms_topN": 50, "post_nms_topN": 0, "nms_thresh": 0.2}
    args |= {"min_size": 0.0, "legacy_plus_one": 1}
    found = ops.GenerateProposals(*inputs, **args)
    assert 16 < len(found[0]) < 50  # More than one group of the suppressor's.
    for actual, expected in zip(found, boxes.generate_proposals(*inputs, **args), strict=True):
        assert_close(actual, expected.astype(np.float32))


def test_a_score_of_nan_is_never_chosen():
    scores, anchor = np.float32([[[[np.nan, 0.5]]]]), np.float32([[0, 0, 15, 15]])
    rois, found = ops.GenerateProposals(scores, np.zeros((1, 4, 1, 2), "f"), IMAGE, anchor)
    assert (rois.tolist(), found.tolist()) == ([[0, 16, 0, 31, 15]], [0.5])


def pyramid_head():
    net = core.Net("head")
    features = net.UpsampleNearest(net.Conv(["x", "w"], "coarse", kernel=1), "fine")
    rois, scores = net.GenerateProposals(["objects", "shifts", "image", "anchors"], 2, min_size=4.0)
    levels = {"rpn_max_level": 2, "roi_max_level": 3, "roi_canonical_scale": 80}
    rois, *split, places = net.CollectAndDistributeFpnRpnProposals([rois, scores], 4, **levels)
    pooled = [
        net.RoIAlign([features, split[0]], 1, spatial_scale=1 / 8),
        net.RoIAlign(["coarse", split[1]], 1, spatial_scale=1 / 16),
    ]
    x = net.BatchPermutation([net.Concat(pooled, 1, axis=0), places], 1)
    classes = net.Softmax(net.FC([x, "to_classes"], 1), "classes")
    found = net.BBoxTransform([rois, net.FC([x, "to_deltas"], 1), "image"], 1)
    net.BoxWithNMSLimit([classes, found], ["scores", "boxes", "labels"])
    shapes = {"x": (1, 3, 4, 4), "w": (5, 3, 1, 1), "objects": (1, 2, 4, 4), "shifts": (1, 8, 4, 4)}
    shapes |= {"to_classes": (3, 5), "to_deltas": (12, 5)}
    ws = opreg.Workspace(
        {name: rng.uniform(-0.5, 0.5, s).astype("f") for name, s in shapes.items()}
    )
    ws.update(image=IMAGE, anchors=np.float32([[0, 0, 15, 15], [-24, -24, 39, 39]]))
    return net, ws


def test_a_head_is_optimized_and_trained():
    net, ws = pyramid_head()
    ws.run(net)
    expected, w = ws["boxes"], ws["w"]
    gradient = (training := net.Clone("training")).AddGradientOperators(
        [training.SumSqrElements("classes", "loss")]
    )["w"]
    ws.run(training)
    before, ws["w"] = ws["loss"], w - 0.1 * ws[gradient]
    ws.run(training)
    assert ws["loss"] < before
    ws["w"] = w
    ws.run(opreg.optimize(net, ws, inputs=["x", "objects"], keep=["boxes"]))
    assert len(expected) > 2
    assert_close(ws["boxes"], expected)


def test_a_head_without_proposals_finds_nothing():
    net, ws = pyramid_head()
    ws["image"] = np.float32([[2, 2, 1]])
    ws.run(net)
    assert (ws["scores"].shape, ws["boxes"].shape) == ((0,), (0, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.RoIPool(X, ROI + 1), "row 0 .* is for image 1, but there are 1"),
        (lambda: ops.RoIAlignRotated(X, np.float32([[0, 0, 1e9, 1e9, 0]])), "small sampling_ratio"),
        (lambda: ops.RoIAlignRotated(X, np.float32([[0, 0, 1, 1, np.nan]])), "the angle nan"),
        (lambda: ops.RoIAlignRotated(X, np.float32([[0, 0, -1, 1, 0]]), aligned=1), "negative"),
        (lambda: ops.RoIPoolGradient(X, ROI, np.int32([[[[16]]]]), X[..., :1, :1]), "16 pixels"),
        (lambda: ops.BBoxTransform(ROI + 1, ROI[:, 1:], IMAGE), "is for image 1"),
        (lambda: ops.BBoxTransform(ROI, ROI, IMAGE), "a multiple of 4 columns"),
        (lambda: ops.BBoxTransform(ROI, ROI[:, 1:], 0 * IMAGE), "a positive scale"),
        (lambda: ops.BBoxTransform(ROI, ROI, IMAGE, rotated=1, angle_bound_hi=0), "of 180"),
        (lambda: ops.BoxWithNMSLimit(ROI[:, :1], ROI[:, 1:], np.float32([1, 1])), "adds up to 2"),
        (lambda: ops.BoxWithNMSLimit(ROI[:, :2], ROI[:, 1:]), r"\[1, 8\]"),
        (lambda: ops.CollectRpnProposals(ROI, ROI[0, :1]), "inputs must be 10"),
        (lambda: ops.DistributeFpnProposals(ROI, outputs=3), "outputs must be 5"),
        (lambda: ops.DistributeFpnProposals(np.float32([[0, 5, 0, 1, 1]]), outputs=5), "area -6"),
        (lambda: ops.BatchPermutation(X, np.int32([1])), "out of the range"),
        (lambda: ops.HeatmapMaxKeypoint(X[..., :1], ROI), "at least 2 by 2"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(opreg.Error, match=message):
        call()
