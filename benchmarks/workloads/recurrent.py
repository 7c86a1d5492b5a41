"""One LSTM layer."""

from benchmarks.harness import Step, operator_step, uniform, workload

STEPS, BATCH, SIZE = 50, 64, 256


@workload("lstm", "opreg")
def _() -> Step:
    weights = uniform(1, 4 * SIZE, SIZE) / 8
    return operator_step(
        "LSTM", uniform(STEPS, BATCH, SIZE), weights, weights, uniform(1, 8 * SIZE)
    )


@workload("lstm", "torch")
def _() -> Step:
    import torch

    x = torch.from_numpy(uniform(STEPS, BATCH, SIZE))
    layer = torch.nn.LSTM(SIZE, SIZE).requires_grad_(False)
    return lambda: layer(x)
