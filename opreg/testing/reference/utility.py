"""References for the utility family."""

import os
import tempfile

import numpy as np

from opreg.errors import Error
from opreg.graph.operators import CreateOperator
from opreg.graph.tensors import Array
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.runtime.workspace import Workspace
from opreg.testing.cases import Case, Draw
from opreg.testing.records import record, scenario
from opreg.testing.reference.fill import FLOATS

COPIED = ("float32", "float64", "object")


@record("AliasWithName", dtypes=COPIED)
@record(["Copy", "Alias", "StopGradient", "EnsureDense"], dtypes=(*COPIED, "float16", "uint8"))
@record(["CopyFromCPUInput", "CopyCPUToGPU", "CopyGPUToCPU", "EnsureCPUOutput"], dtypes=COPIED)
@record("CopyOnDeviceLike", lambda d: Case(d.tensor(), np.zeros(1, np.int32)), dtypes=COPIED)
@record("NanCheck", lambda d: Case(d.tensor(), d.maybe(np.array([np.nan]))), wrt=[0])
def identity(x: Array, other: Array | None = None) -> Array:
    return x


@record("ZeroGradient", dtypes=["float32"])
def nothing(x: Array) -> tuple[()]:
    return ()


def several(d: Draw) -> Case:
    return Case(*(d.tensor() for _ in range(d.integer(1, 3))))


@record("Free", several, dtypes=COPIED)
def free(*tensors: Array) -> list[Array]:
    return [x.ravel()[:0] for x in tensors]


@record("HasElements", several, dtypes=COPIED)
def has_elements(*tensors: Array) -> Array:
    return np.array(any(x.size for x in tensors))


@record("IsEmpty", dtypes=COPIED)
def is_empty(x: Array) -> Array:
    return np.array(x.size == 0)


def clipping(d: Draw) -> Case:
    x = d.tensor(d.shape(1))
    rows = d.maybe(d.indices(d.size() if len(x) else 0, len(x)))
    return Case(x, rows, min=d.maybe(d.real(-1, 0)), max=d.maybe(d.real(0, 1)))


@record("EnsureClipped", clipping)
def ensure_clipped(x: Array, rows: Array | None = None, **bounds: float) -> Array:
    chosen = slice(None) if rows is None else rows
    x[chosen] = x[chosen].clip(bounds.get("min", -np.inf), bounds.get("max", np.inf))
    return x


@record("Summarize", lambda d: Case(d.tensor(d.shape(low=1))))
def summarize(x: Array) -> Array:
    return np.array([x.min(), x.max(), x.mean(), x.std(ddof=1) if x.size > 1 else 0])


def assert_finds(d: Draw, workspace: Workspace, op_type: str, x: Array, bad: float) -> None:
    """The check must pass `x`, and once one element is bad must say which."""
    workspace["x"] = x
    workspace.run(op := CreateOperator(op_type, "x", []))
    position = [d.integer(0, size - 1) for size in x.shape]
    x[tuple(position)] = bad
    workspace["x"] = x
    try:
        workspace.run(op)
    except Error as error:
        assert f"at {position}" in str(error)
    else:
        raise AssertionError(f"{op_type} accepts {bad}")


@scenario("EnforceFinite", dtypes=FLOATS)
def enforce_finite(d: Draw, workspace: Workspace) -> None:
    x = d.tensor(d.shape(low=1, high=8))
    assert_finds(d, workspace, "EnforceFinite", x, d.choice(np.nan, np.inf, -np.inf))


@scenario("Assert", dtypes=("bool", "int32", "int64"))
def assert_(d: Draw, workspace: Workspace) -> None:
    assert_finds(d, workspace, "Assert", np.full(d.shape(low=1, high=8), -3).astype(d.dtype), 0)


def standard_error_of(workspace: Workspace, op: OperatorDef) -> str:
    with tempfile.TemporaryFile("w+") as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            workspace.run(op)
        finally:
            os.dup2(saved, 2)
            os.close(saved)
        file.seek(0)
        return file.read()


@scenario("Print", dtypes=("int32", "uint64"))
def print_(d: Draw, workspace: Workspace) -> None:
    workspace["x"] = x = d.tensor()
    limit = d.integer(1, 9)
    words = [*map(str, x.ravel()[:limit]), *["..."] * (x.size > limit)]
    written = standard_error_of(workspace, CreateOperator("Print", "x", [], limit=limit))
    assert written == " ".join([f"x {x.dtype}{list(x.shape)}:", *words]) + "\n"


@scenario(
    ["CreateCounter", "ResetCounter", "CountUp", "CountDown", "RetrieveCount", "CheckCounterDone"]
)
def counter_follows_an_int(d: Draw, workspace: Workspace) -> None:
    count = d.integer(0, 2)
    workspace.run(CreateOperator("CreateCounter", [], "counter", init_count=count))
    for op_type in d.rng.permutation(
        ["ResetCounter", "CountUp", "RetrieveCount", "CheckCounterDone", *["CountDown"] * 3]
    ):
        workspace.run(CreateOperator(op_type, "counter", "result"))
        tests = op_type in ("CountDown", "CheckCounterDone")
        assert workspace["result"] == (count <= 0 if tests else count)
        count += {"ResetCounter": -count, "CountUp": 1, "CountDown": -1}.get(op_type, 0)
