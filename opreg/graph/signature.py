"""The inputs that a net declares in its arguments, as one imported from ONNX does."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opreg.errors import Error
from opreg.graph.tensors import DType, data_type_of, numpy_dtype
from opreg.proto.caffe2_pb2 import NetDef

# Each holds TensorProtos without values, with -1 for a size that may vary.
_REQUIRED, _OPTIONAL = "input_types", "optional_input_types"
_SCALARS = "scalar_inputs"  # For any other input, no dims means any shape.


class Input(NamedTuple):
    """`shape` is None if it may be anything, and holds None for a size that may vary."""

    dtype: DType
    shape: tuple[int | None, ...] | None
    has_default: bool = False

    def check_shape(self, name: str, shape: Sequence[int], free_axes: bool = False) -> None:
        """Refuse what operators might broadcast. The first axis is the batch, whatever its size."""
        if self.shape is None or (not self.shape and math.prod(shape) == 1):
            return
        if len(shape) != len(self.shape):
            raise Error(
                f"the input '{name}' must have {len(self.shape)} dimensions, "
                f"got the shape {list(shape)}"
            )
        for axis, size in enumerate(() if free_axes else self.shape):
            if axis and size not in (None, shape[axis]):
                raise Error(
                    f"the input '{name}' must have size {size} on axis {axis}, got the shape "
                    f"{list(shape)}. If the model suits other sizes, "
                    "pass free_axes=True (--free-axes)"
                )


def declare_inputs(net: NetDef, inputs: Mapping[str, Input]) -> None:
    required, optional, scalars = (net.arg.add(name=n) for n in (_REQUIRED, _OPTIONAL, _SCALARS))
    for name, (dtype, shape, has_default) in inputs.items():
        dims = [-1 if size is None else size for size in shape or ()]
        types = optional if has_default else required
        types.tensors.add(name=name, data_type=data_type_of(dtype), dims=dims)
        if shape == ():
            scalars.strings.append(name.encode())


def declared_inputs(net: NetDef) -> dict[str, Input]:
    scalars = {name for arg in net.arg if arg.name == _SCALARS for name in arg.strings}
    inputs = {}
    for arg in net.arg:
        for each in arg.tensors if arg.name in (_REQUIRED, _OPTIONAL) else ():
            sizes = tuple(None if size < 0 else size for size in each.dims)
            shape = sizes if sizes or each.name.encode() in scalars else None
            inputs[each.name] = Input(numpy_dtype(each.data_type), shape, arg.name == _OPTIONAL)
    return inputs
