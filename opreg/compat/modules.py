"""Which module of opreg's stands in for which of Caffe2's."""

_SAME_NAME = [
    "brew",
    "cnn",
    "core",
    "dyndep",
    "model_helper",
    "net_drawer",
    "optimizer",
    "predictor",
    "predictor.mobile_exporter",
    "predictor.predictor_exporter",
    "predictor.predictor_py_utils",
    "predictor_constants",
    "scope",
    "utils",
    "workspace",
]
_TESTING = [
    "device_checker",
    "gradient_checker",
    "hip_test_util",
    "hypothesis_test_util",
    "test_util",
]

MODULES = {
    **{f"caffe2.python.{name}": f"opreg.{name}" for name in _SAME_NAME},
    **{f"caffe2.python.{name}": f"opreg.compat.testing.{name}" for name in _TESTING},
    "caffe2.proto.caffe2_pb2": "opreg.proto.caffe2_pb2",
    "caffe2.proto.hsm_pb2": "opreg.proto.hsm_pb2",
    "caffe2.proto.metanet_pb2": "opreg.proto.metanet_pb2",
    "caffe2.python._import_c_extension": "opreg.compat.c_extension",
    "caffe2.python.hsm_util": "opreg.compat.hsm_util",
    "caffe2.python.modeling.initializers": "opreg.train.initializers",
    "caffe2.python.modeling.parameter_info": "opreg.train.parameters",
    "caffe2.python.net_printer": "opreg.compat.net_printer",
    "caffe2.python.onnx.backend": "opreg.compat.onnx_backend",
    "caffe2.python.onnx.backend_rep": "opreg.compat.onnx_backend",
    "caffe2.python.onnx.frontend": "opreg.onnx.frontend",
    "caffe2.python.optimizer_context": "opreg.train.optimizer_context",
    "caffe2.python.serialized_test.serialized_test_util": (
        "opreg.compat.testing.serialized_test_util"
    ),
    "caffe2.python.visualize": "opreg.compat.visualize",
}

# The tutorials import it without using it. The model zoo that it held is not here.
EMPTY_PACKAGES = {"caffe2.python.models"}
