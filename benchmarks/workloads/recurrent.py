"""One LSTM layer, alone and with the gradients of its input and parameters.

`rnn_cell` is a training step of a script written for Caffe2: forward, backward and SGD.
"""

import functools
import importlib

import numpy as np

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


@workload("lstm_training", "opreg")
def _() -> Step:
    import opreg
    from opreg import brew
    from opreg.model_helper import ModelHelper

    model = ModelHelper("lstm")
    y, _, _ = brew.lstm(model, "x", "y", SIZE, SIZE)
    model.AddGradientOperators({y: "dy"})
    ws = opreg.Workspace(seed=0)
    ws["x"], ws["dy"] = (uniform(STEPS, BATCH, SIZE, seed=seed) for seed in range(2))
    ws.run(model.param_init_net)
    return ws.create_net(model.net).run


@workload("lstm_training", "torch")
def _() -> Step:
    import torch

    x, dy = (torch.from_numpy(uniform(STEPS, BATCH, SIZE, seed=seed)) for seed in range(2))
    layer = torch.nn.LSTM(SIZE, SIZE)
    wrt = [x.requires_grad_(), *layer.parameters()]
    return lambda: torch.autograd.grad(layer(x)[0], wrt, dy)


def script_step(library: str, layer: str) -> Step:
    package = "caffe2.python" if library == "caffe2" else library
    cells, model_helper, optimizer, workspace = (
        importlib.import_module(f"{package}.{name}")
        for name in (
            "gru_cell" if layer == "GRU" else "rnn_cell",
            "model_helper",
            "optimizer",
            "workspace",
        )
    )
    model, states = model_helper.ModelHelper(layer), ["h0", "c0"][: 1 + (layer == "LSTM")]
    y, *_ = getattr(cells, layer)(model, "x", "lengths", states, SIZE, SIZE, scope="cell")
    model.AddGradientOperators([model.net.SumElements(y, "loss", average=1)])
    optimizer.build_sgd(model, 1e-5)
    x = uniform(STEPS, BATCH, SIZE)
    blobs = {"x": x, "lengths": np.full(BATCH, STEPS, np.int32)}
    for name, value in {**blobs, **dict.fromkeys(states, 0 * x[:1])}.items():
        workspace.FeedBlob(name, value)
    workspace.RunNetOnce(model.param_init_net)
    workspace.CreateNet(model.net)
    return lambda: workspace.RunNet(model.net)


def torch_step(layer: str) -> Step:
    import torch

    x = torch.from_numpy(uniform(STEPS, BATCH, SIZE))
    module = getattr(torch.nn, layer)(SIZE, SIZE)
    sgd = torch.optim.SGD(module.parameters(), 1e-5)

    def step() -> None:
        sgd.zero_grad()
        module(x.detach().requires_grad_())[0].mean().backward()
        sgd.step()

    return step


for layer in ("LSTM", "GRU"):
    name = f"rnn_cell_{layer.lower()}"
    workload(name, "torch")(functools.partial(torch_step, layer))
    for library in ("opreg", "caffe2"):
        workload(name, library)(functools.partial(script_step, library, layer))
