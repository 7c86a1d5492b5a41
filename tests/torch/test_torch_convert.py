"""Converted models, and what PyTorch's tools do with them."""

import copy
import io
import os
import runpy
import subprocess
import sys

import onnxruntime
import pytest
import torch
from paths import PROGRAMS, ROOT
from torch import nn
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import opreg
import opreg.torch as ours
from opreg.torch._gradients import PendingGradient

IDS = torch.tensor([[3, 0, 3], [9, 7, 1]])
each_storage = pytest.mark.parametrize("storage", [None, torch.float16])


class Zeroed(nn.Embedding):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.bag, self.single, self.top = (
            nn.EmbeddingBag(10, 4),
            nn.Embedding(10, 4),
            nn.Linear(4, 1),
        )
        self.bag.weight.data = self.bag.weight.data.half().float()
        self.single.weight = self.bag.weight

    def forward(self, ids):
        return self.top(self.bag(ids) * self.single(ids[:, 0]))


def assert_trains_as_pytorch(model):
    plain = Model()
    for each in (model, plain):
        each(IDS).square().sum().backward()
    torch.testing.assert_close(model(IDS), plain(IDS))
    grad = next(model.parameters()).grad
    assert grad.is_sparse
    torch.testing.assert_close(grad.to_dense(), plain.bag.weight.grad)


@each_storage
def test_convert_keeps_keys_parameters_and_ties(storage):
    model = Model()
    keys, weight, address = list(model.state_dict()), model.bag.weight, model.bag.weight.data_ptr()
    assert ours.convert(ours.convert(model), storage) is model
    assert (type(model.bag), type(model.single)) == (ours.EmbeddingBag, ours.Embedding)
    assert list(model.state_dict()) == keys and model.bag.weight is model.single.weight is weight
    assert (weight.data_ptr() == address, weight.dtype) == (not storage, storage or torch.float32)
    model.load_state_dict(Model().state_dict())
    assert_trains_as_pytorch(model)


def test_subclasses_are_converted_unless_they_have_a_forward():
    computed = nn.utils.parametrizations.weight_norm(nn.Embedding(3, 2))
    model = ours.convert(nn.ModuleList([Zeroed(3, 2), Doubled(3, 2), computed]))
    assert [isinstance(each, ours.Embedding) for each in model] == [True, False, False]
    file = io.BytesIO()
    torch.save(model[0], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert isinstance(loaded, Zeroed) and isinstance(copy.deepcopy(loaded), ours.Embedding)


def test_a_table_tied_to_another_layer_stays_float32_and_dense():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
    model[1].weight = model[0].weight
    with pytest.warns(opreg.OpregWarning, match=r"'0' stays torch\.float32"):
        ours.convert(model, torch.float16)
    model(IDS).sum().backward()
    assert not model[0].weight.grad.is_sparse and not model[0].sparse


def test_a_table_of_integers_keeps_its_type():
    table = nn.Embedding.from_pretrained(torch.tensor([[2049], [10**6]]))
    assert ours.convert(table, torch.float16)(torch.tensor([0, 1])).tolist() == [[2049], [10**6]]


def test_a_refused_conversion_changes_nothing():
    model = nn.ModuleList(
        [nn.Embedding(2, 2), nn.Embedding.from_pretrained(torch.full((2, 2), 1e6))]
    )
    with pytest.raises(ValueError, match=r"float16 cannot hold a table with values up to 1e\+06"):
        ours.convert(model, torch.float16)
    with pytest.raises(ValueError, match="storage must be"):
        ours.convert(model, torch.int8)
    assert (type(model[0]), model[0].weight.dtype) == (nn.Embedding, torch.float32)


@each_storage
def test_copies_and_pickles_train(storage):
    model, file = ours.convert(Model(), storage), io.BytesIO()
    result = model(IDS)
    torch.save(model, file)
    assert_trains_as_pytorch(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert_trains_as_pytorch(copy.deepcopy(model))
    result.sum().backward()
    assert model.bag.weight.grad.is_sparse


@each_storage
def test_inference_mode(storage):
    model = ours.convert(Model(), storage)
    with torch.inference_mode():
        torch.testing.assert_close(model(IDS.clone()), Model()(IDS))
    assert_trains_as_pytorch(model)


@each_storage
def test_compile(storage):
    torch.compiler.reset()
    compiled = torch.compile(ours.convert(Model(), storage), backend="aot_eager")
    assert_trains_as_pytorch(compiled)
    assert type(compiled.bag.weight.grad) is PendingGradient
    whole = torch.compile(ours.convert(Model(), storage), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        torch.testing.assert_close(whole(IDS), Model()(IDS))


@each_storage
@pytest.mark.parametrize("strict", [False, True])
def test_export(storage, strict):
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    model = ours.convert(Model(), storage)
    program = torch.export.export(model, (IDS,), dynamic_shapes=shapes, strict=strict)
    torch.testing.assert_close(program.module()(IDS.repeat(2, 1)), Model()(IDS.repeat(2, 1)))


@each_storage
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(storage, dynamo, tmp_path):
    path = str(tmp_path / "model.onnx")
    torch.onnx.export(
        ours.convert(Model(), storage).eval(), (IDS,), path, input_names=["ids"], dynamo=dynamo
    )
    (result,) = onnxruntime.InferenceSession(path).run(None, {"ids": IDS.flip(0).numpy()})
    torch.testing.assert_close(torch.from_numpy(result), Model()(IDS.flip(0)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_traces_and_refuses_to_script():
    model = ours.convert(Model())
    torch.testing.assert_close(torch.jit.trace(model, IDS)(IDS.flip(0)), Model()(IDS.flip(0)))
    with pytest.raises(TypeError, match="cannot be scripted"):
        torch.jit.script(model)


def test_vmap_and_fx():
    table = ours.Embedding(10, 4)
    torch.testing.assert_close(torch.vmap(table)(IDS), table(IDS))
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(table))(IDS), table(IDS))


@each_storage
def test_dispatch_modes_see_the_lookups(storage):
    model = ours.convert(Model(), storage)
    torch.testing.assert_close(make_fx(model)(IDS)(IDS.flip(0)), Model()(IDS.flip(0)))
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert model(IDS).shape == (2, 1)


def test_forward_mode_derivatives():
    with forward_ad.dual_level():
        weight = forward_ad.make_dual(torch.zeros(10, 1), torch.arange(10.0)[:, None])
        rows = torch.func.functional_call(ours.Embedding(10, 1), {"weight": weight}, IDS)
        assert forward_ad.unpack_dual(rows).tangent[..., 0].tolist() == IDS.tolist()


def test_a_collection_is_exported_and_saved():
    tables, file = ours.EmbeddingBagCollection([ours.EmbeddingBagConfig(10, 4, "a")]), io.BytesIO()
    features = {"a": (IDS[0], torch.tensor([0, 1]))}
    torch.export.save(torch.export.export(tables, (features,)), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    torch.testing.assert_close(loaded(features)["a"], tables(features)["a"])


@pytest.mark.parametrize("assign", [False, True])
def test_a_float32_checkpoint_fills_a_half_model_made_on_no_device(assign):
    with torch.device("meta"):
        model = ours.convert(nn.Sequential(nn.Embedding(10, 4)), torch.float16)
    model = model if assign else model.to_empty(device="cpu")
    model.load_state_dict({"0.weight": torch.ones(10, 4)}, assign=assign)
    with pytest.raises(ValueError, match="float16 cannot hold"):
        model.load_state_dict({"0.weight": torch.full((10, 4), 1e6)}, assign=assign)
    assert model[0].weight.dtype == torch.float16
    torch.testing.assert_close(model(IDS), torch.ones(2, 3, 4))


@each_storage
def test_a_cast_reaches_the_results_and_the_gradients(storage):
    models = ours.convert(Model(), storage), Model()
    for model in models:
        model(IDS).sum().backward()
        model.double()(IDS).sum().backward()
    torch.testing.assert_close(*(model(IDS) for model in models))
    torch.testing.assert_close(*(m.bag.weight.grad.to_dense() for m in models), atol=1e-6, rtol=0)


def test_a_half_table_moves_with_its_gradient():
    model = ours.convert(Model(), torch.float16)
    model(IDS).sum().backward()
    grad = model.to("meta").bag.weight.grad
    assert (grad.is_meta, grad.dtype) == (True, torch.float32)


def test_compiled_autograd():
    with compiled_autograd._enable(torch.compile(backend="eager")):
        assert_trains_as_pytorch(ours.convert(Model()))


@pytest.mark.parametrize("program", ["data_parallel", "hogwild"])
def test_several_processes(program, tmp_path):
    command = [sys.executable, PROGRAMS / "torch_processes.py", program, tmp_path]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    assert subprocess.check_output(command, env=env, text=True, timeout=120).endswith("agreed\n")


def test_the_recommender_example_learns_as_much_with_opreg():
    results = runpy.run_path(str(ROOT / "examples/recommender.py"))["main"](
        ["--rows=20000", "--epochs=1"]
    )
    assert results.pop("served in 2 bits") > 0.85
    assert len(results) == 5 and min(results.values()) > max(0.88, results["PyTorch"] - 0.005)
