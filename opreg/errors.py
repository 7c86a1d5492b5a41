"""The exception that opreg raises, and the warning that it issues."""

import os
import sys
import warnings
from types import FrameType

from opreg._native import Error

__all__ = ["Error", "OpregWarning"]

_PACKAGE = os.path.dirname(__file__) + os.sep


class OpregWarning(UserWarning):
    """Something was accepted that may be a mistake, such as an unknown argument."""


def caller() -> tuple[FrameType, int]:
    """Return the nearest frame outside opreg, and how many calls it is from this one's caller."""
    frame, calls = sys._getframe(1), 0
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, calls = frame.f_back, calls + 1
    return frame, calls


def warn(message: str) -> None:
    """Issue a warning that points at the nearest caller outside opreg."""
    warnings.warn(message, OpregWarning, stacklevel=caller()[1] + 1)
