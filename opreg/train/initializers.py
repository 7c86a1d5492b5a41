"""How parameters get their first values.

A weight has shape (outputs, inputs, *kernel). Its fan-in is the size of one output's slice, and
its fan-out is the number of outputs times the size of the kernel.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol

import numpy.typing as npt

from opreg.errors import Error
from opreg.graph.blobs import Blob, BlobReference, scoped_names
from opreg.graph.net import Net
from opreg.graph.operators import DataType
from opreg.graph.tensors import data_type_of
from opreg.train.parameters import ParameterInfo

Shape = Sequence[int] | None
Fill = tuple[str, Mapping[str, Any]]  # An operator and its arguments.


class CreatesParameters(Protocol):
    def create_param(self, param_name: Blob, init_net: Net, shape: Shape) -> ParameterInfo: ...


def _reference(param_name: Blob, net: Net) -> BlobReference:
    return BlobReference(scoped_names(param_name)[0], net)


class Initializer:
    """Fills a parameter with an operator: `Initializer("UniformFill", min=-0.1, max=0.1)`."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name = operator_name
        self.operator_kwargs = kwargs

    def update(self, operator_name: str, kwargs: Mapping[str, Any]) -> None:
        """Choose the operator of an initializer that was made without one."""
        if self.operator_name is not None:
            raise Error(f"this initializer already uses {self.operator_name}")
        self.operator_name, self.operator_kwargs = operator_name, dict(kwargs)

    def _fill(self, blob: BlobReference, init_net: Net, shape: Shape) -> BlobReference:
        if self.operator_name is None:
            raise Error(f"the initializer of '{blob}' names no fill operator")
        args = {"shape": shape, **self.operator_kwargs}
        return init_net.add_operator(self.operator_name, [], blob, **args)

    def create_param(self, param_name: Blob, init_net: Net, shape: Shape) -> ParameterInfo:
        param = self._fill(_reference(param_name, init_net), init_net, shape)
        return ParameterInfo(None, param, shape=shape)


class ExternalInitializer:
    """For a parameter that is fed or loaded, and so has no fill."""

    def create_param(self, param_name: Blob, init_net: Net, shape: Shape) -> ParameterInfo:
        return ParameterInfo(None, _reference(param_name, init_net), shape=shape)


class PseudoFP16Initializer(Initializer):
    """A float16 parameter with a float32 master copy, which is what optimizers update."""

    def create_param(self, param_name: Blob, init_net: Net, shape: Shape) -> ParameterInfo:
        param = _reference(param_name, init_net)
        master = self._fill(param + "_fp32", init_net, shape)
        init_net.FloatToHalf(master, param)
        return ParameterInfo(None, param, shape=shape, blob_copy={DataType.FLOAT: master})


class ReversePseudoFP16Initializer(Initializer):
    """A float32 parameter with a float16 copy, which optimizers keep up to date."""

    def create_param(self, param_name: Blob, init_net: Net, shape: Shape) -> ParameterInfo:
        info = super().create_param(param_name, init_net, shape)
        info.blob_copy = {DataType.FLOAT16: init_net.FloatToHalf(info.blob, info.blob + "_fp16")}
        return info


def update_initializer(
    initializer_class: type[Initializer] | None,
    operator_name_and_kwargs: Fill | None,
    default_operator_name_and_kwargs: Fill,
) -> Initializer:
    """Return an initializer of the given class for the given fill, or else for the default one."""
    operator_name, kwargs = operator_name_and_kwargs or default_operator_name_and_kwargs
    return (initializer_class or Initializer)(operator_name, **kwargs)


class _VarianceScaling:
    """Draws with mean zero and a variance that follows the weight's fan-in and fan-out."""

    _uniform: ClassVar[bool] = False
    _shares: ClassVar[tuple[float, float]]  # Of fan-in and fan-out, in one over the variance.

    def __init__(
        self, gain: float = 1.0, *, uniform: bool | None = None, dtype: npt.DTypeLike = "float32"
    ) -> None:
        """`gain` multiplies the values. `uniform` chooses that distribution or the normal one."""
        self.gain, self.dtype = gain, dtype
        self.uniform = self._uniform if uniform is None else uniform

    def create_param(self, param_name: Blob, init_net: Net, shape: Shape) -> ParameterInfo:
        if not shape:
            raise Error(f"{type(self).__name__} needs the shape of '{param_name!s}', got {shape}")
        fans = math.prod(shape[1:]), shape[0] * math.prod(shape[2:])
        spread = sum(share * max(fan, 1) for share, fan in zip(self._shares, fans, strict=True))
        std = self.gain * math.sqrt(1 / spread)
        data_type = data_type_of(self.dtype)
        dtype = None if data_type == DataType.FLOAT else data_type
        fill = Initializer("GaussianFill", std=std, dtype=dtype)
        if self.uniform:
            bound = math.sqrt(3) * std
            fill = Initializer("UniformFill", min=-bound, max=bound, dtype=dtype)
        return fill.create_param(param_name, init_net, shape)


class LeCun(_VarianceScaling):
    """Variance 1 / fan-in; normal by default."""

    _shares = 1, 0


class Xavier(LeCun):
    """Variance 1 / fan-in; uniform by default, as XavierFill is. Glorot is the published rule."""

    _uniform = True


class Glorot(_VarianceScaling):
    """Variance 2 / (fan-in + fan-out); uniform by default."""

    _uniform = True
    _shares = 0.5, 0.5


class He(_VarianceScaling):
    """Variance 2 / fan-in, for rectified layers; normal by default."""

    _shares = 0.5, 0


class MSRA(_VarianceScaling):
    """Variance 2 / fan-out; normal by default."""

    _shares = 0, 0.5
