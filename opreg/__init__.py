"""A small, fast, safe successor to Caffe2."""

from opreg.errors import Error, OpregWarning
from opreg.io.models import Predictor
from opreg.runtime.settings import (
    get_instruction_set,
    get_num_threads,
    instruction_sets,
    set_instruction_set,
    set_num_threads,
)
from opreg.runtime.workspace import Workspace

__version__ = "0.1.0"

__all__ = [
    "Error",
    "OpregWarning",
    "Predictor",
    "Workspace",
    "get_instruction_set",
    "get_num_threads",
    "instruction_sets",
    "set_instruction_set",
    "set_num_threads",
]
