"""Operators that work element by element."""

import functools

import numpy as np

from opreg.errors import Error
from opreg.graph.ir import Value
from opreg.graph.tensors import data_type_of, is_float
from opreg.onnx.importer.builder import Builder
from opreg.onnx.importer.table import Node, as_stored, lowering, rename, same
from opreg.onnx.tensors import Unsupported, dtype_of

rename("Abs", "Ceil", "Floor", "Round", "Sign", "Reciprocal", "Sqrt", "Erf")
rename("Exp", "Expm1", "Log", "Log1p")
rename("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")
rename("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh")
rename("Relu", "Sigmoid", "Softplus", "Softsign", "Mish")
rename("Not", "IsNaN", "Where", "Max", "Min")
rename("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
rename("Neg", to="Negative")
rename("IsInf", args=same("detect_negative", "detect_positive"))
rename("Elu", "LeakyRelu", "ThresholdedRelu", args=same("alpha"))
rename("HardSigmoid", args=same("alpha", "beta"))
rename("Selu", args={"alpha": "alpha", "gamma": "scale"})

# Before opset 7 these broadcast by another rule.
rename("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", since=7)
rename("Equal", to="EQ", since=7)
rename("Less", to="LT", since=7)
rename("Greater", to="GT", since=7)
rename("LessOrEqual", to="LE")
rename("GreaterOrEqual", to="GE")
lowering("Mod")(lambda g, n: g.Mod(*n.inputs, sign_follow_divisor=not n["fmod"]))
lowering("Gelu")(lambda g, n: g.Gelu(n.inputs[0], fast_gelu=n["approximate"] == "tanh"))
lowering("Swish")(lambda g, n: g.Swish(n.inputs[0]) if n["alpha"] == 1 else None)

as_stored("Cast", "BitCast")


def _fixed_number(x: Value | float | None) -> float | None:
    """Return a scalar that a float argument holds exactly."""
    if not isinstance(x, Value):
        return x
    if x.array is None or x.array.ndim or not is_float(x.array.dtype):
        return None
    with np.errstate(over="ignore"):
        return float(x.array) if float(x.array.astype(np.float32)) == float(x.array) else None


@lowering("Sum", "Mean")
def sum_(g: Builder, n: Node) -> Value:
    """opreg's own Sum and Mean do not broadcast."""
    total = functools.reduce(g.Add, n.inputs)
    return total / len(n.inputs) if n.type == "Mean" else total


@lowering("Pow", since=7)
def pow_(g: Builder, n: Node) -> Value:
    base, exponent = n.inputs
    is_single = exponent.array is not None and exponent.array.size == 1
    if is_single and 0 < exponent.rank <= (base.rank or 0):
        exponent = g.Squeeze(exponent)  # Only a scalar can become an argument.
    number = None if exponent.is_weight else _fixed_number(exponent)
    if base.dtype is None or not is_float(base.dtype):
        return g.Pow(base, exponent)
    if number is None:  # The gradient needs them to be of one type.
        return g.Pow(base, g.cast_like(exponent, base))
    return g.Sqr(base) if number == 2 else g.Pow(base, exponent=number)


@lowering("BitShift")
def bit_shift(g: Builder, n: Node) -> Value:
    if n["direction"] not in ("LEFT", "RIGHT"):
        raise Error(f"direction must be LEFT or RIGHT, got '{n['direction']}'")
    return g.call(f"{n['direction'].title()}Shift", *n.inputs)


@lowering("Clip", since=6)
def clip(g: Builder, n: Node) -> Value:
    x, bounds = n.inputs[0], {name: n.operand(name) for name in ("min", "max")}
    numbers = {name: _fixed_number(each) for name, each in bounds.items() if each is not None}
    if numbers and None not in numbers.values():
        for each in bounds.values():
            if isinstance(each, Value):
                g.built_in(each)
        return g.Clip(x, **numbers)  # The form that is fused into a convolution.
    x = x if bounds["min"] is None else g.Max(x, bounds["min"])
    return x if bounds["max"] is None else g.Min(x, bounds["max"])


@lowering("PRelu", since=7)
def prelu(g: Builder, n: Node) -> Value:
    x, slope = n.inputs
    if x.dtype is None or not is_float(x.dtype):
        return g.Where(x < 0, x * slope, x)
    if x.rank == 4 and slope.rank in (3, 4) and {*slope.shape[:-3], *slope.shape[-2:]} == {1}:
        return g.PRelu(x, g.FlattenToVec(slope))  # By channel, which suits either layout.
    return g.PRelu(x, slope, order="NHWC")


def _converted(g: Builder, x: Value, y: Value) -> Value:
    """Keep gradients out of integer arithmetic, such as that on shapes."""
    if x.dtype is None or y.dtype is None or is_float(x.dtype) or not is_float(y.dtype):
        return y
    return g.StopGradient(y)


@lowering("Cast", since=6)
def cast(g: Builder, n: Node) -> Value:
    return _converted(g, n.inputs[0], g.cast(n.inputs[0], dtype_of(n["to"])))


@lowering("CastLike")
def cast_like(g: Builder, n: Node) -> Value:
    return _converted(g, n.inputs[0], g.cast_like(*n.inputs))


@lowering("BitCast")
def bit_cast(g: Builder, n: Node) -> Value:
    (x,), dtype = n.inputs, dtype_of(n["to"])
    if dtype.itemsize == 2 and x.dtype == np.float32 and g.halves:  # A half, computed in float32.
        if len(g.halves) > 1:
            raise Unsupported("a computed half, in a model with both float16 and bfloat16")
        x = g.cast(x, *g.halves)
    return g.BitCast(x, to=data_type_of(dtype))
