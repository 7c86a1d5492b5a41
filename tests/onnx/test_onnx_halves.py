"""Models in float16 and bfloat16, which are computed in float32 between their edges."""

import ml_dtypes
import numpy as np
import pytest
from onnx_models import model_of, normal, run

from opreg import Workspace, core
from opreg.testing.tolerances import assert_same

onnx = pytest.importorskip("onnx")

from opreg.onnx import backend, import_model  # noqa: E402

SQUARES = {
    "node": "s = Mul (x, x)",
    "constant": "two = Constant <value_float = 2.0> ()  h = Cast <to = 10> (two)  s = Pow (x, h)",
    "cast_like": "w = Cast <to = 1> (x)  m = Mul (w, w)  s = CastLike (m, x)",
    "function": "s = own.Square (x)",
    "function_body": "m = Mul (x, x)  s = Shrink <lambd = 0.0> (m)",
    "branch": """c = Equal (n, n)  s = If (c) <
        then_branch = t () => (float16[2] m) { m = Mul (x, x) },
        else_branch = e () => (float16[2] same) { same = Identity (x) }>""",
    "loop": """s = Loop (n, "", x) <body = b (i, on, float16[2] a) => (on, float16[2] m) {
        m = Mul (a, x) }>""",
    "sequence": """m = Mul (x, x)  none = SequenceEmpty <dtype = 10> ()
        one = SequenceInsert (none, x)  both = SequenceInsert (one, m)  s = SequenceAt (both, n)""",
}


@pytest.mark.parametrize("square", SQUARES.values(), ids=SQUARES)
def test_intermediates_do_not_overflow(square):
    model = model_of(f"""net (float16[2] x, int64 n) => (float16[2] y) {{ {square}  y = Sqrt (s) }}
        <domain: "own", opset_import: ["" : 21]> Square (x) => (y) {{ y = Mul (x, x) }}""")
    x = np.float16([600, 1e-4])
    assert_same(run(model, x, np.int64(1))[0], x, "y")


def test_bfloat16_intermediates_keep_their_digits():
    text = "net (bfloat16[1] x) => (bfloat16[1] y) { s = Add (x, big)  y = Sub (s, big) }"
    x, big = np.array([[1], [1024]], ml_dtypes.bfloat16)
    assert_same(run(model_of(text, big=big), x)[0], x, "y")


def test_an_output_is_rounded_only_for_the_caller():
    text = "net (float16[1] x) => (float16[1] s, float16[1] y) { s = Mul (x, x)  y = Sqrt (s) }"
    assert [y.item() for y in run(model_of(text), np.float16([600]))] == [np.inf, 600]


def test_a_cast_to_a_half_rounds():
    text = "net (float[1] x) => (float[1] y) { h = Cast <to = 10> (x)  y = Cast <to = 1> (h) }"
    assert run(model_of(text), np.float32([2049]))[0] == 2048


def test_a_computed_half_has_a_halfs_bits():
    text = "net (float16[1] x) => (uint16[1] y) { s = Add (x, x)  y = BitCast <to = 4> (s) }"
    assert run(model_of(text, 26), np.float16([3]))[0] == np.float16(6).view(np.uint16)


def test_an_output_of_undeclared_type_is_a_half():
    x = np.float16([3])
    (y,) = backend.run_node(onnx.helper.make_node("Neg", ["x"], ["y"]), [x])
    assert_same(y, -x, "y")


def test_a_table_is_not_widened():
    text = "net (int64[n] ids) => (float16[n, 8] y) { rows = Gather (table, ids)  y = Neg (rows) }"
    table = normal(100, 8, dtype=np.float16)
    prepared = backend.prepare(model_of(text, table=table))
    assert_same(prepared.run([np.int64([7])]).y, -table[7:8], "y")
    assert prepared.predictor.net.op[0].input[0] == "table"


def test_half_weights_can_be_trained():
    text = "net (float16[2] x) => (float16[2] y) { y = Mul (x, w) }"
    init_net, predict_net = import_model(model_of(text, w=np.float16([1, 2])))
    net, x = core.Net(predict_net), np.float16([3, 4])
    gradient = net.AddGradientOperators(["y"])["w"]
    workspace = Workspace({"x": x})
    workspace.run([*init_net.op, *net.Proto().op])
    assert_same(workspace[gradient], x, "the gradient")
