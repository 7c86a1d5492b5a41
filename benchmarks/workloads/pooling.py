"""Pooling."""

from benchmarks.harness import Step, operator_step, uniform, workload


@workload("max_pool", "opreg")
def _() -> Step:
    return operator_step("MaxPool", uniform(8, 64, 112, 112), kernel=3, stride=2, pad=1)


@workload("max_pool", "torch")
def _() -> Step:
    import torch

    x = torch.from_numpy(uniform(8, 64, 112, 112))
    return lambda: torch.nn.functional.max_pool2d(x, 3, stride=2, padding=1)
