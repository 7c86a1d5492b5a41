"""Reductions, on four million elements."""

from benchmarks.harness import uniform
from benchmarks.workloads.elementwise import IMAGES, beside_torch

beside_torch(
    "sum_rows", "ReduceSum", lambda: [uniform(4096, 1000)], lambda _, x: x.sum(1), axes=[1]
)
beside_torch(
    "max_columns", "ReduceMax", lambda: [uniform(4096, 1000)], lambda _, x: x.amax(0), axes=[0]
)
beside_torch(
    "channel_moments",
    "Moments",
    lambda: [uniform(*IMAGES)],
    lambda torch, x: torch.var_mean(x, (0, 2, 3), correction=0),
    axes=[0, 2, 3],
    outputs=2,
)
beside_torch(
    "top_k", "TopK", lambda: [uniform(4096, 1000)], lambda _, x: x.topk(10), k=10, outputs=2
)
