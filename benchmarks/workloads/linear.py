"""Matrix products."""

import numpy as np

from benchmarks.harness import Step, operator_step, uniform, workload


@workload("fc", "opreg")
def _() -> Step:
    return operator_step("FC", uniform(512, 1024), uniform(1024, 1024), uniform(1024))


@workload("fc", "torch")
def _() -> Step:
    import torch

    x, w, b = map(torch.from_numpy, (uniform(512, 1024), uniform(1024, 1024), uniform(1024)))
    return lambda: torch.nn.functional.linear(x, w, b)


def _after_relu(percent_zeros: int) -> None:
    def operands() -> tuple[np.ndarray, ...]:
        x = np.maximum(uniform(512, 1024) + np.float32(0.5 - percent_zeros / 100), 0)
        return x, uniform(1024, 1024), uniform(1024)

    @workload(f"fc_{percent_zeros}_percent_zeros", "opreg")
    def _() -> Step:
        return operator_step("FC", *operands())

    @workload(f"fc_{percent_zeros}_percent_zeros", "torch")
    def _() -> Step:
        import torch

        x, w, b = map(torch.from_numpy, operands())
        return lambda: torch.nn.functional.linear(x, w, b)


_after_relu(50)
_after_relu(90)


@workload("batch_matmul", "opreg")
def _() -> Step:
    return operator_step("BatchMatMul", uniform(96, 128, 64), uniform(96, 128, 64), trans_b=1)


@workload("batch_matmul", "torch")
def _() -> Step:
    import torch

    a, b = torch.from_numpy(uniform(96, 128, 64)), torch.from_numpy(uniform(96, 128, 64))
    return lambda: a @ b.mT
