"""Caffe2's older way to build a model, in which brew's layers are methods."""

from opreg import brew
from opreg.graph.operators import DeviceOption
from opreg.proto import caffe2_pb2
from opreg.train.initializers import Fill
from opreg.train.layers.common import XAVIER, ZEROS, constant
from opreg.train.model_helper import ModelHelper

__all__ = ["CNNModelHelper"]


class CNNModelHelper(ModelHelper):
    """`model.Conv(...)` is `brew.conv(model, ...)`, and so on. Other operators are as in Net."""

    def __init__(
        self,
        order: str = "NCHW",
        name: str | None = None,
        use_cudnn: bool = True,
        cudnn_exhaustive_search: bool = False,
        ws_nbytes_limit: int | None = None,
        init_params: bool = True,
        skip_sparse_optim: bool = False,
        param_model: ModelHelper | None = None,
    ) -> None:
        if order not in ("NCHW", "NHWC"):
            raise ValueError(f"order must be 'NCHW' or 'NHWC', got {order!r}")
        super().__init__(
            name or "CNN",
            init_params,
            skip_sparse_optim=skip_sparse_optim,
            param_model=param_model,
            arg_scope={"order": order},
        )
        self.order = order
        # Kept for scripts that read them back. They change nothing.
        self.use_cudnn = use_cudnn
        self.cudnn_exhaustive_search = cudnn_exhaustive_search
        self.ws_nbytes_limit = ws_nbytes_limit

    Accuracy = brew.accuracy
    AddWeightDecay = brew.add_weight_decay
    AveragePool = brew.average_pool
    Concat = brew.concat
    Conv = brew.conv
    ConvNd = brew.conv_nd
    ConvTranspose = brew.conv_transpose
    DepthConcat = brew.depth_concat
    Dropout = brew.dropout
    FC = brew.fc
    GroupConv = brew.group_conv
    ImageInput = brew.image_input
    InstanceNorm = brew.instance_norm
    Iter = brew.iter
    LRN = brew.lrn
    MaxPool = brew.max_pool
    MaxPoolWithIndex = brew.max_pool_with_index
    PRelu = brew.prelu
    Relu = brew.relu
    Softmax = brew.softmax
    SpatialBN = brew.spatial_bn
    SpatialGN = brew.spatial_gn
    Sum = brew.sum
    Transpose = brew.transpose

    XavierInit: Fill = XAVIER
    MSRAInit: Fill = "MSRAFill", {}
    ZeroInit: Fill = ZEROS
    ConstantInit = staticmethod(constant)

    @property
    def CPU(self) -> caffe2_pb2.DeviceOption:
        return DeviceOption(caffe2_pb2.PROTO_CPU)

    @property
    def GPU(self) -> caffe2_pb2.DeviceOption:
        return DeviceOption(caffe2_pb2.PROTO_CUDA)
