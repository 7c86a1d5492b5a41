"""Checking operators against NumPy. See docs/testing.md."""

from opreg.testing.cases import Case, Draw
from opreg.testing.records import invariant, record, scenario, typed
from opreg.testing.runner import check_operator
from opreg.testing.tolerances import CheckFailure, assert_close

__all__ = [
    "Case",
    "CheckFailure",
    "Draw",
    "assert_close",
    "check_operator",
    "invariant",
    "record",
    "scenario",
    "typed",
]
