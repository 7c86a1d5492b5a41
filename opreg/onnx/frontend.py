"""The exporter under Caffe2's names, as `caffe2.python.onnx.frontend`."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from opreg.errors import Error
from opreg.graph.dataflow import net_inputs
from opreg.graph.shapes import TensorType
from opreg.graph.tensors import data_type_of
from opreg.io.messages import NetSource, load_net
from opreg.onnx.exporter.model import export_model, weights_of
from opreg.onnx.exporter.table import OPSET

__all__ = [
    "Caffe2Frontend",
    "caffe2_init_net_to_initializer",
    "caffe2_net_to_onnx_graph",
    "caffe2_net_to_onnx_model",
]

ValueInfo = Mapping[str, tuple[int, Sequence[int]]]


def caffe2_net_to_onnx_model(
    predict_net: NetSource, init_net: NetSource | None = None, value_info: ValueInfo | None = None
) -> onnx.ModelProto:
    """Return the model as ONNX. `value_info` has each input's ONNX element type and shape."""
    net = load_net(predict_net)
    read = set(net_inputs(net))  # Scripts also describe outputs, and blobs that only training has.
    inputs = {x: _tensor_type(x, entry) for x, entry in (value_info or {}).items() if x in read}
    return export_model(init_net, net, inputs)


def _tensor_type(name: str, entry: tuple[int, Sequence[int]]) -> TensorType:
    try:
        element_type, shape = entry
        dtype = onnx.helper.tensor_dtype_to_np_dtype(element_type)
        return TensorType(data_type_of(dtype), tuple(map(int, shape)))
    except (Error, KeyError, TypeError, ValueError):
        raise Error(
            f"value_info['{name}'] must be such as (onnx.TensorProto.FLOAT, (1, 3)), got {entry!r}"
        ) from None


def caffe2_net_to_onnx_graph(
    predict_net: NetSource, init_net: NetSource | None = None, value_info: ValueInfo | None = None
) -> onnx.GraphProto:
    """Return the graph of `caffe2_net_to_onnx_model`."""
    return caffe2_net_to_onnx_model(predict_net, init_net, value_info).graph


def caffe2_init_net_to_initializer(init_net: NetSource) -> list[onnx.TensorProto]:
    """Run the init net, and return its tensors."""
    return [
        onnx.numpy_helper.from_array(value, name)
        for name, value in weights_of(init_net).items()
        if isinstance(value, np.ndarray)
    ]


class Caffe2Frontend:
    """This module's functions, where older scripts look for them."""

    target_opset_version = OPSET
    caffe2_net_to_onnx_model = staticmethod(caffe2_net_to_onnx_model)
    caffe2_net_to_onnx_graph = staticmethod(caffe2_net_to_onnx_graph)
    caffe2_init_net_to_initializer = staticmethod(caffe2_init_net_to_initializer)
