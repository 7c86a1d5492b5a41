"""Resizing."""

from benchmarks.harness import Step, operator_step, uniform, workload


@workload("upsample_bilinear", "opreg")
def _() -> Step:
    x = uniform(8, 64, 56, 56)
    return operator_step("UpsampleBilinear", x, height_scale=2.0, width_scale=2.0)


@workload("upsample_bilinear", "torch")
def _() -> Step:
    import torch

    x, resize = torch.from_numpy(uniform(8, 64, 56, 56)), torch.nn.functional.interpolate
    return lambda: resize(x, scale_factor=2, mode="bilinear", align_corners=True)
