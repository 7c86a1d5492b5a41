"""A DLRM's training step: 8 tables of 250,000 rows of 64, and 512 samples with 20 ids a table.

opreg runs it as a net, and the peer is PyTorch with FBGEMM's tables. Most outputs of the large
ReLUs become zero as it trains, and opreg's products skip those. With leaky ones there are no zeros.
"""

from __future__ import annotations

import functools

import numpy as np

from benchmarks.harness import Step, uniform, workload
from benchmarks.workloads.optimizers import BATCHES, LR, in_turn

TABLES, ROWS, WIDTH, SAMPLES, BAG = 8, 250_000, 64, 512, 20
BOTTOM, TOP = [13, 256, WIDTH], [WIDTH + (TABLES + 1) ** 2, 512, 256]


def data() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the batches of ids, the dense features and the labels."""
    ids = np.random.default_rng(0).integers(ROWS, size=(BATCHES, TABLES, SAMPLES * BAG))
    return ids, uniform(SAMPLES, 13), (uniform(SAMPLES, 1, seed=1) > 0).astype(np.float32)


def with_opreg(leaky: bool) -> Step:
    import opreg
    from opreg import brew, optimizer
    from opreg.initializers import Initializer
    from opreg.model_helper import ModelHelper

    model, small = ModelHelper("dlrm"), Initializer("UniformFill", min=-0.05, max=0.05)

    def layers(x: object, name: str, widths: list[int]) -> object:
        for k in range(1, len(widths)):
            x = brew.fc(model, x, f"{name}{k}", widths[k - 1], widths[k])
            x = model.LeakyRelu(x, x) if leaky else model.Relu(x, x)
        return x

    vectors = [layers("dense", "bottom", BOTTOM)]
    for k in range(TABLES):
        table = model.create_param(f"table{k}", [ROWS, WIDTH], small)
        vectors.append(model.SparseLengthsSum([table, f"ids{k}", "lengths"]))
    stack, _ = model.Concat(vectors, 2, axis=1, add_axis=1)
    products = model.Flatten(model.BatchMatMul([stack, stack], trans_b=1))
    top = layers(model.Concat([vectors[0], products], 2, axis=1)[0], "top", TOP)
    losses = model.SigmoidCrossEntropyWithLogits([brew.fc(model, top, "y", TOP[-1], 1), "labels"])
    model.AddGradientOperators([model.AveragedLoss(losses)])
    optimizer.build_adagrad(model, LR, rowWise=True)

    batches, dense, labels = data()
    names = [f"ids{k}" for k in range(TABLES)]
    ws = opreg.Workspace(dict(zip(names, batches[0], strict=True)), seed=0)
    ws.update(dense=dense, labels=labels, lengths=np.full(SAMPLES, BAG, np.int32))
    ws.run(model.param_init_net)
    net = ws.create_net(model.net)

    def step(ids: np.ndarray) -> None:
        ws.update(zip(names, ids, strict=True))
        net.run()

    return in_turn([functools.partial(step, ids) for ids in batches])


def with_fbgemm(leaky: bool) -> Step:
    import torch
    from torch import nn

    from benchmarks.workloads import pytorch

    def layers(widths: list[int]) -> nn.Sequential:
        pairs = zip(widths, widths[1:], strict=False)  # noqa: RUF007
        activation = nn.LeakyReLU if leaky else nn.ReLU
        return nn.Sequential(*(x for p in pairs for x in (nn.Linear(*p), activation(inplace=True))))

    torch.manual_seed(0)
    look_up, _ = pytorch.with_fbgemm(pytorch.Ranker(TABLES, ROWS, WIDTH, SAMPLES, BAG))
    bottom, top = layers(BOTTOM), layers(TOP).append(nn.Linear(TOP[-1], 1))
    adagrad = torch.optim.Adagrad([*bottom.parameters(), *top.parameters()], LR, fused=True)
    batches, dense, labels = map(torch.from_numpy, data())

    def step(ids: torch.Tensor) -> None:
        first = bottom(dense)
        stack = torch.cat([first, *look_up(ids)], 1).view(SAMPLES, -1, WIDTH)
        logits = top(torch.cat([first, (stack @ stack.mT).flatten(1)], 1))
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        adagrad.step()
        adagrad.zero_grad()

    return in_turn([functools.partial(step, ids) for ids in batches])


for name, leaky in ("dlrm_step", False), ("dlrm_step_without_zeros", True):
    workload(name, "opreg")(functools.partial(with_opreg, leaky))
    workload(name, "fbgemm")(functools.partial(with_fbgemm, leaky))
