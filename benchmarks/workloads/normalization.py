"""Batch normalization in training, and a transformer's layer normalization."""

from benchmarks.harness import Step, operator_step, uniform, workload

IMAGES = (32, 64, 56, 56)
CHANNELS_LAST = (32, 56, 56, 64)
TOKENS = (4096, 768)


@workload("batch_norm", "opreg")
def _() -> Step:
    return operator_step("SpatialBN", uniform(*IMAGES), *[uniform(IMAGES[1]) + 1] * 4, outputs=5)


@workload("batch_norm", "torch")
def _() -> Step:
    import torch

    x = torch.from_numpy(uniform(*IMAGES))
    parameters = [torch.from_numpy(uniform(IMAGES[1]) + 1) for _ in range(4)]
    return lambda: torch.nn.functional.batch_norm(x, *parameters, training=True)


@workload("batch_norm_nhwc", "opreg")
def _() -> Step:
    x, parameter = uniform(*CHANNELS_LAST), uniform(CHANNELS_LAST[3]) + 1
    return operator_step("SpatialBN", x, *[parameter] * 4, outputs=5, order="NHWC")


@workload("batch_norm_nhwc", "torch")
def _() -> Step:
    import torch

    x = torch.from_numpy(uniform(*CHANNELS_LAST)).permute(0, 3, 1, 2)
    parameters = [torch.from_numpy(uniform(CHANNELS_LAST[3]) + 1) for _ in range(4)]
    return lambda: torch.nn.functional.batch_norm(x, *parameters, training=True)


@workload("batch_norm_nhwc_backward", "opreg")
def _() -> Step:
    x, dy = (uniform(*CHANNELS_LAST, seed=seed) for seed in range(2))
    scale = uniform(CHANNELS_LAST[3]) + 1
    return operator_step("SpatialBNGradient", x, scale, dy, scale, scale, outputs=3, order="NHWC")


@workload("batch_norm_nhwc_backward", "torch")
def _() -> Step:
    import torch

    x, dy = (torch.from_numpy(uniform(*CHANNELS_LAST, seed=k)).permute(0, 3, 1, 2) for k in (0, 1))
    parameters = [torch.from_numpy(uniform(CHANNELS_LAST[3]) + 1)] * 5
    backward = torch.ops.aten.native_batch_norm_backward
    return lambda: backward(dy, x, *parameters, True, 1e-5, [True] * 3)


@workload("layer_norm", "opreg")
def _() -> Step:
    scale = uniform(TOKENS[1])
    return operator_step("LayerNorm", uniform(*TOKENS), scale, scale, elementwise_affine=1)


@workload("layer_norm", "torch")
def _() -> Step:
    import torch

    x, scale = torch.from_numpy(uniform(*TOKENS)), torch.from_numpy(uniform(TOKENS[1]))
    return lambda: torch.nn.functional.layer_norm(x, TOKENS[1:], scale, scale)
