"""Elementwise operators, on four million elements."""

from collections.abc import Callable
from typing import Any

from benchmarks.harness import Step, operator_step, uniform, workload

IMAGES = (20, 64, 56, 56)


def beside_torch(
    name: str, op_type: str, inputs: Callable[[], Any], peer: Callable[..., Any], **args: Any
) -> None:
    @workload(name, "opreg")
    def _() -> Step:
        return operator_step(op_type, *inputs(), **args)

    @workload(name, "torch")
    def _() -> Step:
        import torch

        tensors = [torch.from_numpy(each) for each in inputs()]
        return lambda: peer(torch, *tensors)


beside_torch("add", "Add", lambda: (uniform(*IMAGES), uniform(*IMAGES)), lambda _, a, b: a + b)
beside_torch(
    "add_float16",
    "Add",
    lambda: [uniform(*IMAGES, seed=seed).astype("float16") for seed in range(2)],
    lambda _, a, b: a + b,
)
beside_torch(
    "mul_channels", "Mul", lambda: (uniform(*IMAGES), uniform(64, 1, 1)), lambda _, a, b: a * b
)
beside_torch("sigmoid", "Sigmoid", lambda: [uniform(*IMAGES)], lambda _, x: x.sigmoid())
beside_torch(
    "gelu", "Gelu", lambda: [uniform(*IMAGES)], lambda torch, x: torch.nn.functional.gelu(x)
)
beside_torch(
    "mul_small_maps",
    "Mul",
    lambda: (uniform(160, 512, 7, 7), uniform(512, 1, 1)),
    lambda _, a, b: a * b,
)
beside_torch(
    "tanh_float64", "Tanh", lambda: [uniform(*IMAGES).astype(float) * 6], lambda _, x: x.tanh()
)
