"""The executor's own cost: a thousand operators on eight floats each."""

from __future__ import annotations

import functools

from benchmarks.harness import Step, netdef_api, uniform, workload


def tiny_ops(library: str) -> Step:
    core, workspace = netdef_api(library)
    workspace.FeedBlob("x0", uniform(8))
    workspace.FeedBlob("step", uniform(8, seed=1))
    net = core.Net("tiny")
    for i in range(0, 1000, 2):
        net.Relu(net.Add([f"x{i}", "step"], f"x{i + 1}"), f"x{i + 2}")
    workspace.CreateNet(net)
    return functools.partial(workspace.RunNet, net.Name())


for each in ("opreg", "caffe2"):
    workload("tiny_ops", each)(functools.partial(tiny_ops, each))
