"""Tests that need a CUDA device. test_cuda.py runs them on the emulated one, .ci/gpu on a GPU."""

import ctypes
import itertools
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import opreg
from opreg import brew, core, model_helper, optimizer, testing, workspace
from opreg.compat.testing import hypothesis_test_util as hu
from opreg.graph import devices
from opreg.graph.schema import schema_of
from opreg.testing.cases import Draw, Mode
from opreg.testing.checks import Trial
from opreg.testing.records import recorded_operators, records_of

assert workspace.has_gpu_support and workspace.NumGpuDevices() > 0

CPU, GPU = core.DeviceOption(0), core.DeviceOption(workspace.GpuDeviceType)
HALVES = [np.float16, ml_dtypes.bfloat16]
X = np.float32([[1, -2, 3], [-4, 5, 6]])
LR = np.float32([-0.5])

# So that no test passes on the CPU unnoticed.
pytestmark = pytest.mark.filterwarnings("error::opreg.errors.OpregWarning")


def op(*args, on=GPU, **kwargs):
    return core.CreateOperator(*args, device_option=on, **kwargs)


def fed(blobs, on=GPU):
    ws = opreg.Workspace(seed=0)
    for name, value in blobs.items():
        ws.feed(name, value, on)
    return ws


def is_on_gpu(ws, name):
    return ws.device(name).device_type == workspace.GpuDeviceType


def on_both(blobs, *args, **kwargs):
    """Return each output as the GPU and the CPU give it."""
    spaces = [fed(blobs, device) for device in (GPU, CPU)]
    for ws, device in zip(spaces, (GPU, CPU), strict=True):
        ws.run(made := op(*args, on=device, **kwargs))
    return [[ws[name] for ws in spaces] for name in made.output]


def assert_agree(blobs, *args, **kwargs):
    for ours, theirs in on_both(blobs, *args, **kwargs):
        assert ours.dtype == theirs.dtype
        # A half that rounds the other way moves every later update of its row.
        slack = {"float16": 4e-3, "bfloat16": 3e-2}.get(ours.dtype.name, 2e-5)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), slack, slack)


# The checking kit


def has_kernel(name):
    return any(device == workspace.GpuDeviceType for device, _ in schema_of(name).kernels)


@pytest.mark.parametrize("name", list(filter(has_kernel, recorded_operators())))
def test_records(name):
    @hypothesis.settings(max_examples=5, phases=[hypothesis.Phase.generate], database=None)
    @hypothesis.given(st.data())
    def check(data):
        record, mode = next(plan)
        dtype = record.dtypes[next(turns) % len(record.dtypes)]
        d = Draw(data.draw, dtype, mode)
        case = d(record.cases) if isinstance(record.cases, st.SearchStrategy) else record.cases(d)
        Trial(record, case, dtype).check_cuda()

    records = [record for record in records_of(name) if record.cases is not None]
    modes = [*[Mode.ORDINARY] * 4, Mode.EMPTY]
    plan, turns = zip(itertools.cycle(records), itertools.cycle(modes)), itertools.count()
    check()


@pytest.mark.parametrize("name", ["LeakyRelu", "Mul", "SparseLengthsSum", "Softmax", "Slice"])
def test_the_whole_kit_with_gradients_and_fallback(name):
    assert testing.check_operator(name, examples=2) > 0


def test_the_kit_adds_the_device():
    seen = []

    @testing.inject_backend_tests()
    class Case(unittest.TestCase):
        def test(self, backend_config):
            seen.append((backend_config.device, is_on_gpu(opreg.Workspace({"x": X}), "x")))

    unittest.defaultTestLoader.loadTestsFromTestCase(Case).run(unittest.TestResult())
    assert set(seen) == {("cpu", False), ("cuda", True)}
    assert [each.device_type for each in hu.device_options] == [0, workspace.GpuDeviceType]


class TestCaffe2Style(hu.HypothesisTestCase):
    @hypothesis.settings(max_examples=6)
    @hypothesis.given(x=hu.tensor(), **hu.gcs)
    def test_exp(self, x, gc, dc):
        exp = core.CreateOperator("Exp", "x", "y")
        self.assertReferenceChecks(gc, exp, [x], lambda x: [np.exp(x)])
        self.assertDeviceChecks(dc, exp, [x], [0])
        self.assertGradientChecks(gc, exp, [x], 0, [0])


# Kernels


def update_case(name, dtype, width, count=40, rows=7):
    """Return inputs, with many duplicates, and the operator's blobs."""
    rng, schema = np.random.default_rng(0), schema_of(name)
    sparse, fused = "Sparse" in name, "Fused" in name
    shapes = {
        "grad": (5 if fused else count if sparse else rows, width),
        "n_z": (rows, width, 2),
        "weights": count,
        "seq_b": 1,
        "grad_sq_sum": 1,
    }
    if "RowWise" in name:
        shapes["moment_2" if "Adam" in name else "moment"] = rows
    given = {
        "lr": np.float32([0.01]),
        "iter": np.int64([3]),
        "indices": rng.integers(0, rows, count),
        "lengths": np.int32([0, count - 9, 9, 0, 0]),
        "last_seen": np.arange(rows) % 3,
    }
    inputs = [port.name for port in schema.inputs[: schema.min_inputs]]
    blobs = {
        x: given[x]
        if x in given
        else rng.uniform(0.5, 1, shapes.get(x, (rows, width))).astype(dtype)
        for x in inputs
    }
    outputs = [port.name.removeprefix("output_") for port in schema.outputs]
    return blobs, name, inputs, outputs


UPDATES = [
    "Adadelta",
    "Ftrl",
    "LarsUpdate",
    "RowWiseAdam",
    "RowWiseSparseAdagradFusedWithSparseLengthsMeanGradient",
    "SmartDecaySparseAdam",
    "SparseAdadelta",
    "SparseAdagradFusedWithSparseLengthsWeightedSumGradient",
    "SparseAdam",
    "SparseFtrl",
    "SparseMomentumSGDUpdate",
    "SparseRmsProp",
    "SparseStorm",
    "SparseWngrad",
]


@pytest.mark.parametrize("name", UPDATES)
def test_updates_apply_duplicates_in_order_at_every_pack_width(name):
    for dtype, width in [(np.float32, 3), (np.float32, 300), (HALVES[0], 264), (HALVES[1], 12)]:
        assert_agree(*update_case(name, dtype, width), weight_decay=0.1)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["Adadelta", "SparseFtrl", "RowWiseSparseAdagrad"])
def test_stochastic_rounding_draws_the_cpus_bits(name, dtype):
    for ours, theirs in on_both(*update_case(name, dtype, 200), stochastic_rounding=1):
        assert np.mean(ours != theirs) < 0.02


@pytest.mark.parametrize(
    ("blob", "value", "message"),
    [
        ("indices", 7, r"has 7 at position 39, which is out of the range \[0, 7\)"),
        ("indices", -1, "has -1 at position 39"),
        ("indices", 2**32, "has 4294967296 at position 39"),
        ("lengths", 1, "must add up to 40, got 41"),
    ],
)
def test_bad_data_raises_with_nothing_written(blob, value, message):
    blobs, *args = update_case("SparseAdadeltaFusedWithSparseLengthsSumGradient", np.float32, 8)
    blobs[blob][-1] = value
    ws = fed(blobs)
    with pytest.raises(opreg.Error, match=message):
        ws.run(op(*args))
    for name, before in blobs.items():
        assert np.array_equal(ws[name], before)


@pytest.mark.parametrize("dtype", [np.float32, *HALVES])
@pytest.mark.parametrize("width", [5, 36, 1064])
def test_lookups(dtype, width):
    rng = np.random.default_rng(0)
    blobs = {
        "table": rng.random((9, width)).astype(dtype),
        "weights": rng.random(14).astype(dtype),
        "indices": rng.integers(0, 9, 14),
        "lengths": np.int32([0, 1, 0, 9, 4, 0]),
        "dy": rng.random((6, width)).astype(dtype),
    }
    assert_agree(blobs, "SparseLengthsWeightedSum", ["table", "weights", "indices", "lengths"], "y")
    assert_agree(blobs, "SparseLengthsMean", ["table", "indices", "lengths"], "y")
    assert_agree(blobs, "SparseLengthsMeanGradient", ["dy", "lengths"], "dx")
    assert_agree(blobs | {"indices": blobs["indices"] - 9}, "Gather", ["table", "indices"], "y")
    with pytest.raises(opreg.Error, match=r"has -10 at position 1, .* \[-9, 9\)"):
        fed(blobs | {"indices": [0, -10]}).run(op("Gather", ["table", "indices"], "y"))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, *HALVES])
def test_elementwise_operators_broadcast(dtype):
    rng = np.random.default_rng(0)
    shapes = {"a": (3, 5, 8), "b": (8,), "c": (3, 1, 1), "d": (5, 8), "odd": (7, 3)}
    blobs = {name: rng.uniform(-4, 4, shape).astype(dtype) for name, shape in shapes.items()}
    for name, inputs in [("Sub", "ab"), ("Mul", "cd"), ("LT", "da"), ("Max", "abcd")]:
        assert_agree(blobs, name, list(inputs), "y")
    assert_agree(blobs, "Abs", "odd", "odd")


@pytest.mark.parametrize("name", ["UniformFill", "GaussianFill", "UniformIntFill", "ConstantFill"])
def test_fills_give_the_cpus_values(name):
    args = {"UniformIntFill": {"min": -5, "max": 90}, "ConstantFill": {"value": 2.5}}
    assert_agree({}, name, [], "y", shape=[3, 345], **args.get(name, {}))


# Placement, copies and fallback


def test_feed_and_fetch_follow_the_scope():
    with core.DeviceScope(GPU):
        workspace.FeedBlob("x", X)
        workspace.FeedBlob("text", b"stays on the host")
    workspace.FeedBlob("mask", X > 0, GPU)
    devices = [workspace.C.Workspace.current._workspace.tensor(x).device for x in workspace.Blobs()]
    assert dict(zip(workspace.Blobs(), devices, strict=True)) == {"mask": 0, "text": -1, "x": 0}
    assert np.array_equal(workspace.FetchBlob("x"), X)
    assert np.array_equal(workspace.FetchBlob("mask"), X > 0)


def test_a_view_is_a_read_only_copy():
    ws = fed({"x": X})
    assert not ws.view("x").flags.writeable
    assert ws["x"].flags.writeable


def test_the_copy_operators():
    ws = fed({"x": X, "z": X}, CPU)
    ws.run([op("CopyCPUToGPU", "x", "y"), op("Sqr", "y", "y"), op("CopyGPUToCPU", "y", "back")])
    ws.run(op("CopyCPUToGPU", "z", "z"))
    assert [is_on_gpu(ws, name) for name in ("x", "y", "back", "z")] == [False, True, False, True]
    assert np.array_equal(ws["back"], X * X)


def test_fallback_copies_and_warns_once():
    ws = fed({"x": X})
    ops = [op("Negative", "x", "y"), op("Transpose", "y", "z"), op("Transpose", "z", "w")]
    with pytest.warns(opreg.OpregWarning, match="Transpose has no CUDA kernel") as caught:
        ws.create_net([*ops, op("Negative", "w", "w")]).run(3)
        ws.run(ops)
    assert len(caught) == 1
    assert is_on_gpu(ws, "w") and np.array_equal(ws["z"], -X.T)


@pytest.mark.parametrize(("blobs", "runs"), [(GPU, CPU), (CPU, GPU), (GPU, GPU)])
def test_a_parameter_is_updated_where_it_lies(blobs, runs):
    ws, other = fed({"w": X, "i": [1], "g": X[:1], "lr": LR}, blobs), opreg.Workspace()
    other.share("w", ws.tensor("w"))
    ws.create_net(op("SparseSGD", ["w", "i", "g", "lr"], "w", on=runs)).run(2)
    assert is_on_gpu(ws, "w") == (blobs is GPU)
    assert np.array_equal(other["w"], [X[0], X[1] - X[0]])


def test_a_net_follows_its_blobs_from_device_to_device():
    ws = fed({"x": X}, CPU)
    nets = [ws.create_net(op("Negative", "x", "y", on=device)) for device in (CPU, GPU)]
    for k, (device, runs_on_gpu) in enumerate(itertools.product([CPU, GPU, CPU], [0, 1, 0])):
        ws.feed("x", X + k, device)
        nets[runs_on_gpu].run(2)
        assert is_on_gpu(ws, "y") == runs_on_gpu and np.array_equal(ws["y"], -X - k)


def test_an_input_that_overlaps_the_parameter_is_read_as_it_was():
    ws = fed({"w": X, "i": [1, 0], "lr": LR})
    ws.run([op("Alias", "w", "g"), op("SparseSGD", ["w", "i", "g", "lr"], "w")])
    assert np.array_equal(ws["g"], X - X[::-1] / 2)


def test_plans_and_conditions_read_values_that_are_on_the_device():
    ws, branch = (
        fed({"x": X, "dims": [3, 2], "zero": np.float32(0), "one": np.float32(1)}),
        core.Net("b"),
    )
    branch.Proto().op.append(op("Reshape", ["x", "dims"], ["y", "old"]))
    ws.run([op("LT", ["zero", "one"], "yes"), op("If", "yes", [], then_net=branch.Proto())])
    assert np.array_equal(ws["y"], X.reshape(3, 2)) and ws["old"].tolist() == [2, 3]


def test_a_counter_counts_on_the_host():
    ws = fed({"a": [4], "b": [4]})
    ws.run([op("Iter", "a", "a"), op("Iter", "b", "b", on=CPU)])
    assert [(ws[x].item(), is_on_gpu(ws, x)) for x in "ab"] == [(5, False), (5, True)]


def test_procedures_read_device_blobs(capfd):
    ws = fed({"x": X})
    ws.run(op("Print", "x", []))
    assert "-4" in "".join(capfd.readouterr()) and is_on_gpu(ws, "x")


def test_a_predictor_runs_a_cuda_model():
    init, net = core.Net("init"), core.Net("net")
    init.ConstantFill([], "w", shape=[3], value=2.0)
    net.AddExternalInput("x")
    net.AddExternalOutput(net.Relu(net.Mul(["x", "w"], "scaled"), "y"))
    init.RunAllOnGPU(), net.RunAllOnGPU()
    (y,) = opreg.Predictor(init.Proto(), net.Proto()).run([X])
    assert np.array_equal(y, np.maximum(2 * X, 0))


def test_save_and_load(tmp_path):
    args = {"db": str(tmp_path / "db"), "db_type": "minidb", "absolute_path": 1}
    fed({"x": X}).run([op("Sqr", "x", "y"), op("Save", "y", [], **args)])
    ws = opreg.Workspace()
    ws.run(op("Load", [], "y", **args))
    assert is_on_gpu(ws, "y") and np.array_equal(ws["y"], X * X)


@pytest.mark.parametrize("names", [[], ["x"]])
def test_load_fills_device_memory_that_is_shared(tmp_path, names):
    args = {"db": str(tmp_path / "db"), "load_all": not names}
    opreg.io.save_weights({"x": X * X}, args["db"], "minidb")
    owner, ws = fed({"x": X}), opreg.Workspace()
    ws.share("x", owner.tensor("x"))
    ws.run(op("Load", [], names, **args))
    assert is_on_gpu(ws, "x") and np.array_equal(owner["x"], X * X)


def test_dlpack_shares_device_memory():
    class Foreign:
        def __dlpack__(self):
            return first.tensor("x").__dlpack__()

    first, second = fed({"x": X}), opreg.Workspace()
    assert first.tensor("x").__dlpack_device__() == (2, 0)
    second.share("x", Foreign())
    second.run(op("Abs", "x", "x"))
    assert is_on_gpu(second, "x") and np.array_equal(first["x"], abs(X))


def test_dlpack_copies_to_the_device_that_is_asked_for():
    tensor = fed({"x": X}).tensor("x")
    assert np.array_equal(np.from_dlpack(tensor, device="cpu"), X)
    with pytest.raises(BufferError, match="needs a copy"):
        np.from_dlpack(tensor, device="cpu", copy=False)


@pytest.mark.skipif(workspace.GetCUDAVersion() > 0, reason="needs the emulation's other stream")
@pytest.mark.parametrize("read", ["Abs", None])
def test_another_librarys_writes_are_waited_for(read):
    ws = fed({"x": X})
    capsule = ws.tensor("x").__dlpack__()
    prototype = ctypes.PYFUNCTYPE(
        ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p
    )
    data = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")[0]
    clear = ctypes.CDLL(devices.library_path()).opreg_clear_elsewhere
    clear(ctypes.c_void_p(data), ctypes.c_size_t(X.nbytes))
    if read:
        ws.run(op(read, "x", "y"))
    assert not ws["y" if read else "x"].any()


@pytest.mark.skipif(workspace.NumGpuDevices() < 2, reason="needs two devices")
def test_two_devices():
    ws, second = fed({"x": X}), core.DeviceOption(workspace.GpuDeviceType, 1)
    ws.run([op("Sqr", "x", "y"), op("Add", ["x", "y"], "z", on=second), op("Negative", "z", "w")])
    assert [ws.device(name).device_id for name in "yzw"] == [0, 1, 0]
    assert np.array_equal(ws["w"], -X - X * X)


def test_a_device_that_is_not_here_warns():
    with pytest.warns(opreg.OpregWarning, match="not available"):
        fed({"x": X}).run(op("Abs", "x", "y", on=core.DeviceOption(workspace.GpuDeviceType, 200)))


def test_workspaces_run_in_parallel_on_one_cache():
    def count(step):
        ws = fed({"x": np.zeros(9, np.float32), "step": np.float32(step)})
        ops = [op("Add", ["x", "step"], "y"), op("Abs", "y", "y2"), op("Abs", "y2", "x")]
        ws.create_net(ops * 3).run(100)
        return set(ws["x"].tolist())

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(count, [1, 2, 3])) == [{300}, {600}, {900}]


def test_out_of_memory_is_an_error_and_empties_the_cache():
    ws = fed({"y": X})
    with pytest.raises(opreg.Error, match="out of memory on cuda:0"):
        ws.run(op("ConstantFill", [], "y", shape=[2**40]))
    ws.run(op("Abs", "y", "y"))
    assert np.array_equal(ws["y"], abs(X))


@pytest.mark.parametrize(
    "build", [optimizer.build_adadelta, optimizer.build_adam, optimizer.build_sgd]
)
def test_training_matches_the_cpu(build):
    def train(device):
        with core.DeviceScope(device):
            model = model_helper.ModelHelper("model")
            table = model.param_init_net.UniformFill([], "table", shape=[20, 8])
            model.AddParameter(table)
            pooled = model.net.SparseLengthsSum([table, "indices", "lengths"], "pooled")
            hidden = brew.fc(model, model.net.Tanh(pooled, "active"), "hidden", 8, 1)
            model.AddGradientOperators([model.net.Sqr(hidden, "error").AveragedLoss([], "loss")])
            build(model, 0.1)
        ws = fed({"indices": [3, 1, 3, 19, 3], "lengths": [2, 3]}, device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ws.run(model.param_init_net)
            ws.create_net(model.net).run(4)
        return ws, {str(each.message).split()[0].removesuffix("Gradient") for each in caught}

    (ours, fallbacks), (theirs, _) = train(GPU), train(CPU)
    assert fallbacks == {"FC", "AveragedLoss"} and is_on_gpu(ours, "table")
    np.testing.assert_allclose(ours["table"], theirs["table"], 1e-4, 1e-5)


@pytest.mark.skipif(workspace.GetCUDAVersion() == 0, reason="PyTorch needs a real GPU")
@pytest.mark.parametrize("sparse", [False, True])
def test_torch_optimizers_take_cuda_tensors(sparse):
    torch = pytest.importorskip("torch")
    import opreg.torch

    def train(device):
        torch.manual_seed(0)
        table = torch.nn.Embedding(50, 16, sparse=sparse).to(device)
        adadelta = opreg.torch.Adadelta(table.parameters())
        for _ in range(3):
            adadelta.zero_grad()
            table(torch.tensor([1, 7, 1], device=device)).square().sum().backward()
            adadelta.step()
        return table.weight.cpu()

    torch.testing.assert_close(train("cuda"), train("cpu"))
