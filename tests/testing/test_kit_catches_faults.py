"""Operators with planted faults. Each must fail the kit, and its mended twin must pass."""

import itertools

import numpy as np
import pytest

import opreg
from opreg.errors import OpregWarning
from opreg.testing import Case, CheckFailure, check_operator, invariant, record
from opreg.testing.records import covering_operator, records_of

FAULTS = []


def planted(message):
    """The function registers an operator, faulty or not, and returns its record's parts."""

    def add(build):
        FAULTS.append(pytest.param(build, message, id=build.__name__))
        return build

    return add


def leaky(x):
    return np.where(x > 0, x, x / 4).astype(x.dtype)


def cases(d):
    return Case(d.tensor())


@planted("the gradient of x:")
def leaky_relu_gradient_from_the_wrong_variable(name, faulty):
    operator = opreg.register_operator(name)(leaky)
    operator.gradient(
        lambda x, y, dy: np.where((dy if faulty else x) > 0, dy, dy / 4).astype(dy.dtype)
    )
    return cases, leaky


@planted("the gradient of x:")
def gradient_of_the_right_shape_and_wrong_values(name, faulty):
    operator = opreg.register_operator(name)(lambda x: np.sin(x))
    operator.gradient(lambda x, y, dy: dy * np.cos(x + 0.001 if faulty else x))
    return cases, np.sin


@planted("the gradient of x:")
def wrong_gradient_of_a_second_output(name, faulty):
    operator = opreg.register_operator(name, outputs=2)(lambda x: (np.sin(x), -x))
    operator.gradient(lambda x, y, z, dy, dz: dy * np.cos(x) + (dz if faulty else -dz))
    return cases, lambda x: (np.sin(x), -x)


@planted("the gradient of x is float64")
def gradient_of_another_dtype(name, faulty):
    operator = opreg.register_operator(name)(leaky)
    operator.gradient(
        lambda x, y, dy: dy * np.where(x > 0, 1, 0.25).astype(float if faulty else dy.dtype)
    )
    return cases, leaky


@planted("the second-order gradient")
def second_order_gradient_that_drops_a_term(name, faulty):
    backward = opreg.register_operator(name)(lambda x: np.sin(x)).gradient(
        lambda x, y, dy: dy * np.cos(x)
    )
    backward.gradient(
        lambda x, y, dy, dx, ddx: (None if faulty else -ddx * dy * y, None, ddx * np.cos(x))
    )
    return cases, np.sin


@planted("output 0: .* elements differ")
def sparse_update_that_skips_the_last_index(name, faulty):
    def update(table, indices, rows, count=None):
        result = table.astype(np.float64)
        np.add.at(result, indices[:count], rows[:count])
        return result.astype(table.dtype)

    def draw(d):
        table, count = d.tensor((d.size(1), d.width())), d.size()
        return Case(table, d.indices(count, len(table)), d.tensor((count, table.shape[1])))

    opreg.register_operator(name)(lambda t, i, r: update(t, i, r, -1 if faulty else None))
    return draw, update


@planted(r"output 0: 2 of \d+ elements differ")
def average_pooling_wrong_only_at_the_padded_border(name, faulty):
    def pool(x, count_padding=False):
        sums, counts = (
            np.convolve(each, np.ones(3), "same") for each in (x.astype(float), np.ones(len(x)))
        )
        return (sums / (3 if count_padding else counts)).astype(x.dtype)

    opreg.register_operator(name)(lambda x: pool(x, faulty))
    return lambda d: Case(d.tensor(d.size(8, 30))), pool


@planted("is inf")
def float16_overflow(name, faulty):
    def norm(x):
        squares = np.square(x if faulty else x.astype(np.float64))
        return np.sqrt(squares.sum(dtype=np.float64)).astype(x.dtype)

    opreg.register_operator(name)(norm)
    return cases, lambda x: np.sqrt((x * x).sum())


@planted("inferred as")
def wrong_inferred_shape(name, faulty):
    opreg.register_operator(name)(lambda x: x.T).inference(lambda x: x if faulty else x[::-1])
    return cases, np.transpose


@planted("is float64, expected float32")
def wrong_dtype(name, faulty):
    opreg.register_operator(name)(lambda x: x.astype(float if faulty else x.dtype))
    return cases, lambda x: x


@planted("differ")
def wrong_on_one_instruction_set(name, faulty):
    first = opreg.instruction_sets()[0]
    opreg.register_operator(name)(
        lambda x: -x if faulty and opreg.get_instruction_set() == first else x
    )
    return cases, lambda x: x


@planted("on 3 threads")
def depends_on_the_thread_count(name, faulty):
    opreg.register_operator(name)(
        lambda x: np.nextafter(x, 9) if faulty and opreg.get_num_threads() == 3 else x
    )
    return cases, lambda x: x


@planted("raised ValueError")
def fails_on_empty_tensors(name, faulty):
    opreg.register_operator(name)(lambda x: x.max() if faulty else x.max(initial=-np.inf))
    return cases, lambda x: x.max(initial=-np.inf)


NUMBERS = itertools.count()


def register(build, faulty):
    name = f"TestPlanted{next(NUMBERS)}"
    draw, reference = build(name, faulty)
    record(name, draw)(reference)
    return name


@pytest.mark.filterwarnings("ignore:overflow", "ignore:the gradient of")
@pytest.mark.parametrize(("build", "message"), FAULTS)
def test_the_fault_is_caught(build, message):
    assert check_operator(register(build, faulty=False)) > 0
    with pytest.raises(CheckFailure, match=message):
        check_operator(register(build, faulty=True))


def test_a_record_of_halves_alone_still_has_its_gradient_checked():
    opreg.register_operator("TestHalfSine", gradient=lambda x, y, dy: dy)(lambda x: np.sin(x))
    record("TestHalfSine", cases, dtypes=["float16"])(np.sin)
    with pytest.raises(CheckFailure, match="the gradient of x:"):
        check_operator("TestHalfSine")


def test_a_failure_is_shrunk_and_can_be_reproduced():
    opreg.register_operator("TestOffByOne")(lambda x: x + 1)
    record("TestOffByOne", cases)(lambda x: x)
    with pytest.raises(
        CheckFailure, match=r"2 of 2 elements differ; the worst, at \[\d\]"
    ) as caught:
        check_operator("TestOffByOne")
    script = {}
    exec(str(caught.value).split("\n\n")[1], script)
    assert np.array_equal(script["ws"]["y0"], script["ws"]["x"] + 1)


@pytest.mark.parametrize(
    "build", [wrong_gradient_of_a_second_output, second_order_gradient_that_drops_a_term]
)
def test_the_script_of_a_wrong_gradient_fails_until_it_is_mended(build):
    faulty, mended = register(build, faulty=True), register(build, faulty=False)
    with pytest.raises(CheckFailure) as caught:
        check_operator(faulty)
    script = str(caught.value).split("\n\n")[1]
    with pytest.raises(CheckFailure, match="gradient of x:"):
        exec(script, {})
    exec(script.replace(faulty, mended), {})


def test_a_gradient_is_known_by_its_declaration_and_not_by_its_name():
    for name in ("TestNamed", "TestNamedGradient"):
        opreg.register_operator(name)(lambda x: x)
    opreg.register_operator("TestDeclared", gradient=lambda x, y, dy: dy)(lambda x: x)
    record(["TestNamed", "TestDeclared"], cases)(lambda x: x)
    assert covering_operator("TestNamedGradient") is None
    assert covering_operator("TestDeclaredGradient") == "TestDeclared"
    assert covering_operator("ReluGradient") == "Relu"


@pytest.mark.parametrize(
    ("kind", "draw", "function", "message"),
    [
        (record, cases, lambda x: None, "the reference returned nothing"),
        (record, cases, lambda x: x[9, 9, 9, 9, 9], "the record raised IndexError"),
        (record, lambda d: d.tensor(), lambda x: x, "must draw a Case, got ndarray"),
        (invariant, cases, lambda outputs, x: outputs[0] != x, "the invariant does not hold"),
    ],
)
def test_a_faulty_record_does_not_pass(kind, draw, function, message):
    name = f"TestPlanted{next(NUMBERS)}"
    opreg.register_operator(name)(lambda x: x)
    kind(name, draw)(function)
    with pytest.raises(CheckFailure, match=message):
        check_operator(name)


def test_a_failure_names_the_inputs_as_the_function_does():
    scaled = opreg.register_operator("TestScaled")(lambda signal, gain: signal * gain)
    scaled.gradient(lambda signal, gain, y, dy: (dy * gain, dy))
    record("TestScaled", lambda d: Case(d.tensor([2]), d.tensor([2])))(np.multiply)
    with pytest.raises(CheckFailure, match=r"(?s)the gradient of gain.*\nsignal = np"):
        check_operator("TestScaled")
    assert records_of("Gather")[0].input_names(2) != ["x0", "x1"]


def test_a_skipped_gradient_is_reported_unless_the_record_waives_it():
    for name, wrt in (("TestForgotten", None), ("TestWaived", [])):
        opreg.register_operator(name)(leaky)
        record(name, cases, dtypes=["float64"], wrt=wrt)(leaky)
    with pytest.warns(OpregWarning, match="gradient of TestForgotten was not checked") as warned:
        assert check_operator("TestForgotten", 1) > 0 and check_operator("TestWaived", 1) > 0
    assert len(warned) == 1


def test_a_notebook_cell_can_be_mended_and_run_again():
    cell = (
        "@opreg.register_operator('TestCell', dtypes=['float64'])\n"
        "def scaled(x): return x * FACTOR\n"
        "scaled.gradient(lambda x, y, dy: dy * FACTOR)\n"
        "@opreg.testing.record('TestCell')\n"
        "def reference(x): return x * FACTOR\n"
    )
    for factor in "23":
        exec(cell.replace("FACTOR", factor), {"__name__": "__main__", "opreg": opreg})
        assert check_operator("TestCell", 1) > 0
    assert opreg.ops.TestCell(np.ones(1)) == 3


def test_a_record_needs_a_name():
    with pytest.raises(TypeError, match="operator's name"):
        record(leaky)
