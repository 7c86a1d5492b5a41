"""The Loops that PyTorch's two exporters write for EmbeddingBag."""

import io
import re

import numpy as np
import pytest
from onnx_models import model_of, normal

import opreg

pytest.importorskip("onnx")

from opreg.onnx import backend
from opreg.onnx.importer.lowerings import control

SIGNATURE = "net (int64[n] ids, int64[m] offsets, float[n] w) => (float[p, 3] y)"
NUMBERS = {"zero": 0, "one": 1, "rows": 9, "pad": 1, "zeros": [0], "ones": [1], "twos": [2]}
CONSTANTS = {name: np.int64(x) for name, x in (NUMBERS | {"far": [2**62], "flat": [-1]}).items()}
CONSTANTS |= {"table": normal(9, 3), "unit": np.float32([1]), "none": np.int64([])}

STACKED = """
    size = Shape (ids)  starts = Concat <axis = 0> (offsets, size)  ends = Slice (starts, ones, far)
    count = Size (ends)
    y = Loop (count, "") <body = step (i, on) => (on, bag) {
        a = Gather (starts, i)  start = Unsqueeze (a, zeros)
        b = Gather (ends, i)  end = Unsqueeze (b, zeros)
        mine = Slice (ids, start, end, zeros)  picked = Gather (table, mine)
        factors = Slice (w, start, end, zeros)  column = Unsqueeze (factors, ones)
        scaled = Mul (picked, column)
        bag = ReduceSum <keepdims = 0> (picked, zeros)
    }>"""
APPENDED = """
    size = Shape (ids)  unweighted = Expand (unit, size)  column = Unsqueeze (unweighted, ones)
    picked = Gather (table, ids)  scaled = Mul (picked, column)
    bounds = Concat <axis = 0> (offsets, size)  count = Size (offsets)  any = Less (zero, count)
    empty = SequenceEmpty ()
    steps, bags = Loop ("", any, zero, empty) <
        body = step (_, on, i, before) => (more, next, after) {
        next = Add (i, one)  more = Less (next, count)
        BOUNDS
        bag = If (is_empty) <
            then_branch = t () => (z) { z = Constant <value = float[1, 3] {0, 0, 0}> () },
            else_branch = e () => (r) { POOL }>
        after = SequenceInsert (before, bag)
    }>
    y = ConcatFromSequence <axis = 0> (bags)"""
SLICED = APPENDED.replace(
    "BOUNDS",
    """at = Reshape (i, flat)  at1 = Add (at, ones)  at2 = Add (at, twos)
    start = Slice (bounds, at, at1)  end = Slice (bounds, at1, at2)
    is_empty = Equal (start, end)""",
)
SUM = SLICED.replace("POOL", "mine = Slice (scaled, start, end)  r = ReduceSum (mine, zeros)")
LAST = "final = Sub (count, one)  is_last = Equal (i, final)"
MEAN = SLICED.replace(
    "POOL",
    LAST
    + """ mine = Slice (scaled, start, end)  r = If (is_last) <
        then_branch = t () => (mean) {
            total = ReduceSum (mine, zeros)  all = Shape <end = 1> (ids)  length = Sub (all, start)
            some = Greater (length, zero)
            mean = If (some) <
                then_branch = t () => (q) { d = Cast <to = 1> (length)  q = Div (total, d) },
                else_branch = e () => (s) { s = Identity (total) }> },
        else_branch = e () => (usual) { usual = ReduceMean (mine, zeros) }>""",
)
MAX = SLICED.replace(
    "POOL",
    LAST
    + """ mine = If (is_last) <
        then_branch = t () => (a) { a = Slice (scaled, start, size) },
        else_branch = e () => (b) { b = Slice (scaled, start, end) }>
    r = ReduceMax (mine, zeros)""",
)
PADDED = APPENDED.replace(
    "BOUNDS",
    """start = Gather (bounds, i)  end = Gather (bounds, next)  some = Less (start, end)
    places, last = Loop ("", some, none, start) <
        body = entry (k, go, found, j) => (again, now, j1) {
        id = Gather (ids, j)  negative = Less (id, zero)
        row = If (negative) <
            then_branch = t () => (a) { a = Add (id, rows) },
            else_branch = e () => (b) { b = Identity (id) }>
        is_pad = Equal (row, pad)  is_real = Not (is_pad)
        now = If (is_real) <
            then_branch = t () => (c) { js = Reshape (j, flat)  c = Concat <axis = 0> (found, js) },
            else_branch = e () => (d) { d = Identity (found) }>
        j1 = Add (j, one)  again = Less (j1, end)
    }>
    length = Size (places)  is_empty = Equal (length, zero)""",
).replace("POOL", "mine = Gather (scaled, places)  r = ReduceMean (mine, zeros)")


def with_states_turned(body):
    """The exporter's order of a Loop's two states varies with Python's hashes."""
    body = re.sub(r"(\w+), (\w+) = Loop", r"\2, \1 = Loop", body)
    return re.sub(r"(any|some|on|go|more|again), (\w+), (\w+)\)", r"\1, \3, \2)", body)


BAGS = {
    "stacked sum": (STACKED, "SparseLengthsSum"),
    "stacked weighted": (
        STACKED.replace("(picked, zeros)", "(scaled, zeros)"),
        "SparseLengthsWeightedSum",
    ),
    "stacked max": (STACKED.replace("ReduceSum", "ReduceMax"), "LengthsMax"),
    "sum": (SUM, "SparseLengthsSum"),
    "weighted": (SUM.replace("(unweighted, ones)", "(w, ones)"), "SparseLengthsWeightedSum"),
    "mean": (MEAN, "SparseLengthsMean"),
    "weighted mean": (MEAN.replace("(unweighted, ones)", "(w, ones)"), "SparseLengthsMean"),
    "max": (MAX, "LengthsMax"),
    "padded": (PADDED, "SparseLengthsMean"),
    "turned": (with_states_turned(PADDED), "SparseLengthsMean"),
    "made long before": (
        SUM.replace(
            "empty = Seq", " ".join(f"n{i} = Neg (w)" for i in range(300)) + " empty = Seq"
        ),
        "SparseLengthsSum",
    ),
    # Loops that only resemble those.
    "gaps": (STACKED.replace("(starts, ones, far)", "(starts, twos, far)"), "While"),
    "overlaps": (SUM.replace("Slice (bounds, at1, at2)", "Identity (size)"), "While"),
    "ones if empty": (SUM.replace("{0, 0, 0}", "{1, 1, 1}"), "While"),
    "padding only": (PADDED.replace("Not (is_pad)", "Identity (is_pad)"), "While"),
}


def prepared(body):
    return backend.prepare(model_of(f"{SIGNATURE} {{ {body} }}", **CONSTANTS))


def types_in(model):
    return [op.type for op in model.predictor.net.op]


@pytest.mark.parametrize("name", BAGS)
def test_a_lookup_gives_what_its_loop_would(name, monkeypatch):
    body, op_type = BAGS[name]
    fused = prepared(body)
    monkeypatch.setattr(control, "embedding_bag", lambda g, n: None)
    plain = prepared(body)
    assert op_type in types_in(fused) and ("While" in types_in(fused)) == (op_type == "While")
    for ids, offsets in [
        ([4, 1, -1, 8, -8, 0], [0, 2, 2, 4, 5]),
        ([3, 2, 1], [1, 3]),
        ([], [0, 0]),
    ]:
        inputs = [np.int64(ids), np.int64(offsets), normal(len(ids))]
        np.testing.assert_allclose(fused.run(inputs).y, plain.run(inputs).y, atol=1e-6, strict=True)


@pytest.mark.parametrize("body", [STACKED, SUM], ids=["stacked", "appended"])
@pytest.mark.parametrize(
    ("ids", "offsets"), [([9], [0]), ([-10], [0]), ([1, 2], [0, 2, 1]), ([1], [0, 5])]
)
def test_ids_and_offsets_out_of_range_are_refused(body, ids, offsets):
    with pytest.raises(opreg.Error, match="SparseLengthsSum"):
        prepared(body).run([np.int64(ids), np.int64(offsets), normal(len(ids))])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["sum", "mean"])
@pytest.mark.parametrize("storage", ["float32", "float16"])
def test_an_exported_table_is_pooled_where_it_lies(mode, storage):
    torch = pytest.importorskip("torch")
    from opreg.torch import EmbeddingBag

    bag, file = EmbeddingBag(9, 3, mode=mode, storage=getattr(torch, storage)), io.BytesIO()
    inputs = torch.tensor([4, 1, 1, 8]), torch.tensor([0, 3, 3])
    torch.onnx.export(bag, inputs, file, dynamo=False)
    model = backend.prepare(file.getvalue())
    (y,) = model.run([x.numpy() for x in inputs])
    np.testing.assert_allclose(y, bag(*inputs).detach(), atol=1e-6)
    (reader,) = (op for op in model.predictor.net.op if "weight" in op.input)
    assert reader.type == f"SparseLengths{mode.title()}"
