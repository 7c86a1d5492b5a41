"""Checking operators against NumPy. See docs/testing.md."""

from opreg.testing.backends import Backend
from opreg.testing.cases import Case, Draw
from opreg.testing.functions import (
    FunctionTestCase,
    check_backward,
    check_double_backward,
    numerical_grad,
)
from opreg.testing.parameters import (
    fix_random,
    inject_backend_tests,
    parameterize,
    product,
    product_dict,
    retry,
)
from opreg.testing.records import invariant, record, scenario, typed
from opreg.testing.runner import check_operator
from opreg.testing.tolerances import CheckFailure, assert_allclose, assert_close

__all__ = [
    "Backend",
    "Case",
    "CheckFailure",
    "Draw",
    "FunctionTestCase",
    "assert_allclose",
    "assert_close",
    "check_backward",
    "check_double_backward",
    "check_operator",
    "fix_random",
    "inject_backend_tests",
    "invariant",
    "numerical_grad",
    "parameterize",
    "product",
    "product_dict",
    "record",
    "retry",
    "scenario",
    "typed",
]
