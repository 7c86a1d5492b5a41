"""Loading operators that were built outside opreg."""

import os

from opreg import _native
from opreg.errors import Error, warn
from opreg.graph import schema

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def load_library(path: str | os.PathLike[str]) -> None:
    """Register the operators of a shared library: all of them, or on an error none."""
    if not os.path.isfile(path):
        raise Error(f"cannot load '{os.fspath(path)}': there is no such file")
    _native.load_library(os.path.abspath(path))
    schema.forget_schemas()


def get_include() -> str:
    """Return the folder that holds `opreg/core/operator.h`."""
    return os.path.join(_PACKAGE, "include")


def get_cmake_dir() -> str:
    """Return the value of `opreg_DIR` for `find_package(opreg)`."""
    return os.path.join(_PACKAGE, "cmake")


def import_entry_points(group: str) -> None:
    """Import what installed packages list in a group. One that is broken spoils no other."""
    from importlib import metadata

    for entry in metadata.entry_points(group=group):
        try:
            loaded = entry.load()
            if isinstance(loaded, (str, os.PathLike)):
                load_library(loaded)
        except Exception as error:
            warn(f"the plug-in '{entry.name}' did not load: {error}")


schema.lazy_sources.append(lambda: import_entry_points("opreg.plugins"))
