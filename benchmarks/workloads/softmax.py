"""Softmax over a vocabulary, and with its loss."""

import numpy as np

from benchmarks.harness import Step, operator_step, uniform, workload

SCORES = (2048, 1000)


@workload("softmax", "opreg")
def _() -> Step:
    return operator_step("Softmax", uniform(*SCORES))


@workload("softmax", "torch")
def _() -> Step:
    import torch

    x = torch.from_numpy(uniform(*SCORES))
    return lambda: torch.softmax(x, 1)


@workload("softmax_with_loss", "opreg")
def _() -> Step:
    labels = np.arange(SCORES[0]) % SCORES[1]
    return operator_step("SoftmaxWithLoss", uniform(*SCORES), labels, outputs=2)


@workload("softmax_with_loss", "torch")
def _() -> Step:
    import torch

    x, labels = torch.from_numpy(uniform(*SCORES)), torch.arange(SCORES[0]) % SCORES[1]
    return lambda: torch.nn.functional.cross_entropy(x, labels)
