"""Caffe2's Int8 tensors, as Python sees them."""

import struct
from typing import Any, NamedTuple

import numpy as np

from opreg import _native
from opreg.errors import Error
from opreg.graph.tensors import Array

TYPE_NAME = "Int8TensorCPU"
_CODING = struct.Struct("=fi")


class Int8Tensor(NamedTuple):
    """Codes, each of which stands for `(code - zero_point) * scale`."""

    data: Array
    scale: float
    zero_point: int

    @classmethod
    def of(cls, value: _native.Tensor) -> "Int8Tensor | None":
        """Return a copy of what a blob holds, if that is an Int8 tensor."""
        if value.type_name != "an Int8 tensor":
            return None
        saved: Any = value.save_object()
        _, codes, content = saved
        return cls(codes.view().copy(), *_CODING.unpack(content))

    def to_native(self) -> _native.Tensor:
        try:
            content = _CODING.pack(self.scale, self.zero_point)
        except (struct.error, OverflowError):
            raise Error("an Int8 tensor needs a float32 scale and an int32 zero point") from None
        codes = _native.Tensor.from_array(np.asarray(self.data, order="C"))
        return _native.load_object(TYPE_NAME, codes, content)

    def dequantized(self) -> Array:
        centred = self.data.astype(np.int64) - self.zero_point
        return np.asarray(centred.astype(np.float32) * np.float32(self.scale))
