"""Process-wide settings: threads, instruction set, and the folders that plug-ins build with."""

import os

from opreg import _native
from opreg.errors import Error

USABLE_CPUS = _native.num_threads()  # The default number of threads.


def get_num_threads() -> int:
    """Return how many threads an operator may use."""
    return _native.num_threads()


def set_num_threads(count: int) -> None:
    """Set how many threads an operator may use. Results do not depend on it."""
    _native.set_num_threads(count)


def instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU has kernels for, oldest first."""
    return _native.instruction_sets()


def get_instruction_set() -> str:
    """Return which of `instruction_sets()` the kernels use."""
    return _native.instruction_set()


def set_instruction_set(name: str) -> None:
    """Choose among `instruction_sets()`. Call it while no net is running."""
    _native.set_instruction_set(name)


def get_include() -> str:
    """Return the folder that holds `opreg/core/operator.h`."""
    return os.path.join(os.path.dirname(_native.__file__), "include")


def get_cmake_dir() -> str:
    """Return the value of `opreg_DIR` for `find_package(opreg)`."""
    return os.path.join(os.path.dirname(_native.__file__), "cmake")


def _read_environment() -> None:
    for variable, apply in (
        ("OPREG_NUM_THREADS", lambda text: set_num_threads(int(text))),
        ("OPREG_ISA", lambda text: set_instruction_set(text.lower())),
    ):
        if text := os.environ.get(variable, "").strip():
            try:
                apply(text)
            except (Error, TypeError, ValueError) as error:
                raise Error(f"{variable}={text}: {error}") from None


_read_environment()
