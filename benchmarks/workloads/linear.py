"""Matrix products."""

from benchmarks.harness import Step, operator_step, uniform, workload


@workload("fc", "opreg")
def _() -> Step:
    return operator_step("FC", uniform(512, 1024), uniform(1024, 1024), uniform(1024))


@workload("fc", "torch")
def _() -> Step:
    import torch

    x, w, b = map(torch.from_numpy, (uniform(512, 1024), uniform(1024, 1024), uniform(1024)))
    return lambda: torch.nn.functional.linear(x, w, b)


@workload("batch_matmul", "opreg")
def _() -> Step:
    return operator_step("BatchMatMul", uniform(96, 128, 64), uniform(96, 128, 64), trans_b=1)


@workload("batch_matmul", "torch")
def _() -> Step:
    import torch

    a, b = torch.from_numpy(uniform(96, 128, 64)), torch.from_numpy(uniform(96, 128, 64))
    return lambda: a @ b.mT
