"""The passes for transformers, on the spellings that exporters write."""

import ml_dtypes
import numpy as np
import pytest

import opreg
from opreg import core

RNG = np.random.default_rng(0)
END = 2**63 - 1


class Script:
    """A net whose inputs may be arrays or numbers, which become weights."""

    def __init__(self):
        self.net, self.weights = core.Net("net"), {}

    def __getattr__(self, op_type):
        def add(*inputs, **args):
            output = f"v{len(self.net.Proto().op)}"
            return getattr(self.net, op_type)(list(map(self.blob, inputs)), output, **args)

        return add

    def blob(self, x):
        if isinstance(x, (str, core.BlobReference)):
            return x
        self.weights[name := f"w{len(self.weights)}"] = np.asarray(
            x, "f4" if type(x) is float else None
        )
        return name

    def compare(self, *outputs, **inputs):
        """Return the optimized net's types, once its results prove to be the plain net's."""
        self.ws = ws = opreg.Workspace(self.weights | inputs)
        ws.run(self.net)
        expected = [ws.pop(y) for y in outputs]
        self.fast = opreg.optimize(self.net, ws, inputs=list(inputs), keep=outputs)
        ws.run(self.fast)
        for y, wanted in zip(outputs, expected, strict=True):
            tolerance = 1e-5 if wanted.itemsize > 2 else 1e-2
            assert (ws[y].shape, ws[y].dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(
                ws[y].astype("f8"), wanted.astype("f8"), tolerance, tolerance
            )
        return [op.type for op in self.fast.op]


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def deviation(s, x):
    return s.Sqrt(s.Add(s.ReduceMean(s.Pow(x, 2.0), axes=[-1]), 1e-5))


def layer_norm(s, scale, axis=-1):
    centred = s.Sub("x", s.ReduceMean("x", axes=[axis]))
    return s.Add(s.Mul(s.Div(centred, deviation(s, centred)), scale), normal(9))


def tanh_gate(s):
    cubic = s.Add("x", s.Mul(s.Pow("x", 3.0), 0.044715))
    return s.Add(s.Tanh(s.Mul(cubic, 0.7978845608)), 1.0)


def erf_gate(s, divisor=2**0.5):
    return s.Add(s.Erf(s.Div("x", divisor)), 1.0)


@pytest.mark.parametrize(
    ("formula", "fused"),
    [
        (lambda s: s.Mul(s.Mul("x", erf_gate(s)), 0.5), "Gelu"),
        (lambda s: s.Mul("x", s.Mul(0.5, erf_gate(s))), "Gelu"),
        (lambda s: s.Mul(s.Mul("x", 0.5), tanh_gate(s)), "Gelu"),
        (lambda s: s.Mul(s.Sigmoid("x"), "x"), "Swish"),
        (lambda s: layer_norm(s, normal(9)), "LayerNorm"),
        (lambda s: s.Mul(normal(9), s.Mul("x", s.Div(1.0, deviation(s, "x")))), "RMSNorm"),
        (lambda s: s.Pow("x", 2.0), "Sqr"),
        (lambda s: s.Mul(s.Mul("x", erf_gate(s, 1.4)), 0.5), None),
        (lambda s: s.Mul(s.Mul(s.Abs("x"), erf_gate(s)), 0.5), None),
        (lambda s: layer_norm(s, normal(9), axis=0), None),
        (lambda s: layer_norm(s, normal(4, 1)), None),
    ],
)
def test_a_formula_becomes_one_operator_and_a_near_miss_does_not(formula, fused):
    s = Script()
    types = s.compare(formula(s), x=normal(4, 9))
    assert types == [fused] if fused else {"Gelu", "LayerNorm"}.isdisjoint(types)


def test_a_number_in_a_fused_formula_is_frozen():
    s = Script()
    s.compare(s.Mul(s.Mul("x", erf_gate(s)), 0.5), x=normal(3))
    with pytest.raises(opreg.Error, match="w0"):
        s.ws["w0"] = np.float32(2)


@pytest.mark.parametrize("exponent", range(-9, 10))
def test_whole_powers_keep_their_special_values(exponent):
    x = np.float32([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0.3, -1.7, 40, 1e30, -1e-30])
    with np.errstate(all="ignore"):
        expected = (x.astype("f8") ** exponent).astype("f4")
    np.testing.assert_allclose(opreg.ops.Pow(x, exponent=exponent), expected, rtol=6e-7)


def heads(s, x, axes=(0, 2, 1, 3)):
    return s.Transpose(s.Reshape(x, shape=[0, 0, 3, -1]), axes=axes)


def swapped_without_a_rank(s, k):
    shape = s.Shape(k)
    lead, rows, columns = (
        s.StridedSlice(shape, starts=[a], ends=[b]) for a, b in [(-END, -2), (-2, -1), (-1, END)]
    )
    merged = s.Reshape(k, s.Concat([-1], rows, columns, axis=0))
    return s.Reshape(s.Transpose(merged, axes=[0, 2, 1]), s.Concat(lead, columns, rows, axis=0))


def root_of_width(s, x):
    width = s.StridedSlice(s.Shape(x), starts=[-1], ends=[END])
    return s.Rsqrt(s.Cast(width, to=core.DataType.FLOAT))


KEYS = {
    "one transpose": lambda s: heads(s, "k", (0, 2, 3, 1)),
    "two transposes": lambda s: s.Mul(s.Transpose(heads(s, "k"), axes=[0, 1, 3, 2]), 0.5),
    "reshapes": lambda s: swapped_without_a_rank(s, heads(s, "k")),
    "computed scale": lambda s: s.Mul(heads(s, "k", (0, 2, 3, 1)), root_of_width(s, "k")),
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("queries", [1, 7, 300])
def test_attention_is_fused_with_its_transposes(keys, queries):
    s = Script()
    scores = s.Div(s.BatchMatMul(heads(s, "q"), KEYS[keys](s), broadcast=1), 2.0)
    weights = s.Softmax(s.Add("mask", scores), axis=3 if keys == "one transpose" else -1)
    weights = s.Where(s.IsNaN(weights), 0.0, weights)
    y = s.Transpose(s.BatchMatMul(weights, heads(s, "v"), broadcast=1), axes=[0, 2, 1, 3])
    mask = np.where(normal(2, 1, queries, 19) > 0, 0, -np.inf).astype("f4")
    mask[0, 0, 0] = -np.inf
    q, k, v = normal(2, queries, 12), normal(2, 19, 12), normal(2, 19, 15)
    types = s.compare(y, q=q, k=k, v=v, mask=mask)
    assert "FusedAttention" in types and {"Transpose", "BatchMatMul"}.isdisjoint(types)


@pytest.mark.parametrize("case", ["vector", "other axis", "weights kept"])
def test_what_only_resembles_attention_keeps_its_operators(case):
    s = Script()
    scores = s.BatchMatMul(
        "q" if case == "vector" else heads(s, "q"), KEYS["one transpose"](s), broadcast=1
    )
    weights = s.Softmax(scores, axis=2 if case == "other axis" else -1, single_axis=1)
    y = s.BatchMatMul(weights, heads(s, "k"), broadcast=1)
    q = normal(4) if case == "vector" else normal(1, 5, 12)
    kept = [y, weights] if case == "weights kept" else [y]
    assert "FusedAttention" not in s.compare(*kept, q=q, k=normal(1, 5, 12))


def test_a_cache_is_neither_transposed_nor_scaled():
    s = Script()
    cache = s.Concat("past", "k", axis=2)
    keys = s.Mul(s.Mul(swapped_without_a_rank(s, cache), root_of_width(s, "q")), 0.5)
    y = s.BatchMatMul("q", keys, broadcast=1)
    s.compare(y, cache, q=normal(1, 2, 1, 8), k=normal(1, 2, 1, 8), past=normal(1, 2, 30, 8))
    assert s.fast.op[-1].input[1] == str(cache)


def test_reshapes_that_do_more_than_swap_are_kept():
    s = Script()
    swapped = s.Transpose(s.Reshape(heads(s, "k"), shape=[3, 4, 5]), axes=[0, 2, 1])
    y = s.BatchMatMul("q", s.Reshape(swapped, shape=[1, 3, 5, 4]), broadcast=1)
    assert s.compare(y, q=normal(2, 5), k=normal(1, 5, 12)).count("Transpose") == 2


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("rows", [1, 7, 40])
@pytest.mark.parametrize("computes_in_halves", [False, True])
def test_weights_that_halves_can_hold_are_packed_as_halves(half, rows, computes_in_halves):
    s, dtype = Script(), half if computes_in_halves else np.float32
    y = s.FC("x", (normal(150, 1100) / 32).astype(half).astype(dtype), normal(150).astype(dtype))
    s.compare(y, x=normal(rows, 1100).clip(0.5 if rows == 7 else 0).astype(dtype))
    (layer,) = (op for op in s.fast.op if op.type == "FusedFC")
    assert s.ws[layer.input[1]].dtype == half


@pytest.mark.parametrize("odd", [2.0**20 + 2.0**10, 2.0**-30 + 2.0**-40, 1 + 2.0**-11])
def test_one_weight_that_no_half_holds_keeps_all_in_float32(odd):
    s, w = Script(), np.ones((16, 4), np.float32)
    w[-1, -1] = odd
    s.compare(s.FC("x", w), x=normal(1, 4))
    assert s.ws[s.fast.op[0].input[1]].dtype == np.float32
