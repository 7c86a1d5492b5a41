"""What a model's inputs may be: their sizes, and values that override their defaults."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx_models import model_of, normal, run

import opreg

pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator

from opreg.onnx import backend, import_model

SCALED = model_of("net (float[1, n, 3] x) => (float[1, n, 3] y) { y = Mul (x, w) }", w=normal(3))


def test_every_fixed_axis_but_the_first_is_checked():
    assert run(SCALED, normal(5, 2, 3))[0].shape == (5, 2, 3)
    for model in backend.prepare(SCALED), opreg.Predictor(*import_model(SCALED)):
        with pytest.raises(opreg.Error, match=r"'x' must have size 3 on axis 2, .* \[5, 2, 1\]"):
            model.run([normal(5, 2, 1)])
    assert backend.prepare(SCALED, free_axes=True).run([normal(5, 2, 1)]).y.shape == (5, 2, 3)


def test_a_scalar_has_one_element():
    model = model_of("net (float x, float[] any) => (float[] y) { y = Add (x, any) }")
    assert run(model, np.float32(1), normal(2, 3))[0].shape == (2, 3)
    with pytest.raises(opreg.Error, match="'x' must have 0 dimensions"):
        run(model, normal(3), normal(2, 3))


@pytest.mark.parametrize(
    "body",
    [
        "y = Sum (x, b)",
        "y = Mean (b, x, b)",
        "y = LayerNormalization <axis = 0> (x, b)",
        "slope = Abs (x)  y = PRelu (x, slope)",
        """y = Loop (two, "", x) <body = step (i, on, float[1, 2, 1, 1] a) => (on, next) {
            next = Sum (a, b) }>""",
    ],
)
def test_nothing_is_specialised_on_the_first_axis(body):
    weights, x = {"b": normal(1, 2, 1, 1), "two": np.int64(2)}, normal(3, 2, 1, 1)
    model = model_of(f"net (float[1, 2, 1, 1] x) => (float[1, 2, 1, 1] y) {{ {body} }}", **weights)
    if "Loop" in body:
        expected = x + 2 * weights["b"]
    else:
        (expected,) = ReferenceEvaluator(model).run(None, {"x": x})
    assert_allclose(run(model, x)[0], expected, atol=1e-5)


NEAREST = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


@pytest.mark.parametrize(
    ("declared", "body", "default", "value"),
    [
        ("float", "c = Clip (x, p)  y = Add (c, p)", np.float32(0), np.float32(-1)),
        ("float", "a = Abs (x)  y = Pow (a, p)", np.float32(2), np.float32(3)),
        ("float[2, 2, 1, 1]", "y = Conv (x, p)", normal(2, 2, 1, 1), -normal(2, 2, 1, 1)),
        (
            "float[1, 2, 1, 1]",
            "n = Neg (p)  y = Add (x, n)",
            normal(1, 2, 1, 1),
            normal(3, 2, 1, 1),
        ),
        ("int64[n]", "y = Reshape (x, p)", np.int64([-1]), np.int64([2, -1])),
        (
            "float[4]",
            f"y = Resize <{NEAREST}> (x, , p)",
            np.float32([1, 1, 2, 2]),
            np.float32([1, 1, 1, 4]),
        ),
    ],
)
def test_an_input_overrides_its_default_for_one_call(declared, body, default, value):
    text = f"net (float[1, 2, 2, 2] x, {declared} p) => (float[] y) {{ {body} }}"
    model, x = model_of(text, p=default), normal(1, 2, 2, 2)
    prepared, reference = backend.prepare(model), ReferenceEvaluator(model)
    for fed in {"x": x}, {"x": x, "p": value}, {"x": x}:
        assert_allclose(prepared.run(fed).y, reference.run(None, fed)[0], atol=1e-5)
    named = backend.prepare(model, inputs=["x", "p"])
    assert_array_equal(named.run([x, value]).y, prepared.run({"x": x, "p": value}).y)
    with pytest.raises(opreg.Error, match="'p' must be"):
        prepared.run({"x": x, "p": value.astype(np.float64)})


@pytest.mark.parametrize(
    ("body", "value"),
    [
        ("c = Clip (x, p)  y = Add (c, p)", np.float32(0)),
        ("r = Reshape (x, p)  y = Expand (r, p)", np.int64([2])),
    ],
)
def test_an_initializer_that_is_built_in_cannot_be_fed(body, value):
    model = model_of(f"net (float[2] x) => (float[2] y) {{ {body} }}", p=value)
    with pytest.raises(opreg.Error, match="no input 'p'"):
        backend.prepare(model, inputs=["x", "p"])


def test_unknown_keywords_are_refused():
    for function in backend.prepare, backend.is_compatible:
        with pytest.raises(TypeError, match="optimise"):
            function(SCALED, optimise=False)
    with pytest.raises(TypeError, match="outputs"):
        backend.prepare(SCALED).run([normal(1, 1, 3)], outputs=["y"])


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    "width, index, node, cause",
    [(4, 0, "scaling", "broadcast"), (3, 9, "picking", "9")],
)
def test_an_error_names_the_node(optimize, width, index, node, cause):
    text = """net (float[n, m] x, int64[k] i) => (float[k, m] y) {
        copy = Identity (x)
        [scaling] scaled = Mul (copy, w)
        [picking] y = Gather (scaled, i)
    }"""
    model = backend.prepare(model_of(text, w=normal(3)), optimize=optimize)
    with pytest.raises(opreg.Error, match=rf"(?s){cause}.*name: '{node}'"):
        model.run([normal(2, width), np.int64([index])])
