"""Running one operator on arrays, on each backend."""

import pytest

import opreg
from opreg import core
from opreg.testing import backends

each_backend = pytest.mark.parametrize("backend", backends.all_backends(), ids=str)


def run(op_type, *inputs, outputs=1, **args):
    blobs = {f"x{i}": x for i, x in enumerate(inputs)}
    names = [f"y{j}" for j in range(outputs)]
    workspace = opreg.Workspace(blobs)
    workspace.run(core.CreateOperator(op_type, list(blobs), names, **args))
    return workspace["y0"] if outputs == 1 else [workspace[name] for name in names]
