"""What exists only to look like Caffe2, and its module paths, pointed at opreg's own modules."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from opreg.compat.modules import HELPERS, LEFT_OUT, MODULES

__all__ = ["install"]

# With the packages that hold them, which may have no counterpart of their own.
_KNOWN = {
    name.rsplit(".", up)[0] for name in (*MODULES, *HELPERS) for up in range(name.count(".") + 1)
}


class _Importer:
    """A finder and a loader. Their base classes are slow to import."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in _KNOWN:
            return ModuleSpec(fullname, self, is_package=True)  # type: ignore[arg-type]
        if fullname.rpartition(".")[0] in _KNOWN:
            why = f": {LEFT_OUT[fullname]}" if fullname in LEFT_OUT else ""
            # Without `name=`, since `from caffe2.python import x` would then replace the message.
            raise ModuleNotFoundError(
                f"opreg has no counterpart of Caffe2's module {fullname}{why}"
            )
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        """Have Python make an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MODULES:
            sys.modules[module.__name__] = importlib.import_module(MODULES[module.__name__])
        for name in HELPERS.get(module.__name__, ()):
            setattr(module, name, getattr(importlib.import_module("opreg.brew"), name).__wrapped__)


_IMPORTER = _Importer()


def install() -> None:
    """Make `import caffe2...` give opreg's modules, from now on and in this process."""
    if _IMPORTER in sys.meta_path:
        return
    if "caffe2" in sys.modules:
        raise ImportError("the original caffe2 is already imported; call install() before that")
    sys.meta_path.insert(0, _IMPORTER)
