"""Caffe2's `models.resnet`: ResNet (He et al. 2016) and ResNeXt (Xie et al. 2017).

The blobs have Caffe2's names, so its checkpoints load.
"""

from typing import Any

from opreg.errors import Error
from opreg.graph.blobs import Blob
from opreg.train.layers import dense, normalization, simple, windows
from opreg.train.layers.defaults import with_defaults
from opreg.train.model_helper import ModelHelper

__all__ = ["ResNetBuilder", "create_resnet50", "create_resnet_32x32", "create_resnext"]

_conv, _fc = with_defaults(windows.conv), with_defaults(dense.fc)
_bn, _relu = with_defaults(normalization.spatial_bn), with_defaults(simple.relu)
_max_pool, _average_pool = with_defaults(simple.max_pool), with_defaults(simple.average_pool)

_MSRA: tuple[str, dict[str, Any]] = "MSRAFill", {}
# How many blocks each of the four stages has, by the number of layers.
_STAGES = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}


class ResNetBuilder:
    """Adds layers and residual blocks after `prev_blob`, which it moves on to each new output."""

    def __init__(
        self,
        model: ModelHelper,
        prev_blob: Blob,
        no_bias: int,
        is_test: bool,
        bn_epsilon: float = 1e-5,
        bn_momentum: float = 0.9,
    ) -> None:
        self.model, self.prev_blob, self.no_bias = model, prev_blob, bool(no_bias)
        self.comp_count = self.comp_idx = 0  # The number of the block, and of the layer in it.
        self._bn_args: dict[str, Any] = {"epsilon": bn_epsilon, "momentum": bn_momentum}
        self._bn_args["is_test"] = is_test

    def _name(self, role: str) -> str:
        return f"comp_{self.comp_count}_{role}_{self.comp_idx}"

    def add_conv(
        self,
        in_filters: int,
        out_filters: int,
        kernel: int,
        stride: int = 1,
        group: int = 1,
        pad: int = 0,
    ) -> Blob:
        self.comp_idx += 1
        args: dict[str, Any] = {"stride": stride, "group": group, "pad": pad}
        blobs, sizes = (self.prev_blob, self._name("conv")), (in_filters, out_filters, kernel)
        self.prev_blob = _conv(self.model, *blobs, *sizes, _MSRA, no_bias=self.no_bias, **args)
        return self.prev_blob

    def add_relu(self) -> Blob:
        self.prev_blob = _relu(self.model, self.prev_blob, self.prev_blob)
        return self.prev_blob

    def add_spatial_bn(self, num_filters: int) -> Blob:
        name = self._name("spatbn")
        self.prev_blob = _bn(self.model, self.prev_blob, name, num_filters, **self._bn_args)
        return self.prev_blob

    def _add_block(
        self, convs: list[tuple[int, ...]], stride: int, normalizes: bool, **shortcut_bn: Any
    ) -> None:
        """Add the convolutions, each given as `add_conv`'s arguments, and a shortcut past them."""
        shortcut, self.comp_idx = self.prev_blob, 0
        for position, conv in enumerate(convs):
            if position:
                self.add_relu()
            self.add_conv(*conv)
            if normalizes:
                self.add_spatial_bn(conv[1])
        name, sizes = f"shortcut_projection_{self.comp_count}", (convs[0][0], convs[-1][1], 1)
        if sizes[0] != sizes[1] or stride != 1:
            shortcut = _conv(
                self.model, shortcut, name, *sizes, _MSRA, no_bias=self.no_bias, stride=stride
            )
            if normalizes:
                args = self._bn_args | shortcut_bn
                shortcut = _bn(self.model, shortcut, f"{name}_spatbn", sizes[1], **args)
        self.prev_blob = self.model.net.Sum([shortcut, self.prev_blob], self._name("sum"))
        self.comp_idx += 1
        self.add_relu()
        self.comp_count += 1

    def add_bottleneck(
        self,
        input_filters: int,
        base_filters: int,
        output_filters: int,
        stride: int = 1,
        group: int = 1,
        spatial_batch_norm: bool = True,
    ) -> int:
        """Add a block of a 1×1, a 3×3 and a 1×1 convolution, and return `output_filters`."""
        convs: list[tuple[int, ...]] = [
            (input_filters, base_filters, 1),
            (base_filters, base_filters, 3, stride, group, 1),
            (base_filters, output_filters, 1),
        ]
        self._add_block(convs, stride, spatial_batch_norm)
        return output_filters

    def add_simple_block(
        self,
        input_filters: int,
        num_filters: int,
        down_sampling: bool = False,
        spatial_batch_norm: bool = True,
    ) -> None:
        """Add a block of two 3×3 convolutions."""
        stride = 2 if down_sampling else 1
        convs: list[tuple[int, ...]] = [
            (input_filters, num_filters, 3, stride, 1, 1),
            (num_filters, num_filters, 3, 1, 1, 1),
        ]
        # In Caffe2 this shortcut alone ignores the builder's epsilon and momentum.
        self._add_block(convs, stride, spatial_batch_norm, epsilon=1e-3, momentum=None)


def create_resnet_32x32(
    model: ModelHelper,
    data: Blob,
    num_input_channels: int,
    num_groups: int,
    num_labels: int,
    is_test: bool = False,
) -> Blob:
    """Add the net for CIFAR, with `2 * num_groups` blocks at each of three sizes."""
    stem = _conv(model, data, "conv1", num_input_channels, 16, 3, stride=1)
    stem = _bn(model, stem, "conv1_spatbn", 16, epsilon=1e-3, is_test=is_test)
    builder, filters = ResNetBuilder(model, _relu(model, stem, "relu1"), 0, is_test), 16
    for wanted in (16, 32, 64):
        for _ in range(2 * num_groups):
            builder.add_simple_block(filters, wanted, down_sampling=filters != wanted)
            filters = wanted
    pooled = _average_pool(model, builder.prev_blob, "final_avg", kernel=8, stride=1)
    return model.net.Softmax(_fc(model, pooled, "last_out", filters, num_labels), "softmax")


def create_resnext(
    model: ModelHelper,
    data: Blob,
    num_input_channels: int,
    num_labels: int,
    num_layers: int,
    num_groups: int,
    num_width_per_group: int,
    label: Blob | None = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 1,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
    log: Any = None,
    bn_epsilon: float = 1e-5,
    bn_momentum: float = 0.9,
) -> Any:
    """Return the scores if `no_loss`, the softmax and the loss given a label, or else the softmax.

    The last pooling is global, whatever `final_avg_kernel` is.
    """
    if num_layers not in _STAGES:
        raise Error(f"num_layers must be one of {list(_STAGES)}, got {num_layers}")
    first: dict[str, Any] = {"stride": conv1_stride, "pad": 3, "no_bias": bool(no_bias)}
    stem = _conv(model, data, "conv1", num_input_channels, 64, conv1_kernel, _MSRA, **first)
    builder = ResNetBuilder(model, stem, no_bias, is_test, bn_epsilon, bn_momentum)
    builder.prev_blob = _bn(model, stem, "conv1_spatbn_relu", 64, **builder._bn_args)
    builder.prev_blob = _max_pool(model, builder.add_relu(), "pool1", kernel=3, stride=2, pad=1)
    filters, first_width = 64, 64 if num_layers < 50 else 256
    for stage, blocks in enumerate(_STAGES[num_layers]):
        inner, width = (num_groups * num_width_per_group) << stage, first_width << stage
        for block in range(blocks):
            stride = 2 if stage and not block else 1
            filters = builder.add_bottleneck(filters, inner, width, stride, num_groups)
    pooled = _average_pool(model, builder.prev_blob, "final_avg", global_pooling=True)
    scores = _fc(model, pooled, f"last_out_L{num_labels}", filters, num_labels)
    if no_loss:
        return scores
    if label is None:
        return model.net.Softmax(scores, "softmax")
    return model.net.SoftmaxWithLoss([scores, label], ["softmax", "loss"])


def create_resnet50(
    model: ModelHelper,
    data: Blob,
    num_input_channels: int,
    num_labels: int,
    label: Blob | None = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: int = 0,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
) -> Any:
    """Add `create_resnext`'s net with 50 layers and one group."""
    options = label, is_test, no_loss, no_bias, conv1_kernel, conv1_stride, final_avg_kernel
    return create_resnext(model, data, num_input_channels, num_labels, 50, 1, 64, *options)
