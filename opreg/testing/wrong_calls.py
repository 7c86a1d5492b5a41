"""What must hold of any call of an operator, however wrong."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from opreg.errors import Error
from opreg.graph.schema import Effect, schema_of
from opreg.graph.tensors import is_float
from opreg.inference.optimizing import optimize
from opreg.proto.caffe2_pb2 import NetDef
from opreg.runtime.workspace import CreatedNet, RandomState, Workspace
from opreg.testing.checks import check_inference
from opreg.testing.gradients import Function, Pullback
from opreg.testing.mutations import Call
from opreg.testing.tolerances import CheckFailure

# The core says these when an operator has left out a check of its own, and they name no cause.
_INTERNAL = re.compile(
    r"expected a tensor of \w+, got|did not set output|not declared|not deferred"
)
_STALE = np.full(8192, 77, np.uint8)


def _is_same(a: Any, b: Any) -> bool:
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if a.size == 0 or (a.dtype != object and a.tobytes() == b.tobytes()):
        return True
    return bool(np.all((a == b) | ((a != a) & (b != b))))


def _feed(workspace: Workspace, call: Call) -> None:
    for name, value in call.blobs.items():
        workspace[name] = value
    workspace.random_state = RandomState(0, {})


def _require_unchanged(workspace: Workspace, call: Call, written: Sequence[str] = ()) -> None:
    for name, before in call.arrays.items():
        if name not in written and not _is_same(workspace[name], before):
            raise CheckFailure(f"'{name}' was changed")


def check_call(call: Call) -> bool:
    """Make a call, check its outcome, and return whether it was accepted."""
    op, workspace, net = call.operator(), Workspace(), None
    _feed(workspace, call)
    try:
        net = workspace.create_net(op)
        net.run()
    except Error as error:
        if call.type not in str(error) or _INTERNAL.search(str(error)):
            raise CheckFailure(f"the error does not name its cause: {error}") from None
        if not any(isinstance(value, NetDef) for value in call.args.values()):
            _check_refusal(call, workspace, net)
        return False
    except Exception:
        if "token" in call.args:  # What a `net.Python` function raises reaches the caller as it is.
            return False
        raise
    if not schema_of(call.type).effects & ~Effect.RANDOM and not call.has_objects:
        _require_unchanged(workspace, call, call.outputs)
        inputs = [call.blobs.get(name) for name in call.inputs]
        check_inference(op, inputs, [workspace.view(y) if y else None for y in call.outputs])
        _check_rerun(call, workspace, net)
    return True


def _check_refusal(call: Call, workspace: Workspace, net: CreatedNet | None) -> None:
    _require_unchanged(workspace, call)
    if created := [name for name in workspace if name not in call.blobs]:
        raise CheckFailure(f"the refused call wrote {created}")
    if net is None or not schema_of(call.type).kernels:
        return
    # Again, with outputs whose memory the kernel is handed.
    outputs = [name for name in call.outputs if name and name not in call.blobs]
    workspace.update(dict.fromkeys(outputs, _STALE))
    with contextlib.suppress(Error):
        net.run()
    for name in outputs:
        if not _is_same(workspace.view(name), _STALE):
            raise CheckFailure(f"the refused call changed '{name}'")


def _check_rerun(call: Call, workspace: Workspace, net: CreatedNet) -> None:
    """Run on the cached plan and over other bytes, to show any element that is left unwritten."""
    first = {}
    for name in filter(None, call.outputs):
        y = workspace.view(name)
        if isinstance(y, np.ndarray) and y.dtype != object and y.size < 2**16:
            first[name] = y.copy()
            y[...] = 77
        del y  # A view would keep the buffer from being reused.
    _feed(workspace, call)
    net.run()
    for name, y in first.items():
        if not _is_same(workspace[name], y):
            raise CheckFailure(f"'{name}' differs on a second run")


def check_derived_nets(call: Call) -> None:
    """Optimize and differentiate a call that was accepted. Only the gradient may be refused."""
    if schema_of(call.type).effects or call.has_objects or not any(call.inputs[:1]):
        return
    op, outputs = call.operator(), [name for name in call.outputs if name]
    forward = Function([op], call.arrays, outputs[:1])
    plain, workspace = forward.run(), Workspace(call.arrays)
    workspace.run(optimize(NetDef(op=[op]), workspace, inputs=call.inputs[:1], keep=outputs))
    for name in outputs:
        before, after = plain.tensor(name), workspace.tensor(name)
        if (before.data_type, before.shape) != (after.data_type, after.shape):
            raise CheckFailure(f"'{name}' is {before}, but {after} once the net is optimized")
    floats = [name for name, x in call.arrays.items() if is_float(x.dtype)]
    with contextlib.suppress(Error):
        Pullback.seeded_at_random(forward, floats).function.run()
