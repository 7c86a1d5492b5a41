"""Chainer's checks, for functions of `opreg.ops` calls."""

import inspect
import unittest
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph import devices
from opreg.graph.tensors import Array, as_tensor_array, is_float
from opreg.runtime import settings
from opreg.runtime.eager import Tape
from opreg.testing.backends import Backend
from opreg.testing.gradients import Function, Pullback, finite_differences
from opreg.testing.records import parameter_names
from opreg.testing.tolerances import (
    FINITE_DIFFERENCES,
    GRADIENTS,
    CheckFailure,
    FiniteDifference,
    assert_allclose,
    assert_close,
    assert_same,
    coarsest,
)

_TESTS = ("forward", "backward", "double_backward")


def _several(values: Any) -> list[Any]:
    return list(values) if isinstance(values, (tuple, list)) else [values]


def numerical_grad(
    f: Callable[[], Any], inputs: Sequence[Array], grad_outputs: Sequence[Any], eps: float = 1e-3
) -> list[Array]:
    """Return each input's gradient by central differences. `f()` reads the inputs, which are
    perturbed in place and restored."""

    def objective() -> float:
        pairs = zip(_several(f()), grad_outputs, strict=True)
        return sum(
            float((np.asarray(y, np.float64) * dy).sum()) for y, dy in pairs if dy is not None
        )

    gradients = [np.zeros_like(x) for x in inputs]
    for x, gradient in zip(inputs, gradients, strict=True):
        for index in np.ndindex(x.shape):
            centre, points = x[index], []
            try:
                for step in (eps, -eps):
                    x[index] = centre + step
                    points.append((float(x[index]), objective()))
            finally:
                x[index] = centre
            (high, above), (low, below) = points
            if high == low:
                raise ValueError(
                    f"a step of {eps} is too small to change the {x.dtype} value {centre}"
                )
            gradient[index] = (above - below) / (high - low)
    return gradients


def _seeded(forward: Function, given: Sequence[Any], wrt: Sequence[str]) -> Pullback:
    """Seed each output with what was given for it, or at random."""
    seeds = Pullback.seeded_at_random(forward, wrt).seeds
    for name, seed in zip(forward.outputs, given, strict=False):
        if seed is not None and name in seeds:
            seeds[name] = np.asarray(seed, seeds[name].dtype)
    return Pullback(forward, seeds, wrt)


def _pullback(
    func: Callable[..., Any], x_data: Any, y_grad: Any, no_grads: Sequence[bool] | None
) -> Pullback:
    tape = Tape(func, _several(x_data))
    written = {name for op in tape.ops for name in op.output}
    forward = Function(
        tape.runnable_ops(),
        {k: v for k, v in tape.values.items() if k not in written},
        tape.outputs,
    )
    skipped = {name for name, skip in zip(tape.inputs, no_grads or (), strict=False) if skip}
    wrt = [x for x in tape.inputs if is_float(tape.values[x].dtype) and x not in skipped]
    return _seeded(forward, _several(y_grad), wrt)


def _check(
    func: Callable[..., Any],
    pullback: Pullback,
    what: str,
    eps: float | None,
    atol: float | None,
    rtol: float | None,
) -> None:
    """Compare with finite differences, taken in float64 if the operators can do that."""
    given = pullback.forward
    precision = coarsest(*(x.dtype for x in given.inputs.values()))
    wide = {k: x.astype(np.float64) if is_float(x.dtype) else x for k, x in given.inputs.items()}
    forward, method = Function(given.ops, wide, given.outputs), FINITE_DIFFERENCES["float64"]
    try:
        results = forward.run()
        if coarsest(*(results[y].dtype for y in pullback.seeds)) != "float64":
            method = FINITE_DIFFERENCES["float32"]
    except Error:
        forward, method = given, FINITE_DIFFERENCES["float32"]
    tolerance = max(GRADIENTS[precision], method.tolerance)
    method = FiniteDifference(eps or method.step, tolerance)
    names = {f"v{i}": name for i, name in enumerate(parameter_names(func))}  # As a Tape has them.
    for name, gradient in pullback.gradients().items():
        estimate = finite_differences(forward, pullback.seeds, name, method, gradient)
        unnamed = name.replace("v", "input ") if name[0] == "v" else "an output's gradient"
        label = f"the {what} of {names.get(name, unnamed)}"
        if atol is None and rtol is None:
            assert_close(gradient, estimate, label, tolerance)
        else:
            assert_allclose(
                gradient,
                estimate,
                1e-5 if atol is None else atol,
                1e-4 if rtol is None else rtol,
                what=label,
            )


def check_backward(
    func: Callable[..., Any],
    x_data: Any,
    y_grad: Any = None,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    no_grads: Sequence[bool] | None = None,
    dtype: Any = None,
) -> None:
    """Check the gradients of `func(*x_data)` against finite differences.

    Output gradients that are left out are random, and tolerances are those of the dtype.
    `no_grads` flags inputs to skip. Differences are taken in float64, so `dtype` has no effect.
    """
    _check(func, _pullback(func, x_data, y_grad, no_grads), "gradient", eps, atol, rtol)


def check_double_backward(
    func: Callable[..., Any],
    x_data: Any,
    y_grad: Any = None,
    x_grad_grad: Any = None,
    *,
    eps: float | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    no_grads: Sequence[bool] | None = None,
    dtype: Any = None,
) -> None:
    """Check the gradients of the gradients, with respect to `x_data` and `y_grad`."""
    first = _pullback(func, x_data, y_grad, no_grads)
    # A sparse or shared gradient does not line up with its input, and keeps its random seed.
    given = _several(x_grad_grad) if first.has_plain_gradients else []
    if len(given) == len(_several(x_data)):  # One for each input, even those without a gradient.
        given = [given[int(name.removeprefix("v"))] for name in first.wrt]
    second = _seeded(first.function, given, [*first.wrt, *first.seed_names.values()])
    _check(func, second, "second-order gradient", eps, atol, rtol)


class FunctionTestCase(unittest.TestCase):
    """Forward, backward and double-backward tests of a function, from three methods.

    Subclasses define `generate_inputs()`, `forward(inputs)` in terms of `opreg.ops`, and
    `forward_expected(inputs)` in NumPy. `forward` may take the active Backend as a second argument.
    """

    check_forward_options: dict[str, Any]
    check_backward_options: dict[str, Any]
    check_double_backward_options: dict[str, Any]
    skip_forward_test = skip_backward_test = skip_double_backward_test = False

    generate_inputs: Callable[..., Any]
    forward: Callable[..., Any]
    forward_expected: Callable[..., Any]

    def __init__(self, methodName: str = "runTest") -> None:
        super().__init__(methodName)
        # Copies, so that a tolerance which one `setUp` loosens stays tight in other tests.
        for test in _TESTS:
            options = f"check_{test}_options"
            setattr(self, options, dict(getattr(self, options, None) or {}))

    def __init_subclass__(cls, **options: Any) -> None:
        """Give the tests to subclasses only, so that importing this class adds none."""
        super().__init_subclass__(**options)
        if hasattr(cls, "forward"):
            for name in _TESTS:
                if not hasattr(cls, f"test_{name}"):
                    setattr(cls, f"test_{name}", getattr(cls, f"_check_{name}"))

    def before_test(self, test_name: str) -> None:
        """Called with "test_forward", "test_backward" or "test_double_backward"."""

    def check_forward_outputs(
        self, outputs: Sequence[Array], expected_outputs: Sequence[Array]
    ) -> None:
        """Compare the values of outputs whose shapes and dtypes are known to match."""
        compare: Any = assert_allclose if self.check_forward_options else assert_close
        for j, pair in enumerate(zip(outputs, expected_outputs, strict=True)):
            compare(*pair, what=f"output {j}", **self.check_forward_options)

    def generate_grad_outputs(self, outputs_template: Sequence[Array]) -> Any:
        """Return the outputs' gradients, or None for random ones."""
        return None

    def generate_grad_grad_inputs(self, inputs_template: Sequence[Array]) -> Any:
        return None

    def _function(self, *inputs: Any) -> Any:
        if len(inspect.signature(self.forward).parameters) == 1:
            return self.forward(inputs)
        device = "cpu" if devices.default_number() == devices.CPU else "cuda"
        return self.forward(
            inputs, Backend(settings.get_instruction_set(), settings.get_num_threads(), device)
        )

    def _inputs(self, test: str) -> list[Array]:
        if getattr(self, f"skip_{test}_test"):
            self.skipTest(f"skip_{test}_test is set")
        self.before_test(f"test_{test}")
        return [as_tensor_array(x) for x in _several(self.generate_inputs())]

    def _check_forward(self) -> None:
        inputs = self._inputs("forward")
        copies = [x.copy() for x in inputs]
        actual = _several(self._function(*copies))
        for i, pair in enumerate(zip(copies, inputs, strict=True)):
            assert_same(*pair, f"input {i} after the call")
        expected = [np.asarray(y) for y in _several(self.forward_expected(tuple(copies)))]
        if len(actual) != len(expected):
            raise CheckFailure(f"forward gives {len(actual)} outputs, expected {len(expected)}")
        for j, (y, wanted) in enumerate(zip(actual, expected, strict=True)):
            if (y.dtype, y.shape) != (wanted.dtype, wanted.shape):
                raise CheckFailure(
                    f"output {j} is {y.dtype}{list(y.shape)}, "
                    f"expected {wanted.dtype}{list(wanted.shape)}"
                )
        self.check_forward_outputs(tuple(actual), tuple(expected))

    def _check_backward(self) -> None:
        inputs = self._inputs("backward")
        y_grad = self.generate_grad_outputs(_several(self._function(*inputs)))
        check_backward(self._function, inputs, y_grad, **self.check_backward_options)

    def _check_double_backward(self) -> None:
        inputs = self._inputs("double_backward")
        y_grad = self.generate_grad_outputs(_several(self._function(*inputs)))
        x_grad_grad = self.generate_grad_grad_inputs(inputs)
        check_double_backward(
            self._function, inputs, y_grad, x_grad_grad, **self.check_double_backward_options
        )
