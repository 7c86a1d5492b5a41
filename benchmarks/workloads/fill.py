"""Random numbers."""

from benchmarks.harness import Step, operator_step, uniform, workload

SHAPE = (2048, 1024)


@workload("gaussian_fill", "opreg")
def _() -> Step:
    return operator_step("GaussianFill", shape=SHAPE)


@workload("gaussian_fill", "torch")
def _() -> Step:
    import torch

    return torch.empty(SHAPE).normal_


@workload("dropout", "opreg")
def _() -> Step:
    return operator_step("Dropout", uniform(*SHAPE), outputs=2, ratio=0.3)


@workload("dropout", "torch")
def _() -> Step:
    import torch

    x = torch.from_numpy(uniform(*SHAPE))
    return lambda: torch.nn.functional.dropout(x, 0.3)
