"""One LSTM layer, alone and with the gradients of its input and parameters."""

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
