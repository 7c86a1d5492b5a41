"""Test cases, and the means to draw them."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
from hypothesis import strategies as st

from opreg.graph.tensors import Array, DType, as_tensor_array, is_float

T = TypeVar("T")
Shape = tuple[int, ...]


class Case:
    """One call of an operator: its input arrays and its arguments.

    None stands for an optional input or an argument that is left out. `outputs` is how many
    outputs to ask for; by default, as many as the reference returns. `wrt` overrides the record's.
    """

    def __init__(
        self,
        *inputs: Any,
        outputs: int | None = None,
        wrt: Sequence[int] | None = None,
        **args: Any,
    ) -> None:
        self.inputs: list[Any] = [None if x is None else as_tensor_array(x) for x in inputs]
        while self.inputs and self.inputs[-1] is None:
            self.inputs.pop()
        self.outputs, self.wrt = outputs, wrt
        self.args = {name: value for name, value in args.items() if value is not None}

    def with_inputs(self, inputs: Sequence[Any]) -> "Case":
        return Case(*inputs, outputs=self.outputs, wrt=self.wrt, **self.args)


class Mode(enum.Enum):
    """The kinds of case that every record is run on."""

    ORDINARY = "ordinary"
    EMPTY = "empty"  # Sizes that may be zero often are.
    LOWEST_RANK = "lowest-rank"
    LARGE_VALUES = "large"  # In float16, values whose squares overflow.


class Draw:
    """Draws the parts of a case. Each choice is a hypothesis draw, so failures shrink.

    `d.dtype` is the dtype under test, and `d(strategy)` draws from any strategy.
    """

    def __init__(
        self, draw: Callable[[st.SearchStrategy[Any]], Any], dtype: DType, mode: Mode
    ) -> None:
        self._draw, self.dtype, self._mode = draw, dtype, mode
        self.rng = np.random.default_rng(self.integer(0, 2**16))

    def __call__(self, strategy: st.SearchStrategy[T]) -> T:
        return self._draw(strategy)

    def integer(self, low: int, high: int) -> int:
        """Return an int from `low` to `high`, both included."""
        return self(st.integers(low, high))

    def real(self, low: float, high: float) -> float:
        """Return a float argument from `low` to `high`."""
        return float(np.float32(low + (high - low) * self.integer(0, 20) / 20))

    def flag(self) -> bool:
        return self(st.booleans())

    def choice(self, *options: T) -> T:
        return options[self.integer(0, len(options) - 1)]

    def maybe(self, value: T) -> T | None:
        """Return `value`, or None to leave it out."""
        return value if self.flag() else None

    def size(self, low: int = 0, high: int = 5) -> int:
        """Return a dimension. It is zero only if `low` is, and only in the empty-tensor run."""
        if low == 0 and self._mode is Mode.EMPTY and not self.flag():
            return 0
        low = min(max(low, 1), high)
        # Hypothesis favours its simplest value, and a dimension of 1 hides most mistakes.
        return self.choice(*sorted(range(low, high + 1), key=lambda size: size == 1))

    def width(self, low: int = 0) -> int:
        """Return an inner dimension that covers whole and partial SIMD vectors."""
        return self.size(low) if self.flag() else self.choice(19, 8, 16, 33, 64, 71)

    def shape(self, min_rank: int = 0, max_rank: int = 4, low: int = 0, high: int = 4) -> Shape:
        """Return a shape whose last dimension is sometimes a `width`."""
        rank = min_rank
        if self._mode is not Mode.LOWEST_RANK:
            rank = self.integer(min(max(min_rank, 1), max_rank), max_rank)
        dims = [self.size(low, high) for _ in range(rank)]
        if 1 <= rank <= 2 and self.flag():
            dims[-1] = max(self.width(low), low)
        return tuple(dims)

    def axis(self, rank: int, negative: bool = True) -> int:
        axis = self.integer(0, rank - 1)
        return axis - rank if negative and self.flag() else axis

    def tensor(
        self,
        shape: int | Sequence[int] | None = None,
        low: float | None = None,
        high: float | None = None,
        dtype: npt.DTypeLike | None = None,
    ) -> Array:
        """Return uniform values of `d.dtype`: by default in [-2, 2], or [-9, 9] for integers."""
        dims = self.shape() if shape is None else shape
        kind = self.dtype if dtype is None else np.dtype(dtype)
        if is_float(kind):
            large = self._mode is Mode.LARGE_VALUES and low is None and high is None
            bound = 400 if large else 2
            low = -bound if low is None else low
            high = max(low + 2, bound) if high is None else high
            return np.asarray(self.rng.uniform(low, high, dims)).astype(kind)
        if kind.kind == "b":
            return np.asarray(self.rng.random(dims) < 0.5)
        if kind.kind == "O":
            words = np.array([b"", b"a", b"b\0c", b"longer than a short string"], object)
            return np.array(words[self.rng.integers(0, len(words), dims)], object)
        least = max(int(np.ceil(-9 if low is None else low)), np.iinfo(kind.name).min)
        most = int(9 if high is None else high)
        return np.asarray(self.rng.integers(least, most, dims, endpoint=True)).astype(kind)

    def index_dtype(self) -> DType:
        return np.dtype(self.choice("int32", "int64"))

    def indices(self, shape: int | Sequence[int], limit: int) -> Array:
        """Return int32 or int64 values in [0, limit), with repeats."""
        return np.asarray(self.rng.integers(0, max(limit, 1), shape)).astype(self.index_dtype())

    def lengths(self, count: int | None = None, low: int = 0, high: int = 4) -> Array:
        """Return int32 segment lengths."""
        size = self.size() if count is None else count
        return self.rng.integers(low, high, size, endpoint=True).astype(np.int32)
