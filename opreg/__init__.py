"""A small, fast, safe successor to Caffe2."""

from opreg import ops
from opreg.errors import Error, OpregWarning
from opreg.inference.optimizing import optimize
from opreg.io.models import Predictor
from opreg.runtime import python_net_operator as _  # noqa: F401  (It registers two operators.)
from opreg.runtime.eager import vjp
from opreg.runtime.numpy_operator import register_operator
from opreg.runtime.plugins import get_cmake_dir, get_include, load_library
from opreg.runtime.settings import (
    get_instruction_set,
    get_num_threads,
    instruction_sets,
    set_instruction_set,
    set_num_threads,
)
from opreg.runtime.workspace import Workspace
from opreg.train import distributed as _collectives  # noqa: F401  (It registers operators too.)

__version__ = "0.1.0"

__all__ = [
    "Error",
    "OpregWarning",
    "Predictor",
    "Workspace",
    "get_cmake_dir",
    "get_include",
    "get_instruction_set",
    "get_num_threads",
    "instruction_sets",
    "load_library",
    "ops",
    "optimize",
    "register_operator",
    "set_instruction_set",
    "set_num_threads",
    "vjp",
]
