"""Where Print and Summarize write, and where they may not."""

import os
from pathlib import Path

import numpy as np
import pytest

import opreg
from opreg import core, workspace

pytestmark = pytest.mark.usefixtures("in_a_temporary_folder")


def test_files_are_in_the_root_folder_and_start_afresh_with_their_net(capfd):
    workspace.ResetWorkspace("logs")
    net = core.Net("reporting")
    net.Print("tower/loss", [], to_file=1, limit=2)
    net.Summarize("tower/loss", [], to_file=1)
    for runs in 3, 2:
        workspace.FeedBlob("tower/loss", np.float32([[1, 3.5, 6]]))
        workspace.CreateNet(net, overwrite=True)
        workspace.RunNet(net, runs)
    line = "Tensor tower/loss of type float. Dims: (1,3,): 1,3.5\n"
    assert Path("logs/tower/loss.log").read_text() == line * 2
    assert Path("logs/tower/loss.summary").read_text() == "1 6 3.5 2.5\n" * 2
    assert capfd.readouterr().err == ""


def test_operators_that_print_one_blob_keep_each_others_lines():
    train, test = core.Net("train"), core.Net("test")
    train.Print("x", [], to_file=1)
    train.Print(train.Scale("x", "x", scale=2.0), [], to_file=1)
    test.Print("x", [], to_file=1)
    ws = opreg.Workspace({"x": np.float32([1])})
    ws.create_net(train).run(2)
    ws.run(test)
    assert [line[-1] for line in Path("x.log").read_text().splitlines()] == list("12244")


@pytest.mark.parametrize("op_type", ["Print", "Summarize"])
@pytest.mark.parametrize("name", ["../x", "a/../../logs2/x", "link/x"])
def test_a_name_cannot_lead_out_of_the_folder(op_type, name):
    workspace.ResetWorkspace("logs")
    os.symlink("..", "logs/link")
    workspace.FeedBlob(name, np.float32([1]))
    with pytest.raises(opreg.Error, match="outside the workspace's folder"):
        workspace.RunOperatorOnce(core.CreateOperator(op_type, name, [], to_file=1))
    assert (os.listdir(), os.listdir("logs")) == (["logs"], ["link"])


def test_a_model_may_print_but_needs_trust_to_write_a_file():
    def model(**args):
        net = core.Net("model")
        net.Print("x", [], **args)
        net.Relu("x", "y")
        return net

    x = np.float32([1])
    assert opreg.Predictor(model(to_file=0)).run([x]) == [x]
    with pytest.raises(opreg.Error, match="uses Print, which can reach files"):
        opreg.Predictor(model(to_file=1))
    opreg.Predictor(model(to_file=1), allow_external=True).run([x])
    assert os.listdir() == ["x.log"]
