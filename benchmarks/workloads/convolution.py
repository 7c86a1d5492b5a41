"""Convolutions, and one training step of a small CNN."""

import numpy as np

from benchmarks.harness import Step, netdef_api, operator_step, uniform, workload


def _declare(name: str, batch: int, channels: int, size: int, groups: int) -> None:
    """A 3x3 layer that keeps its input's shape: forward, and all three gradients."""
    image, filters = (batch, channels, size, size), (channels, channels // groups, 3, 3)

    @workload(name, "opreg")
    def _() -> Step:
        x, w, b = uniform(*image), uniform(*filters), uniform(channels)
        return operator_step("Conv", x, w, b, pad=1, group=groups)

    @workload(name, "torch")
    def _() -> Step:
        import torch

        x, w, b = map(torch.from_numpy, (uniform(*image), uniform(*filters), uniform(channels)))
        return lambda: torch.nn.functional.conv2d(x, w, b, padding=1, groups=groups)

    @workload(f"{name}_backward", "opreg")
    def _() -> Step:
        x, w, dy = uniform(*image), uniform(*filters), uniform(*image, seed=1)
        return operator_step("ConvGradient", x, w, dy, outputs=3, pad=1, group=groups)

    @workload(f"{name}_backward", "torch")
    def _() -> Step:
        import torch

        x, w = torch.from_numpy(uniform(*image)), torch.from_numpy(uniform(*filters))
        dy, ones = torch.from_numpy(uniform(*image, seed=1)), [1, 1]
        return lambda: torch.ops.aten.convolution_backward(
            dy, x, w, [channels], ones, ones, ones, False, [0, 0], groups, [True] * 3
        )


_declare("conv", batch=8, channels=64, size=56, groups=1)
_declare("depthwise_conv", batch=8, channels=144, size=56, groups=144)

# Two convolutions, each with ReLU and max pooling, then a classifier; plain SGD.
_IMAGES, _RATE = (64, 1, 28, 28), 0.01
_WEIGHTS = {"conv1": (32, 1, 3, 3), "conv2": (64, 32, 3, 3), "fc": (10, 64 * 7 * 7)}


def _parameters() -> dict[str, np.ndarray]:
    weights = {f"{name}_w": uniform(*shape) / 10 for name, shape in _WEIGHTS.items()}
    return weights | {f"{name}_b": uniform(shape[0]) / 10 for name, shape in _WEIGHTS.items()}


def _labels() -> np.ndarray:
    return (uniform(_IMAGES[0]) * 10 + 5).astype("int32")


def _cnn_step(library: str) -> Step:
    core, workspace = netdef_api(library)
    parameters = _parameters()
    for name, value in {**parameters, "images": uniform(*_IMAGES), "labels": _labels()}.items():
        workspace.FeedBlob(name, value)
    net, x = core.Net("cnn"), "images"
    for name in ("conv1", "conv2"):
        first = int(name == "conv1")
        x = net.Conv(
            [x, f"{name}_w", f"{name}_b"], name, kernel=3, pad=1, no_gradient_to_input=first
        )
        x = net.MaxPool(net.Relu(x, x), f"{name}_pool", kernel=2, stride=2)
    _, loss = net.SoftmaxWithLoss([net.FC([x, "fc_w", "fc_b"], "fc"), "labels"], ["p", "loss"])
    gradients = net.AddGradientOperators([loss])
    one, rate = (net.ConstantFill([], shape=[1], value=value) for value in (1.0, -_RATE))
    for name in parameters:
        net.WeightedSum([name, one, gradients[name], rate], name)
    workspace.CreateNet(net)
    return lambda: workspace.RunNet(net.Name())


workload("cnn_training", "opreg")(lambda: _cnn_step("opreg"))
workload("cnn_training", "caffe2")(lambda: _cnn_step("caffe2"))


@workload("cnn_training", "torch")
def _() -> Step:
    import torch
    from torch.nn import functional

    p = {name: torch.from_numpy(value).requires_grad_() for name, value in _parameters().items()}
    images, labels = torch.from_numpy(uniform(*_IMAGES)), torch.from_numpy(_labels()).long()
    optimizer = torch.optim.SGD(p.values(), lr=_RATE)

    def step() -> None:
        x = images
        for name in ("conv1", "conv2"):
            x = functional.conv2d(x, p[f"{name}_w"], p[f"{name}_b"], padding=1)
            x = functional.max_pool2d(x.relu_(), 2)
        scores = functional.linear(x.flatten(1), p["fc_w"], p["fc_b"])
        optimizer.zero_grad()
        functional.cross_entropy(scores, labels).backward()
        optimizer.step()

    return step
