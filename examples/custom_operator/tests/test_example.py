import subprocess
import sys

import numpy as np
import opreg_example.records
import pytest
import torch

import opreg.ops
import opreg.torch
from opreg.initializers import Initializer
from opreg.model_helper import ModelHelper
from opreg.testing import check_operator


@pytest.mark.parametrize("name", [n for n in dir(opreg.ops) if "Lion" in n] + ["Squareplus"])
def test_record(name):
    assert check_operator(name) > 0


def test_the_entry_point_loads_the_plug_in():
    code = "import opreg; print(opreg.ops.Squareplus(0.0))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0\n"


def test_the_builder_takes_one_step_for_a_repeated_id():
    model = ModelHelper("model")
    table = model.create_param("table", [3, 2], Initializer("ConstantFill", value=0.0))
    model.AddGradientOperators(
        [model.SumElements(model.SparseLengthsSum([table, "ids", "lengths"]))]
    )
    opreg_example.build_lion(model, 0.25, beta2=0.5)
    workspace = opreg.Workspace({"ids": [1, 1], "lengths": [2]})
    workspace.run(model.param_init_net)
    workspace.run(model.net)
    np.testing.assert_array_equal(workspace["table"][:, 0], [0, -0.25, 0])
    np.testing.assert_array_equal(workspace["table_moment"][:, 0], [0, 1, 0])


def test_the_pytorch_class_does_too():
    table = opreg.torch.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False)
    lion = opreg.torch.optimizer_for("Lion")(table.parameters(), lr=0.25, beta2=0.5)
    table(torch.tensor([1, 1])).sum().backward()
    lion.step()
    assert table.weight[:, 0].tolist() == [0, -0.25, 0]
    assert lion.state[table.weight]["moment"][:, 0].tolist() == [0, 1, 0]
