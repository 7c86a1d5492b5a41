"""Calls of an operator, and the ways to make a valid one wrong."""

import dataclasses
import math
import random
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from opreg.graph.arguments import make_argument
from opreg.graph.schema import Parameter, schema_of
from opreg.graph.tensors import DTYPE_NAMES, Array, data_type_of, is_float, numpy_dtype
from opreg.proto.caffe2_pb2 import OperatorDef

# Sizes are small, or too large to allocate: one in between would be valid, and slow.
SMALL_INTS = [0, 0, -1, -1, 1, 1, 2, 3, 4, 5, -2, -3, -9, 17, 33]
HUGE_INTS = [2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**40, 2**62, 2**63 - 1, -(2**31), -(2**63)]
FLOATS = [0.0, -0.0, -1.0, 0.5, 1.0, 2.5, 1e-40, 3e9, 1e19, 3e38, -3e38]
FLOATS += [math.nan, math.nan, math.inf, -math.inf]
# None of these leads out of the folder that it is read in.
STRINGS = ["", "nonsense", "NHWC", "NCHW", "a\0b", "\udcff\udcfe", "%s%n%999d", "x" * 300]


@dataclasses.dataclass
class Call:
    """One use of an operator, with its workspace. A blob that is not an array is an object."""

    type: str
    inputs: list[str]
    outputs: list[str]
    args: dict[str, Any]
    blobs: dict[str, Any]

    def copy(self) -> "Call":
        return Call(self.type, self.inputs[:], self.outputs[:], dict(self.args), dict(self.blobs))

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: x for name, x in self.blobs.items() if isinstance(x, np.ndarray)}

    @property
    def has_objects(self) -> bool:
        return len(self.arrays) < len(self.blobs)

    def operator(self) -> OperatorDef:
        args = [make_argument(name, value) for name, value in self.args.items()]
        return OperatorDef(type=self.type, input=self.inputs, output=self.outputs, arg=args)

    def __str__(self) -> str:
        args = "".join(f", {name}={_brief(value)}" for name, value in self.args.items())
        blobs = "".join(f"\n  {name} = {_brief(x)}" for name, x in self.arrays.items())
        return f"{self.type}({self.inputs}, {self.outputs}{args}){blobs}"


def _brief(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return " ".join(repr(value).split())[:200]
    shown = np.array2string(value.ravel(), sys.maxsize, 3, threshold=12)
    return f"{value.dtype}{list(value.shape)} {shown}"


class Mutator:
    """Each `_change_*` method makes one kind of mistake in a call."""

    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._pick = self._rng.choice
        weights: dict[Callable[[Call], None], int] = {
            self._change_argument: 8,
            self._change_shape: 4,
            self._change_size_everywhere: 3,
            self._change_to_vast_and_empty: 1,
            self._change_values: 4,
            self._change_dtype: 1,
            self._change_dtype_everywhere: 1,
            self._change_counts: 2,
            self._change_aliases: 2,
        }
        self._changes = [change for change, weight in weights.items() for _ in range(weight)]

    def mutated(self, valid: Call) -> Call:
        call = valid.copy()
        for _ in range(self._pick([1, 1, 1, 2, 2, 3])):
            self._pick(self._changes)(call)
        return call

    def _int(self, near: int = 0) -> int:
        nearby = [value if abs(value) < 2**63 else 0 for value in (near - 1, near + 1, -near)]
        return self._pick(self._pick([SMALL_INTS, SMALL_INTS, HUGE_INTS, HUGE_INTS, nearby]))

    def _list(self, given: Any, item: Callable[[], Any]) -> list[Any]:
        items = list(given) if isinstance(given, (list, np.ndarray)) else []
        if items and self._rng.random() < 0.6:
            position = self._rng.randrange(len(items))
            items[position] = item()
            return items if self._rng.random() < 0.8 else [items[position]] * len(items)
        others = [item() for _ in range(self._pick([1, 2, 3, 4, 17]))]
        return self._pick([items[:-1], items[::-1], items * 2, [*items, item()], [], others])

    def _argument(self, parameter: Parameter, given: Any) -> Any:
        def text() -> str:
            # The documentation names the choices, and they reach code that nonsense does not.
            return self._pick(self._pick([STRINGS, re.findall(r"\w+", parameter.doc) or STRINGS]))

        makers: dict[str, Callable[[], Any]] = {
            "int": lambda: self._int(given if isinstance(given, int) else 0),
            "float": lambda: self._pick(FLOATS),
            "string": text,
            "ints": lambda: self._list(given, self._int),
            "floats": lambda: self._list(given, lambda: self._pick(FLOATS)),
            "strings": lambda: self._list(given, text),
        }
        if parameter.type in makers and self._rng.random() < 0.95:
            return makers[parameter.type]()
        given = None  # It would not suit a list of another type.
        return self._pick(list(makers.values()))()

    def _change_argument(self, call: Call) -> None:
        parameters = schema_of(call.type).parameters
        given = [name for name in call.args if name in parameters]
        if given and self._rng.random() < 0.1:
            del call.args[self._pick(given)]
        elif parameters:
            name = self._pick([*parameters, *given])
            value = self._argument(parameters[name], call.args.get(name))
            if not isinstance(value, list) or len({isinstance(v, str) for v in value}) < 2:
                call.args[name] = value
        else:
            self._change_shape(call)

    def _change_one(self, call: Call, change: Callable[[Array], Any]) -> None:
        if arrays := call.arrays:
            name = self._pick(list(arrays))
            call.blobs[name] = change(arrays[name])

    def _change_shape(self, call: Call) -> None:
        def change(x: Array) -> Array:
            dims, axis = list(x.shape), self._rng.randrange(x.ndim or 1)
            size = dims[axis] if dims else 1
            head, tail = dims[:axis], dims[axis + 1 :]
            shapes = [[*head, other, *tail] for other in (0, 1, size + 1, max(size - 1, 0))]
            shapes += [[], [1], [0], [x.size], dims[::-1], head + tail, [1, *dims], [*dims, 1]]
            shapes += [[*dims, 2], [*dims, *[1] * 16]]
            return _resized(x, self._pick(shapes)[:16])

        self._change_one(call, change)

    def _replace_sizes(self, call: Call, new_sizes: list[int]) -> None:
        """Change dimensions alike in all inputs, so that the call gets past the plan's checks."""
        sizes = sorted({size for x in call.arrays.values() for size in x.shape})
        self._rng.shuffle(sizes)
        table = {size: size for size in sizes} | dict(zip(sizes, new_sizes, strict=False))
        for name, x in call.arrays.items():
            call.blobs[name] = _resized(x, [table[size] for size in x.shape])

    def _change_size_everywhere(self, call: Call) -> None:
        self._replace_sizes(call, [self._pick([0, 0, 0, 1, 1, 2, 7, 17, 65])])

    def _change_to_vast_and_empty(self, call: Call) -> None:
        self._replace_sizes(call, [0, 2**36])

    def _change_values(self, call: Call) -> None:
        def change(x: Array) -> Array:
            if x.size == 0 or x.dtype == object:
                return x
            x = x.copy()
            value = self._pick(FLOATS) if is_float(x.dtype) else self._int(int(x.max()))
            where: Any = self._pick([0, -1, self._rng.randrange(x.size), slice(None)])
            if x.dtype.kind in "iu":
                value = min(max(value, np.iinfo(x.dtype.name).min), np.iinfo(x.dtype.name).max)
            x.reshape(-1)[where] = np.array(value).astype(x.dtype)
            return x

        self._change_one(call, change)

    def _change_dtype(self, call: Call) -> None:
        self._change_one(call, lambda x: _cast(x, self._pick(list(DTYPE_NAMES))))

    def _change_dtype_everywhere(self, call: Call) -> None:
        if types := [data_type_of(x.dtype) for x in call.arrays.values()]:
            old, new = self._pick(types), self._pick(list(DTYPE_NAMES))
            for (name, x), data_type in zip(call.arrays.items(), types, strict=True):
                call.blobs[name] = _cast(x, new) if data_type == old else x

    def _change_counts(self, call: Call) -> None:
        names = self._pick([call.inputs, call.outputs])
        position, action = self._rng.randrange(len(names) or 1), self._rng.randrange(5)
        if action == 0:
            del names[position:]
        elif action == 1:
            del names[position : position + 1]
        elif action == 2:
            names[position : position + 1] = [""]
        else:
            for _ in range(self._pick([1, 1, 2, 3])):
                fresh = names is call.outputs or not call.blobs
                names.append(f"extra{len(names)}" if fresh else self._pick(list(call.blobs)))

    def _change_aliases(self, call: Call) -> None:
        names = self._pick([call.inputs, call.outputs, call.outputs])
        if names and call.inputs:
            position = self._rng.randrange(len(names))
            old, new = names[position], self._pick(call.inputs)
            names[position] = new
            if self._rng.random() < 0.5:  # An update stays in place.
                call.outputs[:] = [new if name == old else name for name in call.outputs]


def _resized(x: Array, shape: list[int]) -> Array:
    """Return `x` repeated or cut to a shape, or as it is if that shape is too large to test."""
    if math.prod(shape) > 2**15 or math.prod(size or 1 for size in shape) > 2**48:
        return x
    values = x if x.size else np.full(1, b"" if x.dtype == object else 1, x.dtype)
    return np.resize(values, math.prod(shape)).reshape(shape)


def _cast(x: Array, data_type: int) -> Array:
    dtype = numpy_dtype(data_type)
    if dtype.kind == "O" or x.dtype.kind == "O":
        return np.full(x.shape, b"1" if dtype.kind == "O" else 1, dtype)
    return x.astype(np.float64).astype(dtype) if is_float(dtype) else x.astype(dtype)
