"""Registering a NumPy function as an operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from opreg.errors import Error
from opreg.graph import shapes
from opreg.graph.autodiff import table
from opreg.graph.autodiff.builder import Builder
from opreg.graph.operators import CreateOperator
from opreg.graph.schema import Parameter, Port, operator_names, traits_of
from opreg.graph.tensors import as_tensor_array, data_type_of
from opreg.runtime.procedures import Call, procedure

Function = Callable[..., Any]
_FLOATS = ("float32", "float64", "float16", "bfloat16")
# Keywords that a call of any operator keeps for itself, so that no argument would receive them.
_RESERVED = {*inspect.signature(CreateOperator).parameters, "random_seed"} - {"kwargs"}
_ARG_TYPES = {bool: "int", int: "int", float: "float", str: "string"}
_registered: set[str] = set()  # Only these may be replaced.


class FunctionError(Error):
    """A registered function raised. The original exception is the cause."""


def _read_only(call: Call, name: str) -> Any:
    view = call.workspace.view(name)
    view.flags.writeable = False
    return view


def _several(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _gradient_of(port: Port, x: Any, gradient: Any) -> Any:
    if gradient is not None and np.shape(gradient) != x.shape:
        raise Error(
            f"the gradient of {port.name} must have its shape, {x.shape}, got {np.shape(gradient)}"
        )
    return np.zeros_like(x) if gradient is None else gradient


class NumpyOperator:
    """A registered function. Calling it calls the function."""

    def __init__(
        self,
        name: str,
        function: Function,
        inputs: list[Port],
        outputs: list[Port],
        parameters: list[Parameter],
        like_inputs: bool = False,
        traits: Mapping[str, str] | None = None,
    ) -> None:
        self.name, self.__wrapped__, self.__doc__ = name, function, function.__doc__
        self._inputs, self._outputs, self._parameters = inputs, outputs, parameters
        self._like_inputs = like_inputs
        doc = inspect.getdoc(function) or ""
        procedure(
            name,
            family="user",
            inputs=inputs,
            outputs=outputs,
            parameters=parameters,
            gradient="rule",
            traits=traits,
            doc=doc,
            replace=name in _registered,
        )(lambda call: lambda: self._run(call))
        if name in _registered:  # These belonged to the old function.
            table.rules.pop(name, None)
            shapes.python_inference.pop(name, None)
        _registered.add(name)

    def __call__(self, *inputs: Any, **args: Any) -> Any:
        return self.__wrapped__(*inputs, **args)

    def _args(self, given: dict[str, Any]) -> dict[str, Any]:
        return {each.name: given.get(each.name, each.default) for each in self._parameters}

    def _run(self, call: Call) -> None:
        inputs = [_read_only(call, name) if name else None for name in call.inputs]
        try:
            results = _several(self(*inputs, **self._args(call.args)))
        except Exception as error:
            raise FunctionError(f"{self.name} raised {type(error).__name__}: {error}") from error
        if len(results) != len(call.outputs):
            raise Error(
                f"the function returned {len(results)} values for {len(call.outputs)} outputs"
            )
        if self._like_inputs:
            results = list(map(_gradient_of, self._inputs, inputs, results))
        # Copied first, because one result may be a view of a blob that another replaces.
        arrays = [as_tensor_array(result).copy() for result in results]
        for array in arrays:
            data_type_of(array.dtype)
        for name, array in zip(call.outputs, arrays, strict=True):
            call.workspace[name] = array

    def gradient(self, function: Function) -> "NumpyOperator":
        """Register `function(*inputs, *outputs, *output_gradients, **args)` as the gradient.

        It returns each input's gradient, or None for one that has none. It becomes the operator
        `NameGradient`, which may be given a gradient in turn.
        """
        if any(port.arity != "one" for port in self._inputs):
            raise Error(f"{self.name} needs a fixed number of inputs to have a gradient")
        name = f"{self.name}Gradient"
        operands = [*self._inputs, *self._outputs, *(Port(f"d{y.name}") for y in self._outputs)]
        results = [Port(f"d{x.name}") for x in self._inputs]
        backward = NumpyOperator(
            name,
            function,
            operands,
            results,
            self._parameters,
            like_inputs=True,
            traits={"gradient_of": self.name},
        )

        def rule(g: Builder, op: table.Op) -> table.Gradients:
            grads = map(op.grad, range(len(op.outputs)))
            return g.call(name, *op.inputs, *op.outputs, *grads, outputs=len(op.inputs), **op.args)

        table.gradient(self.name)(rule)
        return backward

    def inference(self, function: Function) -> Function:
        """Register `function(*input_shapes, **args)`, which returns the output's shape.

        With several outputs it returns a list of shapes. Outputs have the first input's dtype.
        """

        def infer(inputs: Sequence[Any], args: dict[str, Any]) -> list[shapes.TensorType]:
            found = function(*(x and x.shape for x in inputs), **self._args(args))
            found = found if len(self._outputs) > 1 else [found]
            return [shapes.TensorType(inputs[0].data_type, tuple(shape)) for shape in found]

        shapes.python_inference[self.name] = infer
        return function


def register_operator(
    name: str,
    *,
    outputs: int = 1,
    dtypes: Sequence[npt.DTypeLike] = _FLOATS,
    gradient: Function | None = None,
    traits: Mapping[str, str] | None = None,
) -> Callable[[Function], NumpyOperator]:
    """Register a function of arrays as the operator `name`.

    Parameters without a default are its inputs, the first of one of `dtypes`. Those with a
    default, and keyword-only ones, are its arguments. See `NumpyOperator.gradient`. `traits` maps
    the names in opreg/core/traits.h to their values, which are mostly empty.

    Registering a name again replaces the function, and drops its gradient and its inference. A net
    that was created before then keeps the old function.
    """
    if callable(name):
        raise TypeError("an operator needs a name, as in @register_operator('Swish')")
    if traits and (unknown := set(traits).difference(*map(traits_of, operator_names()))):
        raise Error(f"{name}: there is no trait '{min(unknown)}'; opreg/core/traits.h lists them")

    def register(function: Function) -> NumpyOperator:
        inputs, parameters = [], []
        for each in inspect.signature(function).parameters.values():
            required = each.default is each.empty
            if each.kind is each.VAR_POSITIONAL:
                inputs.append(Port(each.name, arity="many", least=0))
            elif required and each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
                inputs.append(Port(each.name))
            elif each.kind is not each.VAR_KEYWORD:
                if each.name in _RESERVED:
                    raise Error(f"{name}: the name '{each.name}' is reserved; rename the argument")
                kind = _ARG_TYPES.get(type(each.default), "any")
                parameters.append(
                    Parameter(each.name, "", kind, None if required else each.default, required)
                )
        if inputs:
            inputs[0] = inputs[0]._replace(data_types=tuple(map(data_type_of, dtypes)))
        ports = [Port("Y" if outputs == 1 else f"Y{j}") for j in range(outputs)]
        operator = NumpyOperator(name, function, inputs, ports, parameters, traits=traits)
        if gradient is not None:
            operator.gradient(gradient)
        return operator

    return register
