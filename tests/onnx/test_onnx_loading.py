"""Reading an ONNX model: its external data, and the errors for one that is refused."""

import numpy as np
import pytest
from onnx_models import model_of, normal, residual_network, run

import opreg

pytest.importorskip("onnx")

from opreg.onnx import backend, import_model


def save_with_external_weight(folder, **entries):
    model = model_of("net (float[2] x) => (float[2] y) { y = Add (x, w) }")
    weight = model.graph.initializer.add(name="w", dims=[2], data_type=1, data_location="EXTERNAL")
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.fixture
def folder(tmp_path):
    """A model's folder, with the same data within it and beside it."""
    (tmp_path / "model").mkdir()
    for path in ("outside.bin", "model/inside.bin"):
        np.float32([1, 2, 3]).tofile(tmp_path / path)
    (tmp_path / "model/link.bin").symlink_to(tmp_path / "outside.bin")
    np.float32([1, 2, 3]).tofile(tmp_path / "linked.bin")
    (tmp_path / "model/hard.bin").hardlink_to(tmp_path / "linked.bin")
    (tmp_path / "model/up").symlink_to(tmp_path)
    return tmp_path / "model"


def test_external_data(folder):
    path = save_with_external_weight(folder, location="inside.bin", offset=4, length=8)
    assert run(path, np.zeros(2, np.float32))[0].tolist() == [2, 3]
    with pytest.raises(opreg.Error, match="import the model by its path"):
        import_model(path.read_bytes())


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("../outside.bin", {}, "outside the model's folder"),
        ("{}/outside.bin", {}, "outside the model's folder"),
        ("link.bin", {}, "outside the model's folder"),
        ("up/outside.bin", {}, "outside the model's folder"),
        ("hard.bin", {}, "a hard link"),
        ("missing.bin", {}, "not a file"),
        ("inside.bin", {"offset": 8}, "does not have 8 bytes at offset 8"),
        ("inside.bin", {"offset": -4}, "does not have 8 bytes at offset -4"),
        ("inside.bin", {"length": 12}, "needs 8 bytes, but its length is 12"),
    ],
)
def test_bad_external_data(folder, location, entries, message):
    path = save_with_external_weight(folder, location=location.format(folder.parent), **entries)
    with pytest.raises(opreg.Error, match=rf"model\.onnx: cannot read the tensor 'w'.*{message}"):
        import_model(path)


def test_unsupported_operators_are_listed_together():
    model = model_of("""net (float[1, 1, 1] x, bool c) => (float[n] y) {
        a = own.Mystery (x)
        b = TensorScatter (a, a, a)
        r = RNN <clip = 1.0> (x, x, x)
        y = If (c) <
            then_branch = t () => (u) { u = StringConcat (b, b) },
            else_branch = e () => (v) { v = Cast <to = 17> (r) }>
    }""", 24)  # fmt: skip
    with pytest.raises(opreg.Error) as caught:
        import_model(model)
    assert str(caught.value).endswith(
        ": own.Mystery, RNN (clip), StringConcat, Cast (float8e4m3fn tensors)"
    )
    assert not backend.is_compatible(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu (z)", r"Relu \(computing \['y'\]\): 'z' is read, but"),
        ("y = Add (x)", "number of inputs must be at least 2, got 1"),
        ("y = Concat (x, x)", "the attribute 'axis' is required"),
        ("y = Softmax <axis = 1.5> (x)", "'axis' must be of type INT"),
        ("y = Relu <slope = 1> (x)", "has no attribute 'slope'"),
        ("y = Relu (x)  y = Neg (x)", "defines 'y' more than once"),
        ('y = Einsum <equation = "i->j"> (x)', "labels of the result"),
        ("y = OneHot <axis = -99> (x, x, x)", "axis -99 is out of range"),
        ("y = own.Forever (x)", "nest more than 48 deep"),
        ("i = Constant <value = int64[1, 1] {2}> ()  y = GatherND (x, i)", "out of range"),
        ("y = ConcatFromSequence <axis = 0> (x)", "expected a sequence, got a tensor"),
        ("s = SequenceConstruct (x)  y = Relu (s)", "expected a tensor, got a sequence"),
        ("y = SequenceConstruct (x)", "does not support: sequence values as outputs"),
        (
            "t = Concat <axis = 0> (x, x)  s = SequenceConstruct (x, t)"
            "y = ConcatFromSequence <axis = 0, new_axis = 1> (s)",
            "its tensors differ in shape",
        ),
        ("k = Constant <value_ints = [3]> ()  y, i = TopK (x, k)", "k exceeds"),
    ],
)
def test_invalid_models(body, message):
    model = model_of(f"""net (float[2] x) => (float[2] y) {{ {body} }}
        <domain: "own", opset_import: ["own" : 1]> Forever (x) => (y) {{ y = own.Forever (x) }}""")
    with pytest.raises(opreg.Error, match=message):
        run(model, normal(2))


def test_functions_that_expand_too_far_are_refused_before_any_is_lowered(monkeypatch):
    header = '<domain: "own", opset_import: ["own" : 1]>'
    doubling = (
        f"F{i} (x) => (y) {{ a = own.F{i + 1} (x)  y = own.F{i + 1} (a) }}" for i in range(30)
    )
    model = model_of(
        header.join(["net (float[2] x) => (float[2] y) { y = own.F0 (x) }", *doubling])
    )
    monkeypatch.delattr("opreg.onnx.importer.scopes.Scope.lower_graph")
    with pytest.raises(opreg.Error, match="more than 1000000 nodes"):
        import_model(model)


def test_versions_from_the_future_are_refused():
    text = "net (float[2] x) => (float[2] y) { y = Relu (x) }"
    with pytest.raises(opreg.Error, match="opset is 99, but the onnx package knows only up to"):
        import_model(model_of(text, 99))
    model = model_of(text)
    model.ir_version = 99
    with pytest.raises(opreg.Error, match="IR version is 99"):
        import_model(model)


def test_invalid_files_and_inputs(tmp_path):
    with pytest.raises(opreg.Error, match="not an ONNX model"):
        import_model(b"\xff" * 9)
    with pytest.raises(opreg.Error, match=r"absent\.onnx: No such file"):
        import_model(tmp_path / "absent.onnx")
    prepared = backend.prepare(residual_network())
    with pytest.raises(opreg.Error, match="'x' must be float32, got float64"):
        prepared.run([np.zeros((1, 4, 3, 3))])
    with pytest.raises(opreg.Error, match="'x' must have 4 dimensions"):
        prepared.run([normal(4, 3, 3)])
