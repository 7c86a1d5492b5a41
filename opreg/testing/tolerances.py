"""How close is close enough. Every check takes its tolerance from here."""

from typing import Any, NamedTuple

import numpy as np

from opreg.graph.tensors import Array, DType, is_float


class CheckFailure(AssertionError):
    """An operator did not do what its record says."""


class Tolerance(NamedTuple):
    """An element may be off by `relative` times itself, plus `floor` times the array's scale.

    The scale is the largest expected magnitude, or 1 if that is more. The floor allows for
    cancellation, after which an element is small but its error is not.
    """

    relative: float
    floor: float

    def times(self, factor: float) -> "Tolerance":
        return Tolerance(self.relative * factor, self.floor * factor)


# Halves are computed in float32 and rounded once. float64 is held to float32's precision, because
# that is what a float argument has.
VALUES = {
    "float64": Tolerance(2e-7, 1e-7),
    "float32": Tolerance(2e-5, 1e-5),
    "float16": Tolerance(2e-3, 5e-4),
    "bfloat16": Tolerance(1.6e-2, 4e-3),
}
# A gradient is a chain of operators, each of which rounds its result.
GRADIENTS = {name: tolerance.times(16) for name, tolerance in VALUES.items()}


class FiniteDifference(NamedTuple):
    step: float
    tolerance: Tolerance


FINITE_DIFFERENCES = {
    "float64": FiniteDifference(1e-6, Tolerance(1e-5, 1e-5)),
    "float32": FiniteDifference(2**-8, Tolerance(1e-2, 1e-2)),  # For operators without float64.
}


def coarsest(*dtypes: DType) -> str:
    """Return the name of the least precise float type among these, or float64."""
    names = [dtype.name for dtype in dtypes if is_float(dtype)]
    return max(names, key=lambda name: VALUES[name], default="float64")


def _mismatches(actual: Array, expected: Array, tolerance: Tolerance | None) -> tuple[Array, Array]:
    """Return where two arrays differ, and by how much."""
    if not is_float(actual.dtype):
        wrong = np.asarray(actual != expected)
        return wrong, wrong
    relative, floor = tolerance or VALUES[actual.dtype.name]
    with np.errstate(all="ignore"):
        got, wanted = actual.astype(np.float64), expected.astype(np.float64)
        rounded = wanted.astype(actual.dtype).astype(np.float64)  # It may rightly overflow.
        finite = np.isfinite(wanted)
        scale = np.abs(rounded[np.isfinite(rounded)]).max(initial=1)
        error = np.abs(got - wanted)
        close = finite & (error <= relative * np.abs(wanted) + floor * scale)
    wrong = ~(close | (got == rounded) | (np.isnan(got) & np.isnan(wanted)))
    return wrong, np.where(wrong, np.nan_to_num(error, nan=np.inf), -1)


EXACT = Tolerance(0, 0)


def assert_close(
    actual: Any, expected: Any, what: str = "the result", tolerance: Tolerance | None = None
) -> None:
    """Compare shapes and values, within the tolerance for the dtype of `actual` by default."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        raise CheckFailure(f"{what} has shape {actual.shape}, expected {expected.shape}")
    _report(*_mismatches(actual, expected, tolerance), actual, expected, what)


def _report(wrong: Array, error: Array, actual: Array, expected: Array, what: str) -> None:
    if wrong.any():
        worst = np.unravel_index(np.argmax(error), actual.shape)
        raise CheckFailure(
            f"{what}: {np.count_nonzero(wrong)} of {wrong.size} elements differ; the worst, at "
            f"{[int(i) for i in worst]}, is {actual[worst]}, expected {expected[worst]}"
        )


def assert_same(actual: Array, expected: Array, what: str) -> None:
    """Compare dtypes, shapes and values exactly."""
    if actual.dtype != expected.dtype:
        raise CheckFailure(f"{what} is {actual.dtype}, expected {expected.dtype}")
    if actual.shape != expected.shape or actual.tobytes() != expected.tobytes():
        assert_close(actual, expected, what, EXACT)


def assert_allclose(
    x: Any,
    y: Any,
    atol: float = 1e-5,
    rtol: float = 1e-4,
    verbose: bool = True,
    *,
    what: str = "the result",
) -> None:
    """Compare by NumPy's rule, `|x - y| <= atol + rtol * |y|`. Either may be a scalar."""
    actual, expected = np.asarray(x), np.asarray(y)
    if actual.ndim == 0 or expected.ndim == 0:
        actual, expected = np.broadcast_arrays(actual, expected)
    if actual.dtype.kind in "OSU" or actual.shape != expected.shape:
        return assert_close(_encoded(actual), _encoded(expected), what)
    got, wanted = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(all="ignore"):
        wrong = ~np.isclose(got, wanted, rtol, atol, equal_nan=True)
        _report(
            wrong,
            np.where(wrong, np.nan_to_num(np.abs(got - wanted), nan=np.inf), -1),
            actual,
            expected,
            what,
        )


def _encoded(array: Array) -> Array:
    items = [item.encode() if isinstance(item, str) else item for item in array.flat]
    return np.array(items, object).reshape(array.shape)
