"""What the elementwise records cannot say: accuracy, tiling, exactness and messages."""

import math

import ml_dtypes
import numpy as np
import pytest
from running import each_backend, run

import opreg
from opreg import core
from opreg.testing import backends

rng = np.random.default_rng(0)


def special(dtype):
    edges = {"float32": [1e-40, 88.5, 89.2, 3e38], "float64": [1e-310, 709.5, 710.3, 1.7e308]}
    values = np.array([0, 1, 0.5, 2, 3, 1e30, np.inf, np.nan, *edges[dtype]], dtype)
    return np.concatenate([values, -values])


def samples(dtype):
    limits = [1.2, 20, np.log(np.finfo(dtype).max) * 1.06, 2e5]
    groups = [special(dtype), np.frombuffer(rng.bytes(80_000), dtype), np.arange(3000) * np.pi / 2]
    groups += [rng.uniform(-limit, limit, 10_000) for limit in limits]
    return np.concatenate([group.astype(dtype) for group in groups])


SAMPLES = {dtype: samples(dtype) for dtype in ("float32", "float64")}
WIDER = {"float32": np.float64, "float64": np.longdouble}
each_float = pytest.mark.parametrize("dtype", SAMPLES)
FUNCTIONS = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Cbrt": np.cbrt,
    "Erf": lambda x: np.vectorize(math.erf)(x.astype(float)),
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Softplus": lambda x: np.logaddexp(0, x),
}


def assert_within_ulps(actual, exact, ulps):
    rounded = exact.astype(actual.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite])
    errors = abs(actual[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))
    assert errors.max() <= ulps, (errors.max(), exact[finite][errors.argmax()])


@each_backend
@each_float
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_five_ulps_everywhere(name, dtype, backend):
    x = SAMPLES[dtype]
    with backend.active(), np.errstate(all="ignore"):
        assert_within_ulps(run(name, x), FUNCTIONS[name](x.astype(WIDER[dtype])), 5)


@each_backend
@each_float
def test_pow_is_accurate_and_has_the_special_cases_of_c(dtype, backend):
    edges, x, near_one = special(dtype), SAMPLES[dtype], rng.uniform(0.5, 2, 10_000)
    whole_range = rng.uniform(-1, 1, 10_000) * np.log(np.finfo(dtype).max) / np.log(near_one)
    bases = [np.repeat(edges, edges.size), x, near_one, near_one]
    exponents = [np.tile(edges, edges.size), x[::-1], rng.uniform(-120, 120, 10_000), whole_range]
    with backend.active(), np.errstate(all="ignore"):
        a, b = (np.concatenate(each).astype(dtype) for each in (bases, exponents))
        assert_within_ulps(run("Pow", a, b), a.astype(WIDER[dtype]) ** b.astype(WIDER[dtype]), 1)


@each_backend
@each_float
def test_whole_powers_are_exact(dtype, backend):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(a, b, a**b) for a in range(-999, 1000) for b in range(54) if abs(a**b) <= limit]
    a, b, power = np.array(cases, dtype).T
    with backend.active():
        np.testing.assert_array_equal(run("Pow", a, b), power)
        np.testing.assert_array_equal(run("Pow", a * a, exponent=0.5), abs(a))


@each_backend
@each_float
@pytest.mark.parametrize("name", ["Floor", "Ceil", "Round"])
def test_rounding_is_exact(name, dtype, backend):
    last_half = 2 ** np.finfo(dtype).nmant - 0.5
    x = np.concatenate([SAMPLES[dtype], np.array([*np.arange(-8, 8, 0.25), last_half], dtype)])
    with backend.active(), np.errstate(all="ignore"):
        np.testing.assert_array_equal(run(name, x), getattr(np, name.lower())(x))


@pytest.mark.parametrize("name", ["Relu", "Clip", "Sigmoid", "Gelu", "Mish", "Elu", "Sign"])
def test_activations_keep_nan(name):
    assert np.isnan(run(name, np.float32([np.nan]))).all()


@pytest.mark.parametrize("backend", [backends.ONE_THREAD, backends.SEVERAL_THREADS], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int8"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((5003,), ()),
        ((1700, 3), (3,)),
        ((1700, 3), (1700, 1)),
        ((5, 2500), (2500,)),
        ((3, 5, 1100), (5, 1)),
        ((9, 7, 7, 7), (7, 1, 1)),
        ((300, 1), (300,)),
        ((11, 1, 30, 1), (13, 1, 9)),
        ((4, 700, 5), (700, 1)),
    ],
)
def test_broadcasting_across_tiles(a, b, dtype, backend):
    a, b = (rng.integers(-60, 60, shape).astype(dtype) for shape in (a, b))
    with backend.active():
        np.testing.assert_array_equal(run("Sub", a, b), a - b)
        np.testing.assert_array_equal(run("Max", b, a, -b, b), np.maximum(a, abs(b)))
        np.testing.assert_array_equal(run("Where", b > 0, b, a), np.where(b > 0, b, a))


@each_backend
@each_float
@pytest.mark.parametrize("width", [16, 17, 49, 1100])
def test_a_value_for_each_row_on_either_side_and_in_place(width, dtype, backend):
    rows, values = (rng.uniform(1, 2, shape).astype(dtype) for shape in ((5, 7, width), (7, 1)))
    workspace = opreg.Workspace({"rows": rows, "values": values})
    with backend.active():
        workspace.run(core.CreateOperator("Div", ["values", "rows"], "quotients"))
        workspace.run(core.CreateOperator("Sub", ["rows", "values"], "rows"))
    np.testing.assert_array_equal(workspace["quotients"], values / rows)
    np.testing.assert_array_equal(workspace["rows"], rows - values)


def test_clip_gradient_stops_at_limits_that_float16_cannot_hold():
    x, limits = np.float16([-1, 0, 1]), {"min": -0.1, "max": 0.1}
    dx = run("ClipGradient", run("Clip", x, **limits), np.ones_like(x), **limits)
    assert dx.tolist() == [0, 1, 0]


def test_sum_of_halves_rounds_once():
    parts = [np.float16([2048])] + [np.float16([1])] * 4
    assert run("Sum", *parts) == 2052


def test_sum_in_place_of_a_later_input():
    workspace = opreg.Workspace({"a": np.ones(3000), "b": np.full(3000, 10.0)})
    workspace.run(core.CreateOperator("Sum", ["a", "a", "b", "b"], "b"))
    assert (workspace["b"] == 22).all()


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint32", "uint64"])
def test_equality_tells_neighbouring_large_integers_apart(dtype):
    top = np.iinfo(dtype).max
    a, b = np.array([top, top], dtype), np.array([top, top - 1], dtype)
    assert run("EQ", a, b).tolist() == [True, False]
    assert run("GT", a, b).tolist() == [False, True]


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_overflow_wraps(dtype):
    lowest, minus_one = np.array([np.iinfo(dtype).min], dtype), np.array([-1], dtype)
    assert run("Div", lowest, minus_one) == run("Abs", lowest) == lowest
    assert run("Mod", lowest, minus_one) == 0
    assert run("Add", lowest, minus_one) == np.iinfo(dtype).max
    assert run("LeftShift", minus_one, lowest) == 0
    assert run("RightShift", lowest, np.array([100], dtype)) == -1


def test_pow_of_mixed_types_has_the_type_of_its_base():
    assert run("Pow", np.int64([3, 2, -1]), np.int32([39, -1, -3])).tolist() == [3**39, 0, -1]
    assert run("Pow", np.int32([9]), np.float32([0.5])).tolist() == [3]
    assert run("Pow", np.float32([-1.5]), np.uint64([3])).tolist() == [-3.375]


def test_cast_of_floats_beyond_int32_wraps():
    x = np.float32([-2.9, 2**32 + 512, np.nan])
    assert run("Cast", x, to="int32").tolist() == [-2, 512, 0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_cast_to_half_rounds_to_nearest_even_at_every_exponent(instruction_set, dtype):
    around_ties = np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | around_ties).view(np.float32)
    got, nan = run("Cast", x, to=np.dtype(dtype).name), np.isnan(x)
    with np.errstate(over="ignore", invalid="ignore"):
        assert np.isnan(got[nan]).all()
        np.testing.assert_array_equal(got[~nan].view("u2"), x[~nan].astype(dtype).view("u2"))


def test_axis_str_names_a_dimension():
    x, bias = np.zeros((2, 3, 4, 3)), np.arange(3.0)
    assert (run("Add", x, bias, broadcast=1, axis_str="C") == bias[:, None, None]).all()
    assert (run("Add", x, bias, broadcast=1, axis_str="C", order="NHWC") == bias).all()


def test_div_gradient_takes_the_three_inputs_of_older_nets():
    dc, a, b = rng.uniform(1, 2, (4, 3)), rng.uniform(1, 2, (4, 3)), rng.uniform(1, 2, 3)
    older = run("DivGradient", b, a / b, dc, outputs=2)
    for got, expected in zip(older, (dc / b, (-dc * a / b**2).sum(0)), strict=True):
        np.testing.assert_allclose(got, expected)


@pytest.mark.parametrize("x", [np.float32([0.1, -3e38, np.inf]), np.int64([-(2**63), 7])])
def test_cast_through_strings_loses_nothing(x):
    np.testing.assert_array_equal(run("CastLike", run("Cast", x, to="string"), x), x)


@pytest.mark.parametrize(
    ("op_type", "dtype", "factor"),
    [
        ("NegateGradient", "float32", -1),
        ("FloatToHalf", "float32", 1),
        ("HalfToFloat", "float16", 1),
    ],
)
def test_gradients_that_finite_differences_cannot_check(op_type, dtype, factor):
    net = core.Net("net")
    y = getattr(net, op_type)("x", "y")
    gradients = net.AddGradientOperators({y: net.Copy(y, "seed")})
    workspace = opreg.Workspace({"x": np.array([1.5, -2], dtype)})
    workspace.run(net)
    assert workspace[gradients["x"]].dtype == dtype
    assert (workspace[gradients["x"]] == factor * workspace["x"]).all()


def test_rrelu_slopes_are_uniform():
    _, slopes = run("RReLU", -np.ones(20_000), outputs=2, lower=0.25, upper=0.75)
    assert abs(np.histogram(slopes, 5, (0.25, 0.75))[0] - 4000).max() < 400


MATRIX = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    ("op_type", "inputs", "args", "message"),
    [
        ("Add", [MATRIX, MATRIX.T], {}, r"'x1'.*\[3, 2\] does not broadcast with.*'x0'.*\[2, 3\]"),
        ("Add", [MATRIX, MATRIX[0]], {"axis": 1}, "need broadcast=1"),
        ("Add", [MATRIX, MATRIX[0]], {"broadcast": 1, "axis": 0}, r"\[3\].*\[2, 3\] from axis 0"),
        ("Sum", [MATRIX, MATRIX[0]], {}, r"must have the shape of.*\[2, 3\], got \[3\]"),
        ("Div", [np.int32([1, 2]), np.int32([1, 0])], {}, "by zero.*position 1"),
        ("Mod", [np.int32([1])], {"divisor": 0}, "'divisor' must not be 0"),
        ("Pow", [MATRIX], {}, "'exponent'"),
        ("Glu", [MATRIX], {}, "must be even"),
        ("ReluGradient", [MATRIX, MATRIX.T], {}, "must have the shape of"),
        ("SquareRootDivide", [MATRIX, np.int32([1, -4])], {}, "negative value -4 at position 1"),
        ("Bucketize", [MATRIX], {"boundaries": [2.0, 1.0]}, "must be sorted"),
        ("Cast", [np.array([b"1", b"one"], object)], {"to": "int32"}, "element 1 .* int32"),
    ],
)
def test_mistakes_are_named(op_type, inputs, args, message):
    with pytest.raises(RuntimeError, match=message):
        run(op_type, *inputs, **args)
