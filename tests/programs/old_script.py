"""A script in the manner of Caffe2's tutorials and of the DLRM reference. It runs on either."""

import copy

import numpy as np
from caffe2.proto import caffe2_pb2
from caffe2.python import brew, core, dyndep, model_helper, workspace
from caffe2.python.predictor import mobile_exporter

dyndep.InitOpsLibrary("//caffe2/caffe2/contrib/prof:cuda_profile_ops")
workspace.GlobalInit(["caffe2", "--caffe2_log_level=2", "--logtostderr=0"])
rng = np.random.RandomState(0)
weights = {"table": (9, 4), "scales": (9,), "w1": (4, 3), "b1": (4,), "w2": (1, 5), "b2": (1,)}
for name, shape in weights.items():
    workspace.FeedBlob(name, rng.uniform(0.1, 0.9, shape).astype(np.float32))
    workspace.FeedBlob(name + "_squares", np.zeros(shape, np.float32))
inputs = {
    "dense": rng.randn(4, 3).astype(np.float32),
    "ids": np.array([1, 3, 3, 8, 0, 2]),
    "lengths": np.array([2, 1, 0, 3], np.int32),
    "lower": np.array([2]),
    "clicks": np.array([[0], [1], [1], [0]], np.int32),
}
for name, value in inputs.items():
    workspace.FeedBlob(name, value, device_option=core.DeviceOption(caffe2_pb2.CPU))

model = model_helper.ModelHelper(name="old", init_params=True)
bottom = model.net.Relu(model.net.FC(["dense", "w1", "b1"], "bot:::y"), "bot:::z")
scales = model.net.Gather(["scales", "ids"], ["gathered"])
pooled = model.net.SparseLengthsWeightedSum(
    ["table", scales, "ids", "lengths"], ["pooled"], grad_on_weights=True
)
stack, _ = model.net.Concat([bottom, pooled], ["stack", "stack_info"], axis=1, add_axis=1)
pairs = model.net.Flatten(model.net.BatchMatMul([stack, stack], "pairs", trans_b=1), "flat", axis=1)
joined, _ = model.net.Concat(
    [bottom, model.net.BatchGather([pairs, "lower"], "tril")], ["joined", "info"], axis=1
)
click = model.net.Sigmoid(model.net.FC([joined, "w2", "b2"], "logit"), "click")
test_net = core.Net(copy.deepcopy(model.net.Proto()))

model.MakeTwoClass(model.Clip(click, "clipped", min=0.01, max=0.99), "classes")
loss = model.AveragedLoss(model.LabelCrossEntropy(["classes", "clicks"], "losses"), "loss")
one = model.param_init_net.ConstantFill([], "one", shape=[1], value=1.0)
lr = model.LearningRate(brew.iter(model, "step"), "lr", base_lr=-0.1, policy="fixed")
gradients = model.AddGradientOperators([loss])
for name in ("w1", "b1"):
    model.WeightedSum([name, one, gradients[name], lr], name)
for name in ("w2", "b2"):
    state = [name, name + "_squares"]
    model.Adagrad(
        [*state, gradients[name], lr], state, epsilon=1e-10, decay_=1.0, weight_decay_=0.0
    )
model.ScatterWeightedSum(
    ["scales", one, gradients["scales"].indices, gradients["scales"].values, lr], "scales"
)
rows = model.net.DeduplicateGradientSlices(gradients["table"])
model.SparseAdagrad(
    ["table", "table_squares", rows.indices, rows.values, lr], ["table", "table_squares"]
)

workspace.RunNetOnce(model.param_init_net)
workspace.CreateNet(model.net)
workspace.CreateNet(test_net)
workspace.RunNet(model.net, 20)
workspace.C.benchmark_net(model.net.Name(), 0, 1, False)
workspace.RunNet(test_net)
init_net, predict_net = mobile_exporter.Export(workspace, test_net, list(weights))
assert {op.output[0] for op in init_net.op} >= set(weights)
print("RESULT", *np.round(workspace.FetchBlob(click).ravel(), 4))
