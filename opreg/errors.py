"""The exception that opreg raises, and the warning that it issues."""

import os
import sys
import warnings

from opreg._native import Error

__all__ = ["Error", "OpregWarning"]

_PACKAGE = os.path.dirname(__file__) + os.sep


class OpregWarning(UserWarning):
    """Something was accepted that may be a mistake, such as an unknown argument."""


def warn(message: str) -> None:
    """Issue a warning that points at the nearest caller outside opreg."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, OpregWarning, stacklevel=level)
