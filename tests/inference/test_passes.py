"""Each graph pass against the unoptimized net, on generated graphs."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

import opreg
from opreg import core
from opreg.inference import passes
from opreg.inference.optimizing import rewrite


class Image(NamedTuple):
    channels: int
    level: int | None = 0  # How many times its sides were halved; None for a single pixel.


class RandomNet:
    """A net over images of any size, full of second readers and of names that are written again."""

    def __init__(self, seed, dtype):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.sides = 1 if seed % 3 == 0 else 2
        self.net, self.weights = core.Net("generated"), {}
        self.images, self.last, self.keep = {"x": Image(5)}, "x", set()
        steps = [self.conv] * 5 + [self.bottleneck] + [self.affine, self.pointwise, self.join] * 3
        steps += [self.batch_norm, self.batch_norm, self.transposed_conv]
        steps += [self.pool, self.concat, self.copy, self.dense, self.awkward]
        for _ in range(20):
            self.choice(*steps)(self.last if self.chance(0.8) else self.choice(*self.images))
        self.keep = sorted({*self.keep, self.last, *(n for n in self.images if self.chance(0.1))})

    def chance(self, p):
        return self.rng.random() < p

    def choice(self, *options):
        return options[self.rng.integers(len(options))]

    def weight(self, *shape, scale=1.0, mean=0.0):
        name = f"w{len(self.weights)}"
        self.weights[name] = (self.rng.uniform(-scale, scale, shape) + mean).astype(self.dtype)
        return self.net.Scale(name, f"{name}_scaled", scale=0.9) if self.chance(0.1) else name

    def add(self, op_type, inputs, image=None, extra=(), **args):
        first = next(name for name in inputs if name in self.images)
        name = self.choice(first, self.choice(*self.images), *[f"v{len(self.net.Proto().op)}"] * 4)
        getattr(self.net, op_type)(inputs, [name, *extra], **args)
        self.images[name], self.last = image or self.images[first], name

    def conv(self, x):
        channels, level = self.images[x]
        group = self.choice(1, 1, channels)
        outputs = self.choice(channels, channels, *[group * n for n in (2, 18) if group * n < 40])
        kernel, stride = self.choice(1, 3), self.choice(1, 1, 1, 2)
        w = self.weight(outputs, channels // group, *[kernel] * self.sides, scale=1 / kernel / 2)
        bias = [self.weight(outputs)] if self.chance(0.5) else []
        image = Image(outputs, None if level is None else level + stride - 1)
        for _ in range(1 + (group == 1 and image == self.images[x] and self.chance(0.3))):
            self.add("Conv", [x, w, *bias], image, stride=stride, pad=kernel // 2, group=group)
            x = self.last

    def transposed_conv(self, x):
        channels = self.images[x].channels
        group = self.choice(1, channels)
        w = self.weight(channels, 2, *[3] * self.sides, scale=1 / 6)
        bias = [self.weight(2 * group)] if self.chance(0.5) else []
        image = self.images[x]._replace(channels=2 * group)
        if group < 20:
            self.add(
                "ConvTranspose", [x, w, *bias], image, kernels=[3] * self.sides, pad=1, group=group
            )

    def bottleneck(self, x):
        wide = self.images[x]._replace(channels=20)
        ones, threes = [1] * self.sides, [3] * self.sides
        self.add("Conv", [x, self.weight(20, self.images[x].channels, *ones, scale=0.5)], wide)
        self.add("Conv", [self.last, self.weight(20, 1, *threes, scale=0.3)], pad=1, group=20)

    def batch_norm(self, x):
        statistics = [self.weight(self.images[x].channels, scale=0.5, mean=1) for _ in range(4)]
        if self.chance(0.3):
            self.add("AffineChannel", [x, *statistics[:2]])
        else:
            self.add("SpatialBN", [x, *statistics], is_test=1, epsilon=0.1)

    def affine(self, x):
        channels, op_type = self.images[x].channels, self.choice("Add", "Sub", "Mul", "Div")
        column = (channels, *[1] * self.sides)
        shape = self.choice((channels,), column, (1, *column), (), (1,))
        constant = self.weight(*shape, scale=0.5, mean=1)
        if shape == (channels,):
            self.add(op_type, [x, constant], broadcast=1, axis=1)
        else:
            self.add(
                op_type, [constant, x] if op_type != "Div" and self.chance(0.3) else [x, constant]
            )

    def pointwise(self, x):
        op_type, args = self.choice(
            *[("Relu", {})] * 3,
            ("Clip", {"min": -0.5, "max": 0.75}),
            ("Clip", {"max": 0.5}),
            ("Scale", {"scale": -0.5}),
            ("Tanh", {}),
            ("Softmax", {"axis": -1}),
        )
        self.add(op_type, [x], **args)

    def join(self, x):
        own = self.images[x]
        fitting = [own, own._replace(level=None)]
        other = self.choice(*(name for name, image in self.images.items() if image in fitting))
        op_type = self.choice("Add", "Mul", *["Sum"] * (self.images[other] == own))
        self.add(op_type, self.choice([x, other], [other, x]), own)

    def pool(self, x):
        op_type = self.choice("MaxPool", "AveragePool")
        if self.chance(0.5):
            self.add(op_type, [x], kernel=3, pad=1)
        elif self.chance(0.5):
            self.add(op_type, [x], self.images[x]._replace(level=None), global_pooling=1)
        else:
            axes = [2, -1][-self.sides :]
            self.add("ReduceMean", [x], self.images[x]._replace(level=None), axes=axes)

    def concat(self, x):
        level = self.images[x].level
        other = self.choice(*(name for name, image in self.images.items() if image.level == level))
        image = Image(self.images[x].channels + self.images[other].channels, level)
        self.add(
            "Concat", [x, other], image, ["sizes"], **self.choice({}, {"axis": -1 - self.sides})
        )

    def copy(self, x):
        if self.chance(0.5):
            self.add("Dropout", [x], is_test=1)
        else:
            self.add(self.choice("Copy", "StopGradient", "Sum"), [x])

    def dense(self, x):
        net, channels, name = self.net, self.images[x].channels, f"fc{len(self.net.Proto().op)}"
        y = net.Flatten(net.AveragePool(x, global_pooling=1))
        hidden = net.FC([y, self.weight(20, channels), self.weight(20)])
        if self.chance(0.5):
            hidden = net.Mul([hidden, self.weight(20)])
        op_type, args = self.choice(("MatMul", {}), ("BatchMatMul", {"broadcast": 1}))
        transposed = self.chance(0.5)
        w = self.weight(*((20, channels) if transposed else (channels, 20)))
        other = getattr(net, op_type)([y, w], trans_b=transposed, **args)
        y = net.Relu(net.Add([hidden, other]))
        net.FCTransposed([y, self.weight(20, 3), self.weight(3)], name)
        self.keep.add(name)

    def awkward(self, x):
        """Add something that a pass must work around."""
        kind, name = self.rng.integers(5), f"odd{len(self.net.Proto().op)}"
        if kind == 0:
            self.net.EnforceFinite(x, [])
        elif kind == 1:
            self.add("Dropout", [x], ratio=0.25)
        elif kind == 2:  # A nested net that changes a blob which it does not declare.
            body = core.Net("body")
            body.Negative(x, x)
            self.weights["yes"] = np.array(True)
            self.net.If("yes", [], then_net=body.Proto())
        elif kind == 3:  # A weight that changes from run to run.
            self.weights[name] = np.ones(1, self.dtype)
            self.net.Scale(name, name, scale=0.5)
            self.add("Mul", [x, name])
        else:  # A second name for the same memory.
            self.net.Alias(x, name)
            self.net.Scale(name, name, scale=0.5)


def compare(seed, chosen, dtype=np.float32, times=1):
    """Return how many operators of each type the passes added or removed."""
    made = RandomNet(seed, dtype)
    net = made.net.Proto()
    plain, fast = opreg.Workspace(made.weights, seed=1), opreg.Workspace(made.weights, seed=1)
    result = net
    for _ in range(times):
        result = rewrite(result, fast, ["x"], made.keep, consume=True, passes=chosen).net
    plain["x"] = fast["x"] = np.zeros(0)
    runs = [plain.create_net(net), fast.create_net(result)]
    tolerance = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-12}[np.dtype(dtype).name]
    for shape in [(1, 5, 13, 12), (2, 5, 4, 7), (2, 5, 4, 7)]:
        plain["x"] = fast["x"] = made.rng.uniform(-1, 1, shape[: 2 + made.sides]).astype(dtype)
        for each in runs:
            each.run()
        for name in made.keep:
            expected, message = plain[name], f"{name} of seed {seed}"
            assert (fast[name].shape, fast[name].dtype) == (expected.shape, expected.dtype), message
            bound = tolerance * max(np.abs(expected).max(), 1)
            np.testing.assert_allclose(fast[name], expected, rtol=0, atol=bound, err_msg=message)
    changes = Counter(op.type for op in result.op)
    changes.subtract(op.type for op in net.op)
    changes["blobs"] = len({n for op in result.op for n in op.output})
    changes["blobs"] -= len({n for op in net.op for n in op.output})
    return changes


LAYOUT = [passes.move_channels_last, passes.drop_dead]

# The passes to run, and something whose number they must change.
CASES = {
    "drop_copies": ([passes.drop_copies], "Copy"),
    "drop_dead": ([passes.drop_dead], "Conv"),
    "fold_constants": ([passes.fold_constants], "Scale"),
    "products_to_fc": ([passes.products_to_fc], "BatchMatMul"),
    "fold_affine": ([passes.fold_affine], "SpatialBN"),
    "move_channels_last": (LAYOUT, "NCHW2NHWC"),
    "pack_weights": ([passes.move_channels_last, passes.pack_weights], "Conv"),
    "fuse_epilogues": ([*LAYOUT, passes.pack_weights, passes.fuse_epilogues], "Relu"),
    "fuse_depthwise": (
        [*LAYOUT, passes.pack_weights, passes.fuse_depthwise],
        "FusedExpandDepthwise",
    ),
    "reuse_buffers": ([passes.reuse_buffers], "blobs"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_pass_keeps_the_results(name):
    chosen, changed = CASES[name]
    assert sum(compare(seed, chosen)[changed] for seed in range(60)) != 0


def test_all_passes_keep_the_results():
    assert sum(compare(seed, passes.PASSES)["FusedConv"] for seed in range(100, 300)) > 200


def test_an_optimized_net_can_be_optimized_again():
    for seed in range(20):
        compare(seed, passes.PASSES, times=2)


@pytest.mark.parametrize("dtype", [np.float64, np.float16])
def test_other_types_keep_their_operators_and_their_precision(dtype):
    assert not any(compare(seed, passes.PASSES, dtype)["FusedConv"] for seed in range(20))


FOLLOWERS = {
    "ChannelShuffle": (0, {"group": 2}),
    "GroupNorm": (2, {"group": 2}),
    "InstanceNorm": (2, {}),
    "LpPool": (0, {"kernel": 2}),
    "LRN": (0, {"size": 3, "alpha": 0.1, "beta": 0.5}),
    "PRelu": (1, {}),
}


@pytest.mark.parametrize("op_type", FOLLOWERS)
def test_an_operator_follows_a_1d_convolution_channels_last(op_type):
    rng, (count, args) = np.random.default_rng(0), FOLLOWERS[op_type]
    shapes = {"x": (2, 3, 9), "w": (4, 3, 2), "v": (4,)}
    ws = opreg.Workspace({name: rng.random(shape, "f") for name, shape in shapes.items()})
    net = core.Net("net")
    getattr(net, op_type)([net.Conv(["x", "w"]), *["v"] * count], "y", **args)
    ws.run(net)
    expected, fast = ws.pop("y"), opreg.optimize(net, ws)
    ws.run(fast)
    assert [op.type for op in fast.op] == ["NCHW2NHWC", "FusedConv", op_type, "NHWC2NCHW"]
    np.testing.assert_allclose(ws["y"], expected, atol=1e-5)


def test_images_of_two_ranks_broadcast_as_they_were_written():
    rng = np.random.default_rng(0)
    shapes = {"x": (3, 3, 3, 3), "w": (3, 3, 1, 1), "signal": (3, 3, 3), "taps": (3, 3, 1)}
    ws = opreg.Workspace({name: rng.random(shape, "f") for name, shape in shapes.items()})
    net = core.Net("net")
    net.Add([net.Conv(["x", "w"]), net.Conv(["signal", "taps"])], "y")
    ws.run(net)
    expected = ws.pop("y")
    ws.run(opreg.optimize(net, ws, inputs=["x", "signal"]))
    np.testing.assert_allclose(ws["y"], expected, rtol=1e-5)
