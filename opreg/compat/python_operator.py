"""The operators behind `net.Python(f, grad_f)`."""

from collections.abc import Callable
from typing import Any

from opreg.compat.handles import BlobHandle, WorkspaceHandle
from opreg.errors import Error
from opreg.graph.autodiff.builder import Builder
from opreg.graph.autodiff.table import Gradients, Op, gradient
from opreg.graph.blobs import Blobs
from opreg.graph.operators import CreateOperator
from opreg.graph.python_functions import functions_for, python_arguments
from opreg.graph.schema import Parameter, Port
from opreg.proto.caffe2_pb2 import OperatorDef
from opreg.runtime.procedures import Call, procedure

_SIGNATURE: dict[str, Any] = {
    "family": "python",
    "inputs": [Port("inputs", "The function's first argument, as tensors.", "many", 0)],
    "outputs": [Port("outputs", "Its second argument, for it to fill.", "many", 0)],
    "parameters": [
        Parameter("token", "Names the function within this process.", "string", required=True),
        Parameter("grad_output_indices", "The outputs whose gradients are passed on.", "ints"),
        Parameter("grad_input_indices", "The inputs that get a gradient.", "ints"),
    ],
    "ignored_args": ["*"],
}


def _bind(function: Any, call: Call) -> Callable[[], None]:
    if isinstance(function, tuple):
        build, args, kwargs = function
        function = build(*args, **kwargs)
    operands: list[Any] = [
        [BlobHandle(call.workspace, name) for name in names]
        for names in (call.inputs, call.outputs)
    ]
    if functions_for(call.args["token"]).pass_workspace:
        operands.append(WorkspaceHandle(call.workspace))
    return lambda: function(*operands)


@procedure("Python", gradient="rule", **_SIGNATURE)
def _forward(call: Call) -> Callable[[], None]:
    """Calls the function that was given to `net.Python`."""
    return _bind(functions_for(call.args["token"]).forward, call)


@procedure("PythonGradient", traits={"gradient_of": "Python"}, **_SIGNATURE)
def _backward(call: Call) -> Callable[[], None]:
    """Calls the gradient function that was given to `net.Python`."""
    return _bind(functions_for(call.args["token"]).backward, call)


@gradient("Python")
def _rule(g: Builder, op: Op) -> Gradients:
    if functions_for(op.arg("token")).backward is None:
        raise Error("a Python operator has no gradient unless it is given grad_f")
    sources = op.arg("grad_output_indices") or range(len(op.outputs))
    targets = op.arg("grad_input_indices") or range(len(op.inputs))
    grads = [op.grad(j) for j in sources]
    op.unread.clear()  # The caller chose which gradients count.
    results = g.PythonGradient(*op.inputs, *op.outputs, *grads, outputs=len(targets), **op.args)
    found = dict(zip(targets, results, strict=True))
    return [found.get(i) for i in range(len(op.inputs))]


def CreatePythonOperator(
    f: Any,
    inputs: Blobs,
    outputs: Blobs,
    grad_f: Any = None,
    pass_workspace: bool = False,
    python_func_type: Any = None,
    **kwargs: Any,
) -> OperatorDef:
    """Return the operator that `net.Python(f, grad_f)(inputs, outputs)` would add."""
    args = python_arguments(f, grad_f, python_func_type, pass_workspace) | kwargs
    return CreateOperator("Python", inputs, outputs, **args)
