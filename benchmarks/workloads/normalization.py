"""Batch normalization in training, and a transformer's layer normalization."""

from benchmarks.harness import Step, operator_step, uniform, workload

IMAGES = (32, 64, 56, 56)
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


@workload("layer_norm", "opreg")
def _() -> Step:
    scale = uniform(TOKENS[1])
    return operator_step("LayerNorm", uniform(*TOKENS), scale, scale, elementwise_affine=1)


@workload("layer_norm", "torch")
def _() -> Step:
    import torch

    x, scale = torch.from_numpy(uniform(*TOKENS)), torch.from_numpy(uniform(TOKENS[1]))
    return lambda: torch.nn.functional.layer_norm(x, TOKENS[1:], scale, scale)
