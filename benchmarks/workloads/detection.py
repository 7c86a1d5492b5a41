"""What a Faster R-CNN does after its backbone, on an image of 800 by 1216 with COCO's classes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from benchmarks.harness import Step, netdef_api, uniform, workload

HEIGHT, WIDTH, CLASSES = 800, 1216, 81


class Head:
    def __init__(self, library: str) -> None:
        core, self.workspace = netdef_api(library)
        self.workspace.ResetWorkspace()
        self.net, self.fed = core.Net("head"), 0
        self.image = self.feed(np.float32([[HEIGHT, WIDTH, 1.6]]))

    def feed(self, value: np.ndarray) -> str:
        self.fed += 1
        self.workspace.FeedBlob(f"fed{self.fed}", value)
        return f"fed{self.fed}"

    def random(self, *shape: int, scale: float = 1) -> str:
        return self.feed(uniform(*shape, seed=self.fed) * np.float32(scale))

    def features(self, channels: int, stride: int) -> str:
        return self.random(1, channels, HEIGHT // stride, WIDTH // stride)

    def proposals(self, stride: int, sizes: list[int], considered: int, kept: int) -> Any:
        halves = [
            (size / 2 / aspect, size / 2 * aspect) for size in sizes for aspect in (0.7, 1, 1.4)
        ]
        anchors = np.float32([(-x, -y, x, y) for x, y in halves]) + stride / 2
        maps = [self.features(len(anchors) * each, stride) for each in (1, 4)]
        return self.net.GenerateProposals(
            [*maps, self.image, self.feed(anchors)],
            2,
            spatial_scale=1 / stride,
            pre_nms_topN=considered,
            post_nms_topN=kept,
            min_size=0.0,
        )

    def fc(self, x: Any, inputs: int, outputs: int, gain: float = 5) -> Any:
        weights = self.random(outputs, inputs, scale=gain / inputs**0.5)
        return self.net.FC([x, weights, self.random(outputs, scale=0.1)], 1)

    def detect(self, rois: Any, x: Any, width: int) -> Step:
        scores = self.net.Softmax(self.fc(x, width, CLASSES, gain=50), 1)
        inputs = [rois, self.fc(x, width, 4 * CLASSES), self.image]
        boxes = self.net.BBoxTransform(inputs, 1, weights=[10.0, 10.0, 5.0, 5.0])
        self.net.BoxWithNMSLimit([scores, boxes], ["scores", "boxes", "classes"], nms=0.5)
        self.workspace.CreateNet(self.net)
        return functools.partial(self.workspace.RunNet, self.net.Name())


def fpn_head(library: str) -> Step:
    """Five levels of proposals, RoIAlign on four, two hidden layers, and the final boxes."""
    head = Head(library)
    rois, scores = zip(*[head.proposals(2**k, [8 << k], 1000, 1000) for k in range(2, 7)])  # noqa: B905
    rois, *levels, places = head.net.CollectAndDistributeFpnRpnProposals(
        [*rois, *scores], 6, rpn_post_nms_topN=1000
    )
    bins = {"pooled_h": 7, "pooled_w": 7, "sampling_ratio": 2}
    pooled = [
        head.net.RoIAlign([head.features(256, 2**k), level], 1, spatial_scale=0.5**k, **bins)
        for k, level in enumerate(levels, 2)
    ]
    x = head.net.BatchPermutation([head.net.Concat(pooled, 2, axis=0)[0], places], 1)
    for inputs in 256 * 49, 1024:
        x = head.net.Relu(head.fc(x, inputs, 1024), 1)
    return head.detect(rois, x, 1024)


def c4_head(library: str) -> Step:
    """One level, with the mean in place of the last convolutions, which would take all the time."""
    head = Head(library)
    rois, _ = head.proposals(16, [32, 64, 128, 256, 512], 6000, 300)
    bins = {"pooled_h": 7, "pooled_w": 7, "sampling_ratio": 0}
    x = head.net.RoIAlign([head.features(1024, 16), rois], 1, spatial_scale=1 / 16, **bins)
    return head.detect(rois, head.net.ReduceBackMean(x, 1, num_reduce_dim=2), 1024)


for each in ("opreg", "caffe2"):
    workload("faster_rcnn_fpn_head", each)(functools.partial(fpn_head, each))
    workload("faster_rcnn_c4_head", each)(functools.partial(c4_head, each))
