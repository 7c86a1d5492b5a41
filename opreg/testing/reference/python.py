"""Records for the operators that call Python."""

from typing import Any

from opreg.graph.net import Net
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Draw
from opreg.testing.records import scenario
from opreg.testing.tolerances import assert_close


@scenario("Python")
def square(d: Draw, workspace: Workspace) -> None:
    def forward(inputs: list[Any], outputs: list[Any]) -> None:
        outputs[0].feed(inputs[0].data ** 2)

    def backward(inputs: list[Any], outputs: list[Any]) -> None:
        x, _, dy = inputs
        outputs[0].reshape(x.shape)
        outputs[0].data[...] = 2 * x.data * dy.data

    net = Net("square")
    gradients = net.AddGradientOperators([net.Python(forward, backward)("x", "x")])
    x = workspace["x"] = d.tensor()
    workspace.run(net)
    assert_close(workspace["x"], x**2)
    assert_close(workspace[gradients["x"]], 2 * x)
