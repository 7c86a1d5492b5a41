"""InferenceSession, and what a service needs of a prepared model."""

import pickle

import numpy as np
import pytest
from onnx_models import model_of, normal

import opreg

onnx = pytest.importorskip("onnx")

from opreg.inference.sessions import Session  # noqa: E402
from opreg.onnx import InferenceSession, backend  # noqa: E402

TEXT = """net (float[batch, 3] x, int64[] ids, float[3] w) => (float[batch, 3] a, found)
    <float[3] w = {1, 2, 3}> {
    [scaling] a = Mul (x, w)
    rows = Abs (ids)
    [user_embedding] found = Gather (table, rows)
}"""
FEED = {"x": np.ones((2, 3), np.float32), "ids": np.int64([4])}


def model(text=TEXT):
    return model_of(text, table=normal(5, 2))


def test_a_session_describes_its_model(tmp_path):
    source = model()
    onnx.helper.set_model_props(source, {"labels": "cat dog"})
    onnx.save(source, tmp_path / "model.onnx")
    session = InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    x = ("x", "tensor(float)", ["batch", 3])
    assert session.get_inputs() == [x, ("ids", "tensor(int64)", [])]
    assert session.get_overridable_initializers() == [("w", "tensor(float)", [3])]
    assert session.get_outputs() == [("a", *x[1:]), ("found", "tensor(float)", [])]
    assert session.get_modelmeta().custom_metadata_map == {"labels": "cat dog"}


def test_a_session_returns_the_outputs_that_are_named():
    session = InferenceSession(model().SerializeToString())
    a, found = session.run(None, FEED)
    assert a.tolist() == [[1, 2, 3]] * 2 and found.tolist() == normal(5, 2)[4:].tolist()
    assert [y.shape for y in session.run(["found", "a"], FEED)] == [(1, 2), (2, 3)]
    lists = {"x": [[1, 0.5, 1]], "ids": [0], "w": [2, 2, 2]}
    assert session.run(["a"], lists)[0].tolist() == [[2, 1, 2]]


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["b"], FEED, r"no output 'b'; it gives \['a', 'found'\]"),
        ("a", FEED, "list of outputs' names"),
        (None, {"x": FEED["x"]}, "'ids' is missing"),
        (None, FEED | {"y": 1}, "no input 'y'"),
        (None, FEED | {"x": np.ones((2, 3))}, "'x' must be float32, got float64"),
        (None, FEED | {"ids": [0.5]}, "'ids' must be int64, got float64"),
        (None, FEED | {"x": [[1], [2, 3]]}, "'x' is not a tensor"),
    ],
)
def test_a_wrong_call_is_refused(names, feed, message):
    with pytest.raises(opreg.Error, match=message):
        InferenceSession(model()).run(names, feed)


@pytest.mark.parametrize(
    "options", [{"threads": 0}, {"threads": "2"}, {"providers": ["CUDAExecutionProvider"]}]
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(opreg.Error, match=f"{min(options)} must"):
        InferenceSession(model(), **options)


def test_a_script_for_onnx_runtime_needs_only_another_import():
    ort, source = opreg.onnx, model().SerializeToString()
    options, providers = ort.SessionOptions(), ort.get_available_providers()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for session in (
        ort.InferenceSession(source, options, providers),
        ort.InferenceSession(source, sess_options=options, provider_options=None),
    ):
        assert session.run(["a"], FEED, run_options=None)[0].tolist() == [[1, 2, 3]] * 2
    options.intra_op_num_threads = -1
    with pytest.raises(opreg.Error, match=r"threads must .* got -1"):
        ort.InferenceSession(source, options)
    with pytest.raises(AttributeError, match="optimized_model_filepath"):
        options.optimized_model_filepath = "saved.onnx"


def test_threads_are_set_for_the_sessions_calls_alone(monkeypatch):
    seen, feed, usual = [], Session.feed, opreg.get_num_threads()
    monkeypatch.setattr(
        Session, "feed", lambda *a: seen.append(opreg.get_num_threads()) or feed(*a)
    )
    InferenceSession(model(), threads=usual + 1).run(None, FEED)
    assert seen == [usual + 1] and opreg.get_num_threads() == usual


IN_A_LOOP = """net (float[batch, 3] x, int64[] ids) => (found) {
    once = Constant <value_int = 1> ()
    found = Loop (once, "") <body = step (i, on) => (on, row) {
        [user_embedding] row = Gather (table, ids)
    }>
}"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TEXT, "INDICES \\('rows'\\) has 7.*name: 'user_embedding'"),
        (TEXT.replace("[user_embedding]", ""), "computing: 'found'"),
        (IN_A_LOOP, "name: 'user_embedding'"),
    ],
    ids=["named", "unnamed", "nested"],
)
@pytest.mark.parametrize("method", ["run", "profile"])
def test_an_error_names_the_node_and_its_values(text, expected, method):
    call = getattr(InferenceSession(model(text)), method)
    with pytest.raises(opreg.Error, match="(?s)" + expected) as caught:
        call(*[None] * (method == "run"), FEED | {"ids": np.int64([7])})
    assert "@" not in str(caught.value)


def test_a_profile_names_the_nodes():
    timings = InferenceSession(model()).profile(FEED)
    assert [each.node for each in timings] == ["scaling", "rows", "user_embedding"]


def test_outputs_can_be_pickled():
    outputs = backend.prepare(model()).run(FEED | {"x": np.ones((20_000, 3), np.float32)})
    copy = pickle.loads(pickle.dumps(outputs))
    assert copy["a"].tolist() == copy.a.tolist() == copy[0].tolist() == outputs.a.tolist()
