"""A small, fast, safe successor to Caffe2."""

from opreg import ops
from opreg.compat import python_operator as _python  # noqa: F401
from opreg.errors import Error, OpregWarning
from opreg.graph.schema import load_library
from opreg.inference.optimizing import optimize
from opreg.inference.predictor import Predictor
from opreg.io import operators as _io  # noqa: F401  (The four register operators.)
from opreg.runtime import queues as _queues  # noqa: F401
from opreg.runtime.eager import vjp
from opreg.runtime.numpy_operator import register_operator
from opreg.runtime.settings import (
    get_cmake_dir,
    get_include,
    get_instruction_set,
    get_num_threads,
    instruction_sets,
    set_instruction_set,
    set_num_threads,
)
from opreg.runtime.workspace import Workspace
from opreg.train.distributed import batch_operators as _batch_operators  # noqa: F401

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
