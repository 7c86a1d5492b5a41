"""SparseAdadelta on a GPU, against the copy bandwidth and the same update composed in PyTorch.

Run `python -m benchmarks.cuda`. It exits with 1 if either target is missed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import opreg
from opreg import core, workspace

LR, DECAY, EPSILON = -1.0, 0.95, 1e-5
SHARE_OF_COPY, TIMES_PYTORCH = 0.7, 3.0


def seconds(run: Callable[[], Any], repeats: int = 20) -> float:
    """Return the median time from call to completion, after three runs to warm up."""
    times = []
    for _ in range(3 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[3:])


def copy_bandwidth() -> float:
    """Return bytes per second, counting those read and those written."""
    source = torch.ones(2**30, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def composed(param: Any, grad_sq: Any, step_sq: Any, indices: Any, grad: Any) -> None:
    """In the tables' own type, and keeping one of each set of duplicates: both favour PyTorch."""
    squares = grad_sq[indices].mul_(DECAY).addcmul_(grad, grad, value=1 - DECAY)
    steps = step_sq[indices]
    step = (steps + EPSILON).div_(squares + EPSILON).sqrt_().mul_(grad)
    grad_sq.index_copy_(0, indices, squares)
    step_sq.index_copy_(0, indices, steps.mul_(DECAY).addcmul_(step, step, value=1 - DECAY))
    param.index_copy_(0, indices, param[indices].add_(step, alpha=LR))


def measure(dtype: Any, rows: int, width: int, count: int, bandwidth: float) -> bool:
    tables = ["param", "grad_sq", "step_sq"]
    tensors = {name: torch.rand(rows, width, dtype=dtype, device="cuda") for name in tables}
    tensors["indices"] = torch.randint(rows, (count,), device="cuda")
    tensors["grad"] = torch.randn(count, width, dtype=dtype, device="cuda")
    ws = opreg.Workspace({"lr": np.array([LR], np.float32)})
    for name, tensor in tensors.items():
        ws.share(name, tensor)
    gpu = core.DeviceOption(workspace.GpuDeviceType)
    with core.DeviceScope(gpu):
        op = core.CreateOperator(
            "SparseAdadelta", [*tensors, "lr"], tables, decay=DECAY, epsilon=EPSILON
        )
    ours, theirs = seconds(ws.create_net(op).run), seconds(lambda: composed(**tensors))

    # The least that must move: each distinct row of three tables both ways, and the gradient.
    moved = (6 * len(tensors["indices"].unique()) + count) * width * dtype.itemsize
    share = moved / ours / bandwidth
    print(
        f"{dtype}: {ours * 1e3:.2f} ms, {share:.0%} of the copy bandwidth (target "
        f"{SHARE_OF_COPY:.0%}), {theirs / ours:.1f}x PyTorch (target {TIMES_PYTORCH:.0f}x)"
    )
    return share >= SHARE_OF_COPY and theirs / ours >= TIMES_PYTORCH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--indices", type=int, default=1_000_000)
    args = parser.parse_args()
    if not workspace.NumGpuDevices() or not torch.cuda.is_available():
        sys.exit("this needs a GPU, opreg built with OPREG_CUDA=1, and PyTorch built for CUDA")
    torch.manual_seed(0)
    bandwidth = copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}: copies move {bandwidth / 1e9:.0f} GB/s")
    met = [
        measure(dtype, args.rows, args.width, args.indices, bandwidth)
        for dtype in (torch.float32, torch.float16)
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
