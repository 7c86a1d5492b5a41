"""Image classifiers with random weights, each as NetDefs and as an ONNX model."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from benchmarks.harness import netdef_api, uniform

_ONNX_NAMES = {"SpatialBN": "BatchNormalization", "FC": "Gemm", "Sum": "Add"}


class Network:
    """A list of (type, inputs, output, arguments), its weights, and its number of products."""

    def __init__(self, side: int) -> None:
        self.ops: list[tuple[str, list[str], str, dict[str, Any]]] = []
        self.weights: dict[str, np.ndarray] = {}
        self.shapes = {"image": (3, side)}  # Channels, and the side of a square map.
        self.products = 0

    def add(self, kind: str, inputs: list[str], channels: int = 0, **args: Any) -> str:
        name, (before, side) = f"x{len(self.ops)}", self.shapes[inputs[0]]
        if "kernels" in args:
            side = (side + 2 * args["pads"][0] - args["kernels"][0]) // args["strides"][0] + 1
        self.shapes[name] = channels or before, side
        self.ops.append((kind, inputs, name, args))
        return name

    def weight(self, *shape: int, scale: float = 0.1, mean: float = 0) -> str:
        name = f"w{len(self.weights)}"
        self.weights[name] = uniform(*shape, seed=len(self.weights)) * scale + mean
        return name

    def conv(
        self,
        x: str,
        outputs: int,
        kernel: int | tuple[int, int],
        stride: int = 1,
        group: int = 1,
        relu: bool = True,
    ) -> str:
        kernels = [kernel] * 2 if isinstance(kernel, int) else list(kernel)
        shape = (self.shapes[x][0] // group, *kernels)
        w = self.weight(outputs, *shape, scale=math.sqrt(12 / math.prod(shape)))
        x = self.add("Conv", [x, w], outputs, group=group, **_window(kernels, stride))
        self.products += self.weights[w].size * self.shapes[x][1] ** 2
        statistics = [self.weight(outputs, mean=mean) for mean in (1, 0, 0, 1)]
        x = self.add("SpatialBN", [x, *statistics], is_test=1)
        return self.add("Relu", [x]) if relu else x

    def pool(self, x: str, stride: int = 2, kind: str = "MaxPool") -> str:
        return self.add(kind, [x], **_window([3, 3], stride))

    def concat(self, *parts: str) -> str:
        return self.add("Concat", list(parts), sum(self.shapes[x][0] for x in parts), axis=1)

    def classify(self, x: str) -> Network:
        x = self.add("Flatten", [self.add("AveragePool", [x], global_pooling=1)])
        self.add("FC", [x, self.weight(1000, self.shapes[x][0]), self.weight(1000)])
        self.products += 1000 * self.shapes[x][0]
        return self

    def netdefs(self) -> tuple[Any, Any]:
        core, _ = netdef_api("opreg")
        init, predict = core.Net("init"), core.Net("predict")
        for name, w in self.weights.items():
            init.GivenTensorFill([], name, shape=w.shape, values=w)
        for kind, inputs, output, args in self.ops:
            outputs = [output, f"{output}_sizes"] if kind == "Concat" else [output]
            getattr(predict, kind)(inputs, outputs, **args)
        predict.AddExternalOutput(self.ops[-1][2])
        return init.Proto(), predict.Proto()

    def onnx(self) -> bytes:
        from onnx import TensorProto, helper, numpy_helper

        nodes = []
        for kind, inputs, output, args in self.ops:
            attributes = {"kernel_shape" if k == "kernels" else k: v for k, v in args.items()}
            attributes.pop("is_test", None)
            if kind == "FC":
                attributes["transB"] = 1
            name = f"Global{kind}" if attributes.pop("global_pooling", 0) else kind
            nodes.append(
                helper.make_node(_ONNX_NAMES.get(name, name), inputs, [output], **attributes)
            )
        side = self.shapes["image"][1]
        graph = helper.make_graph(
            nodes,
            "model",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["n", 3, side, side])],
            [helper.make_tensor_value_info(self.ops[-1][2], TensorProto.FLOAT, None)],
            [numpy_helper.from_array(w, name) for name, w in self.weights.items()],
        )
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def _window(kernels: list[int], stride: int) -> dict[str, list[int]]:
    return {"kernels": kernels, "strides": [stride] * 2, "pads": [k // 2 for k in kernels] * 2}


def resnet50(side: int = 224) -> Network:
    n = Network(side)
    x = n.pool(n.conv("image", 64, 7, 2))
    for width, blocks, first_stride in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]:
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = n.conv(n.conv(n.conv(x, width, 1), width, 3, stride), 4 * width, 1, relu=False)
            skip = x if block else n.conv(x, 4 * width, 1, stride, relu=False)
            x = n.add("Relu", [n.add("Sum", [y, skip])])
    return n.classify(x)


def mobilenet_v2(side: int = 224) -> Network:
    n = Network(side)
    x = n.conv(n.conv(n.conv("image", 32, 3, 2), 32, 3, group=32), 16, 1, relu=False)
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    for width, blocks, stride in stages:
        for block in range(blocks):
            wide = 6 * n.shapes[x][0]
            y = n.conv(n.conv(x, wide, 1), wide, 3, 1 if block else stride, group=wide)
            y = n.conv(y, width, 1, relu=False)
            x = n.add("Sum", [y, x]) if block else y
    return n.classify(n.conv(x, 1280, 1))


def squeezenet(side: int = 224) -> Network:
    n = Network(side)
    x = n.conv("image", 64, 3, 2)
    for stage in [(16, 16), (32, 32), (48, 48, 64, 64)]:
        x = n.pool(x)
        for narrow in stage:
            x = n.conv(x, narrow, 1)
            x = n.concat(n.conv(x, 4 * narrow, 1), n.conv(x, 4 * narrow, 3))
    n.add("AveragePool", [n.conv(x, 1000, 1)], global_pooling=1)
    return n


def inception(side: int = 224) -> Network:
    """GoogLeNet's plan, with the 1 x 7 and 7 x 1 filters of its successors in the middle stage."""
    n = Network(side)
    x = n.conv(n.conv(n.pool(n.conv("image", 64, 7, 2)), 64, 1), 192, 3)
    for stage, widths in enumerate([(32, 64), (64, 64, 64, 80, 96), (96, 128)]):
        x = n.pool(x)
        for width in widths:
            large = n.conv(x, width // 2, 1)
            for kernel in [(1, 7), (7, 1)] if stage == 1 else [5]:
                large = n.conv(large, width, kernel)
            small = n.conv(n.conv(x, 2 * width, 1), 4 * width, 3)
            pooled = n.pool(x, 1, "AveragePool" if stage == 1 else "MaxPool")
            x = n.concat(n.conv(x, 2 * width, 1), small, large, n.conv(pooled, width, 1))
    return n.classify(x)
