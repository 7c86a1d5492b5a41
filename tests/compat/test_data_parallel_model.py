import numpy as np
import pytest

import opreg
from opreg import brew, core, optimizer, workspace
from opreg.compat import data_parallel_model as parallel
from opreg.compat import muji
from opreg.errors import OpregWarning
from opreg.model_helper import ModelHelper

rng = np.random.default_rng()
TRAINED = ["table", "fc_w", "fc_b", "twin_a", "twin_b"]


def forward(model, scale):
    def parameter(name, *shape):
        blob = model.param_init_net.GaussianFill([], name, shape=shape)
        model.AddParameter(blob)
        return blob

    bags = model.SparseLengthsSum([parameter("table", 5, 3), "ids", "lengths"], "bags")
    twins = model.Sum([parameter("twin_a", 2), parameter("twin_b", 2)], "twins")  # One gradient.
    y = model.Add([brew.fc(model, bags, "fc", 3, 2), twins], "y")
    return [model.Scale(model.AveragedLoss(model.Sqr(y, "square"), "mean"), "loss", scale=scale)]


def update_by_hand(model):
    brew.add_weight_decay(model, 0.1)
    optimizer.build_sgd(model, 0.1, parameters=model.GetParams(), momentum=0.9)


BY_OPTIMIZER = {"optimizer_builder_fun": lambda model: optimizer.build_adam(model, 0.1)}
BY_HAND = {"param_update_builder_fun": update_by_hand}


def build(devices, **options):
    model = ModelHelper("model")
    parallel.Parallelize_CPU(model, lambda model: None, forward, devices=devices, **options)
    return model


def feed(model, ids):
    for device, part in zip(model._devices, np.split(ids, len(model._devices)), strict=True):
        with core.NameScope(f"{model._device_prefix}_{device}"):
            workspace.FeedBlob(core.ScopedName("ids"), part.ravel())
            workspace.FeedBlob(core.ScopedName("lengths"), np.full(len(part), 2, np.int32))


def train(model, ids, start):
    workspace.ResetWorkspace()
    feed(model, ids)
    parallel.RunInitNet(model)
    workspace.blobs.update(start)
    parallel.FinalizeAfterCheckpoint(model)
    parallel.RunNet(model, 3)
    return dict(workspace.blobs)


@pytest.mark.parametrize("update", [BY_OPTIMIZER, BY_HAND])
@pytest.mark.parametrize(
    "option", ["use_nccl", "shared_model", "optimize_gradient_memory", "dynamic_memory_management"]
)
def test_three_devices_take_the_step_that_one_takes(update, option):
    one, three = build([0], **update), build([0, 1, 3], **update, **{option: True})
    workspace.RunNetOnce(one.param_init_net)
    start, ids = {x: workspace.FetchBlob(x) for x in one.params}, rng.integers(5, size=(6, 2))
    expected, found = train(one, ids, start), train(three, ids, start)
    assert ("cpu_3/table" in found) != (option == "shared_model")
    for device in [0] if option == "shared_model" else [0, 1, 3]:
        for name in TRAINED:
            wanted = expected[f"cpu_0/{name}"]
            assert not np.allclose(wanted, start[f"cpu_0/{name}"])
            np.testing.assert_allclose(found[f"cpu_{device}/{name}"], wanted, atol=1e-4)


def test_a_checkpoint_of_the_first_copy_resumes_the_run():
    model, ids = build([0, 1], **BY_OPTIMIZER), rng.integers(5, size=(4, 2))
    halfway = train(model, ids, {})
    parallel.RunNet(model, 3)
    expected = workspace.FetchBlob("cpu_1/fc_w")
    saved = {name: halfway[name] for name in parallel.GetCheckpointParams(model)}
    assert not any("cpu_1" in str(name) for name in saved)
    np.testing.assert_array_equal(train(model, ids, saved)["cpu_1/fc_w"], expected)
    assert workspace.FetchBlob(parallel.GetLearningRateBlobNames(model)[0]) == np.float32(-0.1)

    net, _ = parallel.ExtractPredictorNet(model, ["ids", "lengths"], ["y"], muji.OnCPU())
    workspace.blobs.update(ids=ids[0], lengths=np.int32([2]))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("y").shape == (1, 2)


def test_missing_gpus_give_one_warning_and_copies_that_agree():
    def normalized(model, scale):
        x = model.GaussianFill([], "x", shape=[4, 2, 3, 3])
        y = brew.spatial_bn(model, brew.conv(model, x, "conv", 2, 2, 1), "bn", 2)
        return [model.AveragedLoss(model.Relu(y, "y"), "loss")]

    model = ModelHelper("model")
    parallel.Parallelize_GPU(model, lambda _: None, normalized, devices=[90, 91], **BY_OPTIMIZER)
    with pytest.warns(OpregWarning, match="running on the CPU") as warned:
        parallel.RunInitNet(model)
        parallel.RunNet(model, 2)
    assert len(warned) == 1 and parallel.GetLearningRateBlobNames(model)[1].endswith("_lr_gpu91")
    for name in ("conv_w", "bn_s", "bn_rm", "bn_riv"):
        np.testing.assert_array_equal(*workspace.FetchBlobs([f"gpu_90/{name}", f"gpu_91/{name}"]))


@pytest.mark.filterwarnings("ignore:.*running on the CPU")
@pytest.mark.parametrize("affix", ["_reduced", ""])
def test_muji_sums_a_net_that_was_converted_for_each_gpu(affix):
    part, whole = core.Net("part"), core.Net("whole")
    part.Negative("x", "y")
    for gpu in range(3):
        whole.AppendNet(parallel.ConvertNetForDevice(part, muji.OnGPU(gpu)))
        workspace.FeedBlob(f"gpu_{gpu}/x", np.float32([10**gpu]))
    muji.Allreduce(whole, [f"gpu_{gpu}/y" for gpu in range(3)], affix)
    workspace.RunNetOnce(whole)
    assert workspace.FetchBlobs(f"gpu_{gpu}/y{affix}" for gpu in range(3)) == [-111] * 3


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [
        ([], {}, "one or more different"),
        ([1, 1], {}, "one or more different"),
        ([0], BY_HAND | BY_OPTIMIZER, "not both"),
        ([0], {"rendezvous": {"num_shards": 2}}, "opreg.distributed"),
        ([0, 1], {"combine_spatial_bn": True}, "combine_spatial_bn"),
    ],
)
def test_what_cannot_be_honoured_is_refused(devices, options, message):
    with pytest.raises(opreg.Error, match=message):
        build(devices, **options)
