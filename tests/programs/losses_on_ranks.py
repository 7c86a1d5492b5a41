"""What each rank runs to compare its steps with those of one process, for many kinds of loss."""

import numpy as np
import pytest

import opreg
from opreg import brew, core, distributed, ops, optimizer
from opreg.initializers import Initializer
from opreg.model_helper import ModelHelper
from opreg.recurrent import recurrent_net

RANK, SIZE = distributed.rank(), distributed.size()
SETTINGS = {"half": np.array(0.5, "f4"), "third": np.float32([0.3]), "mask": np.float32([1, 0, 2])}
FLOAT = core.DataType.FLOAT


def batch(step, rank):
    """The sizes are unequal, then equal, then 1, and by turns one batch is empty."""
    rng = np.random.default_rng([step, rank])
    size = [2 + rank, 3, 1, 4 * (rank > 0), 2 * (rank == 0)][step]
    return {
        "x": rng.normal(rank, 1, (size, 4)).astype("f4"),
        "target": rng.random((size, 3), "f4"),
        "label": rng.integers(0, 3, size, "i4"),
        "pixels": rng.integers(-1, 3, (size, 1, 1), "i4"),
        "weights": rng.random(size, "f4"),
        "steps": rng.normal(rank, 1, (2, size, 4)).astype("f4"),
    }


def each(n):
    return n.ReduceTailSum(n.Sqr("y"))


def mean(n):
    return n.AveragedLoss(n.Sqr("y"))


def penalty(n):
    return n.SumSqrElements("w")


def in_place(n):
    n.Scale("x", "x", scale=2.0)
    n.AveragedLoss(n.Mul([each(n), n.ReduceTailSum("x")], "loss"), "loss")
    return n.Softsign("loss", "loss")


def gradient_penalty(n):
    slopes = n.AddGradientOperators([n.SumElements(n.Tanh("y"))])["x"]
    return n.Add([n.AveragedLoss(n.Sqr(slopes)), mean(n)])


def over_steps(n):
    return n.FC(["steps", "w", "b"], axis=2)


def recurrent(n):
    w, r = (n.ExpandDims(x, dims=[0]) for x in ("w", n.MatMul(["w", "w"], trans_b=1)))
    return n.AveragedLoss(n.Sqr(n.ReduceFrontMean(n.RNN(["steps", w, r]))))


def by_steps(n):
    step = core.Net("step")
    step.Tanh(step.Add([step.FC(["x_t", "w", "b"], axis=2), "before"]), "after")
    states, _ = recurrent_net(n, step, [("x_t", "steps")], [("before", "b")], {"before": "after"})
    return n.AveragedLoss(n.Sqr(n.ReduceFrontMean(states)))


def in_a_branch(n, op_type):
    branch = core.Net("branch")
    branch.add_operator(op_type, branch.Mul(["y", branch.FC(["x", "w", "b"])]), "y")
    n.If(n.GT(["half", "third"]), [], then_net=branch)
    return mean(n)


def sessions(n):
    lengths = n.ConstantFill("label", value=3, dtype=core.DataType.INT32)
    return n.AveragedLoss(n.PairWiseLoss([n.FlattenToVec("y"), n.FlattenToVec("target"), lengths]))


def normalized(n):
    image = n.ExpandDims("y", dims=[2, 3])
    outputs = ["normal", "mean", "var", "saved_mean", "saved_rstd"]
    normal = n.SpatialBN([image, "scale", "b", "mean", "var"], outputs, epsilon=0.1)[0]
    return n.MSELoss([n.Flatten(n.Tanh(normal)), "target"])


def heads(n):
    """Broadcast the batch to the middle of three axes."""
    return n.Tanh(n.Mul(["y", n.ExpandDims("b", dims=[1, 2])]))


def bags(n):
    lengths = n.ConstantFill("label", value=1, dtype=core.DataType.INT32)
    return n.AveragedLoss(n.Sqr(n.UnsortedSegmentSum(["y", n.LengthsToSegmentIds(lengths)])))


LOSSES = {
    "over heads": lambda n: n.AveragedLoss(n.Sqr(n.ReduceFrontMean(heads(n)))),
    "over the batch in heads": lambda n: n.Sqr(n.ReduceMean(heads(n), axes=[1])),
    "within heads": lambda n: n.SumSqrElements(n.Softmax(n.Add([heads(n), "target"]), axis=2)),
    "heads, then the batch": lambda n: n.Sqr(n.ReduceFrontSum(n.ReduceFrontMean(heads(n)))),
    "transposed heads": lambda n: n.Sqr(n.ReduceFrontSum(n.Transpose(heads(n), axes=[1, 0, 2]))),
    "expanded": lambda n: n.Sqr(
        n.ReduceSum(n.Expand(["y", n.Shape(n.ExpandDims("b", dims=[1, 2]))]), axes=[1])
    ),
    "heads of a product": lambda n: n.Sqr(
        n.ReduceSum(
            n.BatchMatMul(["x", n.ExpandDims("w", dims=[0])], trans_b=1, broadcast=1), axes=[1]
        )
    ),
    "repeated along rows": lambda n: n.Sqr(
        n.ReduceFrontSum(n.BroadcastLike([n.Tanh(each(n)), "target"], axis=0))
    ),
    "segments from lengths": bags,
    "mean": mean,
    "negated": lambda n: n.Negative(mean(n)),
    "times a scalar": lambda n: n.Mul([mean(n), "half"]),
    "times one element": lambda n: n.Mul([n.LpNorm("y", average=1), "third"]),
    "sum": lambda n: n.SumElements(each(n)),
    "unreduced": each,
    "sum and mean": lambda n: n.Sub([n.SumSqrElements("y"), mean(n)]),
    "several": lambda n: [mean(n), n.ReduceL1("y"), penalty(n), each(n)],
    "averaged by an argument": lambda n: n.SumElements(each(n), average=1),
    "root of a mean": lambda n: n.Sqrt(mean(n)),
    "product of means": lambda n: n.Mul([mean(n), n.AveragedLoss("y")]),
    "regularized": lambda n: n.Add([mean(n), n.Mul([penalty(n), "half"])]),
    "regularizer alone": lambda n: n.Mul([n.LpNorm("w"), "third"]),
    "masked regularizer": lambda n: n.SumElements(n.Mul([n.Exp("b"), "mask"])),
    "regularizer in each sample": lambda n: n.SumElements(
        n.Add([each(n), penalty(n)], broadcast=1)
    ),
    "weighted": lambda n: n.Div(
        [n.SumElements(n.Mul([each(n), "weights"])), n.SumElements("weights")]
    ),
    "sum over size": lambda n: n.Div([n.SumSqrElements("y"), n.Cast(n.Size("y"), to=FLOAT)]),
    "ReduceMean": lambda n: n.ReduceMean(n.Sqr("y")),
    "mean of the other axis": lambda n: n.ReduceMean(n.Sqr("y"), axes=[-1], keepdims=0),
    "mean of the last and only axis": lambda n: n.Sqr(n.ReduceMean(each(n), axes=[-1])),
    "front": lambda n: n.SumSqrElements(n.ReduceFrontMean("y")),
    "back": lambda n: n.ReduceBackMean(each(n)),
    "back twice": lambda n: n.Exp(n.ReduceBackMean(n.ReduceBackSum("y"))),
    "variance": lambda n: n.AveragedLoss(n.Sqr(n.Sub(["y", n.ReduceMean("y", axes=[0])]))),
    "transposed": lambda n: n.Sqr(n.ReduceBackMean(n.Transpose("y"))),
    "transposed front": lambda n: n.Sqr(n.ReduceFrontMean(n.Transpose("y", axes=[1, 0]))),
    "one row": lambda n: n.ReduceMean(n.ExpandDims(each(n), dims=[0]), axes=[1]),
    "steps first": lambda n: n.Sqr(n.ReduceFrontSum(n.ReduceFrontMean(over_steps(n)))),
    "recurrent": recurrent,
    "recurrent network": by_steps,
    "sessions": sessions,
    "branch": lambda n: in_a_branch(n, "Cos"),
    "stacked": lambda n: n.AveragedLoss(
        n.Sqr(n.ReduceFrontMean(n.Concat(["y", "target"], 2, axis=0, add_axis=1)[0]))
    ),
    "unstacked": lambda n: n.Sqr(
        n.ReduceFrontMean(n.Split(over_steps(n), 2, axis=0, add_axis=1)[1])
    ),
    "within samples": lambda n: n.AveragedLoss(
        n.Mul([n.GroupSum(n.Softmax("y"), over="row", axis=1), n.SumToShape(["y", "target"])])
    ),
    "MSE": lambda n: n.MSELoss(["y", "target"]),
    "Huber sum": lambda n: n.HuberLoss(["y", "target"], reduction="sum"),
    "MSE unreduced": lambda n: n.MSELoss(["y", "target"], reduction="none"),
    "logistic rows": lambda n: n.SigmoidCrossEntropyWithLogits(["y", "target"]),
    "logistic vector": lambda n: n.SigmoidCrossEntropyWithLogits([each(n), "weights"]),
    "softmax": lambda n: n.SoftmaxWithLoss(["y", "label"], 2)[1],
    "weighted softmax": lambda n: n.SoftmaxWithLoss(["y", "label", "weights"], 2)[1],
    "softmax by batch size": lambda n: n.SoftmaxWithLoss(
        ["y", "label", "weights"], 2, average_by_batch_size=1
    )[1],
    "ignored labels": lambda n: n.SpatialSoftmaxWithLoss(
        [n.ExpandDims("y", dims=[2, 3]), "pixels"], 2
    )[1],
    "given gradient": lambda n: {mean(n): "half", "y": "target"},
    "in place": in_place,
    "gradient penalty": gradient_penalty,
    "batch normalization": normalized,
    "beside a metric": lambda n: [n.ReduceMax(n.Concat(["y", "target"], 2)[0]), mean(n)][1],
}


def parameter_gradient_penalty(n):
    return n.SumSqrElements(n.AddGradientOperators([mean(n)])["w"])


REFUSED = {
    "ReduceMax.*may mix": lambda n: n.ReduceMax(heads(n), axes=[1]),
    "ReduceTailSum.*may mix": lambda n: n.Sqr(n.ReduceTailSum(heads(n))),
    "SquaredL2Distance.*may mix": lambda n: n.Sqr(n.SquaredL2Distance([n.Exp(heads(n)), heads(n)])),
    "Sub.*against itself": lambda n: n.SumSqrElements(
        n.Sub([n.ExpandDims("y", dims=[0]), n.ExpandDims("y", dims=[1])])
    ),
    "Mul.*against itself": lambda n: n.Mul([n.ExpandDims(each(n), dims=[1]), "weights"]),
    "UnsortedSegmentSum.*share an id": lambda n: n.Sqr(n.UnsortedSegmentSum(["y", "label"])),
    "SparseToDense.*share an id": lambda n: n.Sqr(n.SparseToDense(["label", "y", "w"])),
    "GatherPadding.*mix the samples": lambda n: n.Sqr(
        n.GatherPadding(["y", n.ConstantFill("label", value=1, dtype=2)])
    ),
    "ReduceMax.*mix the samples": lambda n: n.ReduceMax("y"),
    "Moments.*mix the samples": lambda n: n.Moments("y", 2, axes=[0])[1],
    "Softmax.*mix the samples": lambda n: n.SumSqrElements(n.Softmax(each(n), axis=0)),
    "CumSum.*mix the samples": lambda n: n.AveragedLoss(n.CumSum("y")),
    "MatMul.*mix the samples": lambda n: n.AveragedLoss(n.MatMul(["y", "y"], trans_b=1)),
    "MatMul.*mix": lambda n: n.Sqr(n.MatMul(["y", "target"], trans_a=1)),
    "MatMul.*samples": lambda n: n.Sqr(n.MatMul([n.Transpose("y"), "target"])),
    "SumToShape.*mix the samples": lambda n: n.Sqr(n.SumToShape(["y", "b"])),
    "GroupSum.*mix the samples": lambda n: n.Sqr(n.GroupSum("y", over="channel")),
    "Slice.*mix the samples": lambda n: n.Slice("y", starts=[0, 0], ends=[1, -1]),
    "PairWiseLoss.*mix the samples": lambda n: n.PairWiseLoss([each(n), "weights"]),
    "AddPadding.*mix the samples": lambda n: n.AveragedLoss(n.AddPadding("y", 2)[0]),
    "AveragedLoss inside If": lambda n: in_a_branch(n, "AveragedLoss"),
    "has become one number": lambda n: n.Div(
        [n.LpNorm("y"), n.Cast(n.Shape("y", axes=[0]), to=FLOAT)]
    ),
    "must be the same on all ranks": lambda n: n.Mul([mean(n), "own"]),
    "gradient of a parameter": parameter_gradient_penalty,
}


def build(loss, **options):
    model = ModelHelper("model")
    w, b, _ = (
        model.create_param(name, shape, Initializer("UniformFill", min=-0.5, max=0.5))
        for name, shape in [("w", [3, 4]), ("b", [3]), ("scale", [3])]
    )
    for name in ("mean", "var"):
        model.param_init_net.ConstantFill([], name, shape=[3], value=1.0)
    model.FC(["x", w, b], "y")
    model.AddGradientOperators(loss(model.net), loss_scale=options.pop("loss_scale", 1))
    optimizer.reset_optimizer_instance_count()
    optimizer.build_sgd(model, 0.01, **options)
    return model


def start(model):
    used = model.net.UsedBlobNames()
    axes = {name: axis for name, axis in [("steps", 1), ("mask", None)] if name in used}
    distributed.parallelize(model, batch_axes=axes)
    ws = opreg.Workspace(SETTINGS | batch(0, RANK) | {"own": np.array(RANK, "f4")}, seed=0)
    ws.run(model.param_init_net)
    return ws


def compare(title, loss, **options):
    model, single = build(loss, **options), build(loss, **options)
    ws = start(model)
    alone, before = opreg.Workspace({name: ws[name] for name in ws}), [ws["w"], ws["b"]]
    for step in range(5):
        parts = [batch(step, rank) for rank in range(SIZE)]
        ws.update(parts[RANK])
        alone.update(
            {k: np.concatenate([x[k] for x in parts], int(k == "steps")) for k in parts[0]}
        )
        ws.run(model.net)
        alone.run(single.net)
        for name in ("w", "b", "scale", "mean", "var"):
            np.testing.assert_allclose(
                ws[name], alone[name], 1e-4, 1e-6, equal_nan=False, err_msg=f"{title}: {name}"
            )
    assert np.any(ws["w"] != before[0]) or np.any(ws["b"] != before[1]), title


def local_segments_stay_apart():
    def loss(n):
        return n.AveragedLoss(n.Sqr(n.SortedSegmentSum(["y", "segments"])))

    model, single = build(loss), build(loss)
    distributed.parallelize(model, local_ids="segments")
    x = [batch(1, rank)["x"] for rank in range(SIZE)]
    ws = opreg.Workspace({"x": x[RANK], "segments": [0, 0, 1]})
    ws.run(model.param_init_net)
    alone = opreg.Workspace({name: ws[name] for name in ws})
    alone.update(x=np.concatenate(x), segments=np.repeat(range(2 * SIZE), [2, 1] * SIZE))
    ws.run(model.net)
    alone.run(single.net)
    np.testing.assert_allclose(ws["w"], alone["w"], 1e-4, 1e-6)


def following_a_chain_of_sums_is_linear():
    def loss(n):
        for k in range(50):
            n.Add(["y", f"fed{k}"], "y")
        return mean(n)

    model, plain = build(loss), build(lambda n: n.AveragedLoss(n.Add(["y", "b"])))
    distributed.parallelize(model)
    distributed.parallelize(plain)
    assert max(len(op.input) for op in model.Proto().op if op.type == "FollowBatch") < 10
    assert "FollowBatch" not in {op.type for op in plain.Proto().op}


def dropout_masks_differ():
    model = ModelHelper("model")
    brew.dropout(model, brew.fc(model, "x", "y", 4, 64), "y", is_test=False)
    model.AddGradientOperators([mean(model.net)])
    optimizer.build_sgd(model, 0.1)
    ws = start(model)
    ws.run(model.net)
    assert len(np.unique(ops.Allgather(ws["y"][:1] == 0), axis=0)) == SIZE


if __name__ == "__main__":
    for title, loss in LOSSES.items():
        compare(title, loss)
    compare("clipped and scaled", mean, max_gradient_norm=0.1, loss_scale=8)
    for cause, loss in REFUSED.items():
        with pytest.raises(opreg.Error, match=cause):
            model = build(loss)
            start(model).run(model.net)
    local_segments_stay_apart()
    following_a_chain_of_sums_is_linear()
    dropout_masks_differ()
