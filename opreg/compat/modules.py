"""Which module of opreg's stands in for which of Caffe2's."""

_SAME_NAME = [
    "brew",
    "cnn",
    "core",
    "dyndep",
    "gru_cell",
    "model_helper",
    "net_drawer",
    "optimizer",
    "predictor",
    "predictor.mobile_exporter",
    "predictor.predictor_exporter",
    "predictor.predictor_py_utils",
    "predictor_constants",
    "recurrent",
    "rnn_cell",
    "scope",
    "utils",
    "workspace",
]
_IN_COMPAT = ["control", "data_parallel_model", "memonger", "muji", "net_builder", "visualize"]
_TESTING = [
    "device_checker",
    "gradient_checker",
    "hip_test_util",
    "hypothesis_test_util",
    "test_util",
]

MODULES = {
    **{f"caffe2.python.{name}": f"opreg.{name}" for name in _SAME_NAME},
    **{f"caffe2.python.{name}": f"opreg.compat.{name}" for name in _IN_COMPAT},
    **{f"caffe2.python.{name}": f"opreg.compat.testing.{name}" for name in _TESTING},
    "caffe2.proto.caffe2_pb2": "opreg.proto.caffe2_pb2",
    "caffe2.proto.hsm_pb2": "opreg.proto.hsm_pb2",
    "caffe2.proto.metanet_pb2": "opreg.proto.metanet_pb2",
    "caffe2.python._import_c_extension": "opreg.compat.c_extension",
    "caffe2.python.hsm_util": "opreg.compat.hsm_util",
    "caffe2.python.helpers.arg_scope": "opreg.train.layers.defaults",
    "caffe2.python.modeling.initializers": "opreg.train.initializers",
    "caffe2.python.modeling.parameter_info": "opreg.train.parameters",
    "caffe2.python.models.resnet": "opreg.compat.resnet",
    "caffe2.python.net_printer": "opreg.compat.net_printer",
    "caffe2.python.onnx.backend": "opreg.compat.onnx_backend",
    "caffe2.python.onnx.backend_rep": "opreg.compat.onnx_backend",
    "caffe2.python.onnx.frontend": "opreg.onnx.frontend",
    "caffe2.python.optimizer_context": "opreg.train.optimizer_context",
    "caffe2.python.rnn.rnn_cell_test_util": "opreg.compat.testing.rnn_cell_test_util",
    "caffe2.python.schema": "opreg.compat.schema",
    "caffe2.python.text_file_reader": "opreg.compat.text_file_reader",
    "caffe2.python.serialized_test.serialized_test_util": (
        "opreg.compat.testing.serialized_test_util"
    ),
}

# Each of these modules has some of brew's layers, as they are before it gives them defaults.
HELPERS = {
    f"caffe2.python.helpers.{name}": layers.split()
    for name, layers in {
        "algebra": "arg_min batch_mat_mul mat_mul reduce_sum sub sum transpose",
        "array_helpers": "concat depth_concat",
        "control_ops": "cond loop",
        "conv": "conv conv_nd conv_transpose group_conv",
        "db_input": "db_input",
        "dropout": "dropout",
        "elementwise_linear": "elementwise_linear",
        "fc": "fc",
        "nonlinearity": "prelu relu tanh",
        "normalization": "instance_norm layer_norm lrn softmax spatial_bn spatial_gn",
        "pooling": "average_pool max_pool max_pool_with_index",
        "tools": "image_input",
        "train": "accuracy add_weight_decay iter",
    }.items()
}

_NO_RECORDS = "records and the layers built on them are not supported yet"
# What the error adds when one of these is imported.
LEFT_OUT = {
    "caffe2.python.dataset": f"{_NO_RECORDS}; feed arrays, or read a database with brew.db_input",
    "caffe2.python.layer_model_helper": f"{_NO_RECORDS}; build the model with brew",
    "caffe2.python.layers": f"{_NO_RECORDS}; build the model with brew",
}
