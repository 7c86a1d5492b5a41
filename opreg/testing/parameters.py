"""Chainer's decorators for making many tests of one, for unittest and pytest classes alike."""

import functools
import inspect
import itertools
import random
import sys
import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from opreg.testing.backends import Backend, all_backends

Parameters = Mapping[str, Any]
C = TypeVar("C", bound=type)


def product_dict(*parameters: Iterable[Parameters]) -> list[dict[str, Any]]:
    """Return every merge of one dict from each list."""
    return [
        {k: v for part in parts for k, v in part.items()}
        for parts in itertools.product(*parameters)
    ]


def product(
    parameter: Mapping[str, Iterable[Any]] | Sequence[Iterable[Parameters]],
) -> list[dict[str, Any]]:
    """Return every choice of one value for each key. A key such as "a,b" takes pairs."""
    if not isinstance(parameter, Mapping):
        return product_dict(*parameter)

    def choices(key: str) -> list[dict[str, Any]]:
        names = [name.strip() for name in key.split(",")]
        return [dict(zip(names, v if len(names) > 1 else [v], strict=True)) for v in parameter[key]]

    return product_dict(*map(choices, sorted(parameter)))


def _label(value: Any) -> str:
    text = getattr(value, "__name__", None) or str(value)
    return "".join(letter for letter in text if letter.isalnum() or letter in "_-")[:24]


def _multiply(base: type, variants: Sequence[tuple[str, dict[str, Any]]]) -> Any:
    """Put one subclass for each variant in the class's module, in place of the class.

    The result is not a test class, but another of these decorators multiplies what it stands for.
    """
    module = sys.modules[base.__module__]
    made = []
    parents: list[type] = vars(base).get("_variants", [base])
    for parent in parents:
        if vars(module).get(parent.__name__) is parent:
            delattr(module, parent.__name__)
        for i, (label, members) in enumerate(variants):
            made.append(
                type(
                    f"{parent.__name__}_{i}_{label}",
                    (parent,),
                    {"__module__": base.__module__, **members},
                )
            )
            setattr(module, made[-1].__name__, made[-1])
    return type(
        base.__name__, (), {"_variants": made, "__module__": base.__module__, "__test__": False}
    )


def parameterize(*params: Parameters) -> Callable[[type], Any]:
    """Run a test class once for each dict, whose entries become its attributes."""
    if not params:
        raise ValueError("parameterize needs at least one dict, or the tests would vanish")
    variants = [
        (
            "_".join(f"{key}_{_label(value)}" for key, value in each.items()),
            {
                key: staticmethod(value) if inspect.isfunction(value) else value
                for key, value in each.items()
            },
        )
        for each in params
    ]
    return lambda base: _multiply(base, variants)


def _test_names(cls: type) -> list[str]:
    return [name for name in dir(cls) if name.startswith("test") and callable(getattr(cls, name))]


def _on_backend(method: Callable[..., Any], backend: Backend) -> Callable[..., Any]:
    signature = inspect.signature(method)
    given = {"backend_config": backend} if "backend_config" in signature.parameters else {}

    @functools.wraps(method)
    def test(*args: Any, **kwargs: Any) -> Any:
        if not backend.available:
            raise unittest.SkipTest(f"this machine cannot run {backend}")
        with backend.active():
            return method(*args, **kwargs, **given)

    # Hidden from pytest, which would look for a fixture of that name.
    rest = [each for each in signature.parameters.values() if each.name not in given]
    vars(test)["__signature__"] = signature.replace(parameters=rest)
    return test


def inject_backend_tests(
    method_names: Sequence[str] | None = None, params: Sequence[Parameters] | None = None
) -> Callable[[C], C]:
    """Run test methods, by default all, once on each backend, by default all of this machine's.

    A backend is a dict with any of `device`, `instruction_set` and `threads`. A method that has a
    parameter `backend_config` is given the Backend.
    """
    backends = all_backends() if params is None else [Backend(**each) for each in params]

    def inject(base: C) -> C:
        for cls in vars(base).get("_variants", [base]):
            for name in _test_names(cls) if method_names is None else method_names:
                method = getattr(cls, name)
                setattr(cls, name, None)
                for backend in backends:
                    setattr(cls, f"{name}__{backend}", _on_backend(method, backend))
        return base

    return inject


def _wrap_tests(target: Any, wrap: Callable[[Any], Any], also: Sequence[str] = ()) -> Any:
    if not isinstance(target, type):
        return wrap(target)
    for cls in vars(target).get("_variants", [target]):
        for name in [*_test_names(cls), *(name for name in also if hasattr(cls, name))]:
            setattr(cls, name, wrap(getattr(cls, name)))
    return target


def fix_random(seed: int = 0) -> Callable[[Any], Any]:
    """Seed `numpy.random` and `random` for a test, or for a class's tests and set-up."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def seeded(*args: Any, **kwargs: Any) -> Any:
            before = np.random.get_state(), random.getstate()
            # The set-up and the test must not draw the same numbers.
            start = seed + (function.__name__ in ("setUp", "setup_method"))
            np.random.seed(start)
            random.seed(start)
            try:
                return function(*args, **kwargs)
            finally:
                np.random.set_state(before[0])
                random.setstate(before[1])

        return seeded

    return lambda target: _wrap_tests(target, wrap, also=("setUp", "setup_method"))


def retry(times: int) -> Callable[[Any], Any]:
    """Pass if any of `times` tries passes. A method's set-up runs again before each retry."""
    if times < 1:
        raise ValueError(f"a test needs at least one try, got {times}")

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def retried(*args: Any, **kwargs: Any) -> Any:
            for _ in range(times - 1):
                try:
                    return function(*args, **kwargs)
                except AssertionError:
                    _set_up_again(args[0] if args else None, function)
            return function(*args, **kwargs)

        return retried

    return lambda target: _wrap_tests(target, wrap)


def _set_up_again(instance: Any, test: Callable[..., Any]) -> None:
    for name in ("tearDown", "teardown_method", "setUp", "setup_method"):
        if (hook := getattr(instance, name, None)) is not None:
            hook(*[test][: len(inspect.signature(hook).parameters)])
