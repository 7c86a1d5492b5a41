"""Imported loops, branches, scans and the sequences that they carry."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import model_of, normal, run

import opreg
from opreg import Workspace, core
from opreg.graph.dataflow import all_operators
from opreg.testing.tolerances import assert_same

pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator

from opreg.onnx import backend, import_model

FIBONACCI = """net (int64 count, float limit) => (float a, float[n, 1] history) {
    one = Constant <value_float = 1.0> ()
    yes = Constant <value = bool {1}> ()
    a, b, history = Loop (count, yes, one, one) <
        body = step (i, on, p, q) => (more, q, sum, float[1] row) {
        sum = Add (p, q)
        more = Less (sum, limit)
        axes = Constant <value_ints = [0]> ()
        row = Unsqueeze (p, axes)
    }>
}"""


@pytest.mark.parametrize("first_condition", ["yes", '""'])
def test_a_loop_stops_at_its_count_or_its_condition(first_condition):
    prepared = backend.prepare(model_of(FIBONACCI.replace("yes,", f"{first_condition},")))
    for count, limit, steps in [(9, 1e9, 9), (0, 1e9, 0), (99, 10, 5), (1, 1e9, 1)]:
        numbers = np.float32([1, 1, 2, 3, 5, 8, 13, 21, 34, 55])
        last, history = prepared.run([np.int64(count), np.float32(limit)])
        assert last == numbers[steps]
        assert_same(history, numbers[:steps, None], "the result")


def test_a_loop_swaps_and_grows_states_and_holds_an_if():
    model = model_of("""net (int64 count, float[n] x, float[m] y) => (float[p] u, float[q] v) {
        u, v = Loop (count, "", x, y) <body = step (i, on, a, b) => (on, b, next) {
            two = Constant <value_int = 2> ()
            parity = Mod (i, two)
            odd = Cast <to = 9> (parity)
            next = If (odd) <
                then_branch = t () => (longer) { longer = Concat <axis = 0> (a, x) },
                else_branch = e () => (same) { same = Identity (a) }>
        }>
    }""")
    u, v = run(model, np.int64(4), np.float32([1]), np.float32([2, 3]))
    assert (u.tolist(), v.tolist()) == ([1], [2, 3, 1, 1])


def test_scan_follows_axes_and_directions():
    model = model_of("""net (float[2] first, float[2, n] x) => (float[2] total, float[2, n] sums) {
        total, sums = Scan (first, x) <
            num_scan_inputs = 1, scan_input_axes = [-1], scan_input_directions = [1],
            scan_output_axes = [1], scan_output_directions = [1],
            body = step (before, column) => (after, after) { after = Add (before, column) }>
    }""")
    x = normal(2, 37)
    total, sums = run(model, np.zeros(2, np.float32), x)
    assert_allclose(sums, x[:, ::-1].cumsum(1)[:, ::-1], rtol=1e-6)
    assert_array_equal(total, sums[:, 0])


def test_an_embedding_bag_gathers_a_sequence_in_a_loop():
    """As PyTorch writes it."""
    text = """net (int64[n] ids, int64[m] offsets) => (float[p, 3] y) {
        one = Constant <value_ints = [1]> ()
        zero = Constant <value_ints = [0]> ()
        rows = Gather (table, ids)
        bounds = Shape (offsets)
        count = Sub (bounds, one)
        none = SequenceEmpty ()
        bags = Loop (count, "", none) <body = step (i, on, before) => (on, after) {
            at = Reshape (i, one)
            next = Add (at, one)
            start = Gather (offsets, at)
            end = Gather (offsets, next)
            mine = Slice (rows, start, end)
            bag = ReduceSum (mine, zero)
            after = SequenceInsert (before, bag)
        }>
        y = ConcatFromSequence <axis = 0> (bags)
    }"""
    prepared, ids = backend.prepare(model_of(text, table=normal(9, 3))), np.int64([4, 1, 1, 8, 0])
    for offsets in [0, 2, 2, 5], [0, 5]:
        bags = [normal(9, 3)[each].sum(0) for each in np.split(ids, offsets[1:-1])]
        assert_allclose(prepared.run([ids, np.int64(offsets)]).y, bags, atol=1e-6)
    with pytest.raises(opreg.Error, match="the sequence is empty"):
        prepared.run([ids, np.int64([0])])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("split", [np.int64(2), np.int32([1, 0, 4])], ids=["size", "sizes"])
def test_a_sequence_is_split_edited_and_joined(axis, split):
    text = f"""net (float[a, b, c] x, int64 at) => (float[d, e, f] y, float[g, h, i] item) {{
        parts = SplitToSequence <axis = {axis}> (x, split)
        item = SequenceAt (parts, at)
        others = SequenceErase (parts, at)
        front = Constant <value_int = 0> ()
        moved = SequenceInsert (others, item, front)
        y = ConcatFromSequence <axis = {axis}> (moved)
    }}"""
    prepared = backend.prepare(model_of(text, split=split))
    x = np.moveaxis(normal(5, 2, 3), 0, axis)
    for at in 0, 1, -1:
        parts = np.split(x, [1, 1] if split.ndim else [2, 4], axis)
        item = parts.pop(at)
        y, got = prepared.run([x, np.int64(at)])
        assert_same(got, item, "the result")
        assert_same(y, np.concatenate([item, *parts], axis), "the result")
    with pytest.raises(opreg.Error, match="SequenceAt: the position is out of range"):
        prepared.run([x, np.int64(3)])


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
def test_a_sequence_is_mapped_chosen_and_stacked(axis):
    text = f"""net (double[a, b, c] x, bool negate) => (double[d, e, f] y) {{
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)
        chosen = If (negate) <
            then_branch = t () => (negated) {{
                negated = SequenceMap (parts) <body = each (double[a, c] p) => (double[a, c] q) {{
                    q = Neg (p)
                }}>
            }},
            else_branch = e () => (same) {{ same = Identity (parts) }}>
        y = ConcatFromSequence <axis = {axis}, new_axis = 1> (chosen)
    }}"""
    prepared, x = backend.prepare(model_of(text)), normal(2, 3, 4, dtype=np.float64)
    for negate in True, False:
        expected = np.moveaxis(-x if negate else x, 1, axis)
        assert_same(prepared.run([x, np.bool_(negate)]).y, expected, "the result")


def looped(body):
    """A loop whose body makes the sequence `new` from `old`, a vector `item` and a flag `odd`."""
    return model_of(f"""net (int64 count, float[1] x) => (float[n] y) {{
        two = Constant <value_int = 2> ()
        last = Constant <value_int = -1> ()
        yes = Constant <value = bool {{1}}> ()
        first = SequenceConstruct (x)
        all = Loop (count, yes, first) <body = step (i, on, old) => (on, new) {{
            number = CastLike (i, x)
            item = Add (x, number)
            parity = Mod (i, two)
            odd = Cast <to = 9> (parity)
            {body}
        }}>
        y = ConcatFromSequence <axis = 0> (all)
    }}""")


def either(then, otherwise):
    return f"""If (odd) <then_branch = t () => (a) {{ a = {then} }},
        else_branch = e () => (b) {{ b = {otherwise} }}>"""


def twice(body):
    return f"Loop (two, yes, old) <body = inner (j, go, a) => (go, b) {{ {body} }}>"


APPENDS = {
    "once": "new = SequenceInsert (old, item)",
    "twice": "mid = SequenceInsert (old, item)  new = SequenceInsert (mid, x)",
    "at_the_length": "end = SequenceLength (old)  new = SequenceInsert (old, item, end)",
    "with_a_read": "p = SequenceAt (old, last)  q = Add (p, item)  new = SequenceInsert (old, q)",
    "sometimes": f"new = {either('SequenceInsert (old, item)', 'Identity (old)')}",
    "either_way": f"""mid = {either("SequenceInsert (old, item)", "SequenceInsert (old, x)")}
        new = SequenceInsert (mid, item)""",
    "in_an_inner_loop": f"mid = {twice('b = SequenceInsert (a, item)')}"
    "new = SequenceInsert (mid, x)",
}
# Each reads a sequence after another has been made from it.
FORKS = {
    "fork": "new = SequenceInsert (old, item)  other = SequenceInsert (old, x)",
    "second_of_a_fork": "other = SequenceInsert (old, x)  new = SequenceInsert (old, item)",
    "fork_after_a_branch": f"""new = {either("SequenceInsert (old, item)", "Identity (old)")}
        other = SequenceInsert (old, x)""",
    "fork_in_a_branch": f"""new = SequenceInsert (old, item)
        other = {either("SequenceInsert (old, x)", "Identity (old)")}""",
    "fork_after_a_loop": f"new = {twice('b = SequenceInsert (a, item)')}"
    "other = SequenceInsert (old, x)",
    "replaced_in_a_branch": "new = "
    + either("SequenceInsert (old, item)", "SequenceConstruct (x)"),
    "replaced_in_a_loop": f"other = {twice('b = SequenceConstruct (item)')}"
    "new = SequenceInsert (old, item)",
}


@pytest.mark.parametrize("body", (APPENDS | FORKS).values(), ids=APPENDS | FORKS)
def test_a_sequence_that_grows_in_a_loop(body):
    prepared = backend.prepare(looped(body))
    # ONNX's reference wraps the position after the last tensor round to the front.
    reference = ReferenceEvaluator(looped(body.replace("item, end)", "item)")))
    for count in 8, 1, 0:
        fed = {"count": np.array(count), "x": np.float32([0.5])}
        assert_same(prepared.run(fed).y, reference.run(None, fed)[0], "y")


@pytest.mark.parametrize("body", APPENDS.values(), ids=APPENDS)
def test_appending_in_a_loop_copies_no_earlier_tensor(body):
    init_net, net = import_model(looped(body))
    workspace = Workspace({"count": np.int64(200), "x": np.float32([1])})
    workspace.run([*init_net.op, *net.op])
    inside = list(all_operators(op for op in net.op if op.type == "While"))[1:]
    large = [op for op in inside for y in op.output if y in workspace and workspace[y].size > 50]
    # A buffer is written in place, and is joined to itself when it is full.
    assert {op.type for op in large} <= {"ScatterAssign", "Concat", "If", "While"}
    assert all(op.input[:2] == [*op.output] * 2 for op in large if op.type == "Concat")
    assert large


def assert_gradient_matches_differences(model, inputs, name):
    init_net, predict_net = import_model(model)
    net, workspace = core.Net(predict_net), Workspace(inputs)
    gradient = net.AddGradientOperators([net.SumSqrElements("y", "loss")])[name]
    workspace.run(init_net)
    x, created, losses = workspace[name], workspace.create_net(net), []
    direction = normal(*x.shape, dtype=x.dtype)
    for step in 1e-2, -1e-2, 0:
        workspace[name] = x + step * direction
        created.run()
        losses.append(workspace["loss"])
    slope = np.sum(workspace[gradient] * direction)
    assert_allclose(slope, (losses[0] - losses[1]) / 2e-2, rtol=5e-3, atol=1e-6)
    return net, workspace


@pytest.mark.parametrize("body", (APPENDS | FORKS).values(), ids=APPENDS | FORKS)
def test_a_sequence_that_grows_in_a_loop_has_a_gradient(body):
    inputs = {"count": np.int64(5), "x": np.float32([0.5])}
    assert_gradient_matches_differences(looped(body), inputs, "x")


SCANNED = """net (double[2] first, double[2, n] x) => (double[2, n] y) {
    last, y = Scan (first, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
        scan_output_axes = [1],
        body = step (before, column) => (after, double[2] row) {
            product = MatMul (w, before)
            total = Add (product, column)
            after = Tanh (total)
            row = Mul (after, before)
        }>
}"""


@pytest.mark.parametrize("name", ["first", "x", "w"])
@pytest.mark.parametrize("steps", [0, 1, 6])
def test_a_scan_has_gradients(name, steps):
    inputs = {"first": normal(2, dtype=float), "x": normal(2, steps, dtype=float)}
    assert_gradient_matches_differences(
        model_of(SCANNED, w=normal(2, 2, dtype=float)), inputs, name
    )


def test_the_gradient_of_a_scan_copies_no_sequence_in_its_passes():
    inputs = {"first": normal(2, dtype=float), "x": normal(2, 100, dtype=float)}
    model = model_of(SCANNED, w=normal(2, 2, dtype=float) / 4)
    net, workspace = assert_gradient_matches_differences(model, inputs, "x")
    _, backward = (op for op in net.Proto().op if op.type == "While")
    passes = backward.arg[0].n.op
    large = [op for op in passes if any(np.size(workspace[y]) >= 200 for y in op.output)]
    assert [op.type for op in large] == ["BatchGatherAdd"]
    # The stack's gradient has shrunk again by now, as the stack grew. Only a branch copies it.
    (unstack,) = (op for op in passes if op.type == "ScatterAssignGradient")
    assert [op for op in passes if unstack.input[0] in [*op.input, *op.output]] == [unstack]
    assert all(op.input[0] == op.output[0] for op in (*large, unstack))
