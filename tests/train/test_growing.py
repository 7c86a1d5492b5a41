"""Growing and mapped tables in nets."""

import os

import numpy as np
import pytest

import opreg
from opreg import brew, core, distributed, optimizer
from opreg.initializers import ExternalInitializer
from opreg.model_helper import ModelHelper

BATCHES = [np.random.default_rng(k).integers(8 + 4 * k, size=12) for k in range(10)]
LENGTHS = np.array([5, 0, 7], np.int32)
BUILDERS = ["sgd", "adagrad", "adam", "adadelta", "ftrl", "storm"]


def finish(model, pooled, builder, **options):
    model.AddGradientOperators([model.Sqr(model.Add([pooled, "target"], broadcast=1))])
    rate = [] if builder == "ftrl" else [0.1]
    getattr(optimizer, f"build_{builder}")(model, *rate, **options)
    return model


def growing(builder="adam", folder=None, **options):
    optimizer.reset_optimizer_instance_count()
    model = ModelHelper("growing")
    pooled = brew.growing_embedding(model, "ids", "t", 4, "lengths", folder=folder, **options)
    return finish(model, pooled, builder, folder=folder)


def started(model, **blobs):
    ws = opreg.Workspace({"lengths": LENGTHS, "target": np.ones(1, np.float32), **blobs})
    ws.run(model.param_init_net)
    return ws


def train(ws, model, batches):
    for ids in batches:
        ws["ids"] = ids
        ws.run(model.net)


def read(ws, ids):
    model = ModelHelper("serving", init_params=False)
    brew.growing_embedding(model, "ids", "t", 4, is_test=True)
    train(ws, model, [ids])
    return ws["t"]


@pytest.mark.parametrize("builder", BUILDERS)
def test_it_trains_as_a_fixed_table(builder):
    model = growing(builder, weight_init=("ConstantFill", {"value": 0.25}))
    ws = started(model)
    train(ws, model, [ids << 40 for ids in BATCHES])
    fixed = ModelHelper("fixed")
    table = fixed.create_param("w", [50, 4], ExternalInitializer())
    finish(fixed, fixed.SparseLengthsSum([table, "ids", "lengths"]), builder)
    expected = started(fixed, w=np.full((50, 4), 0.25, np.float32))
    train(expected, fixed, BATCHES)
    seen = np.unique(BATCHES)
    np.testing.assert_allclose(read(ws, seen << 40), expected["w"][seen], rtol=1e-5)
    assert len(model.Proto().op) - len(fixed.Proto().op) == 1 + sum(
        op.type == "GrowRows" for op in model.Proto().op
    )


def test_unknown_ids_read_zeros_and_reused_rows_start_afresh():
    model = growing("adagrad", admit_after=2, max_rows=1)
    used, new = started(model), started(model)
    train(used, model, [np.array([1] * 11 + [8]), np.array([2] * 11 + [9])])
    train(new, model, [np.array([2] * 11 + [9])])
    assert np.array_equal(used["t_w"], new["t_w"])
    assert read(used, np.array([1, 2, 8])).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("mapped", [False, True])
def test_save_and_load_resume_bit_for_bit(tmp_path, mapped):
    model = growing(admit_after=2, max_rows=14, folder=tmp_path / "rows" if mapped else None)
    whole, resumed, path = started(model), started(model), str(tmp_path / "saved")
    names = list(whole)
    train(whole, model, BATCHES[:4])
    whole.run(core.CreateOperator("Save", names, [], db=path, absolute_path=1))
    resumed.run(core.CreateOperator("Load", [], names, db=path, absolute_path=1))
    for ws in whole, resumed:
        train(ws, model, BATCHES[4:])
    assert np.array_equal(whole["t_w"], resumed["t_w"]) and len(whole["t_w"]) == 15
    assert not mapped or len(os.listdir(tmp_path / "rows")) == 6


def test_a_large_table_moves_once_and_then_grows_in_place():
    rows = np.arange(2**21, dtype=np.float32).reshape(-1, 8)
    ws, addresses = opreg.Workspace({"w": rows}), set()
    for row in range(len(rows), len(rows) + 3):
        ws["fresh"] = np.array([[row, 0]])
        ws.run(core.CreateOperator("GrowRows", ["w", "fresh"], "w"))
        addresses.add(ws.view("w").ctypes.data)
    assert len(addresses) == 1 and np.array_equal(ws["w"][1:-3], rows[1:])


def test_uses_that_would_mix_up_rows_are_refused():
    model = growing()
    with pytest.raises(opreg.Error, match="looked up already"):
        brew.growing_embedding(model, "more", "t", 4)
    with pytest.raises(opreg.Error, match="another row on each rank"):
        distributed.parallelize(model)
