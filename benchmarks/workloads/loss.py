"""A multi-label loss."""

from benchmarks.harness import Step, operator_step, uniform, workload

LOGITS = (2048, 1000)


@workload("sigmoid_cross_entropy", "opreg")
def _() -> Step:
    targets = uniform(*LOGITS, seed=1) + 0.5
    return operator_step("SigmoidCrossEntropyWithLogits", uniform(*LOGITS), targets)


@workload("sigmoid_cross_entropy", "torch")
def _() -> Step:
    import torch

    x, targets = map(torch.from_numpy, (uniform(*LOGITS), uniform(*LOGITS, seed=1) + 0.5))
    return lambda: torch.nn.functional.binary_cross_entropy_with_logits(x, targets)
