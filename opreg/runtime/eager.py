"""Running one operator at a time on arrays, and differentiating functions that do."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.arguments import argument_values
from opreg.graph.autodiff.backward import differentiate
from opreg.graph.blobs import BlobReference, GradientSlice
from opreg.graph.operators import CreateOperator
from opreg.graph.schema import schema_of
from opreg.graph.tensors import as_tensor_array, is_float
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.runtime.workspace import Workspace


def _definition(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], args: dict[str, Any]
) -> OperatorDef:
    return CreateOperator(op_type, map(BlobReference, inputs), map(BlobReference, outputs), **args)


def _run(
    op_type: str, inputs: Sequence[Any], wanted: Sequence[bool], args: dict[str, Any]
) -> list[Any]:
    schema = schema_of(op_type)
    xs = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    ys = [f"y{j}" if want else "" for j, want in enumerate(wanted)]
    for i, j, required in schema.in_place_pairs(len(xs), len(ys)):
        if required:
            ys[j] = xs[i]
    workspace = Workspace()
    for name, x in zip(xs, inputs, strict=True):
        if name in ys and name:
            workspace[name] = x  # A copy, so that the caller's array stays as it is.
        elif name:
            workspace.share(name, x if hasattr(x, "data_type") else as_tensor_array(x))
    workspace.run(_definition(op_type, xs, ys, args))
    return [workspace.view(name) if name else None for name in ys]


def call(
    op_type: str, inputs: Sequence[Any], wanted: Sequence[bool], args: dict[str, Any]
) -> list[Any]:
    """Run an operator, and record it on the tape of each `vjp` whose values it reads."""
    tapes = [x._tape for x in inputs if isinstance(x, Traced)]
    if not tapes:
        return _run(op_type, inputs, wanted, args)
    tape = max(tapes, key=lambda each: each.level)
    xs = ["" if x is None else tape.name_of(x) for x in inputs]
    results = call(op_type, [tape.values.get(name) for name in xs], wanted, args)
    outputs = [None if y is None else tape.add(y) for y in results]
    tape.ops.append(_definition(op_type, xs, ["" if y is None else y._name for y in outputs], args))
    return outputs


def apply(op_type: str, /, *inputs: Any, outputs: int | None = None, **args: Any) -> Any:
    """Return an operator's output, or a tuple of several. `outputs` asks for optional ones."""
    count = outputs
    if count is None:
        schema = schema_of(op_type)
        count = max(schema.min_outputs, len(schema.outputs[:1]))
    results = call(op_type, inputs, [True] * count, args)
    return results[0] if count == 1 else tuple(results)


def _arithmetic(op_type: str, swap: bool = False) -> Callable[[Traced, Any], Traced]:
    def method(self: Traced, other: Any) -> Traced:
        if isinstance(other, int) or (isinstance(other, float) and is_float(self.dtype)):
            other = np.asarray(other, self.dtype)
        return apply(op_type, *((other, self) if swap else (self, other)))

    return method


class Traced:
    """A value inside `vjp`. It works with `opreg.ops` and with arithmetic and comparisons."""

    __array_ufunc__ = None

    def __init__(self, tape: Tape, name: str) -> None:
        self._tape, self._name = tape, name
        self.shape: tuple[int, ...] = tape.values[name].shape
        self.dtype: np.dtype[Any] = tape.values[name].dtype
        self.ndim = len(self.shape)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise Error("NumPy cannot take a value inside vjp, since its gradient would be lost")

    def __bool__(self) -> bool:
        return bool(self._tape.values[self._name])

    def __neg__(self) -> Traced:
        return apply("Negative", self)

    __add__, __radd__ = _arithmetic("Add"), _arithmetic("Add", swap=True)
    __sub__, __rsub__ = _arithmetic("Sub"), _arithmetic("Sub", swap=True)
    __mul__, __rmul__ = _arithmetic("Mul"), _arithmetic("Mul", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("Div"), _arithmetic("Div", swap=True)
    __pow__, __rpow__ = _arithmetic("Pow"), _arithmetic("Pow", swap=True)
    __lt__, __le__ = _arithmetic("LT"), _arithmetic("LE")
    __gt__, __ge__ = _arithmetic("GT"), _arithmetic("GE")
    __eq__: Any = _arithmetic("EQ")
    __ne__: Any = _arithmetic("NE")


class Tape:
    """The operators that a function ran, and every value, each under a name of its own."""

    _levels = itertools.count()

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.level = next(self._levels)
        self.ops: list[OperatorDef] = []
        self.values: dict[str, Any] = {}  # Arrays, or values traced by an outer tape.
        traced = [self.add(_own(x)) for x in inputs]
        result = function(*traced)
        self.returns_several = isinstance(result, (tuple, list))
        self.inputs = [x._name for x in traced]
        self.outputs = [self.name_of(y) for y in (result if self.returns_several else [result])]

    def add(self, value: Any) -> Traced:
        name = f"v{len(self.values)}"
        self.values[name] = value
        return Traced(self, name)

    def name_of(self, value: Any) -> str:
        mine = isinstance(value, Traced) and value._tape is self
        return value._name if mine else self.add(_own(value))._name

    def runnable_ops(self) -> list[OperatorDef]:
        """Return the operators with a copy before each that must work in place."""
        ops = []
        for recorded in self.ops:
            op = OperatorDef()
            op.CopyFrom(recorded)
            for i, j, required in schema_of(op.type).in_place_pairs(len(op.input), len(op.output)):
                if required:
                    ops.append(OperatorDef(type="Copy", input=[op.input[i]], output=[op.output[j]]))
                    op.input[i] = op.output[j]
            ops.append(op)
        return ops

    def pullback(self, *cotangents: Any) -> tuple[Any, ...]:
        """Return each input's gradient, given each output's. Leaving them out stands for ones."""
        if cotangents and len(cotangents) != len(self.outputs):
            raise Error(
                f"expected {len(self.outputs)} gradients, one per output, got {len(cotangents)}"
            )
        values, seeds = dict(self.values), {}
        for y, given in itertools.zip_longest(self.outputs, cotangents):
            if is_float(values[y].dtype):
                seed = _seed(given, values[y])
                values[f"d{y}"] = apply("Add", values[f"d{y}"], seed) if y in seeds else seed
                seeds[y] = f"d{y}"
        wrt = [x for x in self.inputs if is_float(values[x].dtype)]
        backward = differentiate(self.ops, seeds, wrt, reserved=values)
        for op in backward.ops:
            operands = [values.get(name) for name in op.input]
            results = call(op.type, operands, [bool(y) for y in op.output], argument_values(op.arg))
            values.update(zip(op.output, results, strict=True))
        return tuple(
            _dense(backward.gradients.get(x), values[x], values) if x in wrt else None
            for x in self.inputs
        )


def _own(value: Any) -> Any:
    """Copy an array, so that changing it later cannot change a gradient."""
    return value if isinstance(value, Traced) else as_tensor_array(value).copy()


def _seed(given: Any, output: Any) -> Any:
    if given is None:
        return np.ones(output.shape, output.dtype)
    seed = given if isinstance(given, Traced) else np.array(given, output.dtype)
    if seed.shape != output.shape:
        raise Error(
            f"an output of shape {output.shape} cannot have a gradient of shape {seed.shape}"
        )
    return seed


def _dense(
    gradient: BlobReference | GradientSlice | None, like: Any, values: dict[str, Any]
) -> Any:
    if gradient is None:
        return np.zeros(like.shape, like.dtype)
    if isinstance(gradient, GradientSlice):
        return apply(
            "SparseToDense", values[str(gradient.indices)], values[str(gradient.values)], like
        )
    return _own(values[str(gradient)])  # Two inputs may share one gradient.


def vjp(function: Callable[..., Any], *inputs: Any) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """Run a function of `opreg.ops` calls, and return its result and its pullback.

    The pullback takes the gradient of each output, and returns a tuple with that of each input,
    None for one that is not a float. It may itself be used inside another `vjp`.
    """
    tape = Tape(function, inputs)
    results = tuple(_own(tape.values[y]) for y in tape.outputs)
    return results if tape.returns_several else results[0], tape.pullback
