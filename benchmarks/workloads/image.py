"""Resizing, and sampling at random points."""

import numpy as np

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


def images_and_grid() -> tuple[np.ndarray, np.ndarray]:
    return uniform(16, 3, 128, 128), 2 * uniform(16, 128, 128, 2, seed=1)


@workload("grid_sample", "opreg")
def _() -> Step:
    return operator_step("GridSample", *images_and_grid())


@workload("grid_sample", "torch")
def _() -> Step:
    import torch

    x, grid = map(torch.from_numpy, images_and_grid())
    return lambda: torch.nn.functional.grid_sample(x, grid, align_corners=False)
