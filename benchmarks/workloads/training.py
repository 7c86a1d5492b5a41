"""One training step of a small CNN on 64 images of 3 x 32 x 32: forward, backward and update."""

import numpy as np

from benchmarks.harness import Step, uniform, workload

CHANNELS = ((3, 32), (32, 64), (64, 64))
BATCH, FEATURES, CLASSES = 64, 64 * 4 * 4, 10


def batch() -> tuple[np.ndarray, np.ndarray]:
    return uniform(BATCH, 3, 32, 32), np.arange(BATCH) % CLASSES


@workload("cnn_step", "opreg")
def _() -> Step:
    import opreg
    from opreg import brew, optimizer
    from opreg.model_helper import ModelHelper

    model, x = ModelHelper("cnn"), "images"
    for i, (dim_in, dim_out) in enumerate(CHANNELS):
        x = brew.conv(model, x, f"conv{i}", dim_in, dim_out, kernel=3, pad=1)
        x = brew.spatial_bn(model, x, f"norm{i}", dim_out)
        x = brew.relu(model, x, x)
        x = brew.max_pool(model, x, f"pool{i}", kernel=2, stride=2)
    scores = brew.fc(model, x, "scores", FEATURES, CLASSES)
    _, loss = model.SoftmaxWithLoss([scores, "labels"], 2)
    model.AddGradientOperators([loss])
    optimizer.build_sgd(model, 0.001, momentum=0.9, nesterov=False)
    ws = opreg.Workspace(seed=0)
    ws["images"], ws["labels"] = batch()
    ws.run(model.param_init_net)
    return ws.create_net(model.net).run


@workload("cnn_step", "torch")
def _() -> Step:
    import torch
    from torch import nn

    model = nn.Sequential()
    for dim_in, dim_out in CHANNELS:
        conv = nn.Conv2d(dim_in, dim_out, 3, padding=1)
        model.extend([conv, nn.BatchNorm2d(dim_out), nn.ReLU(inplace=True), nn.MaxPool2d(2)])
    model.extend([nn.Flatten(), nn.Linear(FEATURES, CLASSES)])
    sgd = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    images, labels = map(torch.from_numpy, batch())

    def step() -> None:
        sgd.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        sgd.step()

    return step
