"""Loading libraries of operators, under Caffe2's name."""

from opreg.graph.schema import load_library

__all__ = ["InitOpsLibrary"]


def InitOpsLibrary(name: str, trigger_lazy: bool = True) -> None:
    """Load a plug-in. A build target, such as "@/caffe2/...:ops", names no file and is skipped."""
    if not str(name).startswith(("@/", "//")):
        load_library(name)
