"""The IR, and the walk of reads and writes under it."""

import numpy as np

import opreg.workspace
from opreg.core import CreateOperator as Op
from opreg.graph import dataflow
from opreg.graph.builder import Builder
from opreg.graph.folding import infer
from opreg.graph.ir import Reader, Value, namer
from opreg.model_helper import ExtractPredictorNet
from opreg.proto.caffe2_pb2 import NetDef


def net_of(*ops):
    return NetDef(name="net", op=ops)


def branching():
    then = net_of(Op("Add", ["x", "w"], "t"), Op("Relu", "t", "x"))
    return net_of(
        Op("Relu", "x", "x", name="first", engine="FAST", random_seed=3),
        Op("If", "yes", [], then_net=then, else_net=net_of(Op("Negative", "x", "t"))),
        Op("Scale", "t", "y", scale=0.5),
    )


def test_the_walk_sees_the_blobs_of_nested_nets():
    assert dataflow.net_inputs(branching()) == ["x", "yes", "w"]
    assert dataflow.written_blobs(branching()) == {"x", "t", "y"}
    assert dataflow.net_outputs(branching()) == ["y"]


def test_a_write_that_may_not_happen_keeps_the_one_before_it():
    maybe = Op("If", "yes", [], then_net=net_of(Op("Copy", "b", "y")))
    ops = [Op("Copy", "unused", "y"), Op("Copy", "a", "y"), maybe]
    assert dataflow.needed(list(map(dataflow.access_of, ops)), ["y"]) == [1, 2]


def test_a_blob_that_both_branches_write_needs_no_earlier_value():
    ops = [Op("Copy", "unused", "t"), branching().op[1]]
    assert dataflow.needed(list(map(dataflow.access_of, ops)), ["t"]) == [1]


def test_a_loop_body_reads_what_the_test_before_it_wrote():
    body, test = net_of(Op("Add", ["x", "left"], "x")), net_of(Op("Sub", ["n", "x"], "left"))
    net = net_of(Op("While", "going", [], loop_net=body, cond_net=test))
    assert dataflow.net_inputs(net) == ["going", "n", "x"]
    (loop,) = Reader(Builder()).block(net.op).nodes
    (add,), (sub,) = (loop.blocks[key].nodes for key in ("loop_net", "cond_net"))
    assert add.inputs == [sub.inputs[1], sub.outputs[0]]


def test_a_type_is_forgotten_where_a_nested_net_may_change_it():
    net = net_of(Op("If", "yes", [], then_net=net_of(Op("Shape", "x", "x"))))
    assert "x" not in opreg.workspace.InferShapesAndTypes([net], {"x": [2, 3]})[0]


def test_a_predict_net_keeps_what_only_a_nested_net_reads():
    net = branching()
    net.op.insert(0, Op("Sqr", "weight", "w"))
    extracted, weights = ExtractPredictorNet(net, ["x", "yes"], ["y"])
    assert (len(extracted.Proto().op), weights) == (4, ["weight"])


def test_a_net_comes_back_as_it_was_read():
    block = Reader(Builder()).block(branching().op)
    assert block.to_ops(namer(())) == list(branching().op)
    assert [value.name for value in block.access.reads] == ["x", "yes", "w"]


def test_each_branch_reads_the_values_before_it():
    relu, branch, scale = Reader(Builder()).block(branching().op).nodes
    assert relu.outputs[0].previous is relu.inputs[0]
    assert [block.nodes[0].inputs[0] for block in branch.blocks.values()] == relu.outputs * 2
    t, x = branch.unlisted
    assert (scale.inputs, t.previous, x.previous) == ([t], None, relu.outputs[0])


def test_small_constants_are_folded_and_large_ones_get_their_types():
    g = Builder()
    assert (g.constant([1, 2]) * 3).array.tolist() == [3, 6]
    assert not g.block.nodes
    large = g.Range(1000)
    assert (large.array, large.dtype, large.shape) == (None, np.int64, (1000,))
    g.Concat(large, large, axis=0)
    infer(g.block.nodes[-1])
    assert g.block.nodes[-1].outputs[0].shape == (2000,)


def test_an_operator_that_must_work_in_place_gets_a_copy():
    g = Builder()
    x, ids, rows = (Value(g, name=name) for name in ("x", "ids", "rows"))
    y = g.ScatterAssign(x, ids, rows)
    ws = opreg.Workspace({"x": [1.0, 2.0], "ids": [1], "rows": [5.0]})
    ws.run(g.block.to_ops(namer(ws)))
    assert (ws["x"].tolist(), ws[y.name].tolist()) == ([1, 2], [1, 5])
