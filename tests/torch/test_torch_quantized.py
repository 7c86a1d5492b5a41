"""Quantized tables, against the float ones that they came from."""

import copy

import pytest
import torch
from torch import nn

import opreg.torch as ours

IDS, OFFSETS = torch.tensor([3, 0, 3, 10, 7, 3, 1, 0]), torch.tensor([0, 3, 3, 7])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def half_a_step(weight, bits):
    return 0.51 * (weight.amax(1) - weight.amin(1)).max().item() / (2**bits - 1) + 2e-3


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("width", [1, 7, 64])
def test_rows_are_within_half_a_step(bits, width):
    table = nn.Embedding(11, width, padding_idx=0)
    small = ours.quantize(table, bits)
    rows = small(IDS.view(2, 4))
    assert (rows - table(IDS.view(2, 4))).abs().max() <= half_a_step(table.weight, bits)
    assert small.weight.nbytes == 11 * (-(-width * bits // 8) + (8 if bits == 8 else 4))
    assert not rows[0, 1].any() and type(table) is nn.Embedding


@pytest.mark.parametrize("bits", [8, 4, 2])
@pytest.mark.parametrize("width", [7, 16])
@pytest.mark.parametrize(
    "options", [{"mode": "sum"}, {"mode": "max"}, {"padding_idx": 3}, {"include_last_offset": True}]
)
def test_bags_pool_the_restored_rows(bits, width, options):
    weight = torch.randn(11, width)
    restored = ours.quantize(nn.Embedding.from_pretrained(weight), bits)(torch.arange(11))
    small = ours.quantize(nn.EmbeddingBag.from_pretrained(weight, **options), bits)
    plain = nn.EmbeddingBag.from_pretrained(restored, **options)
    ids = IDS[:7] if "include_last_offset" in options else IDS
    args = ids, OFFSETS, torch.rand(8) if options.get("mode") == "sum" else None
    torch.testing.assert_close(small(*args), plain(*args))


def test_a_model_keeps_its_ties_hooks_and_norms():
    model = nn.ModuleList([nn.Embedding(11, 8, max_norm=1) for _ in range(2)] + [nn.Linear(8, 11)])
    model[1].weight = model[2].weight = model[0].weight
    model[0].register_forward_hook(lambda module, args, rows: -rows)
    small = ours.quantize(model)
    assert small[0].weight is small[1].weight and torch.equal(small[2].weight, model[2].weight)
    torch.testing.assert_close(small[0](IDS), model[0](IDS), rtol=0, atol=0.01)


def test_a_collection_with_growing_tables_is_served_and_reloaded(tmp_path):
    configs = [
        ours.EmbeddingBagConfig(None, 8, "a", pooling="mean"),
        ours.EmbeddingBagConfig(11, 4, "b"),
    ]
    tables = ours.EmbeddingBagCollection(configs, storage=torch.float16)
    empty = ours.quantize(tables)
    tables({"a": (IDS[:3] << 50, OFFSETS[:1]), "b": (IDS, OFFSETS[:1])})
    small, batch = ours.quantize(tables), {"a": (IDS << 50, OFFSETS), "b": (IDS, OFFSETS)}
    pooled = small(batch).values()
    torch.testing.assert_close(pooled, tables.eval()(batch).values(), rtol=0, atol=0.005)
    assert len(small.embedding_bags.a) == 2
    ours.Checkpoints(tmp_path, small).save(0)
    ours.Checkpoints(tmp_path, empty).load()
    for other in empty, copy.deepcopy(small):
        assert torch.equal(other(batch).values(), pooled)


def test_refusals():
    with pytest.raises(ValueError, match="bits must be 8, 4 or 2"):
        ours.quantize(nn.Embedding(2, 2), 3)
    with pytest.raises(ValueError, match=r"'0': 4-bit rows cannot hold values up to 1e\+06"):
        ours.quantize(nn.Sequential(nn.Embedding.from_pretrained(torch.full((2, 2), 1e6))), 4)
    with pytest.raises(IndexError, match="id 2"):
        ours.quantize(nn.Embedding(2, 2))(torch.tensor([2]))
