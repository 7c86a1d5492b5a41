"""The functions behind `net.Python`. A NetDef holds only a token, valid in this process."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opreg.errors import Error


class Functions(NamedTuple):
    """Each is a callable, or `(builder, args, kwargs)` to make one for each use of the operator."""

    forward: Any
    backward: Any
    pass_workspace: bool


_functions: dict[str, Functions] = {}


def python_arguments(
    f: Callable[..., Any] | tuple[Any, ...],
    grad_f: Callable[..., Any] | tuple[Any, ...] | None = None,
    python_func_type: Callable[[Any], Any] | None = None,
    pass_workspace: bool = False,
    grad_output_indices: Sequence[int] | None = None,
    grad_input_indices: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Register `f`, and return the arguments of a Python operator that calls it.

    `grad_f` gets the inputs, the outputs and the outputs' gradients, and writes the inputs'
    gradients; the two index lists narrow those gradients. With `pass_workspace`, both functions
    get the workspace as a third argument.
    """
    if python_func_type is not None:
        instance = python_func_type(f)
        f, grad_f = instance.forward, getattr(instance, "backward", None)
    token = f"{getattr(f, '__name__', 'function')}:{uuid.uuid4().hex}"
    _functions[token] = Functions(f, grad_f, pass_workspace)
    return {
        "token": token,
        "grad_output_indices": grad_output_indices,
        "grad_input_indices": grad_input_indices,
    }


def functions_for(token: str) -> Functions:
    if token not in _functions:
        raise Error(
            f"no function has the token '{token}': Python operators do not leave their process"
        )
    return _functions[token]
