"""Whole models in 8 bits, as ONNX Runtime's quantizer makes them."""

import os
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks import networks
from benchmarks.harness import Step, uniform, workload

Model = tuple[bytes, dict[str, np.ndarray]]  # With its inputs.


def quantized(quantize: partial[None], model: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        source.write_bytes(model)
        quantize(source, result, per_channel=True)
        return result.read_bytes()


def classifier(name: str, batch: int) -> Model:
    """Statically quantized, in the QDQ style."""
    import onnxruntime
    from onnxruntime import quantization

    with tempfile.NamedTemporaryFile(suffix=".onnx") as folded:  # Batch norm goes into the weights.
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = folded.name
        onnxruntime.InferenceSession(getattr(networks, name)().onnx(), options)
        model = Path(folded.name).read_bytes()
    inputs = {"image": uniform(batch, 3, 224, 224)}
    quantize = partial(
        quantization.quantize_static,
        calibration_data_reader=SimpleNamespace(get_next=partial(next, iter([inputs]), None)),
        activation_type=quantization.QuantType.QUInt8,
    )
    return quantized(quantize, model), inputs


def feed_forward(tokens: int, width: int = 384, layers: int = 6) -> Model:
    """The dense layers of an encoder, dynamically quantized."""
    import onnx
    from onnxruntime import quantization

    shapes = {"up": (width, 4 * width), "shift": (4 * width,), "down": (4 * width, width)}
    layer = """a{0} = MatMul (x{0}, up{0})  b{0} = Add (a{0}, shift{0})  c{0} = Relu (b{0})
        d{0} = MatMul (c{0}, down{0})  x{1} = Add (d{0}, x{0})"""
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[n, {width}] x0) => (float[n, {width}] x{layers})
        {{ {" ".join(layer.format(i, i + 1) for i in range(layers))} }}"""
    )
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(uniform(*shape, seed=i) / 8, f"{name}{i}")
        for i in range(layers)
        for name, shape in shapes.items()
    )
    quantize = partial(quantization.quantize_dynamic)
    return quantized(quantize, model.SerializeToString()), {"x0": uniform(tokens, width)}


def opreg_step(make: partial[Model]) -> Step:
    from opreg.onnx import backend

    model, inputs = make()
    return partial(backend.prepare(model).run, inputs)


def onnxruntime_step(make: partial[Model]) -> Step:
    import onnxruntime

    (model, inputs), options = make(), onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    return partial(onnxruntime.InferenceSession(model, options).run, None, inputs)


for name, make in {
    "resnet50_int8": partial(classifier, "resnet50", 1),
    "resnet50_int8_batch8": partial(classifier, "resnet50", 8),
    "mobilenet_v2_int8": partial(classifier, "mobilenet_v2", 1),
    "squeezenet_int8": partial(classifier, "squeezenet", 1),
    "feed_forward_int8": partial(feed_forward, 128),
    "feed_forward_int8_one_token": partial(feed_forward, 1),
}.items():
    workload(name, "opreg")(partial(opreg_step, make))
    workload(name, "onnxruntime")(partial(onnxruntime_step, make))
